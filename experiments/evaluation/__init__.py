"""Scoring a policy on whole episodes, and filming it."""
