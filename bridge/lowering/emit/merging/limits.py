"""The sizes up to which merging pays. They count elements, over all the members that run side by side.

Each trades a launch, of a few microseconds, against work that a GPU does in about that time. They are estimates.
"""

SHORT_AXIS = 8
"""The longest axis along which a product or a reduction is spelled out."""
TERMS = 1 << 24
"""Of a thin product that becomes a sum. A larger one is left to cuBLAS."""
STACKED = 1 << 22
"""Of an operand or the result of a batched product, and of the tensors of one norm. More fill the GPU by themselves."""
SUMMED = 1 << 21
"""Of the operands of a merged reduction, which XLA may first copy into one array."""
JOINED = 1 << 17
"""Of an array that is laid end to end with others. A product reads a copy of it."""
BUNDLED = 1 << 14
"""Of an array that a loop carries or returns in a bundle, which each step copies."""
BUNDLED_STACK = 1 << 20
"""Of all the rows of such a result, which take their memory twice."""
BUNDLED_GROUP = 256
"""Of a group that is carried in a bundle, for one member. By itself, a larger one is updated in place."""
OPS = 32
"""The most ops that become one. XLA fuses nothing into a kernel with very many operands."""
