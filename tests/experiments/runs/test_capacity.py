import os
import resource
import warnings

import psutil
import pytest

import tandemrl
from tandemrl._errors import InputError
from tandemrl.bridge.interop import free_memory


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(**options):
    tandemrl.train("dqn", "CartPole-v1", track=False, device="cpu", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [  # A transition has two observations of 16 bytes, an action of 8, and 14 more.
        ({"buffer_size": 1e12}, r"replay memory of 1,000,000,000,000 transitions needs 54,000\.0 GB.*--buffer-size"),
        ({"num_envs": 1e9, "num_steps": 100}, r"rollout of 100,000,000,000 transitions needs 5,400\.0 GB.*--num-envs"),
        ({"hidden_sizes": (1e6, 1e6)}, r"network of 1,000,002,000,000 weights or more needs .*--hidden-sizes"),
        ({"batch_size": 1e12, "train_frequency": 512}, r"batch of 1,000,000,000,000 transitions needs .*--batch-size"),
        ({"gradient_steps": 1e9, "train_frequency": 1e4, "batch_size": 10}, r"draw 10,000,000,000 .*--gradient-steps"),
        ({"eval_episodes": 1e12}, "scores of 1,000,000,000,000 episodes need"),
        ({"frame_stack": 1e13}, "not enough memory"),
    ],
)
def test_what_cannot_fit_is_refused_before_anything_is_written(options, message):
    with pytest.raises(InputError, match=message):
        train(**options)
    assert not os.listdir()


@pytest.mark.parametrize(
    ("agent", "options", "flag"),
    [("ppo", {"update_epochs": 1e10}, "--update-epochs"), ("ppo_rnn", {"memory_size": 1e7}, "--memory-size")],
)
def test_the_on_policy_agents_sizes_are_checked_too(agent, options, flag):
    with pytest.raises(InputError, match=flag):
        tandemrl.train(agent, "CartPole-v1", track=False, device="cpu", **options)
    assert not os.listdir()


@pytest.mark.parametrize(("limit", "used"), [(resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")])
def test_a_memory_cap_counts(limit, used):
    tandemrl.make_vec("CartPole-v1", device="cpu")  # JAX's threads take their address space first.
    before = resource.getrlimit(limit)
    resource.setrlimit(limit, (getattr(psutil.Process().memory_info(), used) + 10**9, before[1]))
    try:
        with pytest.raises(InputError, match=r"needs 1\.1 GB.* is free on cpu\. Lower --buffer-size"):
            train(buffer_size=20e6)
    finally:
        resource.setrlimit(limit, before)


def test_a_containers_cap_counts(tmp_path, monkeypatch):
    (tmp_path / "none").write_text("max\n")
    (tmp_path / "small").write_text("1000\n")
    monkeypatch.setattr(
        free_memory, "_cgroup_limits", lambda: [tmp_path / name for name in ("absent", "none", "small")]
    )
    with pytest.raises(InputError, match="but 0 MB is free"):
        train()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_starts": 150_000}, "150,000 steps make no update. Lower --learning-starts"),
        ({"num_steps": 4096}, "only 2 rollouts of 32 envs, too few to learn from. Lower --num-envs"),
        ({}, None),
    ],
)
def test_too_few_steps_get_a_warning(options, message, no_pictures):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tandemrl.train("dqn", "CartPole-v1", callback=lambda progress: True, eval_episodes=1, track=False, **options)
    assert [message in str(warning.message) for warning in caught] == [True] * bool(message)
