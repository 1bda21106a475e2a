"""The kernels that an H100 would launch for a round stay few, for the built-in agents and for a user's own."""

import count_round
import h100
import jax
import jax.numpy as jnp
import pytest
import torch
import xla_options
from learners import Learner
from records import Records

import tandemrl

pytestmark = pytest.mark.usefixtures("inline_workers", "no_pictures")

ROOM = 1.05


@pytest.mark.parametrize("work", ["ppo", "ppo-256", "ppo-large", "dqn", "sac"])
def test_a_round_keeps_to_its_published_count_and_memory_and_never_waits(work):
    published, _ = Records().one("launches", work=work).runs
    counts = count_round.counts("tandemrl", work)
    assert counts["launches"] <= ROOM * published["launches"]
    assert counts["bytes"] <= ROOM * published["bytes"]
    assert counts["waits"] == 0


def test_a_users_own_round_is_merged_too():
    """Without merging, a step takes 17 launches and an update 28."""
    learner = Learner(0, width=64)
    count = h100.count(h100.first_program(lambda: tandemrl.jit(learner.round)(torch.tensor(0.1))))
    steps, updates = count.loops
    assert (steps.turns, updates.turns, count.waits) == (3, 5, 0)
    assert steps.launches <= 6 and updates.launches <= 10


def test_the_count_multiplies_by_a_loops_turns_and_notes_each_wait():
    def count(function):
        matrix, flag = jax.ShapeDtypeStruct((64, 64), jnp.float32), jax.ShapeDtypeStruct((), jnp.int32)
        return h100.count(h100.compiled(function, matrix, flag, options={"xla_gpu_enable_triton_gemm": False}))

    assert count(lambda x, n: x @ x @ x) == (2, 0, ())
    ten, thirty = (count(lambda x, n, t=turns: jax.lax.fori_loop(0, t, lambda _, y: y @ x, x)) for turns in (10, 30))
    assert ten.waits == 0 and thirty.launches - ten.launches == 20 * ten.loops[0].launches >= 20
    assert count(lambda x, n: jax.lax.fori_loop(0, n, lambda _, y: y @ x, x)).waits == 1
    assert count(lambda x, n: jax.lax.cond(n > 0, lambda: x @ x, lambda: x.T @ x @ x)).waits == 1


@pytest.mark.parametrize("name", xla_options.VARIANTS)
def test_each_variant_that_a_gpu_is_to_time_compiles_for_one(name):
    def function(x):
        return jax.lax.scan(lambda y, row: (jnp.sort(y @ x + row), y.sum()), x, x)

    with xla_options.variant(name) as options:
        program = h100.compiled(function, jax.ShapeDtypeStruct((16, 16), jnp.float32), options=options)
    assert h100.count(program).loops[0].turns == 16
