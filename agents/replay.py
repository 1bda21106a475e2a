"""A replay memory of TensorDicts, on the device of the batches that it is given."""

import math
from typing import Any, cast

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from tandemrl._errors import InputError
from tandemrl.bridge.nested.count import Count
from tandemrl.bridge.nested.ring import Key, Reader, Ring
from tandemrl.jaxenvs.parameters import integer

_FROM_LAST_STEP = ("next_obs", "terminated", "truncated")


class ReplayBuffer:
    """A replay memory that keeps the latest transitions, each entry in its own dtype, and samples them uniformly.

    With `n_step` above 1, a sample looks up to that many steps ahead in its env, but not past the end of its episode or
    the newest transition. Its `reward` is then the discounted sum over those k steps, its `next_obs`, `terminated` and
    `truncated` are the last step's, and its `discount` is `gamma ** k`. Batches must then be consecutive rollouts of
    shape `[steps, num_envs]`.

    `add` and `sample` work inside a jitted function too, which reads the transitions where they lie.

    Args:
        capacity: The number of transitions that it holds.
        n_step: The most steps that one sample spans.
        gamma: The discount within such a sample.
    """

    def __init__(self, capacity: int, *, n_step: int = 1, gamma: float = 0.99) -> None:
        self.capacity = integer("capacity", capacity, minimum=1)
        self._n_step = integer("n_step", n_step, minimum=1)
        self._gamma = gamma
        self._ring = Ring(self.capacity)

    def __len__(self) -> int:
        return len(self._ring)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also reads the pickles of release 0.1, which kept the rows in a TensorDict."""
        vars(self).update(state)
        if "_ring" not in state:
            storage, added, stride = map(vars(self).pop, ("_storage", "_added", "_num_envs"))
            self._ring = Ring(self.capacity)
            self._ring.columns = {} if storage is None else _tensors(storage)
            self._ring.added = added
            self._ring.stride = stride

    @torch.no_grad()
    def add(self, batch: TensorDictBase) -> None:
        """Copies in every transition of `batch`, over the oldest ones once the memory is full."""
        if not isinstance(batch, TensorDictBase) or not batch.batch_size:
            raise InputError(
                "ReplayBuffer.add takes a TensorDict with a batch size, such as Collector.collect returns."
            )
        ring = self._ring
        if self._n_step > 1:
            if batch.ndim != 2 or ring.stride not in (0, batch.shape[1]):
                raise InputError(
                    f"With n_step, every batch must be [steps, num_envs] of the same envs, not {list(batch.shape)}."
                )
            ring.stride = batch.shape[1]
        count = batch.numel()
        rows = {key: value.reshape(count, *value.shape[batch.ndim :]) for key, value in _tensors(batch).items()}
        ring.append(rows)

    def sample(self, shape: int | tuple[int | Count, ...]) -> TensorDict:
        """Transitions drawn uniformly, with replacement, by torch's generator.

        Args:
            shape: The batch size of the result. `(updates, batch_size)` gathers many batches at once.
        """
        reader = self._ring.reader()
        first, *others = (shape or (1,)) if isinstance(shape, tuple | list) else (shape,)
        count = first if isinstance(first, Count) else Count(first, first)
        sizes = cast(list[int], others)
        index = reader.draw(count, math.prod(sizes))
        last = index
        entries: dict[Key, Tensor] = {}
        if self._n_step > 1:
            last, entries["reward"], entries["discount"] = self._look_ahead(reader, index)

        def gather(key: Key) -> Tensor:
            name = key if isinstance(key, str) else key[0]
            return reader.take(key, last if name in _FROM_LAST_STEP else index)

        entries = {key: entries[key] if key in entries else gather(key) for key in self._ring.columns} | entries
        lead = (count.rows, *sizes) if shape != () else ()
        shaped: Any = {key: rows.view((*lead, *rows.shape[1:])) for key, rows in entries.items()}
        return TensorDict(shaped, lead, device=reader.device)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the transitions held, and of where the next one goes."""
        ring = self._ring
        rows: Any = {key: column[: ring.held].clone() for key, column in ring.columns.items()}
        held = TensorDict(rows).to_dict()
        return {"capacity": self.capacity, "added": ring.added, "num_envs": ring.stride, "transitions": held}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replaces the contents by those that `state_dict` returned, from a memory of the same capacity."""
        if state["capacity"] != self.capacity:
            raise InputError(f"This state was saved from a replay memory of {state['capacity']}, not {self.capacity}.")
        ring = self._ring
        ring.added = state["added"]
        ring.stride = state["num_envs"]
        held = _tensors(TensorDict(state["transitions"], ring.held))
        ring.allocate(held)
        for key, rows in held.items():
            ring.columns[key][: ring.held] = rows

    def _look_ahead(self, reader: Reader, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For the samples that start at the rows `index`: each one's last row, summed reward and discount."""
        num_envs = self._ring.stride

        def after(steps: Tensor) -> Tensor:
            slots = index + steps * num_envs
            return torch.where(slots >= self.capacity, slots - self.capacity, slots)

        # All the steps are read at once. If each read waited for the last, XLA's code would grow as n_step².
        ahead = torch.arange(self._n_step, device=index.device)[:, None].minimum(reader.newer_than(index) // num_envs)
        slots = after(ahead).flatten()
        rewards, terminated, truncated = (
            reader.take(key, slots).view(ahead.shape) for key in ("reward", "terminated", "truncated")
        )
        taken = torch.where(terminated | truncated, ahead, ahead[-1]).amin(0)

        reward = rewards[0]
        discount = torch.full_like(reward, self._gamma)
        for steps in range(1, self._n_step):
            goes_on = taken >= steps
            reward = torch.where(goes_on, reward + discount * rewards[steps], reward)
            discount = torch.where(goes_on, discount * self._gamma, discount)
        return after(taken), reward, discount


def _tensors(batch: TensorDictBase) -> dict[Key, Tensor]:
    """Every tensor of a batch, nested ones included."""
    return cast(dict[Key, Tensor], dict(batch.items(include_nested=True, leaves_only=True)))
