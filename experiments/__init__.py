"""The command line, run folders, evaluation, tracking and benchmarks."""
