"""Action masks and actions of several parts, on envs whose values are known and that pay NaN for an illegal action."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gymnasium import spaces
from probes import TWO, UNIT, DeadEnd, Gated, Sampled
from training import configured, finished, loop

import tandemrl
from tandemrl.agents.spec import EnvSpaces

MASKED_AGENTS = ["dqn", "rainbow", "pqn", "ppo", "ppo_rnn"]
UNEVEN = spaces.MultiDiscrete([3, 4], start=[-1, 2])
LEARNING = {
    "dqn": {"learning_starts": 64, "target_network_frequency": 50, "train_frequency": 4, "num_envs": 16, "end_e": 0.3},
    "pqn": {"q_lambda": 0.0, "num_envs": 16, "end_e": 0.3},
    "ppo": {"num_envs": 16},
    "ppo_rnn": {"num_envs": 16},
}
slow = pytest.mark.slow


def every_state(time):
    return {"time": torch.full((3, 1), time / 2), "action_mask": 1 - torch.eye(3, dtype=torch.int8)}


def trained(agent, env, device="cpu", **options):
    """The last report of a run in which every return was a number, so that no action was illegal."""
    options = {"total_timesteps": 2560, "learning_rate": 0.01, "anneal_lr": True} | LEARNING[agent] | options
    returns = []
    for report in loop(agent, env, device, **options):
        returns.append(report.metrics.get("charts/episodic_return", 0))
    assert np.isfinite(returns).all()
    return report


@pytest.mark.parametrize(
    ("agent", "options"),
    [
        ("dqn", {}),
        ("pqn", {}),
        pytest.param("dqn", {"double": True, "dueling": True, "normalize_obs": True, "jit": True}, marks=slow),
        pytest.param("pqn", {"jit": True, "total_timesteps": 15_360}, marks=slow),
    ],
    ids=str,
)
def test_a_target_takes_the_best_legal_action(agent, options):
    env = Gated(spaces.Discrete(3, start=5))
    policy = trained(agent, env, gamma=0.9, **options).policy
    assert policy(every_state(1)).tolist() == [6, 5, 5]
    first_values = policy.q(every_state(0))[every_state(0)["action_mask"].bool()]
    assert first_values.tolist() == pytest.approx([0.9 * env.best_return()] * 6, abs=0.15)


@pytest.mark.parametrize(
    ("agent", "space", "rows", "jit"),
    [
        ("ppo", spaces.Discrete(3, start=5), False, False),
        ("ppo", UNEVEN, False, False),
        pytest.param("ppo", UNEVEN, True, True, marks=slow),
        pytest.param("ppo", spaces.MultiBinary([2, 2]), True, False, marks=slow),
        pytest.param("ppo_rnn", UNEVEN, False, True, marks=slow),
    ],
    ids=str,
)
@pytest.mark.long_for("ppo_rnn")
def test_ppo_learns_the_best_legal_choice_of_each_part(agent, space, rows, jit):
    env = Gated(space, rows)
    scores = tandemrl.evaluate(trained(agent, env, jit=jit).policy, env, episodes=1000)
    assert scores.mean == pytest.approx(env.best_return(), abs=0.1)


@pytest.mark.parametrize("agent", ["ppo", "ppo_rnn"])
def test_the_entropy_counts_only_legal_choices(agent):
    options = {"total_timesteps": 32, "update_epochs": 1, "num_minibatches": 1}
    metrics = finished(agent, Gated(UNEVEN), **options).metrics
    assert metrics["losses/entropy"] == pytest.approx(math.log(2) + math.log(3), abs=1e-3)
    assert metrics["losses/old_approx_kl"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("agent", ["dqn", "pqn"])
def test_exploration_is_uniform_over_the_legal_actions(agent):
    module, config = configured(agent, num_envs=256)
    rollout = module.build(config, tandemrl.make_vec(Gated(), 256, device="cpu")).collector.collect(epsilon=1.0)
    forbidden = rollout["obs", "action_mask"].argmin(-1)
    shares = torch.bincount((3 * forbidden + rollout["action"]).flatten(), minlength=9) / rollout.numel()
    torch.testing.assert_close(shares, (1 - torch.eye(3)).flatten() / 6, rtol=0.2, atol=0)


@pytest.mark.parametrize(
    ("space", "rows"),
    [(spaces.Discrete(3, start=5), False), (UNEVEN, False), (UNEVEN, True), (spaces.MultiBinary(3), False)],
    ids=str,
)
def test_random_actions_in_an_evaluation_are_uniform_over_the_legal_ones(space, rows):
    env = Gated(space, rows)
    scores = tandemrl.evaluate(lambda obs: torch.zeros(1000, *space.shape), env, episodes=1000, epsilon=1.0)
    assert scores.mean == pytest.approx(-sum((env.counts + 1) / 2), abs=0.15)


@pytest.mark.parametrize("agent", MASKED_AGENTS)
@slow
def test_a_whole_compiled_run_takes_no_illegal_action(agent, device, tmp_path, no_pictures):
    options = {"learning_starts": 500} if agent in ("dqn", "rainbow") else {}
    run = {"run_dir": tmp_path / "run", "track": False, "device": device, "jit": True}
    with pytest.warns(UserWarning, match="too few to learn from"):
        result = tandemrl.train(agent, "probes:Gated", total_timesteps=4096, **run, **options)
    assert set(result.eval.returns) <= {-1, -2, -3}
    assert np.isfinite(tandemrl.evaluate(result.policy, Gated(), epsilon=0.5).mean)


@pytest.mark.parametrize(
    ("agent", "at"),
    [("dqn", 2), ("ppo", 4), pytest.param("pqn", 4, marks=slow), pytest.param("ppo_rnn", 2, marks=slow)],
)
def test_a_state_without_a_legal_action_is_an_error_even_at_the_time_limit(agent, at):
    with pytest.raises(ValueError, match=r"not terminal.*no legal action"):
        finished(agent, DeadEnd(at), total_timesteps=32)


def test_so_it_is_in_an_evaluation():
    with pytest.raises(ValueError, match="no legal action"):
        tandemrl.evaluate(lambda obs: torch.zeros(3), DeadEnd(), episodes=3)


@pytest.mark.parametrize(
    ("agent", "action_space", "message"),
    [
        ("dqn", TWO, r"shape \(2,\)"),
        ("pqn", TWO, r"shape \(2,\)"),
        ("ppo", UNEVEN, r"shape \(7,\), or \(2, 4\)"),
        ("ppo_rnn", spaces.MultiBinary(3), r"shape \(6,\), or \(3, 2\)"),
        ("ppo", UNIT, "continuous actions"),
        ("sac", UNIT, "would ignore"),
    ],
)
def test_a_mask_that_does_not_fit_the_actions_is_refused_before_the_first_step(agent, action_space, message):
    with pytest.raises(ValueError, match=message):
        next(loop(agent, Sampled(spaces.Dict(action_mask=spaces.MultiBinary(3)), action_space)))


def test_a_mask_that_is_meant_for_the_logits_is_an_error():
    space = spaces.Dict(action_mask=spaces.Box(-9, 1, (2,)))
    env = tandemrl.TransformObservation(Sampled(space, TWO), lambda _: {"action_mask": jnp.array([0.0, -9.0])}, space)
    with pytest.raises(ValueError, match='"action_mask" holds -'):
        finished("ppo", env, total_timesteps=32)


def test_evaluate_leaves_such_a_mask_to_the_policy_unless_it_needs_random_actions():
    env = Sampled(spaces.Dict(action_mask=spaces.MultiBinary(3)), TWO)
    assert tandemrl.evaluate(lambda obs: torch.zeros(2), env, episodes=2).mean == 4
    with pytest.raises(ValueError, match="one entry for each choice"):
        tandemrl.evaluate(lambda obs: torch.zeros(2), env, episodes=2, epsilon=0.1)


@pytest.mark.parametrize("space", [UNEVEN, spaces.MultiBinary([2, 3]), spaces.MultiDiscrete([[2, 3], [4, 2]])], ids=str)
def test_without_a_mask_ppo_samples_every_choice_and_no_other(space):
    module, config = configured("ppo")
    actor = module.build_policy(config, EnvSpaces(UNIT, space))
    distribution = actor.distribution(torch.zeros(2000, 1))
    sample = distribution.sample()
    actions = actor.playable(sample)
    assert all(space.contains(action) for action in actions.numpy().astype(space.dtype))
    combinations = len(actions.unique(dim=0))
    assert distribution.log_prob(sample).exp().tolist() == pytest.approx([1 / combinations] * 2000, rel=1e-4)
