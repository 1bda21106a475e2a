"""Collectors, replay memories and scans inside a jitted function, against the same code run outside one."""

import pickle

import pytest
import torch
from learners import Learner, assert_near
from probes import Counter
from tensordict import TensorDict
from traffic import watching, without_audits

import tandemrl
from tandemrl import LoweringError, jit
from tandemrl.bridge.nested.count import Count

EPSILONS = torch.tensor([1.0, 0.8, 0.6, 0.5, 0.4, 0.3, 0.2])  # 84 transitions, so a memory of 50 wraps


@pytest.mark.parametrize("n_step", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_round_and_a_scan_of_rounds_do_what_plain_calls_do(n_step):
    plain = Learner(1, n_step=n_step)
    expected = [plain.round(epsilon) for epsilon in EPSILONS]
    ours = Learner(1, n_step=n_step)
    fast = jit(ours.round)
    assert_near(fast(EPSILONS[0]), expected[0])
    assert_near(ours.round(EPSILONS[1]), expected[1])  # plain calls may come in between
    scanned = fast.scan(EPSILONS[2:])
    assert_near(scanned["losses"], torch.stack([result["losses"] for result in expected[2:]]))
    assert_near(ours.state(), plain.state())
    assert "Loops (2)" in fast.explain() and "Unrolled" not in fast.explain()


def numbered(first, count):
    numbers = first + torch.arange(count, device=first.device)
    return TensorDict({"number": -numbers, "nested": {"twice": 2.0 * numbers}}, count)


@pytest.mark.parametrize("capacity", [10, 1000, pytest.param(3, marks=pytest.mark.slow)])
def test_a_sample_holds_exactly_the_rows_that_are_in_the_memory_by_then(device, capacity):
    replay = tandemrl.ReplayBuffer(capacity)

    def add_and_sample(first):
        replay.add(numbered(first, 1))
        replay.add(numbered(first + 1, 3))
        return replay.sample(1000)

    samples = jit(add_and_sample).scan(torch.arange(0, 36, 4, device=device))
    for row, sample in enumerate(samples, 1):
        assert set((-sample["number"]).tolist()) == set(range(4 * row)[-capacity:])
    assert torch.equal(samples["nested", "twice"], -2.0 * samples["number"])
    assert sorted((-replay.state_dict()["transitions"]["number"]).tolist()) == list(range(36)[-capacity:])


def test_the_memory_is_neither_copied_nor_returned_by_a_call(device):
    replay = tandemrl.ReplayBuffer(1_000_000)
    fast = jit(lambda first: (replay.add(numbered(first, 4)), replay.sample(8))[1])
    with without_audits():
        fast(torch.tensor(0, device=device))
        with watching() as traffic, torch.profiler.profile(record_shapes=True) as profile:
            fast(torch.tensor(4, device=device))
    [memory] = [program.memory_analysis() for program in traffic.programs]
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 10_000
    copies = [event for event in profile.events() if event.name in ("aten::copy_", "aten::cat")]
    assert copies and all(1_000_000 not in shape for event in copies for shape in event.input_shapes)


def test_a_length_is_followed_unless_the_function_changes_it():
    replay = tandemrl.ReplayBuffer(10)
    replay.add(numbered(torch.tensor(0), 2))
    scaled = jit(lambda x: x * len(replay))
    assert scaled(torch.ones(())) == 2
    replay.add(numbered(torch.tensor(2), 3))
    assert scaled(torch.ones(())) == 5
    with pytest.raises(LoweringError, match="length of a replay memory"):
        jit(lambda x: (replay.add(numbered(x, 1)), x * len(replay)))(torch.tensor(0))
    assert len(replay) == 5


def test_a_memory_that_was_pickled_by_the_first_release_still_samples():
    old = tandemrl.ReplayBuffer(4)
    del old._ring
    vars(old).update(_storage=numbered(torch.tensor(0), 4), _added=2, _num_envs=0)
    assert set(pickle.loads(pickle.dumps(old)).sample(100)["number"].tolist()) == {0, -1}


def test_a_policys_memory_lasts_through_rounds_and_plain_steps(device):
    envs = tandemrl.make_vec(Counter(5), 2, device=device)
    collector = tandemrl.Collector(
        envs, lambda obs, carry: {"action": carry, "carry": carry + 1}, 3, seed=0, carry=torch.zeros(2).long()
    )
    fast = jit(lambda: collector.collect()["reward"][:, 0])
    assert [fast().tolist(), fast().tolist()] == [[0, 1, 2], [3, 4, 0]]
    assert collector.collect()["reward"][:, 0].tolist() == [1, 2, 3]
    envs.reset(seed=0)
    assert fast().tolist() == [0, 1, 2]


def test_an_invalid_action_is_raised_after_the_call():
    collector = tandemrl.Collector(tandemrl.make_vec(Counter(), 2, device="cpu"), lambda obs, a: a.expand(2), 2)
    fast = jit(lambda a: collector.collect(a=a)["reward"].sum())
    with pytest.raises(ValueError, match="action 9 is not in"):
        fast.scan(torch.tensor([1, 9, 1]))
    assert fast.scan(torch.tensor([1, 2])).tolist() == [4, 8]


def test_host_envs_are_refused():
    collector = tandemrl.Collector(tandemrl.make_vec("gymnasium:CartPole-v1", 1), lambda obs: obs[:, 0].long() * 0)
    with pytest.raises(LoweringError, match="Collect outside"):
        jit(collector.collect)()


def test_a_count_limits_the_rows_and_the_random_numbers(device):
    total = torch.zeros((), device=device)
    add = jit(lambda x: total.add_(x + 0 * torch.rand((), device=device)).clone())
    count = Count(2, most=4)
    fast = jit(lambda x: add.scan_first(count, x))
    rows = torch.tensor([1.0, 10, 100, 1000], device=device)
    assert fast(rows).tolist() == [1, 11, 0, 0]
    count.value = 0
    assert fast(rows).tolist() == [0, 0, 0, 0] and total == 11
    assert "recorded once" in fast.explain()


def counts_in_python(rows, weight):
    calls = 0

    def step(x):
        nonlocal calls
        calls += 1
        return x

    return jit(step).scan(rows).sum() * calls


def keeps_a_list(rows, weight):
    kept = []
    jit(lambda x: kept.append(2 * x)).scan(rows)
    return sum(kept)


def differentiates_the_results(rows, weight):
    return torch.autograd.grad(jit(lambda x: x * weight**2).scan(rows).sum(), weight)[0]


def writes_to_its_rows(rows, weight):
    rows = rows.clone()
    jit(lambda x: x.mul_(2)).scan(rows)
    return rows


def accumulates_gradients(rows, weight):
    weight.grad = None
    jit(lambda x: (x * weight).backward()).scan(rows)
    return weight.grad.clone()


def scans_a_scan(rows, weight):
    total = torch.zeros(())
    inner = jit(lambda x: total.add_(x).clone())
    return jit(lambda x: inner.scan(x * rows)).scan(rows)


@pytest.mark.parametrize(
    "function",
    [
        counts_in_python,
        keeps_a_list,
        differentiates_the_results,
        writes_to_its_rows,
        accumulates_gradients,
        scans_a_scan,
    ],
)
def test_a_nested_scan_is_right_whether_or_not_it_can_stay_a_loop(function):
    weight = torch.tensor(3.0, requires_grad=True)
    rows = torch.arange(1.0, 6.0)
    expected = {
        counts_in_python: 75,
        keeps_a_list: 30,
        differentiates_the_results: 90,
        writes_to_its_rows: (2 * rows).tolist(),
        accumulates_gradients: 15,
        scans_a_scan: torch.outer(rows, rows).flatten().cumsum(0).view(5, 5).tolist(),
    }
    fast = jit(lambda rows: function(rows, weight))
    assert fast(rows).tolist() == fast(rows).tolist() == expected[function]
    assert ("Unrolled" in fast.explain()) == (function not in (accumulates_gradients, scans_a_scan))
