"""Keeps the recordings of a function current, and runs them as programs."""
