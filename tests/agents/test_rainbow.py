"""Rainbow's targets and what it learns, against values that are known in closed form."""

import jax
import jax.numpy as jnp
import pytest
import torch
from gymnasium import spaces
from probes import TWO, Constant
from tensordict import TensorDict
from training import finished

import tandemrl
from tandemrl.agents import rainbow

PLAIN = {"noisy": False, "dueling": False, "double": False, "n_step": 1, "prioritized_replay_alpha": 0.0}


def network(config, probabilities):
    """One that gives these distributions, one for each action, whatever it observes."""
    q = rainbow.build_policy(config, tandemrl.make_vec("CartPole-v1", 1, device="cpu")).q
    q.head[-1].weight.data.zero_()
    q.head[-1].bias.data = torch.tensor(probabilities).clamp(min=1e-20).log().flatten()
    return q


@pytest.mark.parametrize(
    ("double", "expected"),
    [
        (False, [[0, 0.25, 0.75], [0, 0.5, 0.5], [0, 0, 1], [0, 1, 0]]),
        (True, [[0, 1, 0], [0, 0.5, 0.5], [0, 0, 1], [0, 1, 0]]),
    ],
)
def test_the_target_is_the_projected_distribution_of_the_chosen_action(double, expected):
    """The rows land between atoms, end between atoms, land past the last atom, and end on an atom."""
    config = rainbow.Config(**PLAIN | {"double": double}, n_atoms=3, v_min=0, v_max=2, widen=False)
    online, target = network(config, [[0, 0, 1.0], [1, 0, 0]]), network(config, [[1.0, 0, 0], [0, 0.5, 0.5]])
    batch = {"reward": torch.tensor([1, 1.5, 7, 1]), "discount": torch.tensor([0.5, 0, 0.5, 0])}
    m = rainbow.td_target(config, online, target, TensorDict(batch | {"next_obs": torch.zeros(4, 4)}, 4))
    torch.testing.assert_close(m, torch.tensor(expected))


class Coins(tandemrl.Env):
    """Two tosses, each of which pays 2 with a chance of a quarter."""

    observation_space = spaces.Box(0.0, 2.0, (1,))
    action_space = TWO

    def reset(self, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, key, state, action):
        reward = 2.0 * jax.random.bernoulli(key, 0.25)
        return tandemrl.Step(state=state + 1, obs=state + 1, reward=reward, terminated=state[0] == 1)


@pytest.mark.parametrize(
    "parts", [pytest.param(PLAIN, id="c51", marks=pytest.mark.long), pytest.param({"n_step": 1}, id="rainbow")]
)
@pytest.mark.slow
def test_it_learns_the_distribution_of_the_return(parts):
    """With γ = 1/2 the return is the first toss plus half of the second. β = 1 undoes the bias of the priorities."""
    options = {"gamma": 0.5, "n_atoms": 4, "v_min": 0.0, "v_max": 3.0, "widen": False, "prioritized_replay_beta": 1.0}
    options |= {"num_envs": 64, "train_frequency": 16, "batch_size": 256, "learning_rate": 0.01, "anneal_lr": True}
    options |= {"total_timesteps": 30_000, "learning_starts": 1000, "start_e": 1.0, "end_e": 1.0, "jit": True}
    q = finished("rainbow", Coins(), **options, **parts).policy.q
    learned = q.outputs(torch.tensor([[0.0], [1.0]]), noisy=False).softmax(-1)
    expected = torch.tensor([[9, 3, 3, 1], [12, 0, 4, 0]]) / 16
    torch.testing.assert_close(learned, expected[:, None].expand(2, 2, 4), atol=0.03, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"v_min": -0.1, "v_max": 0.1}, pytest.param({"distributional": False}, marks=pytest.mark.long)], ids=str
)
def test_the_value_is_right_from_too_narrow_a_range_and_without_atoms(options):
    options = options | {"gamma": 0.5, "learning_rate": 0.01, "target_network_frequency": 20, "anneal_lr": True}
    last = finished("rainbow", Constant(TWO, False), total_timesteps=800, learning_starts=32, jit=True, **options)
    assert last.metrics["losses/q_values"] == pytest.approx(2, abs=0.05)


def test_noisy_weights_have_the_variance_of_their_formula_and_the_policy_has_none():
    torch.manual_seed(0)
    layer, x = rainbow.NoisyLinear(4, 500, std=1.0), torch.tensor([[1.0, 2, 0, 0]])
    noise = torch.stack([layer.with_noise(x) - layer(x) for _ in range(2000)])
    square = (2 / torch.pi) ** 0.5  # the mean of f(ε)²
    assert noise.var().item() == pytest.approx(0.25 * square * (5 * square + 1), rel=0.05)
    q = rainbow.build_policy(rainbow.Config(), tandemrl.make_vec("CartPole-v1", 1, device="cpu")).q
    assert torch.equal(q(x), q(x)) and not torch.equal(q(x, noisy=True), q(x))
