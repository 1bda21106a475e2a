"""FastTD3's projection, its learned distribution and its noise, against values that are known."""

import numpy as np
import pytest
import torch
from probes import UNIT, Constant, Counter
from training import configured, finished

import tandemrl
from tandemrl.agents import fast_td3
from tandemrl.agents.networks import Atoms


def test_the_projection_is_equation_4():
    generator = torch.Generator().manual_seed(0)
    probabilities = torch.randn(64, 5, generator=generator).softmax(1)
    returns = 1 + 3 * torch.randn(64, 5, generator=generator)
    returns[:32] = returns[:32].round()  # on an atom, where floor and ceiling are the same
    expected = np.zeros((64, 5))
    for row, i, j in np.ndindex(64, 5, 5):
        expected[row, j] += probabilities[row, i] * max(0, 1 - abs(returns[row, i].clamp(-1, 3) + 1 - j))
    np.testing.assert_allclose(Atoms(-1, 3, 5).project(probabilities, returns), expected, atol=1e-6)


def test_the_target_is_the_distribution_with_the_lower_mean():
    config = fast_td3.Config(num_atoms=3, v_min=0, v_max=2, reward_scale=2.0)
    actor = fast_td3.build_policy(config, tandemrl.make_vec(Constant(UNIT, False), 2, device="cpu"))
    low, high = torch.tensor([[0.5, 0.5, 0.0], [0.0, 0.0, 1.0]]).log()
    batch = {"next_obs": torch.ones(2, 1), "reward": torch.tensor([0.25, 0.5]), "discount": torch.tensor([1.0, 0.0])}

    def targets(obs, action):
        return torch.stack([low, high]), torch.stack([high, low])

    atoms = Atoms(0, 2, 3)
    m = atoms.project(*fast_td3.td_target(config, actor, targets, atoms.z, batch))
    torch.testing.assert_close(m, torch.tensor([[0.25, 0.5, 0.25], [0.0, 1.0, 0.0]]))


@pytest.mark.slow
@pytest.mark.parametrize("bfloat16", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_critic_learns_the_return_of_two_as_its_only_atom(device, bfloat16):
    options = {"gamma": 0.5, "num_atoms": 5, "v_min": 0.0, "v_max": 4.0, "learning_rate": 0.02, "weight_decay": 0.0}
    options |= {"total_timesteps": 640, "learning_starts": 32, "jit": True, "bfloat16": bfloat16}
    metrics = finished("fast_td3", Constant(UNIT, False), device, **options).metrics
    assert metrics["losses/qf1_values"] == pytest.approx(2, abs=0.02)
    assert metrics["losses/qf1_loss"] < 0.05 and (metrics["charts/v_min"], metrics["charts/v_max"]) == (0, 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reward_scale", "range_"), [(500.0, {}), pytest.param(1.0, {"v_min": 10.0, "v_max": 20.0}, marks=pytest.mark.long)]
)
def test_a_return_outside_the_range_is_learned_all_the_same(reward_scale, range_):
    options = {"gamma": 0.5, "learning_rate": 0.02, "weight_decay": 0.0, "reward_scale": reward_scale}
    options |= {"total_timesteps": 640, "learning_starts": 32, "jit": True}
    metrics = finished("fast_td3", Constant(UNIT, False), "cpu", **options, **range_).metrics
    assert metrics["losses/qf1_values"] == pytest.approx(2 * reward_scale, rel=0.02)


def test_each_env_keeps_its_own_noise_scale_for_an_episode(monkeypatch):
    monkeypatch.setenv("TANDEMRL_JIT", "0")
    _, config = configured("fast_td3", num_envs=16, num_steps=800, std_min=0.02, std_max=0.2)
    agent = fast_td3.build(config, tandemrl.make_vec(Counter(400, action_space=UNIT), 16, device="cpu"))
    rollout = agent.collector.collect(warming_up=False)
    noise = rollout["action"] - agent.policy(rollout["obs"].flatten(0, 1)).view(800, 16, 1).detach()
    scales = noise.view(2, 2, 200, 16).std(2)  # by episode, half and env
    torch.testing.assert_close(scales[:, 0], scales[:, 1], rtol=0.3, atol=0)
    assert 0.015 < scales.min() < 0.06 and 0.16 < scales.max() < 0.24
    assert (scales[0, 0] / scales[1, 0]).log().abs().mean() > 0.3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"v_min": 5.0, "v_max": 5.0}, "--v-min must be below --v-max"),
        ({"v_max": float("inf")}, "--v-max must be a finite number"),
        ({"num_atoms": 1}, "--num-atoms must be 2 or more"),
        ({"std_min": 0.5}, "--std-min must be at most --std-max"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fast_td3.Config(**options)
