"""DLPack hand-over, vector envs, the lowering of torch to JAX, and the collector."""

import os

import jax

# JAX would take 75% of a GPU's memory when its backend starts, and torch needs its share.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Torch needs each result at once, so handing a CPU's program to another thread would only add the time to wake it.
jax.config.update("jax_cpu_enable_async_dispatch", False)
