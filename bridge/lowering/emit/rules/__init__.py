"""What each ATen op computes, written in JAX. Ops without a rule are decomposed while recording.

Each module holds one family of ops, and importing it adds them to `RULES`.
"""

from tandemrl.bridge.lowering.emit.rules import (  # noqa: F401
    assertions,
    convolution,
    indexing,
    linalg,
    losses,
    normalization,
    pointwise,
    pooling,
    products,
    reductions,
    resampling,
    sampling,
    sorting,
    special,
)
from tandemrl.bridge.lowering.emit.rules.table import RULES

__all__ = ["RULES"]
