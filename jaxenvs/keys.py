"""The random stream behind a batch of environments.

Threefry and Philox (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011) are keyed counter generators:
any two different keys give unrelated numbers, however close the keys are. So the stream is a 64-bit count that starts
at a hash of the seed, and handing out keys costs an addition each, where `jax.random.split` would cost a hash.
"""

import secrets
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tandemrl.jaxenvs.parameters import integer

DEFAULT_IMPL = "threefry2x32"
# Several times faster than JAX's default on a CPU, to run and to compile. `jax.random.poisson` refuses its keys, so
# an env has to opt in.
FAST_IMPL = "philox4x32"


def random_seed() -> int:
    """A seed from the operating system's entropy."""
    return secrets.randbits(128)


def seed_data(seed: int) -> np.ndarray:
    """Hashes a non-negative integer of any size to the start of a stream: a 64-bit count, as uint32[2]."""
    return np.random.SeedSequence(integer("seed", seed, minimum=0)).generate_state(2, np.uint32)


def take_keys(stream: jax.Array, count: int, impl: str) -> tuple[jax.Array, jax.Array]:
    """Returns the advanced stream, and the next `count` typed keys of the generator `impl`."""
    counts = advanced(stream, jnp.arange(count, dtype=jnp.uint32))
    return advanced(stream, np.uint32(count)), jax.random.wrap_key_data(counts, impl=impl)


def far_from(stream: Any) -> Any:
    """A second stream, half of all counts away."""
    return stream ^ np.array([1 << 31, 0], np.uint32)


def advanced(stream: jax.Array, offset: jax.Array | np.uint32) -> jax.Array:
    """The stream after each of these numbers of keys. It adds in 64 bits, by carrying from the low half."""
    low = stream[1] + offset
    high = stream[0] + (low < offset).astype(jnp.uint32)
    return jnp.stack([high, low], axis=-1)
