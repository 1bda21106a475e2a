"""What holds for every agent's loop: its schedules, its saved state, and `jit`."""

import io

import pytest
import torch
from probes import Counter
from training import REPLAY_AGENTS, actions_for, finished, finished_on_torchs_numbers, learned, loop

from tandemrl.agents import learning
from tandemrl.bridge.interop import devices
from tandemrl.bridge.lowering.capture import repeats
from tandemrl.bridge.lowering.capture.random_ops import Turns
from tandemrl.bridge.nested import ring

ENVS = dict.fromkeys(REPLAY_AGENTS, "Pendulum-v1") | {"dqn": "CartPole-v1", "rainbow": "CartPole-v1"}


def draw_as_eager_torch_does(monkeypatch):
    """A compiled round on a GPU draws its slots in another way, and the updates' noise for all rows at once."""

    def slots(reader, count, size):
        return 7919 * torch.arange(count.rows * size, device=reader.device) % reader._held

    monkeypatch.setattr(ring.Reader, "draw", slots)
    monkeypatch.setattr(ring._OverlayReader, "draw", slots)
    monkeypatch.setattr(
        repeats, "Turns", lambda number, cut, at_once, rows: Turns(number, cut, at_once and not rows, rows)
    )


@pytest.mark.parametrize(
    ("agent", "options"),
    [
        ("dqn", {"target_network_frequency": 7, "layer_norm": True}),
        ("dqn", {"double": True, "dueling": True, "loss": "huber", "optimizer": "rmsprop", "max_grad_norm": 0.5}),
        ("ddpg", {"policy_frequency": 2}),
        ("td3", {"policy_frequency": 2}),
        ("sac", {"policy_frequency": 2, "target_network_frequency": 3}),
    ],
    ids=str,
)
@pytest.mark.slow
@pytest.mark.long_for("ddpg")
def test_fifty_lowered_updates_agree_with_fifty_eager_ones(monkeypatch, device, agent, options):
    if devices.is_asynchronous(torch.device(device)):
        draw_as_eager_torch_does(monkeypatch)
    options = options | {"total_timesteps": 100, "learning_starts": 50, "num_envs": 5, "num_steps": 5}
    eager, lowered = (
        finished_on_torchs_numbers(agent, ENVS[agent], device, jit=jit, **options) for jit in (False, True)
    )
    assert eager.updates == lowered.updates == 50
    torch.testing.assert_close(learned(lowered), learned(eager), rtol=1e-3, atol=1e-4)
    assert lowered.metrics == pytest.approx(eager.metrics, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize(
    ("agent", "options", "steps", "target_moves"),
    [
        ("dqn", {"train_frequency": 4, "target_network_frequency": 24}, {"optimizer": 50}, 9),
        ("ddpg", {"train_frequency": 4, "policy_frequency": 2}, {"critic_optimizer": 50, "actor_optimizer": 25}, 50),
        ("td3", {"train_frequency": 4, "policy_frequency": 2}, {"critic_optimizer": 50, "actor_optimizer": 25}, 50),
        ("sac", {"train_frequency": 4, "target_network_frequency": 5}, {"actor_optimizer": 50}, 10),
    ],
)
@pytest.mark.parametrize("num_envs", [1, 7, 64])
@pytest.mark.slow
def test_the_env_count_changes_no_schedule(monkeypatch, num_envs, agent, options, steps, target_moves):
    moves, follow = [], learning.Target.follow
    monkeypatch.setattr(learning.Target, "follow", lambda self, tau: moves.append(tau > 0) or follow(self, tau))
    env = Counter(action_space=actions_for(agent))
    last = finished(agent, env, total_timesteps=240, learning_starts=40, num_envs=num_envs, num_steps=2, **options)
    assert last.updates == 50
    assert {name: int(learned(last)[name][0]["step"]) for name in steps} == steps
    assert sum(moves) == target_moves


@pytest.mark.parametrize("agent", REPLAY_AGENTS)
@pytest.mark.slow
@pytest.mark.long_for("ddpg", "td3", "fast_td3", "rainbow", "sac")
def test_a_saved_state_continues_a_compiled_run_exactly(agent):
    options = {"total_timesteps": 192, "learning_starts": 40, "anneal_lr": True, "n_step": 2, "jit": True}
    saved = io.BytesIO()
    for whole in loop(agent, ENVS[agent], **options):
        if whole.step == 96:
            torch.save(whole.state_dict(), saved)
    saved.seek(0)
    again = finished(agent, ENVS[agent], state=torch.load(saved, weights_only=True), **options)
    assert (again.step, again.updates) == (whole.step, whole.updates)
    torch.testing.assert_close(learned(again), learned(whole), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("agent", "options"),
    [
        ("dqn", {"start_e": 0.5, "end_e": 0.5}),
        ("ddpg", {}),
        ("td3", {}),
        ("sac", {}),
        ("fast_td3", {}),
        ("rainbow", {"start_e": 1.0, "end_e": 1.0}),
    ],
    ids=REPLAY_AGENTS,
)
def test_exploration_is_independent_across_envs_and_steps(agent, options):
    env = Counter(1, action_space=actions_for(agent))  # one observation, so the noise is all that varies
    last = finished(agent, env, total_timesteps=1, learning_starts=0, num_envs=100, num_steps=100, **options)
    actions = last.state_dict()["replay"]["transitions"]["action"].float().view(100, 100)
    z = (actions - actions.mean()) / actions.std()
    assert abs((z[1:] * z[:-1]).mean()) < 0.05 and abs((z[:, 1:] * z[:, :-1]).mean()) < 0.05
    assert last.metrics["charts/episodes"] == 10_000


def test_ornstein_uhlenbeck_noise_has_its_correlation():
    options = {"noise": "ou", "ou_theta": 0.25, "total_timesteps": 1, "num_envs": 100, "num_steps": 200}
    last = finished("ddpg", Counter(1000, action_space=actions_for("ddpg")), **options)
    noise = last.state_dict()["replay"]["transitions"]["action"].view(200, 100)[20:]
    assert float((noise[1:] * noise[:-1]).mean() / noise.var()) == pytest.approx(0.75, abs=0.03)
    assert float(noise.std()) == pytest.approx(0.1 / (1 - 0.75**2) ** 0.5, rel=0.05)
