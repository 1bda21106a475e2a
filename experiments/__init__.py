"""Everything around an agent: its options, runs, evaluation, tracking, tuning and the command line."""
