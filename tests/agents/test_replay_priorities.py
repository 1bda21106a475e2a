"""Prioritised replay, against the formulas of Schaul et al., 2016."""

import math

import pytest
import torch
from scipy import stats
from tensordict import TensorDict
from traffic import watching, without_audits

import tandemrl
from tandemrl import ReplayBuffer, jit

LARGE = 300_000
"""A single compiled call on so many rows copies only the priorities that it changes."""


def numbered(first, count):
    return TensorDict({"id": first + torch.arange(count, device=first.device)}, count)


def filled(capacity, added, device="cpu", alpha=1.0):
    replay = ReplayBuffer(capacity, prioritized=alpha)
    replay.add(numbered(torch.tensor(0, device=device), added))
    return replay


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("capacity", "added"), [(40, 25), (700, 1000), (20_000, 30_000)])
def test_frequencies_and_weights_follow_the_formula(device, compiled, capacity, added):
    torch.manual_seed(0)
    replay, ids = filled(capacity, added, device, alpha=0.6), torch.arange(added)[-capacity:]
    priorities = torch.rand(added) * 10 + 0.5
    replay.set_priority(torch.arange(added), priorities)  # The first of them have been overwritten.
    chances = priorities.double() ** 0.6 / (priorities[ids].double() ** 0.6).sum()

    def draw():
        return replay.sample((2, 10 * capacity), beta=0.4)

    batch = (jit(draw) if compiled else draw)().cpu()
    counts = batch["id"].flatten().bincount(minlength=added)[ids]
    assert counts.sum() == batch.numel()
    assert stats.chisquare(counts, batch.numel() * chances[ids]).pvalue > 0.001
    weights = (len(ids) * chances[batch["id"]]) ** -0.4
    torch.testing.assert_close(batch["weight"], (weights / weights.amax(1, keepdim=True)).float())


@pytest.mark.parametrize("compiled", [False, True])
def test_new_rows_get_the_highest_priority_and_keep_it_from_those_that_they_replace(compiled):
    replay = filled(4, 4)

    def work():
        index = torch.arange(4)
        replay.set_priority(index[[0, 1, 1, 2, 3]], torch.tensor([8.0, 1, 2, 2, 4]))
        replay.add(numbered(torch.tensor(4), 1))
        replay.set_priority(index[[0, 2]], torch.tensor([100.0, 1]))
        replay.add(numbered(torch.tensor(5), 1))
        return replay.sample(200, beta=1.0)

    batch = (jit(work) if compiled else work)()
    weights = dict(zip(batch["id"].tolist(), batch["weight"].tolist(), strict=True))
    assert weights == {2: 1, 3: 1 / 4, 4: 1 / 8, 5: 1 / 8}


def visitor(replay):
    """Draws a row, which then has a priority so low that it does not come again."""

    def visit(_):
        batch = replay.sample(1)
        replay.set_priority(batch["index"], torch.zeros_like(batch["weight"]))
        return batch["id"][0]

    return visit


def only_eight(capacity, device="cpu"):
    replay = filled(capacity, capacity, device, alpha=2.0)
    chosen = torch.tensor([0, 1, 2, 63, 64, 500, capacity - 2, capacity - 1])
    replay.set_priority(torch.arange(capacity), torch.zeros(capacity).index_fill(0, chosen, 1))
    return replay, chosen.tolist()


@pytest.mark.parametrize("capacity", [1000, LARGE])
@pytest.mark.parametrize("way", ["calls", "scan", "nested"])
def test_each_draw_follows_the_priorities_that_the_one_before_wrote(device, capacity, way):
    replay, chosen = only_eight(capacity, device)
    visit, rows = jit(visitor(replay)), torch.zeros(3, device=device)
    ways = {"calls": lambda: torch.stack(list(map(visit, rows))), "scan": lambda: visit.scan(rows)}
    three = ways.get(way) or jit(ways["scan"])
    seen = [*three(), visitor(replay)(None), *three(), visitor(replay)(None)]
    assert sorted(map(int, seen)) == chosen


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [1000, LARGE])
def test_each_member_of_a_population_has_its_own_priorities(capacity):
    replays, (chosen, _) = zip(*(only_eight(capacity) for _ in range(2)), strict=True)
    with tandemrl.vmap(list(map(visitor, replays))) as members:
        seen = [members(torch.zeros(2)) for _ in range(7)]
    seen.append(torch.stack([visitor(replay)(None) for replay in replays]))
    assert torch.stack(seen).sort(0).values.T.tolist() == [chosen, chosen]


def test_priorities_are_small_and_a_call_moves_few_of_them():
    replay = filled(1_000_000, 1_000_000)
    assert sum(level.nbytes for level in replay.state_dict()["priorities"]["levels"]) < 4.1e6
    visit = jit(visitor(replay))
    with without_audits():
        visit(torch.zeros(()))
        with watching() as traffic:
            visit(torch.zeros(()))
    [memory] = [program.memory_analysis() for program in traffic.programs]
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 1e6


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("bad", [-1.0, math.nan, math.inf])
def test_a_bad_priority_raises_and_changes_nothing(compiled, bad):
    replay = filled(4, 4)
    write = jit(lambda *args: replay.set_priority(*args)) if compiled else replay.set_priority
    with pytest.raises(ValueError, match="priority is negative, NaN or infinite"):
        write(torch.arange(2), torch.tensor([5.0, bad]))
    with pytest.raises(ValueError, match="index is not one"):
        write(torch.tensor([0, 4]), torch.tensor([5.0, 1.0]))
    assert replay.sample(100)["weight"].unique().tolist() == [1]


def test_bad_use_is_named():
    replay = filled(4, 4)
    with pytest.raises(ValueError, match=r"shape \[2\] and priorities of shape \[2, 1\]"):
        replay.set_priority(torch.arange(2), torch.ones(2, 1))
    with pytest.raises(ValueError, match="beta must be between 0 and 1"):
        replay.sample(2, beta=2)
    with pytest.raises(ValueError, match="exponent"):
        ReplayBuffer(4, prioritized=-1)
    weighted = ReplayBuffer(4, prioritized=1)
    weighted.add(TensorDict({"weight": torch.ones(2)}, 2))
    with pytest.raises(ValueError, match="adds 'weight'"):
        weighted.sample(1)


def test_a_loaded_state_draws_alike_and_is_converted_to_another_exponent():
    replay, same, steeper, from_uniform = filled(300, 400), *(ReplayBuffer(300, prioritized=x) for x in (1, 2, 1))
    replay.set_priority(torch.arange(400), 1 + torch.arange(400) % 2)
    for memory in (same, steeper):
        memory.load_state_dict(replay.state_dict())
    from_uniform.load_state_dict(filled(300, 400, alpha=0).state_dict())
    samples = []
    for memory in (replay, same, steeper, from_uniform):
        memory.add(numbered(torch.tensor(400), 3))
        torch.manual_seed(0)
        samples.append(memory.sample(500, beta=1))
    assert (samples[0] == samples[1]).all()
    assert [sample["weight"].unique().tolist() for sample in samples[1:]] == [[0.5, 1], [0.25, 1], [1]]
