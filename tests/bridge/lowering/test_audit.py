"""The audit catches what no guard can, and otherwise leaves no trace."""

import random
import threading

import numpy as np
import pytest
import torch
from torch import nn

from tandemrl import Collector, LoweringError, jit, make_vec
from tandemrl.bridge.lowering.checking.audit import Schedule

ONE = torch.ones(2)


@pytest.fixture
def gain(tmp_path):
    """A file that holds a number."""
    path = tmp_path / "gain"
    path.write_text("1")
    return path


def audit_always(monkeypatch, always=True):
    monkeypatch.setattr(Schedule, "count_call", lambda schedule: always)


def test_a_value_from_a_file_is_caught_and_the_next_call_uses_it(gain):
    total = torch.zeros(2)

    def add(x):
        total.add_(x * float(gain.read_text()))

    fast = jit(add)
    fast(ONE)
    gain.write_text("5")
    with pytest.raises(LoweringError, match=r"no longer does what was compiled.*test_audit.py:\d+ \(`total.add_"):
        fast(ONE)
    assert total.tolist() == [1, 1]
    fast(ONE)
    assert total.tolist() == [6, 6]


TABLE = [torch.full((2,), float(index)) for index in range(6)]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, number: x + TABLE[number],
        lambda x, number: TABLE[number],
        lambda x, number: (x, number),
        lambda x, number: torch.randint(number + 1, (2,)),
        lambda x, number: x.exp() if number == 1 else x.exp().exp(),
        lambda x, number: x + 1 if number == 1 else x * x.sum().item(),
    ],
    ids=["another tensor", "another result", "a Python result", "a draw", "a branch", "a branch that is refused"],
)
def test_each_way_in_which_a_recording_can_change(gain, function):
    fast = jit(lambda x: function(x, int(gain.read_text())))
    fast(ONE)
    gain.write_text("5")
    with pytest.raises(LoweringError, match=r"no longer does what was compiled|audit could not record"):
        fast(ONE)


def test_a_late_change_is_caught_by_the_next_fixed_audit():
    large = np.ones(1 << 20)
    fast = jit(lambda x: x * large[0])
    for _ in range(20):
        fast(ONE)
    large[0] = 2
    with pytest.raises(LoweringError, match="no longer does"):
        for _ in range(108):
            fast(ONE)


def test_bad_data_raises_in_an_audited_call_as_in_any_other():
    fast = jit(lambda x, index: x.gather(0, index))
    fast(ONE, torch.tensor([1]))
    with pytest.raises(IndexError, match=r"The index 2 .*test_audit.py:\d+"):
        fast(ONE, torch.tensor([2]))
    assert fast(ONE, torch.tensor([0])) == 1


def test_a_collector_raises_and_does_not_fall_back(gain):
    collector = Collector(make_vec("CartPole-v1", 2), lambda obs: torch.full((2,), int(gain.read_text())), 2)
    collector.collect()
    gain.write_text("0")
    with pytest.raises(LoweringError, match=r"no longer does.*test_audit.py:\d+"):
        collector.collect()
    assert collector.mode == "fused" and not collector.collect()["action"].any()


@pytest.mark.slow
def test_audits_change_nothing_that_a_run_computes(monkeypatch):
    def run(audited):
        audit_always(monkeypatch, audited)
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        own = torch.Generator().manual_seed(1)
        network = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))
        optimizer = torch.optim.Adam(network.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        @jit
        def update(obs, step):
            (network(obs) - torch.randn(2, generator=own)).square().mean().backward()
            if step:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)

        collector = Collector(make_vec("CartPole-v1", 4), lambda obs: network(obs).argmax(1), 3, seed=0, mode="fused")
        for _ in range(4):
            obs = collector.collect()["obs"]
            update.scan(obs, False)
            update(obs[0], True)
            scheduler.step()
        assert ("Audits: 3" in update.explain()) == audited
        draws = torch.rand(2), torch.rand(2, generator=own), random.random(), np.random.rand()
        grads = [parameter.grad for parameter in network.parameters()]
        return network.state_dict(), optimizer.state_dict()["state"], grads, obs, draws

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


def test_another_thread_that_draws_and_writes_raises_no_alarm(monkeypatch):
    weight, stop = torch.zeros(()), threading.Event()

    def learn():
        while not stop.wait(1e-4):
            weight.add_(torch.rand(()) + np.random.rand())

    fast = jit(lambda x: x * weight + torch.rand(2))
    fast(ONE)
    audit_always(monkeypatch)
    thread = threading.Thread(target=learn)
    thread.start()
    try:
        results = [fast(ONE) for _ in range(100)]
    finally:
        stop.set()
        thread.join()
    assert results[-1][0] > results[0][0]


def test_audits_come_often_at_first_and_then_take_a_hundredth_of_the_time():
    schedule, audited = Schedule(), []
    for call in range(1, 100_001):
        if schedule.count_call():
            audited.append(call)
            schedule.count_audit(0.05)
        schedule.working_seconds += 0.001
    assert audited[:4] == [2, 16, 128, 1024]
    assert 0.009 < schedule.audit_seconds / schedule.working_seconds <= 0.0105
