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
"""By the name of the ATen op."""


def rule(*names: str) -> Callable[[Rule], Rule]:
    """A decorator that makes a function the rule for the ops with these names."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def promoting(function: Rule) -> Rule:
    """The rule that applies `function` in the dtype of the result, as torch does, so that `int / int` is a float."""

    def promoted(out: Out, *args: Any, **kwargs: Any) -> Array:
        return function(*(x.astype(out.dtype) if isinstance(x, Array) else x for x in args), **kwargs)

    return promoted
