"""Envs made from other envs, and the wrappers that turn one env into a batch that resets itself."""
