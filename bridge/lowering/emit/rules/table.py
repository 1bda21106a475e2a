"""The table of rules.

A rule takes the shape and dtype of the op's first output, then the op's own arguments with arrays in place of tensors.
It serves every overload and the in-place form. Its result is cast and broadcast to what torch produced.
"""

from collections.abc import Callable
from typing import Any

import jax

Array = jax.Array
Out = jax.ShapeDtypeStruct
Rule = Callable[..., Any]

RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register
