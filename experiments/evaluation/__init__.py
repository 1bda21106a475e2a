"""Scoring a policy on whole episodes, and filming it."""

# Users' pickles of a result name these two by this package.
from tandemrl.experiments.evaluation.api import evaluate as evaluate
from tandemrl.experiments.evaluation.evaluator import Scores as Scores
