"""The first-call check catches planted faults, and passes what rounding explains."""

import dataclasses
import itertools
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax.experimental import io_callback
from probes import Payer
from torch import nn

import tandemrl
from tandemrl import Collector, LoweringError, Step, jit, make_vec
from tandemrl.bridge.interop import programs, trees
from tandemrl.bridge.lowering.capture import intercept, optimizers
from tandemrl.bridge.lowering.checking import verify
from tandemrl.bridge.lowering.emit.rules import RULES

DIFFERS = "differs between torch and JAX"


@pytest.fixture(autouse=True)
def no_kept_programs(monkeypatch):
    monkeypatch.setattr(programs, "_kept", None)


@pytest.fixture
def other_roundings(monkeypatch):
    """A list that grows whenever a value misses the plain tolerance."""
    made, real = [], verify.OtherRounding.__enter__
    monkeypatch.setattr(verify.OtherRounding, "__enter__", lambda mode: made.append(mode) or real(mode))
    return made


class Regression:
    """An update that returns nothing, so that a fault can show only in the state."""

    def __init__(self, optimizer=torch.optim.Adam):
        torch.manual_seed(0)
        self.network = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 3))
        self.optimizer = optimizer(self.network.parameters(), 2.5e-4)
        self.batch = torch.randn(64, 4), torch.randint(3, (64,))

    def update(self, x, action):
        self.optimizer.zero_grad()
        ((self.network(x) * F.one_hot(action, 3)).sum(1) - torch.rand(64)).square().mean().backward()
        self.optimizer.step()

    def assert_refused(self, message=DIFFERS):
        weights, stream = [p.clone() for p in self.network.parameters()], torch.get_rng_state()
        with pytest.raises(LoweringError, match=message):
            jit(self.update)(*self.batch)
        assert all(map(torch.equal, weights, self.network.parameters())) and torch.equal(stream, torch.get_rng_state())
        assert not self.optimizer.state and all(p.grad is None for p in self.network.parameters())


def test_a_rule_that_is_off_by_half_a_percent(monkeypatch):
    monkeypatch.setitem(RULES, "tanh", lambda out, x: 1.005 * jnp.tanh(x))
    Regression().assert_refused()


def test_a_rule_that_is_wrong_in_one_element_of_thousands(monkeypatch):
    monkeypatch.setitem(RULES, "tanh", lambda out, x: jnp.tanh(x).at[7].add(0.01))
    with pytest.raises(LoweringError, match=f"a result {DIFFERS}.* 1 of 5000 values"):
        jit(torch.tanh)(torch.randn(5000))


def test_an_interceptor_that_computes_something_else(monkeypatch):
    monkeypatch.setattr(intercept, "_one_hot", lambda x, n: (x[:, None] != torch.arange(n)).long())
    Regression().assert_refused()


@pytest.mark.parametrize("method", ["__call__", "scan"])
def test_an_interceptor_that_loses_a_write(monkeypatch, method):
    memory = torch.zeros(3, 2)
    monkeypatch.setattr(intercept._Interceptor, "_select", lambda self, x, *where: x.select(*where).clone())
    with pytest.raises(LoweringError, match=f"`memory` {DIFFERS}"):
        getattr(jit(lambda x: memory.select(0, 1).copy_(x.sum())), method)(torch.ones(2))
    assert not memory.any()


@pytest.mark.parametrize(("method", "message"), [("__call__", DIFFERS), ("scan", "Cannot take a row")])
def test_an_argument_that_is_rebuilt_wrongly(monkeypatch, method, message):
    @dataclasses.dataclass
    class Batch:
        obs: torch.Tensor

        def __post_init__(self):
            self.obs = self.obs / 255

    def by_constructor(spec, leaves, lead):
        built = real(spec, leaves, lead)
        return Batch(built.obs) if isinstance(built, Batch) else built

    real = trees._build
    monkeypatch.setattr(trees, "_build", by_constructor)
    with pytest.raises(LoweringError, match=message):
        getattr(jit(lambda batch: batch.obs + 0), method)(Batch(torch.full((2,), 255.0)))


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.RMSprop])
@pytest.mark.parametrize("factor", [-1, 1.02])
def test_an_optimizer_whose_step_is_negated_or_a_little_long(monkeypatch, optimizer, factor):
    def tensors(hyperparameters):
        numbers = real(hyperparameters)
        return numbers | {"lr": factor * numbers["lr"]}

    real = optimizers.Hyperparameters.tensors
    monkeypatch.setattr(optimizers.Hyperparameters, "tensors", tensors)
    Regression(optimizer).assert_refused(rf"`self\.network\.\d\.\w+` {DIFFERS}")


