"""One run: building, training, resuming and loading it."""
