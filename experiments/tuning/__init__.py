"""`tandemrl tune`: searches with Optuna, picks the winner on new seeds, and scores it on held-out ones."""
