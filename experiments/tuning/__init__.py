"""`tandemrl tune`: a search with Optuna, a choice among its best on new seeds, and a score on others again."""
