"""Batches of envs behind the interfaces that torch code, Gymnasium and CleanRL expect."""
