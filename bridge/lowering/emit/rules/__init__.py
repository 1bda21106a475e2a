"""What each ATen op computes, written in JAX. Ops without a rule are decomposed while recording."""

from tandemrl.bridge.lowering.emit.rules import convolution, indexing, layers, pointwise, reductions
from tandemrl.bridge.lowering.emit.rules.table import RULES

__all__ = ["RULES", "convolution", "indexing", "layers", "pointwise", "reductions"]
