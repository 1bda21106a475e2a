"""Each agent on envs whose true values are known."""

import pytest
import torch
from probes import Constant, Delayed
from training import REPLAY_AGENTS, actions_for, finished

import tandemrl

QUICK = {
    "dqn": {"learning_rate": 0.01, "target_network_frequency": 20},
    "ddpg": {"learning_rate": 0.01, "tau": 0.2, "exploration_noise": 0.5},
    "td3": {"learning_rate": 0.01, "tau": 0.2, "exploration_noise": 0.5},
    "sac": {"policy_lr": 0.01, "q_lr": 0.01, "tau": 0.2, "autotune": False, "alpha": 0.0},
}


@pytest.mark.parametrize("agent", REPLAY_AGENTS)
@pytest.mark.parametrize(("terminates", "value"), [(True, 1.0), (False, 2.0)], ids=["terminated", "truncated"])
def test_values_bootstrap_through_a_time_limit_but_not_a_termination(device, agent, terminates, value):
    env = Constant(actions_for(agent), terminates)
    last = finished(agent, env, device, gamma=0.5, total_timesteps=480, learning_starts=32, **QUICK[agent])
    assert last.metrics["losses/q_values" if agent == "dqn" else "losses/qf1_values"] == pytest.approx(value, abs=0.03)


@pytest.mark.parametrize(
    ("agent", "options"),
    [
        *((agent, {"jit": jit}) for agent in REPLAY_AGENTS for jit in (False, True)),
        ("dqn", {"double": True, "dueling": True, "n_step": 2, "loss": "huber", "optimizer": "rmsprop"}),
        ("ddpg", {"noise": "ou"}),
        ("sac", {"autotune": True, "policy_frequency": 2, "jit": True}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_delayed_reward_teaches_the_right_action_for_each_cue(device, agent, options):
    env = Delayed(actions_for(agent))
    options = QUICK[agent] | {"total_timesteps": 1000, "learning_starts": 200, "anneal_lr": True} | options
    last = finished(agent, env, device, hidden_sizes=(32, 32), **options)
    with torch.no_grad():
        actions = last.policy(torch.tensor([[-0.5, 0.0], [0.5, 0.0]], device=device)).flatten().tolist()
    assert actions == ([0, 1] if agent == "dqn" else pytest.approx([-0.5, 0.5], abs=0.15))


def test_a_fixed_entropy_weight_adds_the_entropy_of_a_uniform_policy():
    """With nothing to choose, the best policy is uniform on [-1, 1], and Q = (1 + γ α log 2) / (1 - γ)."""
    options = QUICK["sac"] | {"alpha": 1.0, "gamma": 0.5, "batch_size": 256, "jit": True, "anneal_lr": True}
    last = finished("sac", Constant(actions_for("sac"), False), total_timesteps=1000, learning_starts=100, **options)
    assert last.metrics["losses/qf1_values"] == pytest.approx(2.693, abs=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("agent", "env_id", "score"),
    [
        ("pqn", "CartPole-v1", 400),
        ("dqn", "CartPole-v1", 400),
        ("ddpg", "Pendulum-v1", -250),
        ("td3", "Pendulum-v1", -250),
        ("sac", "Pendulum-v1", -250),
        ("ppo", "Pendulum-v1", -250),
        ("pqn", "MinAtar/Breakout-v0", 20),
    ],
)
def test_the_presets_learn_on_a_gpu(agent, env_id, score, tmp_path):
    result = tandemrl.train(agent, env_id, device="cuda:0", jit=True, track=False, run_dir=tmp_path / "run")
    assert result.eval.mean > score
