"""Envs whose agents move at once."""

from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gymnasium import spaces
from multiplayer import Recall, Relay
from short_runs import RUN, lines, short, stored
from training import REPLAY_AGENTS

import tandemrl
from tandemrl.experiments.config.user_modules import BUILTIN_AGENTS

pytestmark = pytest.mark.usefixtures("inline_workers")
RELAY = "multiplayer:Relay"


def name_the_cue(obs):
    return (obs[:, 0] > 0).long()


def test_each_agent_is_a_row_and_one_that_is_out_earns_nothing():
    envs = tandemrl.make_vec(Relay(), 2)
    obs, _ = envs.reset(seed=0)
    assert (envs.num_envs, envs.num_agents, len(envs.render())) == (6, 3, 2)
    assert obs[:, 1].tolist() == [1, 2, 3] * 2
    for step in range(3):
        obs, reward, terminated, _, info = envs.step(name_the_cue(obs))
        assert reward.tolist() == info["in_play"].tolist() == [agent >= step for agent in range(3)] * 2
        assert terminated.tolist() == [agent <= step for agent in range(3)] * 2
        assert info["episode"]["r"][info["_episode"]].tolist() == [step + 1] * 2
        assert obs.isfinite().all()
        assert info["final_obs"].isfinite().all()
    assert obs[:, 1].tolist() == [1, 2, 3] * 2


@pytest.mark.parametrize("mode", ["fused", "stepwise"])
def test_a_rollout_holds_only_steps_of_agents_in_play(mode, device):
    def policy(obs):
        return {"action": name_the_cue(obs), "left": obs[:, 1], "row": torch.arange(6, device=obs.device)}

    rollout = tandemrl.Collector(tandemrl.make_vec(Relay(), 2, device=device), policy, 6, seed=0, mode=mode).collect()
    assert rollout["row"].tolist() == [[0, 1, 2, 3, 4, 5], [1, 1, 2, 4, 4, 5], [2, 2, 2, 5, 5, 5]] * 2
    assert rollout["reward"].eq(1).all()
    assert torch.equal(rollout["action"].flatten(), name_the_cue(rollout["obs"].flatten(0, 1)))
    assert torch.equal(rollout["terminated"], rollout["left"] == 1)
    goes_on = ~rollout["terminated"][:-1]
    assert torch.equal(rollout["next_obs"][:-1][goes_on], rollout["obs"][1:][goes_on])


def test_an_episodes_return_is_the_mean_over_its_agents():
    scores = tandemrl.evaluate(name_the_cue, Relay(), episodes=5)
    assert (scores.returns.tolist(), scores.lengths.tolist(), scores.info) == (
        [2] * 5,
        [3] * 5,
        {"health": 1, "right": 1},
    )
    assert scores.terminated.all()
    cut = tandemrl.evaluate(name_the_cue, Relay(), episodes=5, max_steps=2)
    assert (cut.mean, cut.terminated.any()) == (pytest.approx(5 / 3), False)


@pytest.mark.slow
@pytest.mark.long_for("ddpg", "td3", "rainbow")
@pytest.mark.parametrize("agent", BUILTIN_AGENTS)
def test_every_agent_trains_for_so_many_of_the_envs_steps(agent):
    continuous = agent in ("ddpg", "td3", "sac", "fast_td3")
    options = {"n_step": 2} if agent in REPLAY_AGENTS else {}
    result = short(agent, RELAY, env_kwargs={"continuous": continuous}, total_timesteps=96, num_steps=3, **options)
    rows = lines(result.run_dir, "charts/episodes")
    assert stored(result.run_dir)["steps"] == rows[-1]["step"] == 96
    assert sum(row["charts/episodes"] for row in rows) == 96  # 32 episodes of 3 agents
    assert {row["charts/episodic_length"] for row in rows} == {2}


