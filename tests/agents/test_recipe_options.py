"""The options that the published recipes for physics need."""

import math

import pytest
import torch
from gymnasium.spaces import Box
from probes import TWO, UNIT, Constant
from torch import nn
from training import configured, finished

import tandemrl


def built(agent, space=UNIT, **options):
    module, config = configured(agent, **options)
    return module.build(config, tandemrl.make_vec(Constant(space, True), config.num_envs, device="cpu"))


@pytest.mark.parametrize("agent", ["ppo", "sac", "fast_td3"])
def test_the_critics_have_widths_and_norms_of_their_own(agent):
    norms = {} if agent == "ppo" else {"critic_layer_norm": True}
    parts = built(agent, hidden_sizes=(5,), critic_hidden_sizes=(6, 7), **norms).parts
    actor, critic = parts["actor"], parts["critic"] if agent == "ppo" else parts["critics"].second
    for network, widths, normed in ((actor, [5], 0), (critic, [6, 7], 2 * len(norms))):
        assert [layer.out_features for layer in network.modules() if isinstance(layer, nn.Linear)][:-1] == widths
        assert sum(isinstance(layer, nn.LayerNorm) for layer in network.modules()) == normed


def test_sacs_values_are_those_of_the_scaled_rewards():
    options = {"q_lr": 0.03, "total_timesteps": 256, "learning_starts": 32, "reward_scale": 3.0}
    metrics = finished("sac", Constant(UNIT, True), **options).metrics
    assert metrics["losses/qf1_values"] == pytest.approx(3, abs=0.05) and metrics["charts/episodic_return"] == 1


def test_ppos_values_are_those_of_the_scaled_rewards():
    options = {"learning_rate": 0.1, "total_timesteps": 640, "normalize_reward": False, "normalize_obs": False}
    last = finished("ppo", Constant(UNIT, True), reward_scale=3.0, **options)
    critic = built("ppo", **options).critic
    critic.load_state_dict(last.state_dict()["critic"])
    assert critic(torch.ones(1, 1)).item() == pytest.approx(3, abs=0.05) and last.metrics["charts/episodic_return"] == 1


def test_a_squashed_policy_spans_its_bounds_and_has_the_entropy_of_its_actions():
    actor = built("ppo", Box(2, 6, (1,)), squash_actions=True).policy
    assert actor.playable(torch.tensor([[-9.0], [math.atanh(0.5)]])).flatten().tolist() == pytest.approx([2, 5])
    gaussian = actor.distribution_from(torch.zeros(200_000, 1), None)
    unit = gaussian.sample().tanh()
    density = torch.histc(unit, 100, -1, 1) / len(unit) * 50
    assert gaussian.entropy().mean().item() == pytest.approx(-(density * density.log()).sum().item() / 50, abs=0.02)


@pytest.mark.parametrize("space", [TWO, Box(-math.inf, math.inf, (1,))])
def test_squashing_needs_bounds(space):
    with pytest.raises(ValueError, match="PPO with --squash-actions needs"):
        built("ppo", space, squash_actions=True)
