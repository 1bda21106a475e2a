"""Each agent on envs whose true values are known."""

import pytest
import torch
from probes import TWO, Constant, Delayed
from training import AGENTS, DISCRETE_AGENTS, REPLAY_AGENTS, actions_for, finished, greedy, loop

import tandemrl

QUICK = {
    "dqn": {"learning_rate": 0.01, "target_network_frequency": 20},
    "rainbow": {"learning_rate": 0.01, "target_network_frequency": 20, "n_atoms": 13, "v_min": 0.0, "v_max": 3.0},
    "ddpg": {"learning_rate": 0.01, "tau": 0.2, "exploration_noise": 0.5},
    "td3": {"learning_rate": 0.01, "tau": 0.2, "exploration_noise": 0.5},
    "sac": {"policy_lr": 0.01, "q_lr": 0.01, "tau": 0.2, "autotune": False, "alpha": 0.0},
    "fast_td3": {"learning_rate": 0.01, "num_atoms": 13, "v_min": 0.0, "v_max": 3.0, "std_max": 0.8},
}


@pytest.mark.parametrize("agent", REPLAY_AGENTS)
@pytest.mark.parametrize(("terminates", "value"), [(True, 1.0), (False, 2.0)], ids=["terminated", "truncated"])
@pytest.mark.slow
def test_values_bootstrap_through_a_time_limit_but_not_a_termination(device, agent, terminates, value):
    env = Constant(actions_for(agent), terminates)
    last = finished(agent, env, device, gamma=0.5, total_timesteps=480, learning_starts=32, **QUICK[agent])
    assert last.metrics["losses/q_values" if agent in DISCRETE_AGENTS else "losses/qf1_values"] == pytest.approx(
        value, abs=0.03
    )


CUES = [[-0.5, 0.0], [0.5, 0.0]]
CUE_TASK = {
    **{agent: QUICK[agent] | {"learning_starts": 200, "hidden_sizes": (32, 32)} for agent in REPLAY_AGENTS},
    "pqn": {"learning_rate": 0.01, "end_e": 0.3},
    "ppo": {"learning_rate": 0.01, "num_envs": 16, "total_timesteps": 12_800},
    "ppo_rnn": {"learning_rate": 0.01, "num_envs": 64, "num_steps": 2, "total_timesteps": 6400},
}


def check_learns_the_cue(device, agent, options):
    """The reward for matching the cue comes a step late, so only a value that is passed back in time can teach it."""
    options = {"total_timesteps": 1000, "anneal_lr": True} | CUE_TASK[agent] | options
    cues = torch.tensor(CUES, device=device)
    space = actions_for(agent)
    right = [0, 1] if space is TWO else pytest.approx([-0.5, 0.5], abs=0.15)
    actions = [
        greedy(progress.policy, cues).flatten().tolist() for progress in loop(agent, Delayed(space), device, **options)
    ]
    assert actions[0] != right, "The untrained policy is right by luck. Take another seed."
    assert actions[-1] == right


@pytest.mark.parametrize("agent", AGENTS)
def test_a_delayed_reward_teaches_the_right_action_for_each_cue(device, agent):
    check_learns_the_cue(device, agent, {})


def test_ppo_learns_to_sample_the_right_discrete_action(device):
    """Its greedy actions can be right by luck, so this reads the return: 1 for right samples, 0.5 for random ones."""
    last = finished("ppo", Delayed(TWO), device, **CUE_TASK["ppo"] | {"total_timesteps": 2048})
    assert last.metrics["charts/episodic_return"] > 0.95
    assert last.policy(torch.tensor(CUES, device=device)).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("agent", "options"),
    [
        *((agent, {"jit": True}) for agent in AGENTS),
        ("dqn", {"double": True, "dueling": True, "n_step": 2, "loss": "huber", "optimizer": "rmsprop"}),
        ("ddpg", {"noise": "ou"}),
        ("sac", {"autotune": True, "policy_frequency": 2, "jit": True}),
    ],
    ids=str,
)
@pytest.mark.slow
@pytest.mark.long_for("ddpg", "td3", "fast_td3", "rainbow", "ppo_rnn")
def test_it_teaches_them_when_compiled_and_with_other_options(device, agent, options):
    check_learns_the_cue(device, agent, options)


@pytest.mark.slow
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
        ("rainbow", "CartPole-v1", 400),
        ("ddpg", "Pendulum-v1", -250),
        ("td3", "Pendulum-v1", -250),
        ("sac", "Pendulum-v1", -250),
        ("fast_td3", "Pendulum-v1", -250),
        ("ppo", "Pendulum-v1", -250),
        ("pqn", "MinAtar/Breakout-v0", 20),
    ],
)
def test_the_presets_learn_on_a_gpu(agent, env_id, score, tmp_path):
    result = tandemrl.train(agent, env_id, device="cuda:0", jit=True, track=False, run_dir=tmp_path / "run")
    assert result.eval.mean > score
