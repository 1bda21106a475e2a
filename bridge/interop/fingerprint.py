"""Tells JAX functions apart by all that they compute with. A program's text leaves out its larger constants."""

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def fingerprint(function: Callable[..., Any], *structs: Any) -> Any:
    """A value that is equal for two functions only if they give the same on all arguments of these shapes."""
    traced, results = jax.make_jaxpr(function, return_shape=True)(*structs)
    return _described(traced), jax.tree.structure(results)


def _described(value: Any) -> Any:
    if hasattr(value, "eqns"):
        return _program(getattr(value, "jaxpr", value)), _described(getattr(value, "consts", ()))
    if isinstance(value, tuple | list):
        return list(map(_described, value))
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if isinstance(value, float | complex) or (hasattr(value, "__array__") and not isinstance(value, type)):
        array = np.asarray(value)
        return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()  # NaN equals itself, and -0 is not 0
    return value


def _program(jaxpr: Any) -> list[Any]:
    numbers: dict[int, int] = {}

    def variables(atoms: Any) -> list[Any]:
        return [
            (x.aval, _described(x.val) if hasattr(x, "val") else numbers.setdefault(id(x), len(numbers))) for x in atoms
        ]

    lines: list[Any] = [variables([*jaxpr.constvars, *jaxpr.invars])]
    for op in jaxpr.eqns:
        # An op that has a body computes that. Its functions are rules for gradients, which are new in every trace.
        has_body = any(hasattr(value, "eqns") for value in op.params.values())
        options = {name: _described(x) for name, x in op.params.items() if not (has_body and _is_function(x))}
        lines.append((op.primitive, variables(op.invars), variables(op.outvars), options))
    return [*lines, variables(jaxpr.outvars)]


def _is_function(value: Any) -> bool:
    return not hasattr(value, "eqns") and (callable(value) or hasattr(value, "call_wrapped"))
