import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

import tandemrl
from tandemrl._errors import InputError
from tandemrl.experiments.evaluation import evaluator as evaluation


class ShortOrLong(tandemrl.Env):
    """Each episode lasts 1 or 100 steps, by the toss of a coin, and pays 1 a step."""

    observation_space = gymnasium.spaces.Box(0, 100, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, key):
        left = jnp.where(jax.random.bernoulli(key), 1.0, 100.0)
        return left, left[None]

    def step(self, key, state, action):
        return tandemrl.Step(state - 1, (state - 1)[None], 1.0, state <= 1)


class Endless(tandemrl.Env):
    """Pays the action, and never ends. The last action is masked."""

    observation_space = gymnasium.spaces.Dict({"action_mask": gymnasium.spaces.MultiBinary(3)})
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, key):
        return jnp.zeros(()), {"action_mask": jnp.array([1, 1, 0])}

    def step(self, key, state, action):
        return tandemrl.Step(state, {"action_mask": jnp.array([1, 1, 0])}, action * 1.0, False)


def zeros(obs):
    return np.zeros(len(obs["action_mask"] if isinstance(obs, dict) else obs), int)


def test_every_slots_first_episode_counts_however_long(device):
    seen = []

    def policy(obs):
        seen.append(obs[:, 0].tolist())
        return zeros(obs)

    scores = tandemrl.evaluate(policy, ShortOrLong(), episodes=40, device=device)
    assert set(seen[0]) == {1, 100}
    assert scores.lengths.tolist() == scores.returns.tolist() == seen[0]
    assert scores.terminated.all()
    assert (scores.mean, scores.std) == (np.mean(seen[0]), np.std(seen[0]))


def test_short_episodes_are_not_favoured_with_several_to_a_slot(monkeypatch):
    monkeypatch.setattr(evaluation, "_MAX_ENVS", 400)
    scores = tandemrl.evaluate(zeros, ShortOrLong(), episodes=1001)
    assert len(scores.returns) == 1001
    assert set(scores.lengths) == {1, 100}
    assert scores.mean == pytest.approx(50.5, abs=5)


def test_an_endless_env_is_cut_off(monkeypatch):
    scores = tandemrl.evaluate(zeros, Endless(), episodes=3, max_steps=7)
    assert scores.lengths.tolist() == [7, 7, 7]
    assert not scores.terminated.any()
    monkeypatch.setattr(evaluation, "_FALLBACK_STEP_LIMIT", 20)
    with pytest.warns(UserWarning, match="3 episodes were cut off at 20 steps"):
        assert tandemrl.evaluate(zeros, Endless(), episodes=3).lengths.tolist() == [20, 20, 20]


def test_epsilon_explores_independently_among_the_allowed_actions():
    scores = tandemrl.evaluate(zeros, Endless(), episodes=50, max_steps=100, epsilon=0.4)
    assert scores.mean == pytest.approx(100 * 0.4 * 0.5, abs=2)
    assert scores.std == pytest.approx((100 * 0.2 * 0.8) ** 0.5, abs=1.5)


def test_the_seed_decides_the_scores_and_the_callers_state_is_kept():
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.frozen = nn.Linear(3, 1), nn.Dropout().eval()

        def forward(self, obs):
            assert not self.training and not torch.is_grad_enabled()
            return {"action": self.layer(obs) + torch.randn(len(obs), 1)}

    policy = Noisy()
    generator = torch.get_rng_state()
    first, again, other = (tandemrl.evaluate(policy, "Pendulum-v1", episodes=4, seed=seed) for seed in (1, 1, 2))
    assert first.returns.tolist() == again.returns.tolist() != other.returns.tolist()
    assert first.lengths.tolist() == [200] * 4
    assert policy.training and policy.layer.training and not policy.frozen.training
    assert torch.equal(generator, torch.get_rng_state())


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        (lambda obs: zeros(obs) + 7, {}, r"action 7 is not in the action space Discrete\(2\)"),
        (lambda obs: zeros(obs) + 0.5, {}, "action 0.5"),
        (lambda obs: obs, {}, r"shape \(100, 1\)"),
        ("runs/first", {}, r"pass tandemrl.load\('runs/first'\)"),
        (zeros, {"episodes": 0}, "episodes"),
        (zeros, {"epsilon": 2}, "epsilon"),
        (zeros, {"max_steps": 0}, "max_steps"),
    ],
)
def test_bad_input_is_named(policy, options, message):
    with pytest.raises(InputError, match=message):
        tandemrl.evaluate(policy, ShortOrLong(), **options)


