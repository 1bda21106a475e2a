"""Runs in other processes: on this machine, or on a Ray cluster. The driver says what they do, and keeps the files."""
