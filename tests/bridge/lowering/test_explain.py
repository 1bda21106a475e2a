"""Seeing inside: the switch, `explain`, and the advice in warnings and errors."""

import warnings

import pytest
import torch
from torch import nn

from tandemrl import Collector, LoweringError, jit, make_vec
from tandemrl.bridge.lowering.running import runner as loop

ONE = torch.ones(2)


def test_the_switch_runs_functions_and_collectors_in_plain_torch(monkeypatch):
    monkeypatch.setenv("TANDEMRL_JIT", "0")
    total, weight, seen = torch.zeros(()), nn.Parameter(torch.ones(())), []

    @jit
    def add(x):
        seen.append(x.item())
        return total.add_(x), weight * x

    assert not add(torch.tensor(1.0))[1].requires_grad
    assert add.scan(torch.tensor([2.0, 3.0]))[0].tolist() == [3, 6]
    assert seen == [1, 2, 3] and "TANDEMRL_JIT=0" in add.explain()
    collector = Collector(make_vec("CartPole-v1", 1), lambda obs: torch.tensor([len(obs.tolist())]), 2, mode="fused")
    assert collector.mode == "stepwise" and collector.collect()["action"].flatten().tolist() == [1, 1]


def test_explain_names_the_state_the_inputs_the_ops_and_the_last_cause():
    layer, target, gain = nn.Linear(2, 3), torch.zeros(3), 1.0
    optimizer = torch.optim.Adam(layer.parameters())

    @jit
    def update(x):
        optimizer.zero_grad()
        (gain * layer(x).tanh() - target).square().sum().backward()
        optimizer.step()

    assert "not compiled" in update.explain()
    update(ONE)
    gain = 2.0
    update(ONE)
    text = update.explain()
    reads, _, updates = text.partition("State that it updates")
    assert "recorded 2 times, last because of `gain`" in text and "Inputs (1):\n  float32[2]" in text
    assert "target: float32[3]" in reads and "layer.weight: float32[3, 2]" in updates
    assert "Adam's exp_avg for layer.bias" in updates and "tanh 1" in text


def test_a_long_loop_is_named_before_it_is_compiled(monkeypatch):
    def project(index, mass):
        result = torch.zeros_like(mass)
        for row in range(len(mass)):
            result[row].index_add_(0, index[row], mass[row])
            result[row].index_add_(0, index[row], mass[row])
        return result

    monkeypatch.setattr(loop, "compile_for", lambda *args, **kwargs: pytest.fail("compiled before the warning"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(RuntimeWarning, match=r"slow to compile.*test_explain.py:\d+ \(`for row in.* 128 turns"):
            jit(project)(torch.zeros(128, 5, dtype=torch.int64), torch.ones(128, 5))


def test_the_advice_for_a_branch_on_a_step_counter_works():
    global_step = 0
    fast = jit(lambda x: -x if global_step % 2 else x + 0)
    with pytest.warns(RuntimeWarning, match="`global_step`.*pass the decision as a bool") as caught:
        for global_step in range(7):
            assert fast(ONE)[0] == (-1) ** global_step
    assert caught[0].filename == __file__
    advised = jit(lambda x, odd: -x if odd else x + 0)
    assert [advised(ONE, step % 2 == 1)[0] for step in range(20)] == [1, -1] * 10
    assert "recorded 2 times" in advised.explain()


def test_any_failure_while_recording_is_a_lowering_error_that_changes_nothing():
    total = torch.zeros(2)

    def function(x):
        total.add_(x)
        return {}["missing"]

    with pytest.raises(LoweringError, match=r"KeyError at .*test_explain.py:\d+.*TANDEMRL_JIT=0") as caught:
        jit(function)(ONE)
    assert isinstance(caught.value.__cause__, KeyError) and not total.any()


def test_a_grad_scaler_is_refused_and_still_works_eagerly():
    weight, scaler = nn.Parameter(torch.ones(())), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([weight], 0.25)

    def update():
        scaler.scale(2 * weight).backward()
        scaler.step(optimizer)
        scaler.update()

    with pytest.raises(LoweringError, match=r"GradScaler.*Leave it out"):
        jit(update)()
    update()
    assert weight.item() == 0.5


def test_it_warns_of_float64():
    with pytest.warns(RuntimeWarning, match=r"converts to float64 at .*test_explain.py"):
        jit(lambda x: x.double().var())(torch.arange(4.0))
