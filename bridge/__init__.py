"""DLPack hand-over, vector envs, the lowering of torch to JAX, and the collector."""
