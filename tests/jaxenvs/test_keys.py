import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tandemrl.jaxenvs.keys import FAST_IMPL, seed_data, take_keys


def test_keys_count_on_across_the_low_words_overflow():
    stream, keys = take_keys(jnp.array([5, 2**32 - 2], jnp.uint32), 3, FAST_IMPL)
    assert jax.random.key_data(keys).tolist() == [[5, 2**32 - 2], [5, 2**32 - 1], [6, 0]]
    assert stream.tolist() == [6, 1]


def test_the_fast_generator_gives_philoxs_known_answer():
    # Random123's vector for philox4x32-10 with a zero key and counter. JAX folds the four words into one.
    key = jax.random.wrap_key_data(jnp.zeros(2, jnp.uint32), impl=FAST_IMPL)
    assert int(jax.random.bits(key)) == 0x6627E8D5 ^ 0xE169C58D ^ 0xBC57AC4C ^ 0x9B00DBD8


@pytest.mark.parametrize("impl", [FAST_IMPL, "threefry2x32"])
def test_slots_steps_and_seeds_are_unrelated(impl):
    @jax.jit
    def draw(stream):
        def step(stream, _):
            stream, keys = take_keys(stream, 128, impl)
            return stream, jax.vmap(jax.random.uniform)(keys)

        return jax.lax.scan(step, stream, length=128)[1]

    values = np.array([draw(seed_data(seed)) for seed in range(8)])
    for axis in range(3):
        cells = np.moveaxis((values * 16).astype(int), axis, 0)
        counts = np.bincount((cells[::2] * 16 + cells[1::2]).ravel(), minlength=256)
        assert 170 < ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 350  # chi-squared, 255 degrees of freedom


def test_seeds_of_any_size_differ():
    words = [seed_data(seed) for seed in (0, np.int64(1), 2**32, 2**64, 2**200)]
    assert len({tuple(pair) for pair in words}) == 5
    assert all(pair.dtype == np.uint32 and pair.shape == (2,) for pair in words)


@pytest.mark.parametrize("seed", [-1, 1.5, "3", None])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(ValueError, match="seed must be an integer of at least 0"):
        seed_data(seed)
