"""Recurrent PPO against torch's own cells, and on envs whose values only a memory can know."""

import io

import pytest
import torch
from probes import Recall, Wage
from torch import nn
from training import configured, finished, finished_on_torchs_numbers, learned, loop

import tandemrl
from tandemrl.agents import learning, ppo_rnn

CELLS = ["gru", "lstm"]
LEARNING = {"num_envs": 32, "learning_rate": 0.01, "total_timesteps": 5120, "update_epochs": 2}
slow = pytest.mark.slow


def one_episode_at_a_time(network, cell, observations):
    """The network's outputs for one episode, with torch's cell in place of its own."""
    reference = (nn.GRUCell if cell == "gru" else nn.LSTMCell)(network.size, network.size)
    for layer, suffix in ((network.cell.from_input, "ih"), (network.cell.from_memory, "hh")):
        setattr(reference, f"weight_{suffix}", layer.weight)
        setattr(reference, f"bias_{suffix}", layer.bias)
    state = None
    for obs in observations:
        features = network.embed(obs)
        state = reference(features, state)
        yield network.head(torch.cat([features, state if cell == "gru" else state[0]]))


@pytest.mark.parametrize("cell", CELLS)
@torch.no_grad()
def test_values_and_bootstraps_are_those_of_each_episode_played_alone(cell, device):
    module, config = configured("ppo_rnn", cell=cell, normalize_obs=False, num_steps=5)
    agent = module.build(config, tandemrl.make_vec(Wage(), config.num_envs, device=device))
    rollouts = [agent.collector.collect() for _ in range(3)]
    for rollout in rollouts:
        ended = rollout["truncated"]
        rollout["next_value"] = ppo_rnn.next_values(agent.policy, agent.critic, rollout)
        unrolled = agent.critic.unroll(rollout["obs"].flatten(0, 1), rollout["carry", "critic"][0], ended)
        torch.testing.assert_close(unrolled.view(rollout.shape), rollout["value"])

    played = torch.cat(rollouts)
    assert played["truncated"].sum() > 10
    for rows in played.unbind(1):
        ends = (rows["truncated"].nonzero().flatten() + 1).tolist()
        for start, end in zip([0, *ends], ends, strict=False):
            episode = rows[start:end]
            seen = [*episode["obs"], episode["next_obs"][-1]]
            expected = torch.cat(list(one_episode_at_a_time(agent.critic, cell, seen)))
            torch.testing.assert_close(episode["value"], expected[:-1])
            torch.testing.assert_close(episode["next_value"], expected[1:])


def test_a_minibatch_holds_whole_sequences_and_each_pass_every_env():
    from tensordict import TensorDict

    number = 10 * torch.arange(3).unsqueeze(1) + torch.arange(6)  # its tens are the step, and its ones the env
    rollout = TensorDict(obs={"x": number}, carry={"actor": number}, batch_size=[3, 6])
    batches = learning.shuffled_sequences(rollout, epochs=2, minibatches=3)
    envs = batches["carry", "actor"]
    assert envs.view(2, 6).sort().values.tolist() == [list(range(6))] * 2
    assert torch.equal(batches["obs", "x"].view(6, 3, 2), envs.unsqueeze(1) + 10 * torch.arange(3).unsqueeze(1))


@pytest.mark.parametrize(
    ("cell", "masked", "jit"),
    [
        ("gru", True, False),
        ("lstm", False, False),
        pytest.param("gru", False, True, marks=slow),
        pytest.param("lstm", True, True, marks=slow),
    ],
)
@pytest.mark.long_for("lstm")
def test_it_recalls_a_cue_and_keeps_to_a_mask(cell, masked, jit):
    env = Recall(length=3, masked=masked)
    policy = finished("ppo_rnn", env, cell=cell, jit=jit, **LEARNING).policy
    assert tandemrl.evaluate(policy, env, episodes=1000).mean == pytest.approx(5 / 6 if masked else 1, abs=0.025)


@slow
def test_ppo_without_memory_cannot():
    policy = finished("ppo", Recall(length=3), **LEARNING).policy
    assert tandemrl.evaluate(policy, Recall(length=3), episodes=1000).mean == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("cell", CELLS)
@slow
def test_the_critic_bootstraps_through_a_cut_off_with_its_memory(cell):
    options = LEARNING | {"cell": cell, "gamma": 0.5, "normalize_obs": False, "normalize_reward": False}
    state = finished("ppo_rnn", Wage(), **options | {"total_timesteps": 25_600}).state_dict()
    module, config = configured("ppo_rnn", **options)
    critic = module.build(config, tandemrl.make_vec(Wage(), config.num_envs, device="cpu")).critic
    critic.load_state_dict(state["critic"])
    for wage in (-1.0, 1.0):
        values = torch.cat(list(one_episode_at_a_time(critic, cell, torch.tensor([[wage], [0], [0], [0]]))))
        assert values.tolist() == pytest.approx([2 * wage] * 4, abs=0.05)


@pytest.mark.parametrize(("cell", "env_id"), [("gru", "CartPoleNoVel-v1"), ("lstm", "PendulumNoVel-v1")])
@slow
@pytest.mark.long_for("gru")
def test_fifty_lowered_updates_agree_with_fifty_eager_ones(device, cell, env_id):
    options = {"cell": cell, "total_timesteps": 160, "clip_vloss": True, "ent_coef": 0.01}
    eager, lowered = (
        finished_on_torchs_numbers("ppo_rnn", env_id, device, jit=jit, **options) for jit in (False, True)
    )
    torch.testing.assert_close(learned(lowered), learned(eager), rtol=1e-3, atol=1e-4)


def test_a_saved_state_continues_the_run_exactly_in_the_middle_of_episodes():
    saved = io.BytesIO()
    for whole in loop("ppo_rnn", Recall(length=5), total_timesteps=96, update_epochs=1):
        if whole.step == 32:
            torch.save(whole.state_dict(), saved)
    saved.seek(0)
    state = torch.load(saved, weights_only=True)
    again = finished("ppo_rnn", Recall(length=5), state=state, total_timesteps=96, update_epochs=1)
    torch.testing.assert_close(learned(again), learned(whole), rtol=0, atol=0)


def test_minibatches_that_would_cut_a_sequence_are_refused():
    with pytest.raises(ValueError, match="3 does not divide 4"):
        ppo_rnn.Config(num_envs=4, num_steps=6, num_minibatches=3)


def test_a_collector_starts_from_the_policys_own_carry():
    envs = tandemrl.make_vec("CartPoleNoVel-v1", 4, device="cpu")
    policy = ppo_rnn.build_policy(ppo_rnn.Config(), envs)
    found, given = (
        tandemrl.Collector(envs, policy, 8, seed=0, mode="stepwise", carry=carry).collect()
        for carry in (None, policy.initial_carry(4))
    )
    assert (found == given).all()


def test_slips_in_using_the_policy_by_hand_are_explained():
    envs = tandemrl.make_vec("CartPoleNoVel-v1", 4, device="cpu")
    policy = ppo_rnn.build_policy(ppo_rnn.Config(), envs)
    obs, _ = envs.reset(seed=0)
    with pytest.raises(TypeError, match="initial_carry"):
        policy(obs, carry=None)
    with pytest.raises(ValueError, match=r'Pass its \["action"\]'):
        envs.step(policy(obs, carry=policy.initial_carry(4)))
    with pytest.raises(RuntimeError, match="trained with wrappers or env_kwargs"):
        tandemrl.evaluate(policy, tandemrl.FrameStack(tandemrl.make("CartPoleNoVel-v1"), 3), episodes=2)
