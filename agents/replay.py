"""A replay memory of TensorDicts, on the device of the batches that it is given."""

import math
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from tandemrl._errors import InputError
from tandemrl.jaxenvs.parameters import integer


class ReplayBuffer:
    """Keeps the latest `capacity` transitions, each entry in its own dtype, and samples them uniformly.

    With `n_step` above 1, a sample looks up to that many steps ahead in its env, but not past the end of its episode or
    the newest transition. Its `reward` is then the discounted sum over those k steps, its `next_obs`, `terminated` and
    `truncated` are the last step's, and its `discount` is `gamma ** k`. Batches must then be consecutive rollouts of
    shape `[steps, num_envs]`.
    """

    def __init__(self, capacity: int, *, n_step: int = 1, gamma: float = 0.99) -> None:
        self.capacity = integer("capacity", capacity, minimum=1)
        self._n_step, self._gamma = integer("n_step", n_step, minimum=1), gamma
        self._storage: TensorDictBase | None = None
        self._added = 0
        self._num_envs = 0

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
        new: dict[Any, Any] = {
            key: value.reshape(count, *value.shape[batch.ndim :]) for key, value in batch.items(True, True)
        }
        stored = dict(self._storage.items(True, True))
        found, wanted = ({key: (tuple(t.shape[1:]), t.dtype) for key, t in group.items()} for group in (new, stored))
        if found != wanted:
            odd = [key for key in {*found, *wanted} if found.get(key) != wanted.get(key)]
            raise InputError(
                "The batch differs from earlier ones: "
                + "; ".join(f"{key!r} is {found.get(key, 'missing')}, was {wanted.get(key, 'missing')}" for key in odd)
            )
        kept = min(count, self.capacity)
        start = (self._added + count - kept) % self.capacity
        before_wrap = min(kept, self.capacity - start)
        for key, memory in stored.items():
            rows = new[key][count - kept :]
            memory[start : start + before_wrap] = rows[:before_wrap]
            if before_wrap < kept:
                memory[: kept - before_wrap] = rows[before_wrap:]
        self._added += count

    def sample(self, shape: int | tuple[int, ...]) -> TensorDict:
        """Draws with replacement from torch's generator. `(updates, batch_size)` gathers many batches at once."""
        if self._storage is None or not len(self):
            raise InputError("The replay memory is empty. Add a batch before sampling.")
        shape = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
        device = next(iter(self._storage.values(True, True))).device
        index = torch.randint(len(self), (math.prod(shape),), device=device)
        last, ahead = (index, {}) if self._n_step == 1 else self._look_ahead(self._storage, index)

        def gather(entry: Any, rows: Tensor) -> Any:
            if isinstance(entry, Tensor):
                return entry.index_select(0, rows).view(*shape, *entry.shape[1:])
            return {key: gather(part, rows) for key, part in entry.items()}

        entries = {
            key: gather(entry, last if key in ("next_obs", "terminated", "truncated") else index)
            for key, entry in self._storage.items()
        }
        return TensorDict(entries | {key: value.view(shape) for key, value in ahead.items()}, shape, device=device)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the transitions held, and of where the next one goes."""
        held = {} if self._storage is None else self._storage[: len(self)].clone().to_dict()
        return {"capacity": self.capacity, "added": self._added, "num_envs": self._num_envs, "transitions": held}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["capacity"] != self.capacity:
            raise InputError(f"This state was saved from a replay memory of {state['capacity']}, not {self.capacity}.")
        self._added, self._num_envs, self._storage = state["added"], state["num_envs"], None
        if state["transitions"]:
            held = TensorDict(state["transitions"], len(self))
            self._storage = self._allocate(held)
            self._storage[: len(self)] = held

    def _allocate(self, batch: TensorDictBase) -> TensorDictBase:
        storage = batch.apply(lambda t: t.new_empty(self.capacity, *t.shape[batch.ndim :]), batch_size=[self.capacity])
        assert storage is not None
        return storage

    def _look_ahead(self, storage: TensorDictBase, index: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Where each sample's last step lies, and its summed reward and discount."""
        newer = (self._added - 1 - index) % self.capacity  # how many transitions came after this one
        last, reward = index, storage["reward"].index_select(0, index)
        discount = torch.full_like(reward, self._gamma)
        ended = storage["terminated"], storage["truncated"]
        for steps in range(1, self._n_step):
            going = ~(ended[0].index_select(0, last) | ended[1].index_select(0, last)) & (
                newer >= steps * self._num_envs
            )
            last = last + going * self._num_envs
            last = torch.where(last >= self.capacity, last - self.capacity, last)
            reward = torch.where(going, reward + discount * storage["reward"].index_select(0, last), reward)
            discount = torch.where(going, discount * self._gamma, discount)
        return last, {"reward": reward, "discount": discount}