class Countdown(tandemrl.Env):
    """Lasts from 1 to 300 steps, shows how many are left, and pays the action."""

    observation_space = gymnasium.spaces.Box(0, 300, (1,))
    action_space = gymnasium.spaces.Box(0, 1000, (1,))

    def reset(self, key):
        left = jax.random.randint(key, (1,), 1, 301)
        return left, left

    def step(self, key, state, action):
        return tandemrl.Step(state - 1, state - 1, action[0], state[0] <= 1, info={"pair": (state, state)})


@pytest.fixture
def fused_rollouts(monkeypatch):
    """Evaluations fuse after 10 steps. The list gains an item for each fused rollout."""
    calls, real = [], evaluation.FusedRollouts.run
    monkeypatch.setattr(evaluation, "_STEPS_BEFORE_FUSING", 10)
    monkeypatch.setattr(evaluation.FusedRollouts, "run", lambda *args: calls.append(1) or real(*args))
    return calls


def test_a_long_evaluation_is_fused_and_scores_the_same_episodes(fused_rollouts, monkeypatch, device):
    monkeypatch.setattr(evaluation, "_MAX_ENVS", 8)
    evaluator = evaluation.Evaluator(Countdown(), 30, torch.device(device))
    evaluator.compile()
    stepwise = evaluator.run(lambda obs: obs, 0)
    assert not fused_rollouts
    fused = evaluator.run(nn.ReLU(), 0)
    assert fused_rollouts
    assert fused.lengths.tolist() == stepwise.lengths.tolist()
    assert fused.returns.tolist() == (fused.lengths * (fused.lengths + 1) / 2).tolist()
    assert fused.terminated.all()


def test_fused_exploration_is_uniform_and_repeats(fused_rollouts):
    silent = nn.Threshold(1000, 0)
    evaluator = evaluation.Evaluator(Countdown(), 100, torch.device("cpu"))
    generator = torch.get_rng_state()
    first, again = (evaluator.run(silent, 0, epsilon=0.4) for _ in range(2))
    assert fused_rollouts
    assert first.returns.tolist() == again.returns.tolist()
    assert first.returns.sum() / first.lengths.sum() == pytest.approx(0.4 * 500, abs=10)
    assert torch.equal(generator, torch.get_rng_state())


def test_random_play_obeys_the_mask_when_fused(fused_rollouts):
    scores = evaluation.Evaluator(Endless(), 50, torch.device("cpu"), 100).play_randomly(0)
    assert fused_rollouts
    assert scores.mean == pytest.approx(50, abs=3)


def test_a_short_evaluation_is_not_fused(fused_rollouts):
    assert tandemrl.evaluate(nn.ReLU(), Countdown(), max_steps=19).lengths.max() == 19
    assert not fused_rollouts


@pytest.mark.filterwarnings("error")
def test_a_policy_with_side_effects_is_called_at_every_step(fused_rollouts, capsys):
    class Chatty(nn.Module):
        def forward(self, obs):
            print("step")
            return obs

    def listed(obs):
        print("step")
        return {"action": obs.tolist(), "reward": "any extra", "carry": None}

    hooked = nn.ReLU()
    hooked.register_forward_hook(lambda *_: print("step"))
    for policy in (nn.Sequential(Chatty()), listed, hooked):
        scores = tandemrl.evaluate(policy, Countdown(), episodes=4, device="cpu")
        assert capsys.readouterr().out.count("step") == scores.lengths.max() > 10


def test_a_runs_evaluator_also_fuses_a_module_of_the_users(fused_rollouts):
    class Mine(nn.Module):
        def forward(self, obs):
            return obs.abs()

    scores = evaluation.Evaluator(Countdown(), 4, torch.device("cpu")).run(Mine(), 0)
    assert fused_rollouts
    assert scores.returns.tolist() == (scores.lengths * (scores.lengths + 1) / 2).tolist()


@pytest.mark.filterwarnings("error")
def test_a_network_that_cannot_be_lowered_carries_on_stepwise(fused_rollouts, monkeypatch):
    def refuse(*_):
        raise tandemrl.LoweringError("no rule")

    monkeypatch.setattr(evaluation.FusedRollouts, "prepare", refuse)
    scores = tandemrl.evaluate(nn.ReLU(), Countdown(), episodes=4)
    assert scores.returns.tolist() == (scores.lengths * (scores.lengths + 1) / 2).tolist()


def test_the_envs_own_action_space_is_not_seeded():
    env = tandemrl.make("CartPole-v1")
    before = env.action_space.np_random.bit_generator.state
    tandemrl.evaluate(zeros, env, episodes=2)
    assert env.action_space.np_random.bit_generator.state == before