@pytest.mark.slow
def test_a_run_resumes_films_and_exports():
    whole = short("ppo", RELAY, run_dir="whole", anneal_lr=False)
    short("ppo", RELAY, run_dir="parts", anneal_lr=False, total_timesteps=80)
    resumed = tandemrl.resume("parts", total_timesteps=160, trust_code=True)
    torch.testing.assert_close(resumed.policy.state_dict(), whole.policy.state_dict(), rtol=0, atol=0)
    assert Path("whole/policy.gif").exists()
    tandemrl.export("whole", "policy.pt2", trust_code=True)
    obs = torch.tensor([[1.0, 1], [-1, 2]])
    assert torch.equal(torch.export.load("policy.pt2").module()(obs), whole.policy(obs))


@pytest.mark.slow
def test_a_population_of_dqn_learns_each_agents_own_values():
    options = {"total_timesteps": 6000, "learning_starts": 500, "train_frequency": 8, "target_network_frequency": 400}
    options |= {"num_envs": 8, "num_steps": 5, "gamma": 0.5, "n_step": 1, "learning_rate": 0.005, "anneal_lr": True}
    for result in tandemrl.train("dqn", RELAY, seeds=[1, 2], vmap=2, hidden_sizes=(32,), **RUN | options):
        assert (result.eval.mean, stored(result.run_dir)["steps"]) == (2, 6000)
        values = result.policy.q(torch.tensor([[1.0, 1], [1, 2], [1, 3]])).detach()
        np.testing.assert_allclose(values, [[0, 1], [0.5, 1.5], [0.75, 1.75]], atol=0.05)


@pytest.mark.slow
def test_each_agent_has_a_memory_of_its_own():
    options = {"total_timesteps": 12_000, "num_envs": 16, "num_steps": 12, "memory_size": 16, "learning_rate": 0.005}
    result = tandemrl.train("ppo_rnn", "multiplayer:Recall", jit=True, **RUN | options | {"eval_episodes": 50})
    assert result.eval.mean == 1


def test_wrappers_treat_each_agent_by_itself():
    env = tandemrl.TransformObservation(Relay(), lambda obs: obs[:1], spaces.Box(-1, 1, (1,)))
    env = tandemrl.FrameStack(tandemrl.TransformReward(env, lambda reward: jnp.stack([reward, reward]).sum()), 2)
    tandemrl.check_env(env)
    assert tandemrl.evaluate(lambda obs: name_the_cue(obs[:, -1]), env, episodes=3).mean == 4

    paid = tandemrl.TransformReward(Relay(), lambda reward: 0 * reward + 1)
    repeated = tandemrl.evaluate(name_the_cue, tandemrl.ActionRepeat(paid, 2), episodes=3)
    assert (repeated.mean, repeated.lengths[0]) == (2, 2)

    envs = tandemrl.make_vec(tandemrl.StickyActions(Recall(), 0.5), 400)
    envs.reset(seed=0)
    envs.step(torch.ones(800, dtype=torch.long))
    played = np.array([state.last_action for state in envs.env_states(range(400))])
    assert 0.4 < (played[:, 0] != played[:, 1]).mean() < 0.6


@pytest.mark.parametrize(
    ("field", "shape"), [("reward", ()), ("reward", (2,)), ("reward", (3, 1)), ("terminated", (2,)), ("obs", (2,))]
)
def test_a_wrong_shape_is_refused_before_anything_is_written(field, shape):
    class Wrong(Relay):
        def step(self, *args):
            return replace(super().step(*args), **{field: jnp.zeros(shape, bool)})

    tandemrl.register("Wrong-v0", Wrong)
    with pytest.raises(ValueError, match=r"has shape .* for each agent"):
        short("ppo", "Wrong-v0")
    assert not list(Path().iterdir())


def test_the_interfaces_for_one_agent_refuse_a_team():
    with pytest.raises(ValueError, match="several players"):
        tandemrl.make_cleanrl_vec(RELAY, 2)
