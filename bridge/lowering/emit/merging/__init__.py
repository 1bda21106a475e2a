"""Rewrites a JAX function so that a GPU launches fewer kernels for it."""
