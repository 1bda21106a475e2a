"""The random numbers of a round or a member, which its program draws from a key for each call."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from tandemrl.bridge.interop.dlpack import jax_dtype
from tandemrl.bridge.lowering.capture.random_ops import Draw
from tandemrl.bridge.lowering.graph import Varied
from tandemrl.bridge.lowering.recording.recording import Recording, load
from tandemrl.jaxenvs.keys import FAST_IMPL

_Shape = tuple[int, ...]
_TINY = float(np.finfo(np.float32).tiny)
_LONGEST_PACKED = 1 << 14
_DEFAULTS = {
    "uniform_": (0.0, 1.0),
    "normal_": (0.0, 1.0),
    "exponential_": (1.0,),
    "bernoulli_": (0.5,),
    "cauchy_": (0.0, 1.0),
    "log_normal_": (1.0, 2.0),
}


def in_program(draw: Draw) -> Draw:
    """The draw without what only the host needs, and with the last arguments that torch drops if they are defaults."""
    args = (*draw.args, *_DEFAULTS.get(draw.method, ())[len(draw.args) :])
    return replace(draw, args=args, generator=None, loops=(), filler=None)


def draw_keys(count: int, generator: torch.Generator | None = None) -> Tensor:
    """The next keys of a generator, by default the host's. There they do not depend on how many are drawn at once."""
    device = generator.device if generator else "cpu"
    return torch.randint(-(2**31), 2**31, (count, 2), generator=generator, device=device).to("cpu", torch.int32)


def own_keys(recordings: Sequence[Recording]) -> Tensor:
    """A key for each member that was given no seed, from what it has that a seed decided.

    That is a generator of its own, such as its collector's, or else its tensors' values and its numbers. Members
    that are alike in all of those are told apart by their order.
    """
    keys = []
    alike: Counter[bytes] = Counter()
    load(recordings)
    for recording in recordings:
        generator = next((draw.generator for draw in recording.draws if draw.generator), None)
        tensors = [x for buffer, x in recording.sources.items() if buffer not in recording.graph.tables]
        if generator is not None or not tensors:
            keys.append(draw_keys(1, generator)[0])
            continue
        digest = hashlib.sha256(recording.graph.digest)
        for tensor in tensors:
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy(force=True).data)
        alike[digest.digest()] += 1
        digest.update(str(alike[digest.digest()]).encode())
        keys.append(torch.frombuffer(bytearray(digest.digest()[:8]), dtype=torch.int32))
    return torch.stack(keys)


def from_key(draws: Sequence[Draw], key: jax.Array, varied: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside the program, the numbers of one member's call."""
    alike = Counter(draws)  # They are made as one, which takes fewer kernels.
    keys = jax.random.split(jax.random.wrap_key_data(key.astype(jnp.uint32), impl=FAST_IMPL), len(alike))
    numbers = {}
    for own, (draw, count) in zip(keys, alike.items(), strict=True):
        args: list[Any] = [varied[arg.number] if isinstance(arg, Varied) else arg for arg in draw.args]
        if draw.method == "random_":
            args = _bounds(draw.dtype, *args)
        numbers[draw] = iter(_SAMPLERS[draw.method](own, (count, *draw.shape), *args).astype(jax_dtype(draw.dtype)))
    return [next(numbers[draw]) for draw in draws]


def _bounds(dtype: torch.dtype, *given: int | None) -> list[int]:
    """The lowest integer that `Tensor.random_` can give, and the one above the highest, within 32 bits."""
    low, high = [(0, None), (0, *given), given][len(given)]
    if high is None:
        digits = round(1 - math.log2(torch.finfo(dtype).eps)) if dtype.is_floating_point else None
        high = 2 if dtype is torch.bool else 1 + (2**digits if digits else torch.iinfo(dtype).max)
    return [max(low or 0, -(2**31)), min(high, 2**31 - 1)]


def _normal(key: jax.Array, shape: _Shape, mean: Any, std: Any) -> jax.Array:
    return mean + std * jax.random.normal(key, shape)


def _exponential(key: jax.Array, shape: _Shape, rate: Any) -> jax.Array:
    """Never 0, as in torch. Sampling a category divides its weight by this, and 0 / 0 would pick an illegal action."""
    return jnp.maximum(jax.random.exponential(key, shape), _TINY) / rate


def _permutations(key: jax.Array, shape: _Shape) -> jax.Array:
    """A short one sorts single numbers, with random high bits and an index in the low ones. That is six times as fast.

    The few ties go by the index with some of its bits flipped at random, so that either of two is first as often.
    """
    size = shape[-1]
    if size > _LONGEST_PACKED:
        return jax.random.permutation(key, jnp.broadcast_to(jnp.arange(size), shape), axis=-1, independent=True)
    low = np.uint32(2 ** max(size - 1, 0).bit_length() - 1)
    bits = jax.random.bits(key, (*shape[:-1], size + 1), jnp.uint32)
    flips = bits[..., -1:] & low
    packed = (bits[..., :-1] & ~low) | (jnp.arange(size, dtype=jnp.uint32) ^ flips)
    return (jax.lax.sort(packed, is_stable=False) & low) ^ flips


_SAMPLERS: dict[str, Callable[..., jax.Array]] = {
    "uniform_": lambda key, shape, low, high: jax.random.uniform(key, shape, minval=low, maxval=high),
    "normal_": _normal,
    "exponential_": _exponential,
    "random_": jax.random.randint,
    "bernoulli_": lambda key, shape, p: jax.random.uniform(key, shape) < p,
    "cauchy_": lambda key, shape, median, sigma: median + sigma * jax.random.cauchy(key, shape),
    "log_normal_": lambda key, shape, mean, std: jnp.exp(_normal(key, shape, mean, std)),
    "geometric_": lambda key, shape, p: jnp.maximum(jnp.ceil(_exponential(key, shape, -jnp.log1p(-p))), 1),
    "randperm": _permutations,
    "announce": lambda key, shape: jnp.zeros(shape),
}
