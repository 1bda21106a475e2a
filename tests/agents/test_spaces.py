"""Action ranges in any units, observations that only critics may see, and normalised observations."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from probes import TWO, UNIT, Delayed, Dial, Sampled
from torch import nn
from training import AGENTS, REPLAY_AGENTS, actions_for, configured, finished, greedy, loop

import tandemrl
from tandemrl.agents.action_ranges import real_bounds, rescaling
from tandemrl.agents.normalizers import Moments
from tandemrl.agents.spec import EnvSpaces

HUGE = float(np.finfo(np.float32).max)
QUICK = {
    "ppo": {"learning_rate": 0.01, "num_envs": 16, "total_timesteps": 3200},
    "ddpg": {"learning_rate": 0.005, "exploration_noise": 0.5},
    "td3": {"learning_rate": 0.005, "exploration_noise": 0.5},
    "sac": {"policy_lr": 0.005, "q_lr": 0.005, "autotune": False, "alpha": 0.01},
}
QUICK["ppo_rnn"] = QUICK["ppo"]
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("agent", "low", "high", "best", "scale"),
    [
        ("ppo", 10, 20, 17, 10),
        pytest.param("ppo", -1e-3, 1e-3, 4e-4, 2e-3, marks=slow),
        pytest.param("ppo", 2e6, 3e6, 2.7e6, 1e6, marks=slow),
        pytest.param("ppo", 10, np.inf, 11.5, 2, marks=slow),
        pytest.param("ppo", -HUGE, HUGE, 0.5, 2, marks=slow),
        pytest.param("ppo_rnn", -500, 0, -150, 500, marks=slow),
        pytest.param("ddpg", 1000, 2000, 1700, 1000, marks=slow),
        pytest.param("td3", -1e-3, 1e-3, 4e-4, 2e-3, marks=slow),
        pytest.param("sac", 1000, 1010, 1007, 10, marks=slow),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_an_agent_finds_the_best_action_in_any_units(agent, low, high, best, scale):
    options = {"total_timesteps": 640, "learning_starts": 200, "anneal_lr": True} if agent in REPLAY_AGENTS else {}
    policy = finished(agent, Dial(low, high, best, scale), **options, **QUICK[agent]).policy
    assert greedy(policy, torch.ones(1, 1)).item() == pytest.approx(best, abs=0.07 * scale)


@pytest.mark.parametrize(
    ("low", "high", "read_as"),
    [
        (-1e6, 1e6, (-np.inf, np.inf)),
        (0, HUGE, (0, np.inf)),
        (-1e10, -5, (-np.inf, -5)),
        (-999_999, 999_999, (-999_999, 999_999)),
        (2e6, 3e6, (2e6, 3e6)),
    ],
)
def test_a_huge_bound_is_none(low, high, read_as):
    assert real_bounds(spaces.Box(low, high, ())) == read_as


def test_each_value_of_an_action_gets_its_own_range_and_the_usual_ones_stay():
    low, high = np.float32([10, 0, -np.inf, -np.inf, 3]), np.float32([20, np.inf, -4, np.inf, 3])
    ends = rescaling(spaces.Box(low, high))(torch.tensor([[-1.0] * 5, [1.0] * 5]))
    assert ends.tolist() == [[10, 0, -6, -1, 1], [20, 2, -4, 1, 3]]
    assert [rescaling(spaces.Box(-bound, bound, (2,))) for bound in (0.4, 1, 3, HUGE, np.inf)] == [None] * 5


@pytest.mark.parametrize("agent", ["ddpg", "td3", "sac"])
def test_an_agent_that_needs_bounds_refuses_huge_ones(agent):
    module, config = configured(agent)
    with pytest.raises(ValueError, match="stand for none"):
        module.build_policy(config, EnvSpaces(UNIT, spaces.Box(-1e10, 1e10, (1,))))


def test_so_do_an_evaluations_random_actions():
    with pytest.raises(ValueError, match="bounded action space"):
        tandemrl.evaluate(lambda obs: obs, Dial(-HUGE, HUGE, 0, 1), epsilon=0.5)


class EveryPart(nn.Module):
    """A user's encoder, which reads whatever it is given."""

    def __init__(self, space):
        super().__init__()
        self.layer = nn.Linear(spaces.flatdim(space), 4)

    def forward(self, obs):
        return self.layer(torch.cat([part for _, part in sorted(obs.items())], 1))


