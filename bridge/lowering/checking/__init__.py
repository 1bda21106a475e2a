"""Compares a program with plain torch when it is new, and a recording with its function later on."""
