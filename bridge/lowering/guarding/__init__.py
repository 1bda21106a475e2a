"""Finds the Python values that a recording depends on, and tests that they still hold."""