def first_layer_width(state):
    return next(weight.shape[1] for weight in state.values() if weight.ndim == 2)


@pytest.mark.parametrize("network", [None, pytest.param(EveryPart, marks=slow)])
@pytest.mark.parametrize("agent", AGENTS)
def test_only_critics_see_the_privileged_state(agent, network):
    space = spaces.Dict(state=spaces.Box(0, 1, (2,)), privileged_state=spaces.Box(0, 1, (5,)))
    options = {"learning_starts": 24} if agent in REPLAY_AGENTS else {"update_epochs": 1}
    env = Sampled(space, actions_for(agent))
    last = finished(agent, env, total_timesteps=32, normalize_obs=True, network=network, **options)

    seen = {"state": torch.rand(6, 2)}
    assert torch.equal(greedy(last.policy, seen), greedy(last.policy, seen | {"privileged_state": torch.rand(6, 5)}))
    state = last.state_dict()
    if critic := state.get("critic", state.get("critics")):
        takes_action = agent in REPLAY_AGENTS and network is None
        assert first_layer_width(critic) == 7 + takes_action


def test_an_env_that_shows_a_policy_nothing_is_refused():
    with pytest.raises(ValueError, match="nothing but"):
        next(loop("ppo", Sampled(spaces.Dict(privileged_state=UNIT), TWO)))


class Faraway(Delayed):
    """`Delayed`, with observations that lie close together, far from 0."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)

    def reset(self, key):
        state, obs = super().reset(key)
        return state, 100 + obs / 10

    def step(self, key, state, action):
        step = super().step(key, state, action)
        return tandemrl.Step(step.state, 100 + step.obs / 10, step.reward, step.terminated)


@pytest.mark.parametrize("agent", ["dqn", "pqn", "ddpg", "td3", "sac"])
@slow
@pytest.mark.long_for("ddpg", "td3", "pqn", "sac")
def test_normalised_observations_teach_a_cue_that_raw_ones_hide(agent):
    options = {"learning_rate": 0.01, "end_e": 0.3} if "qn" in agent else QUICK[agent] | {"tau": 0.2}
    if agent in REPLAY_AGENTS:
        options |= {"learning_starts": 200, "hidden_sizes": (32, 32)}
    env = Faraway(actions_for(agent))
    last = finished(agent, env, total_timesteps=1200, anneal_lr=True, normalize_obs=True, jit=True, **options)
    assert tandemrl.evaluate(last.policy, env).mean > 0.85  # no policy that misses the cue earns more than 0.5


@pytest.mark.parametrize("agent", ["dqn", "pqn", "td3"])
def test_every_network_has_the_statistics_of_all_that_was_collected(agent):
    options = {"learning_starts": 56} if agent in REPLAY_AGENTS else {"update_epochs": 1}
    last = finished(agent, Faraway(actions_for(agent)), total_timesteps=64, normalize_obs=True, **options)
    [moments] = [module for module in last.policy.modules() if isinstance(module, Moments)]
    assert int(moments.count) == 64 and moments.mean.tolist() == pytest.approx([100, 100], abs=0.05)
    networks = [part for part in last.state_dict().values() if isinstance(part, dict)]
    means = [value for part in networks for key, value in part.items() if key.endswith("moments.mean")]
    assert len(means) == {"dqn": 2, "pqn": 1, "td3": 6}[agent]
    assert all(torch.equal(mean, moments.mean) for mean in means)
