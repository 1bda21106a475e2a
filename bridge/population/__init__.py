"""Runs the recordings of many functions, which do the same work on their own state, as one program."""
