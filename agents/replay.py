"""A replay memory of TensorDicts, on the device of the batches that it is given."""

import math
from typing import Any, cast

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from tandemrl._errors import InputError
from tandemrl.jaxenvs.parameters import integer

_Key = str | tuple[str, ...]
_FROM_LAST_STEP = ("next_obs", "terminated", "truncated")


class ReplayBuffer:
    """A replay memory that keeps the latest transitions, each entry in its own dtype, and samples them uniformly.

    With `n_step` above 1, a sample looks up to that many steps ahead in its env, but not past the end of its episode or
    the newest transition. Its `reward` is then the discounted sum over those k steps, its `next_obs`, `terminated` and
    `truncated` are the last step's, and its `discount` is `gamma ** k`. Batches must then be consecutive rollouts of
    shape `[steps, num_envs]`.

    Args:
        capacity: The number of transitions that it holds.
        n_step: The most steps that one sample spans.
        gamma: The discount within such a sample.
    """

    def __init__(self, capacity: int, *, n_step: int = 1, gamma: float = 0.99) -> None:
        self.capacity = integer("capacity", capacity, minimum=1)
        self._n_step = integer("n_step", n_step, minimum=1)
        self._gamma = gamma
        self._storage: TensorDictBase | None = None  # a ring, allocated at the first `add`
        self._added = 0  # transitions ever added
        self._num_envs = 0  # rows from a transition to its env's next one; known only with n_step

    def __len__(self) -> int:
        return min(self._added, self.capacity)

    @torch.no_grad()
    def add(self, batch: TensorDictBase) -> None:
        """Copies in every transition of `batch`, over the oldest ones once the memory is full."""
        if not isinstance(batch, TensorDictBase) or not batch.batch_size:
            raise InputError(
                "ReplayBuffer.add takes a TensorDict with a batch size, such as Collector.collect returns."
            )
        if self._n_step > 1:
            if batch.ndim != 2 or self._num_envs not in (0, batch.shape[1]):
                raise InputError(
                    f"With n_step, every batch must be [steps, num_envs] of the same envs, not {list(batch.shape)}."
                )
            self._num_envs = batch.shape[1]
        if self._storage is None:
            self._storage = self._allocate(batch)
        count = batch.numel()
        new = {key: value.reshape(count, *value.shape[batch.ndim :]) for key, value in _tensors(batch).items()}
        stored = _tensors(self._storage)
        _check_same_layout(new, stored)

        kept = min(count, self.capacity)  # of a batch larger than the memory, only the end is kept
        start = (self._added + count - kept) % self.capacity
        before_wrap = min(kept, self.capacity - start)
        for key, memory in stored.items():
            rows = new[key][count - kept :]
            memory[start : start + before_wrap] = rows[:before_wrap]
            if before_wrap < kept:
                memory[: kept - before_wrap] = rows[before_wrap:]
        self._added += count

    def sample(self, shape: int | tuple[int, ...]) -> TensorDict:
        """Transitions drawn uniformly, with replacement, by torch's generator.

        Args:
            shape: The batch size of the result. `(updates, batch_size)` gathers many batches at once.
        """
        if self._storage is None or not len(self):
            raise InputError("The replay memory is empty. Add a batch before sampling.")
        shape = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
        device = next(iter(self._storage.values(True, True))).device
        index = torch.randint(len(self), (math.prod(shape),), device=device)
        last = index
        n_step_entries = {}
        if self._n_step > 1:
            last, reward, discount = self._look_ahead(self._storage, index)
            n_step_entries = {"reward": reward.view(shape), "discount": discount.view(shape)}

        def gather(entry: Any, rows: Tensor) -> Tensor | dict:
            if isinstance(entry, Tensor):
                return entry.index_select(0, rows).view(*shape, *entry.shape[1:])
            return {key: gather(part, rows) for key, part in entry.items()}

        entries = {
            key: gather(entry, last if key in _FROM_LAST_STEP else index) for key, entry in self._storage.items()
        }
        return TensorDict(entries | n_step_entries, shape, device=device)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the transitions held, and of where the next one goes."""
        held = {} if self._storage is None else self._storage[: len(self)].clone().to_dict()
        return {"capacity": self.capacity, "added": self._added, "num_envs": self._num_envs, "transitions": held}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replaces the contents by those that `state_dict` returned, from a memory of the same capacity."""
        if state["capacity"] != self.capacity:
            raise InputError(f"This state was saved from a replay memory of {state['capacity']}, not {self.capacity}.")
        self._added = state["added"]
        self._num_envs = state["num_envs"]
        self._storage = None
        if state["transitions"]:
            held = TensorDict(state["transitions"], len(self))
            self._storage = self._allocate(held)
            self._storage[: len(self)] = held

    def _allocate(self, batch: TensorDictBase) -> TensorDictBase:
        """Empty storage for `capacity` transitions like those of `batch`."""
        storage = batch.apply(lambda t: t.new_empty(self.capacity, *t.shape[batch.ndim :]), batch_size=[self.capacity])
        assert storage is not None
        return storage

    def _look_ahead(self, storage: TensorDictBase, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For the samples that start at the rows `index`: each one's last row, summed reward and discount."""
        rewards = storage["reward"]
        terminated = storage["terminated"]
        truncated = storage["truncated"]
        newer = (self._added - 1 - index) % self.capacity  # how many transitions came after this one

        last = index
        reward = rewards.index_select(0, index)
        discount = torch.full_like(reward, self._gamma)
        for steps in range(1, self._n_step):
            ended = terminated.index_select(0, last) | truncated.index_select(0, last)
            goes_on = ~ended & (newer >= steps * self._num_envs)
            last = last + goes_on * self._num_envs
            last = torch.where(last >= self.capacity, last - self.capacity, last)
            reward = torch.where(goes_on, reward + discount * rewards.index_select(0, last), reward)
            discount = torch.where(goes_on, discount * self._gamma, discount)
        return last, reward, discount


def _tensors(batch: TensorDictBase) -> dict[_Key, Tensor]:
    """Every tensor of a batch, nested ones included."""
    return cast(dict[_Key, Tensor], dict(batch.items(include_nested=True, leaves_only=True)))


def _check_same_layout(new: dict[_Key, Tensor], stored: dict[_Key, Tensor]) -> None:
    """Raises `InputError` unless the new rows have the keys, shapes and dtypes of the stored ones."""
    found = {key: (tuple(rows.shape[1:]), rows.dtype) for key, rows in new.items()}
    wanted = {key: (tuple(rows.shape[1:]), rows.dtype) for key, rows in stored.items()}
    if found != wanted:
        differences = [
            f"{key!r} is {found.get(key, 'missing')}, was {wanted.get(key, 'missing')}"
            for key in wanted | found
            if found.get(key) != wanted.get(key)
        ]
        raise InputError(f"The batch differs from earlier ones: {'; '.join(differences)}")
