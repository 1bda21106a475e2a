"""The ops that `emit/assertions.py` adds to a graph.

Each takes the program's note of a failure and its own number, and returns the new note. That is two zeros until an
assertion fails. From then on it is that assertion's number, and its evidence, which is never 0.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tandemrl.bridge.lowering.emit.rules.table import RULES, Array, Out, rule

_LIMIT = 2.0**31
_FAR_OFF = 2.0**20  # far more than float32's rounding, and far less than the 2³² that an overflow loses


def _noted(note: Array, number: int, failed: Array, evidence: Array | int = 1) -> Array:
    return jnp.where(failed & (note == 0), jnp.where(np.array([True, False]), number, evidence), note)


@rule("assert_true")
def _assert_true(out: Out, note: Array, number: int, x: Any) -> Array:
    return _noted(note, number, jnp.any(x == 0))


@rule("assert_within")
def _assert_within(out: Out, note: Array, number: int, index: Array, low: int, high: int) -> Array:
    """Read as unsigned, the distance from `low` is largest for an index outside, on either side."""
    farthest = (index.astype(jnp.int32) - low).astype(jnp.uint32).max()
    return _noted(note, number, farthest > np.uint32(high - low), farthest.astype(jnp.int32) + low)


@rule("assert_convertible")
def _assert_convertible(out: Out, note: Array, number: int, x: Array, limit: int) -> Array:
    x = jnp.asarray(x, jnp.float32)
    return _noted(note, number, ~((x >= -float(limit)) & (x < float(limit))).all())


@rule("assert_exact")
def _assert_exact(
    out: Out, note: Array, number: int, op: str, result: Out, index_at: int | None, *args: Any, **kwargs: Any
) -> Array:
    """Finds an overflow in an op on integers, by doing it again in float32. The argument `index_at` stays as it is."""

    def as_float(arg: Any) -> Any:
        return arg.astype(jnp.float32) if isinstance(arg, Array) else arg

    floats = [arg if place == index_at else as_float(arg) for place, arg in enumerate(args)]
    if op == "bitwise_left_shift":
        rough = floats[0] * jnp.exp2(floats[1])
    else:
        rough = RULES[op](jax.ShapeDtypeStruct(result.shape, jnp.float32), *floats, **kwargs)
    return _noted(note, number, ~(abs(rough - RULES[op](result, *args, **kwargs)) < _FAR_OFF).all())


@rule("assert_room")
def _assert_room(out: Out, note: Array, number: int, sums: Array, terms: Array) -> Array:
    """Fails if adding all the terms to the largest of the sums could overflow."""
    repeats = max(sums.size // terms.size, 1)
    total = abs(sums.astype(jnp.float32)).max() + repeats * abs(terms.astype(jnp.float32)).sum()
    return _noted(note, number, ~(total < _LIMIT - _FAR_OFF))
