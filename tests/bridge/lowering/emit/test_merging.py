"""Programs whose kernels are merged, as a GPU's are, compute what eager torch and plain JAX do."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from torch import nn

import tandemrl
from tandemrl.agents.sums import discounted_sums
from tandemrl.bridge.lowering.emit.merging import limits
from tandemrl.bridge.lowering.emit.merging.steps import merged, step_for


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def gpu(request, as_on_a_gpu):
    return request.param


class Twins:
    """Two critics with targets, an actor and a temperature. The critics learn twice for each step of the actor."""

    def __init__(self, device, optimizer, clip):
        def network(inputs, outputs):
            layers = nn.Linear(inputs, 12), nn.LayerNorm(12), nn.Tanh(), nn.Linear(12, 12), nn.ReLU()
            return nn.Sequential(*layers, nn.Linear(12, outputs)).to(device)

        torch.manual_seed(0)
        self.actor, self.critics = network(3, 2), nn.ModuleList([network(5, 1), network(5, 1)])
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = torch.zeros((), device=device, requires_grad=True)
        first, second = ({"params": critic.parameters()} for critic in self.critics)
        self.critic_optimizer = optimizer([first, second | {"lr": 0.02}], lr=0.01)
        self.actor_optimizer = optimizer([*self.actor.parameters(), self.log_alpha], lr=0.005)
        self.clip = clip
        for weight in list(self.actor.parameters())[::2]:  # so that the weights' counts of steps differ
            weight.grad = torch.ones_like(weight)
        self.actor_optimizer.step()

    def update(self, obs, action, reward):
        for sign in (1, -1):
            inputs = torch.cat([sign * obs, action], 1)
            y = reward + 0.9 * torch.minimum(*(target(inputs) for target in self.targets))
            losses = [(critic(inputs) - y).square().mean() for critic in self.critics]
            self.critic_optimizer.zero_grad()
            sum(losses).backward()
            norm = nn.utils.clip_grad_norm_(self.critics.parameters(), self.clip)
            self.critic_optimizer.step()
        own = self.actor(obs).tanh()
        value = torch.minimum(*(critic(torch.cat([obs, own], 1)) for critic in self.critics))
        self.actor_optimizer.zero_grad()
        (self.log_alpha.exp() * own.square().mean() - value.mean()).backward()
        self.actor_optimizer.step()
        for target, weight in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
            target.data.copy_(0.1 * weight.data + 0.9 * target.data)
        return {"losses": torch.stack(losses).detach(), "norm": norm, "best": own.argmax(1), "low": value[:, 0] < 0}

    def state(self):
        weights = [*self.actor.parameters(), *self.critics.parameters(), self.log_alpha]
        states = [optimizer.state_dict()["state"] for optimizer in (self.critic_optimizer, self.actor_optimizer)]
        return weights, [weight.grad for weight in weights], self.targets.state_dict(), states


@pytest.mark.parametrize(
    ("optimizer", "clip", "scanned"),
    [
        (torch.optim.Adam, 0.5, True),
        pytest.param(torch.optim.AdamW, 100, False, marks=pytest.mark.slow),
        pytest.param(torch.optim.RMSprop, 0.5, True, marks=pytest.mark.slow),
    ],
)
def test_twin_critics_and_their_optimizers_end_where_eager_torchs_do(gpu, optimizer, clip, scanned):
    eager, compiled = Twins(gpu, optimizer, clip), Twins(gpu, optimizer, clip)
    batches = [torch.randn(4, 16, width, device=gpu) for width in (3, 2, 1)]
    update = tandemrl.jit(compiled.update)
    rows = list(zip(*batches, strict=True))
    found = update.scan(*batches) if scanned else torch.utils.data.default_collate([update(*row) for row in rows])
    expected = torch.utils.data.default_collate([eager.update(*row) for row in rows])
    torch.testing.assert_close((found, compiled.state()), (expected, eager.state()), rtol=2e-3, atol=2e-4)


def test_a_norm_of_norms_is_of_the_tensors_as_they_were(gpu):
    def norms(x, y):
        x, y = x.clone(), y.clone()
        usual = torch.linalg.vector_norm(torch.stack([x.norm(), y.norm()]))
        other_order = torch.linalg.vector_norm(torch.stack([x.norm(1), y.norm()]))
        earlier, changed = torch.stack([x.norm(), y.norm()]), torch.stack([x.norm(), y.norm()])
        changed[0] = 7
        results = [usual, other_order, changed.norm(), earlier[1:].norm(), earlier.norm(float("inf"))]
        x[0] = 100
        return torch.stack([*results, earlier.norm()])

    x, y = torch.randn(20, 3, device=gpu), torch.randn(11, device=gpu)
    torch.testing.assert_close(tandemrl.jit(norms)(x, y), norms(x, y))


def test_short_axes_keep_torchs_ties_and_nan(gpu):
    def reductions(x):
        return x.argmax(1), x.argmin(1), x.amax(1), x.amin(1), x.sum(1), (x > 0).any(1), (x > 0).all(1), x[:2].argmax()

    values = torch.tensor([0.0, 1.0, torch.inf, -torch.inf, torch.nan], device=gpu)
    x = torch.cartesian_prod(values, values, values)
    torch.testing.assert_close(tandemrl.jit(reductions)(x), reductions(x), equal_nan=True)


@pytest.mark.parametrize("steps", [1, 2, 7, 64])
def test_discounted_sums_by_doubling_are_those_of_the_recursion(gpu, steps):
    terms, factors = torch.randn(steps, 5, device=gpu), 0.9 * (torch.rand(steps, 5, device=gpu) < 0.8)
    later, expected = 0, []
    for term, factor in zip(terms.flip(0), factors.flip(0), strict=True):
        expected.insert(0, later := term + factor * later)
    torch.testing.assert_close(discounted_sums(terms, factors), torch.stack(expected))


def test_what_a_step_prints_is_not_lost(capsys):
    def function(state, row):
        jax.debug.print("row {}", row[0], ordered=True)
        return state, []

    rows = [jnp.arange(2)]
    jax.block_until_ready(lax.scan(step_for(1, function, [], rows, 2), [], rows))
    jax.effects_barrier()
    assert capsys.readouterr().out == "row 0\nrow 1\n"


SHAPES = [(), (1,), (3,), (9,), (9, 9), (9, 9), (3, 9), (9, 3), (2, 9, 9), (0, 3)]
OPS = [
    lambda x, y: jnp.tanh(x) * 0.5 + x,
    lambda x, y: x * jnp.cos(y.sum()),
    lambda x, y: x - y if x.shape == y.shape else x.T,
    lambda x, y: jnp.tanh(x @ y) if x.ndim and y.ndim == 2 and x.shape[-1] == len(y) else x,
    lambda x, y: jnp.tanh(x.T @ y) if x.ndim == y.ndim == 2 and len(x) == len(y) else y,
    lambda x, y: jnp.tanh(x @ y.T) if x.ndim == y.ndim == 2 and x.shape[1] == y.shape[1] else y,
    lambda x, y: x - x.mean(0) if x.size > 1 else x,
    lambda x, y: x.max(-1) if x.size > 1 else jnp.zeros_like(x),
    lambda x, y: x.sum(1) if x.ndim > 1 else jnp.where(x > 0, x, y.sum()),
    lambda x, y: x.reshape(-1)[1:4],
]
INDEX = st.integers(0, 99)


@settings(max_examples=15)
@given(
    shapes=st.lists(st.sampled_from(SHAPES), min_size=3, max_size=7),
    program=st.lists(st.tuples(st.sampled_from(OPS), INDEX, st.booleans()), min_size=1, max_size=6),
    members=st.sampled_from([1, 1, limits.BUNDLED // 10, limits.JOINED // 10]),
)
def test_random_steps_give_what_they_give_unmerged(shapes, program, members):
    """Each op is applied to every array, as an optimizer's are, beside that array's neighbour or one for all."""
    generator = np.random.default_rng(0)
    state = [generator.normal(size=shape).astype(np.float32) for shape in shapes]
    rows = [generator.normal(size=(3, 9, 9)).astype(np.float32)]

    def function(state, row):
        arrays, results = [*state, *row], []
        for op, other, shared in program:
            new = [op(x, arrays[(other + place * (not shared)) % len(arrays)]) for place, x in enumerate(arrays)]
            results.append(new[other % len(new)])
            arrays = [after if after.shape == x.shape else x for x, after in zip(arrays, new, strict=True)]
        return arrays[:-1], [*results, arrays[0] > 1e3, arrays[-1].shape[0] + jnp.int8(1)]

    @jax.jit
    def both(state, rows):
        step = step_for(members, function, state, rows, 3)
        first = [rows[0][0]]
        found = step.unpack(*lax.scan(step, step.pack(state), rows)), merged(members, lambda: function(state, first)[0])
        return found, (lax.scan(function, state, rows), function(state, first)[0])

    for found, expected in zip(*map(jax.tree.leaves, both(state, rows)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3, strict=True)