def test_an_optimizer_whose_state_is_not_handed_over(monkeypatch):
    monkeypatch.setattr(optimizers.StepsTaken, "store", lambda steps: None)
    Regression().assert_refused("Adam's step for .* in only one of torch and JAX")


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("where", ["extra", "carry", "state"])
@pytest.mark.slow
def test_a_wrong_rule_anywhere_in_a_fused_policy(monkeypatch, where, steps):
    state = torch.zeros(2, 4)

    def policy(obs, carry):
        values = {name: (obs + torch.rand(4)).tanh() if name == where else obs for name in ("extra", "carry", "state")}
        state.add_(values.pop("state"))
        return {"action": obs[:, 0] > 0, **values}

    monkeypatch.setitem(RULES, "tanh", lambda out, x: 1.005 * jnp.tanh(x))
    collector = Collector(make_vec("CartPole-v1", 2), policy, steps, mode="fused", carry=torch.zeros(2, 4))
    with pytest.raises(LoweringError, match=DIFFERS):
        collector.collect()
    assert not state.any()


def test_what_only_plain_torch_refuses_is_reported():
    def function(x):
        return x.view(-1)

    with pytest.raises(LoweringError, match=r"in plain torch, it raised RuntimeError at .*test_verify.py:\d+"):
        jit(function)(torch.ones(3, 2).T)


@pytest.mark.parametrize("seed", range(3))
def test_adams_first_step_on_gradients_that_are_only_rounding_error(other_roundings, seed):
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(8, 200), nn.BatchNorm1d(200), nn.ReLU(), nn.Linear(200, 1))  # the bias cancels
    optimizer = torch.optim.Adam(network.parameters(), 0.01, eps=1e-12)

    def update(x):
        network(x).square().mean().backward()
        optimizer.step()

    jit(update)(torch.randn(64, 8))
    assert other_roundings and network[1].num_batches_tracked == 1


def test_ties_that_rounding_breaks(other_roundings):
    torch.manual_seed(0)
    orders = torch.stack([torch.randperm(300) for _ in range(6)])

    def function(x):
        sums = x[:, orders].sum(-1)  # equal, but for their rounding
        best = sums.argmax(1)
        return best, torch.arange(6.0)[best].mean(), (sums[:, 0] - sums[:, 1]).clamp(min=0).sign(), x.sign().topk(3)

    assert jit(function)(torch.randn(200, 300))[0].shape == (200,)
    assert other_roundings


def test_chaos_that_amplifies_rounding(other_roundings):
    def function(x):
        for _ in range(40):
            x = (4 * x).sin() * 2
        return x

    torch.manual_seed(0)
    assert jit(function)(torch.rand(500)).abs().max() <= 2
    assert other_roundings


def test_a_squashed_gaussian_at_the_edge_of_tanh():
    x = torch.linspace(0, 12, 2000)
    torch.testing.assert_close(
        jit(lambda x: (1 - x.tanh() ** 2 + 1e-6).log())(x)[:100], -2 * x[:100].cosh().log(), atol=1e-4, rtol=0
    )


def test_a_fault_is_caught_beside_values_that_rounding_does_explain(monkeypatch):
    monkeypatch.setitem(RULES, "tanh", lambda out, x: 1.005 * jnp.tanh(x))
    with pytest.raises(LoweringError, match=DIFFERS):
        jit(lambda x: torch.cat([(x.sum(1) - x.flip(1).sum(1)).sign(), x[:, 0].tanh()]))(torch.randn(50, 300))


class _Unsteady(Payer):
    """No two of its steps give the same bits, as no two programs do for a physics engine."""

    def __init__(self):
        super().__init__(width=3)
        self.steps = itertools.count()

    def step(self, key, state, action):
        error = io_callback(lambda: np.float32(next(self.steps) % 7 / 100), jax.ShapeDtypeStruct((), "float32"))
        return Step(state, error + jnp.zeros(3), action[0] + error, False)


@pytest.mark.parametrize("wrong", [None, "tanh", "cumsum"])
def test_beside_an_env_that_rounds_as_it_likes_only_a_wrong_lowering_is_refused(wrong, monkeypatch):
    """The env's first observations are 0, where the wrong rules are right. One is in the policy, and one after it."""
    collector = tandemrl.Collector(tandemrl.make_vec(_Unsteady(), 2, device="cpu"), lambda obs: obs[:, :1].tanh(), 4)

    @tandemrl.jit
    def play():
        rollout = collector.collect()
        return rollout["action"], rollout["reward"].cumsum(0)

    if wrong:
        monkeypatch.setitem(RULES, wrong, lambda *args, real=RULES[wrong], **more: 1.01 * real(*args, **more))
    with pytest.raises(tandemrl.LoweringError, match="differs between torch and JAX") if wrong else nullcontext():
        assert play()[1].max() > 0
