"""Envs made from other envs, and `Batched`, which turns one env into a batch that resets itself."""
