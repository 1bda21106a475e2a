"""Lowering of torch functions to JAX: record the ATen ops, then interpret them with a table of rules."""
