from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tandemrl import Collector, LoweringError, jit, make_vec
from tandemrl.bridge.lowering.checking.audit import Schedule


def test_threads_that_share_a_function_get_their_own_results_and_lose_no_update():
    calls = torch.zeros(())
    fast = jit(lambda x: (calls.add_(1), x * 2)[1])

    def work(value):
        return all(fast(torch.full((4,), value)).tolist() == [2 * value] * 4 for _ in range(300))

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, [1.0, 2.0, 3.0]))
    assert calls == 900


def test_threads_that_share_a_collector_get_one_rollout_each():
    def build():
        return Collector(make_vec("Pendulum-v1", 1), lambda obs: torch.randn(1, 1), 2, seed=0, mode="fused")

    shared, alone = build(), build()
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda _: shared.collect()["obs"].tolist(), range(90)))
    assert sorted(together) == sorted(alone.collect()["obs"].tolist() for _ in range(90))


def test_a_recording_in_one_thread_is_never_seen_by_a_call_in_another(monkeypatch):
    monkeypatch.setattr(Schedule, "count_call", lambda schedule: True)
    total = torch.zeros(())
    add, read = jit(lambda: total.add_(100).sub_(99).clone()), jit(lambda: total + 0)
    with ThreadPoolExecutor(2) as pool:
        added, seen = pool.map(lambda function: [function().item() for _ in range(50)], [add, read])
    assert added == list(range(1, 51))
    assert seen == sorted(seen) and seen[-1] <= 50


@pytest.mark.parametrize("warm", [False, True])
def test_work_that_is_handed_to_another_thread_is_refused(warm):
    with ThreadPoolExecutor(1) as pool:
        if warm:
            pool.submit(int).result()
        with pytest.raises(LoweringError, match=r"submit at .*test_threads.py:\d+.*in this thread"):
            jit(lambda x: pool.submit(torch.square, x).result() + 0)(torch.ones(1))
