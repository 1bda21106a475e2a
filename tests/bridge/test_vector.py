import gc
import os
import subprocess
import sys
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest
import torch
from gymnasium import spaces
from probes import Counter

import tandemrl

BOX = spaces.Box(-10, 10, (2,), np.float32)


def started(env, num_envs, **options):
    envs = tandemrl.make_vec(env, num_envs, **options)
    envs.reset(seed=0)
    return envs


@pytest.mark.parametrize("terminates", [False, True])
def test_a_three_step_episode_resets_in_its_last_step(device, terminates):
    envs = started(Counter(3, terminates), 2, device=device)
    assert isinstance(envs, gymnasium.vector.VectorEnv)
    assert envs.metadata["autoreset_mode"] is gymnasium.vector.AutoresetMode.SAME_STEP
    for count in (1, 2, 3, 1, 2, 3):
        obs, reward, terminated, truncated, info = envs.step(torch.tensor([1, 5]))
        ended = count == 3
        assert obs.device == torch.device(device)
        assert obs.tolist() == [[count % 3]] * 2
        assert info["final_obs"].tolist() == [[count]] * 2
        assert info["double"].tolist() == [2 * count] * 2
        assert reward.tolist() == [1, 5]
        assert terminated.tolist() == [ended and terminates] * 2
        assert truncated.tolist() == [ended and not terminates] * 2
        assert info["_episode"].tolist() == [ended] * 2
        if ended:
            assert (info["episode"]["r"].tolist(), info["episode"]["l"].tolist()) == ([3, 15], [3, 3])


def test_actions_in_every_form_equal_contiguous_ones(device):
    envs = started(Counter(100, action_space=BOX), 3, device=device)
    plain = torch.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]], device=device)
    forms = [
        plain.double(),
        plain.long(),
        plain.T.contiguous().T,
        plain.repeat_interleave(2, 0)[::2],
        torch.cat([plain, plain], 1)[:, 2:],
        plain.clone().requires_grad_() * 1,
        plain.cpu().numpy(),
        plain.cpu().numpy()[:, ::-1],
        plain.tolist(),
        plain.mean(1, keepdim=True).expand(3, 2),
    ]
    assert [envs.step(form)[1].tolist() for form in forms] == [[3, 7, 11]] * len(forms)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_overwriting_actions_straight_after_a_step_changes_nothing(device, dtype):
    envs = started(Counter(1000), 65_536, device=device)
    actions = torch.empty(65_536, dtype=dtype, device=device)
    for _ in range(50):
        reward = envs.step(actions.fill_(3))[1]
        actions.fill_(7)
        assert (reward == 3).all()


def test_what_was_handed_out_and_the_env_cannot_change_each_other(device):
    envs = tandemrl.make_vec(Counter(100), 4, device=device)
    envs.reset(seed=0)[0].fill_(50)
    ones = torch.ones(4, dtype=torch.int64)
    kept = envs.step(ones)
    obs, reward, _, _, info = envs.step(ones)
    for tensor in (obs, reward, info["episode"]["r"], info["episode"]["l"]):
        tensor.fill_(50)
    assert (info["final_obs"] == 2).all()
    obs, _, _, _, info = envs.step(ones)
    assert (kept[0] == 1).all()
    assert (obs == 3).all() and (info["episode"]["r"] == 3).all() and (info["episode"]["l"] == 3).all()


@pytest.mark.parametrize(
    ("env_id", "actions", "message"),
    [
        ("CartPole-v1", [0, 7], r"action 7 .*Discrete\(2\)"),
        ("CartPole-v1", [-1, 1], r"action -1 .*Discrete\(2\)"),
        ("CartPole-v1", [0.5, 1], r"action 0.5 .*Discrete\(2\)"),
        ("CartPole-v1", [2**32, 1], r"Discrete\(2\)"),
        ("CartPole-v1", [[0], [1]], r"shape \(2, 1\).*need \(2,\)"),
        ("Pendulum-v1", [[0.0], [float("nan")]], r"action nan .*Box"),
    ],
)
def test_an_invalid_action_is_named_with_its_space(device, env_id, actions, message):
    envs = started(env_id, 2, device=device)
    with pytest.raises(ValueError, match=message):
        envs.step(torch.tensor(actions))
        envs.close()  # a GPU reports it later, and here at the latest


def test_one_nan_among_many_actions_is_found():
    actions = torch.zeros(16_384, 2)
    actions[9_000, 1] = float("nan")
    with pytest.raises(ValueError, match="action nan"):
        started(Counter(action_space=BOX), len(actions), device="cpu").step(actions)


def test_a_refused_step_leaves_the_envs_as_they_were():
    envs = started(Counter(100), 1, device="cpu")
    with pytest.raises(ValueError, match="action 9"):
        envs.step([9])
    assert envs.step([1])[0].item() == 1


def test_a_seed_and_a_saved_state_each_repeat_the_steps(device):
    def play(envs):
        return torch.stack([envs.step(torch.zeros(4, dtype=torch.int64))[0] for _ in range(30)])

    envs = started("CartPole-v1", 4, device=device)
    first, state = play(envs), envs.state_dict()
    second = play(envs)
    other = tandemrl.make_vec("CartPole-v1", 4, device=device)
    other.load_state_dict(state)
    assert torch.equal(play(other), second)
    envs.reset(seed=0)
    assert torch.equal(play(envs), first)
    envs.reset(seed=1)
    assert not torch.equal(play(envs), first)
    with pytest.raises(ValueError, match="not saved from 5 envs"):
        tandemrl.make_vec("CartPole-v1", 5, device=device).load_state_dict(state)


def test_stepping_before_a_reset_says_so():
    with pytest.raises(gymnasium.error.ResetNeeded):
        tandemrl.make_vec("CartPole-v1", 1).step([0])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_memory_is_flat_over_ten_thousand_steps(device):
    envs = started("CartPole-v1", 256, device=device)
    actions = torch.zeros(256, dtype=torch.int64, device=device)

    def usage_after(steps):
        for _ in range(steps):
            envs.step(actions)
        gc.collect()
        return len(jax.live_arrays()), int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    (arrays, resident), (arrays_later, resident_later) = usage_after(500), usage_after(10_000)
    assert arrays_later <= arrays
    assert resident_later - resident < 8 << 20  # one leaked observation a step would be 40 MiB


@pytest.mark.slow
def test_importing_starts_no_backend_and_turns_preallocation_off():
    code = (
        "import os, tandemrl, jax, torch; [getattr(tandemrl, name) for name in tandemrl.__all__];"
        "print(jax._src.xla_bridge.backends_are_initialized(), torch.cuda.is_initialized(),"
        "os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'])"
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith("XLA_")}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split() == [
        "False",
        "False",
        "false",
    ]
