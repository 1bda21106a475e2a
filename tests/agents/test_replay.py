import pytest
import torch
from tensordict import TensorDict

from tandemrl import ReplayBuffer


def numbered(start, steps, envs, device="cpu"):
    ids = torch.arange(start, start + steps * envs).view(steps, envs)
    entries = {"id": ids, "obs": {"grid": (ids % 2 == 0)[..., None].expand(-1, -1, 3), "byte": ids.byte()}}
    return TensorDict(entries, [steps, envs], device=device)


@pytest.mark.parametrize("steps", [[1], [2, 2], [3, 1, 2, 3], [9], [1, 7, 1]])
def test_it_holds_exactly_the_latest_transitions_in_their_own_dtypes(device, steps):
    torch.manual_seed(0)
    replay, added = ReplayBuffer(10), 0
    for count in steps:
        batch = numbered(added, count, 3, device)
        replay.add(batch)
        batch["id"].fill_(-1)
        added += 3 * count
    sample = replay.sample((50, 100))
    assert sample.batch_size == (50, 100) and sample.device == torch.device(device)
    ids, counts = sample["id"].unique(return_counts=True)
    assert ids.tolist() == list(range(max(0, added - 10), added)) and len(replay) == len(ids)
    assert counts.min() > 0.8 * 5000 / len(ids)
    assert (sample["obs", "grid"].dtype, sample["obs", "byte"].dtype) == (torch.bool, torch.uint8)
    assert torch.equal(sample["obs", "byte"].long(), sample["id"])


@pytest.mark.parametrize("capacity", [1000, 37])
def test_n_step_samples_equal_a_walk_along_each_env(device, capacity):
    torch.manual_seed(0)
    steps, envs, gamma = 30, 4, 0.5
    batch = numbered(0, steps, envs).select("id")
    batch["next_obs"], batch["reward"] = batch["id"] + 0, torch.rand(steps, envs)
    batch["terminated"], batch["truncated"] = torch.rand(2, steps, envs) < 0.1
    replay = ReplayBuffer(capacity, n_step=3, gamma=gamma)
    for part in batch.to(device).split(7):
        replay.add(part)
    for row in replay.sample(300).cpu().unbind(0):
        step, env = divmod(int(row["id"]), envs)
        walk = []
        for last in batch[step : step + 3, env].unbind(0):
            walk.append(float(last["reward"]) * gamma ** len(walk))
            if last["terminated"] or last["truncated"]:
                break
        assert float(row["reward"]) == pytest.approx(sum(walk))
        assert row["discount"] == gamma ** len(walk)
        assert all(row[key] == last[key] for key in ("next_obs", "terminated", "truncated"))


def test_a_saved_state_continues_alike():
    replay, loaded = ReplayBuffer(10), ReplayBuffer(10)
    replay.add(numbered(0, 4, 3))
    loaded.load_state_dict(replay.state_dict())
    samples = []
    for memory in (replay, loaded):
        memory.add(numbered(12, 1, 3))
        torch.manual_seed(0)
        samples.append(memory.sample(50))
    assert (samples[0] == samples[1]).all()


def test_bad_use_is_named():
    replay = ReplayBuffer(10)
    with pytest.raises(ValueError, match="empty"):
        replay.sample(1)
    replay.add(numbered(0, 1, 3))
    with pytest.raises(ValueError, match="'id' is missing"):
        replay.add(numbered(0, 1, 3).exclude("id"))
    with pytest.raises(ValueError, match="TensorDict"):
        replay.add({"id": torch.zeros(3)})
    with pytest.raises(ValueError, match="capacity"):
        ReplayBuffer(0)
