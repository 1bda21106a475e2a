"""Batches of several widths and sources in one memory, its n-step returns, and its sequences."""

import pytest
import torch
from scipy import stats
from tensordict import TensorDict

from tandemrl import ReplayBuffer, jit


def rollout(source, first, steps, envs, device="cpu"):
    """An observation is (source, env, step), and every reward is 1."""
    step, env = torch.meshgrid(torch.arange(steps) + first, torch.arange(envs), indexing="ij")
    obs = torch.stack([torch.full_like(step, source), env, step], -1)
    entries = {"obs": obs, "next_obs": obs + torch.tensor([0, 0, 1]), "reward": torch.ones(steps, envs)}
    return TensorDict(entries | {"terminated": step == 6, "truncated": step < 0}, [steps, envs], device=device)


def maybe(compiled, function):
    return jit(function) if compiled else function


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("capacity", [1000, 61])
def test_an_n_step_return_stays_within_its_source(device, compiled, capacity):
    replay = ReplayBuffer(capacity, n_step=4, gamma=1.0)
    add = maybe(compiled, lambda batch: replay.add(batch))
    parts = [(0, 0, 5, 8), (1, 0, 3, 1), (2, 0, 5, 3), (2, 5, 5, 3), (3, 0, 5, 3), (3, 5, 1, 3)]
    for part in parts:
        add(rollout(*part, device))
    add(rollout(4, 0, 2, 2, device).flatten())
    lengths = torch.tensor([5, 3, 10, 6])
    batch = maybe(compiled, lambda: replay.sample(2000))().cpu()
    source, _, step = batch["obs"].unbind(1)
    room = torch.where(source == 4, 1, lengths[source.clamp(max=3)] - step)
    expected = torch.where(step <= 6, room.minimum(7 - step), room).clamp(max=4)
    assert torch.equal(batch["reward"].long(), expected) and set(source.tolist()) == set(range(5))
    assert torch.equal(batch["next_obs"] - batch["obs"], expected[:, None] * torch.tensor([0, 0, 1]))


def test_rollouts_whose_observations_never_link_up_are_taken_to_follow_each_other():
    replay = ReplayBuffer(100, n_step=2, gamma=1.0)
    for first in (0, 2):
        batch = rollout(0, first, 2, 3)
        replay.add(batch.set("next_obs", -batch["next_obs"]))
    batch = replay.sample(200)
    assert torch.equal(batch["reward"] == 2, batch["obs"][:, 2] < 3)


@pytest.mark.parametrize(("compiled", "prioritized"), [(False, 0), (False, 0.5), (True, 0)])
def test_sequences_are_drawn_evenly_from_all_that_the_memory_holds(device, compiled, prioritized):
    torch.manual_seed(0)
    replay = ReplayBuffer(50, prioritized=prioritized)
    for part in [(0, 0, 12, 3), (1, 0, 3, 2), (2, 0, 2, 2 + 2), (2, 2, 4, 4)]:  # The first 16 rows are overwritten.
        replay.add(rollout(*part, device))
    batch = maybe(compiled, lambda: replay.sample((3, 1000), length=4))().cpu()
    assert batch.shape == (3, 1000, 4)
    assert torch.equal(batch["obs"][:, :, 1:], batch["next_obs"][:, :, :-1])
    assert torch.equal(batch["ended"], batch["obs"][..., 2] == 6)
    starts, counts = batch["obs"][:, :, 0].flatten(0, 1).unique(dim=0, return_counts=True)
    expected = {(0, row % 3, row // 3) for row in range(16, 27)} | {(2, row % 4, row // 4) for row in range(12)}
    assert set(map(tuple, starts.tolist())) == expected and stats.chisquare(counts).pvalue > 0.001


def test_a_sequence_marks_where_another_source_of_the_same_width_takes_over():
    replay = ReplayBuffer(50)
    for source in (0, 1):
        replay.add(rollout(source, 0, 2, 3))
    assert replay.sample(5, length=4)["ended"].tolist() == 5 * [[False, True, False, False]]


def test_a_memory_without_such_a_sequence_says_so():
    replay = ReplayBuffer(50)
    replay.add(rollout(0, 0, 8, 3).flatten())
    replay.add(rollout(1, 0, 3, 3))
    for sample in (replay.sample, jit(lambda *args, **kwargs: replay.sample(*args, **kwargs))):
        with pytest.raises(ValueError, match="too few sequences of 4 steps"):
            sample(2, length=4)
    with pytest.raises(ValueError, match="length must be an integer from 1 to 50"):
        replay.sample(2, length=0)


def test_the_order_outlasts_saving_and_is_read_from_format_1():
    replay = ReplayBuffer(20, n_step=3, gamma=1.0)
    replay.add(rollout(0, 0, 4, 3))
    saved = replay.state_dict()
    for state in (saved, {"capacity": 20, "added": 12, "num_envs": 3, "transitions": saved["transitions"]}):
        loaded = ReplayBuffer(20, n_step=3, gamma=1.0)
        loaded.load_state_dict(state)
        loaded.add(rollout(0, 4, 1, 3))
        batch = loaded.sample(200)
        assert torch.equal(batch["reward"].long(), (5 - batch["obs"][:, 2]).clamp(max=3))


@pytest.mark.parametrize("flags", [torch.bool, torch.float32])
def test_a_return_stops_at_a_cut_that_a_data_set_does_not_flag(flags):
    data = torch.cat([rollout(source, 0, 3, 1) for source in range(2)])
    data.update({key: data[key].to(flags) for key in ("terminated", "truncated")})
    replay = ReplayBuffer(20, n_step=3, gamma=1.0)
    replay.add(data)
    batch = replay.sample(100)
    assert torch.equal(batch["reward"].long(), 3 - batch["obs"][:, 2]) and not data["truncated"].any()
    with pytest.raises(ValueError, match="needs 'truncated'"):
        ReplayBuffer(20, n_step=3).add(data.exclude("truncated"))
