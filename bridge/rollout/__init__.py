"""Playing a policy on a batch of envs: in one compiled program, or step by step in torch."""
