"""DLPack hand-over, vector envs, the lowering of torch to JAX, and the collector."""

import os

# JAX would take 75% of a GPU's memory when its backend starts, and torch needs its share.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
