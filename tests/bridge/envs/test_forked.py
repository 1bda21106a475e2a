"""Gymnasium's async vector mode, whose workers are forked."""

import subprocess
import sys

import pytest

SCRIPT = """
import gymnasium, numpy as np, tandemrl

def play(mode, **options):
    envs = gymnasium.make_vec("tandemrl/CartPole-v1", 2, vectorization_mode=mode, **options)
    seen = [envs.reset(seed=0)[0], *(envs.step(np.array([0, 1]))[0] for _ in range(30))]
    envs.close()
    return np.stack(seen)

expected = play("sync")
assert np.array_equal(play("async", vector_kwargs={"context": "fork"}), expected)
"""


@pytest.mark.slow
def test_forked_workers_play_as_envs_in_this_process_do():
    assert subprocess.run([sys.executable, "-c", SCRIPT], timeout=180).returncode == 0
