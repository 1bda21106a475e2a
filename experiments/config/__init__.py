"""Options, and the agent files and presets that they come from. Nothing here imports torch or JAX."""
