"""A replay memory of TensorDicts, on the device of the batches that it is given."""

import math
from typing import Any, cast

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from tandemrl._errors import InputError
from tandemrl.bridge.lowering.capture.preconditions import require
from tandemrl.bridge.lowering.recording.reports import demand
from tandemrl.bridge.nested import streams
from tandemrl.bridge.nested.count import Count
from tandemrl.bridge.nested.priorities import Priorities
from tandemrl.bridge.nested.ring import EMPTY, STREAM, Key, Reader, Ring
from tandemrl.jaxenvs.parameters import integer, number, probability
from tandemrl.jaxenvs.wrappers.players import TURN_SIGN

_FROM_LAST_STEP = ("next_obs", *streams.ENDS)
_MOST_PRIORITIES = 2**28
_LOWEST_PRIORITY = 1e-8  # so that a memory whose errors are all 0 can still be sampled
_POWERS = 1e-30, 1e28  # A priority to the power α stays in this range, so that float32 holds their sum.
_BETA = 0.4


class ReplayBuffer:
    """A replay memory that keeps the latest transitions, each entry in its own dtype.

    A batch of shape `[steps, envs]` holds consecutive steps, and goes on from the batch before it if it has as many
    envs. Batches may have any width. A flat one has no order, so no sample looks ahead from its transitions.

    With `n_step` above 1, a sample looks up to that many steps ahead in its env. It stops at the end of its episode, at
    the newest transition, and before a batch from another source. Its `reward` is then the discounted sum over those k
    steps, its `next_obs`, `terminated` and `truncated` are the last step's, and its `discount` is `gamma ** k`.

    `add`, `sample` and `set_priority` work inside a jitted function too, which reads the transitions where they lie.

    Args:
        capacity: The number of transitions that it holds.
        n_step: The most steps that one sample spans.
        gamma: The discount within such a sample.
        prioritized: The exponent α. A transition is drawn in proportion to its priority to this power, so 0 is uniform.
    """

    _alpha = 0.0
    _priorities: Priorities | None = None

    def __init__(self, capacity: int, *, n_step: int = 1, gamma: float = 0.99, prioritized: float = 0.0) -> None:
        self._alpha = number("prioritized", prioritized)
        if self._alpha < 0:
            raise InputError(f"prioritized is the exponent α, and must be 0 or more, not {prioritized!r}.")
        self.capacity = integer("capacity", capacity, minimum=1, maximum=_MOST_PRIORITIES if prioritized else None)
        self._n_step = integer("n_step", n_step, minimum=1)
        self._gamma = probability("gamma", gamma)
        self._ring = Ring(self.capacity)
        self._priorities = Priorities(self.capacity) if prioritized else None

    def __len__(self) -> int:
        return len(self._ring)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also reads the pickles of release 0.1, which kept the rows in a TensorDict."""
        vars(self).update(state)
        if "_ring" not in state:
            storage, added, width = map(vars(self).pop, ("_storage", "_added", "_num_envs"))
            self._ring = Ring(self.capacity)
            self._ring.restore({} if storage is None else _tensors(storage), added, width)

    @torch.no_grad()
    def add(self, batch: TensorDictBase) -> None:
        """Copies in every transition of `batch`, over the oldest ones once the memory is full.

        In a prioritised memory they get the highest priority so far, which is 1 at first.
        """
        if not isinstance(batch, TensorDictBase) or not batch.batch_size:
            raise InputError(
                "ReplayBuffer.add takes a TensorDict with a batch size, such as Collector.collect returns."
            )
        shape, count, ring = batch.batch_size, batch.numel(), self._ring
        if 0 in shape:
            return
        rows = {key: value.reshape(count, *value.shape[len(shape) :]) for key, value in _tensors(batch).items()}
        if self._n_step > 1:
            _check_for_n_step(rows, shape)
            rows = streams.with_cuts(rows) if shape[1:] == (1,) else rows
        ring.admit(rows)
        width = min(shape[1], self.capacity) if len(shape) == 2 else self.capacity
        streams.follow(ring, rows, width, compare=self._n_step > 1)
        ring.append(rows)
        if priorities := self._priorities:
            reader = ring.reader()
            if not priorities.levels:
                priorities.allocate(reader.device)
            slots = reader.slots_by_age(torch.arange(min(count, self.capacity), device=reader.device))
            priorities.set(slots, priorities.highest.expand(len(slots)).clone())

    def sample(
        self, shape: int | tuple[int | Count, ...], *, beta: float | Tensor | None = None, length: int | None = None
    ) -> TensorDict:
        """Transitions drawn with replacement, by torch's generator.

        With priorities or a `beta`, each has an "index" for `set_priority`, and an importance "weight". That is its
        chance to the power -β, divided by the largest such weight along the last axis of `shape`.

        Args:
            shape: The batch size of the result. `(updates, batch_size)` gathers many batches at once.
            beta: The exponent β, from 0 to 1. A prioritised memory's default is 0.4.
            length: Draws sequences of so many consecutive steps of one env, as one more axis. Each is drawn by the
                priority of its first step. They may span episodes: "ended" is true on a step that the next one does not
                go on from. Their steps are single ones, whatever `n_step` is.
        """
        reader = self._ring.reader()
        first, *others = (shape or (1,)) if isinstance(shape, tuple | list) else (shape,)
        count = first if isinstance(first, Count) else Count(first, first)
        sizes = cast(list[int], others)
        lead = (count.rows, *sizes) if shape != () else ()
        if length is None:
            slots, chances = self._draw(reader, count, math.prod(sizes))
            entries = self._look_ahead(reader, slots) if self._n_step > 1 else self._gather(reader, slots)
        else:
            length = integer("length", length, minimum=1, maximum=self.capacity)
            slots, chances = self._draw_sequences(reader, math.prod(lead), length)
            entries = self._gather(reader, slots)

        added: dict[Key, Tensor] = {}
        if self._priorities or beta is not None:
            weights = _weights(chances, _BETA if beta is None else beta, lead, reader.device)
            added = {"index": reader.index_of(slots), "weight": weights.repeat_interleave(length or 1)}
        if length is not None:
            lead = (*lead, length)
            if entries.keys() >= set(streams.ENDS):
                sequences = {key: rows.unflatten(0, (-1, length)) for key, rows in entries.items()}
                added["ended"] = streams.ended(sequences).flatten(0, 1)
        if clashes := added.keys() & entries.keys():
            raise InputError(f"This sample adds {min(clashes)!r}, which the transitions have already. Rename theirs.")
        shaped: Any = {key: rows.view((*lead, *rows.shape[1:])) for key, rows in (entries | added).items()}
        return TensorDict(shaped, lead, device=reader.device)

    @torch.no_grad()
    def set_priority(self, index: Tensor, priority: Tensor) -> None:
        """Sets the priorities of sampled transitions, such as to their absolute TD errors.

        One for a transition that has been overwritten since is dropped, and of two for the same one the higher counts.
        A uniform memory drops them all.

        Args:
            index: A sample's "index".
            priority: One for each index. A negative, NaN or infinite one raises, and one below 1e-8 counts as that.
        """
        reader = self._ring.reader()
        index, priority = (torch.as_tensor(values, device=reader.device) for values in (index, priority))
        if index.dtype not in (torch.int32, torch.int64) or index.shape != priority.shape:
            raise InputError(
                f'set_priority takes a sample\'s "index" and one priority for each, but got {index.dtype} of shape '
                f"{list(index.shape)} and priorities of shape {list(priority.shape)}."
            )
        index, priority = index.flatten().long(), priority.flatten().float()
        is_valid = (priority >= 0) & (priority < math.inf)
        is_known, is_held = reader.find(index)
        demand(is_valid, "A priority is negative, NaN or infinite")
        demand(is_known, 'An index is not one that this memory has given as a sample\'s "index"')
        if self._priorities and len(index):
            kept = is_valid & is_known & is_held
            powers = (priority.clamp(min=_LOWEST_PRIORITY) ** self._alpha).clamp(*_POWERS)
            self._priorities.set(torch.where(kept, index % self.capacity, self.capacity), torch.where(kept, powers, 0))

    def state_dict(self) -> dict[str, Any]:
        """A copy of the transitions held, of their order and priorities, and of where the next one goes."""
        ring = self._ring
        rows: Any = {key: column[: ring.held].clone() for key, column in ring.columns.items()}
        state = {"capacity": self.capacity, "added": ring.added, "streams": rows.pop(STREAM, torch.zeros(0, 2))}
        if (tree := self._priorities) and tree.levels:
            levels = [level.clone() for level in tree.levels]
            state["priorities"] = {"alpha": self._alpha, "levels": levels, "highest": tree.highest.clone()}
        return state | {"transitions": TensorDict(rows).to_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replaces the contents by those that `state_dict` returned, from a memory of the same capacity."""
        if state["capacity"] != self.capacity:
            raise InputError(f"This state was saved from a replay memory of {state['capacity']}, not {self.capacity}.")
        ring = self._ring
        held = _tensors(TensorDict(state["transitions"], min(state["added"], self.capacity)))
        ring.restore(held, state["added"], state["streams"] if "streams" in state else state["num_envs"])
        if tree := self._priorities:
            tree.levels = []
            if ring.added:
                tree.allocate(ring.tag.device)
                self._restore_priorities(tree, state.get("priorities"))

    def _restore_priorities(self, tree: Priorities, saved: dict[str, Any] | None) -> None:
        """Those of a memory with another α are converted, and a uniform memory's are all 1."""
        if saved:
            for level, values in zip(tree.levels, saved["levels"], strict=True):
                level.copy_(values)
            tree.highest.copy_(saved["highest"] ** (self._alpha / saved["alpha"])).clamp_(*_POWERS)
        if not saved or saved["alpha"] != self._alpha:
            powers = tree.levels[0].view(-1)[: self._ring.held] ** (self._alpha / saved["alpha"] if saved else 0)
            tree.set(torch.arange(len(powers), device=powers.device), powers.clamp(*_POWERS))

    def _draw(self, reader: Reader, count: Count, size: int) -> tuple[Tensor, Tensor | None]:
        """`count.rows * size` slots, and unless the memory is uniform, numbers in proportion to their chances."""
        if self._priorities is None:
            return reader.draw(count, size), None
        slots, chances = self._priorities.draw(count.rows * size)
        require(chances > 0, EMPTY)
        return slots, chances

    def _draw_sequences(self, reader: Reader, count: int, length: int) -> tuple[Tensor, Tensor | None]:
        """`_draw`, with all the slots of each sequence. It draws many first steps, and keeps those that have room."""
        first, chances = self._draw(reader, Count(1, 1), 4 * count + 32 * length)
        steps = torch.arange(length, device=reader.device)
        _, fits = streams.ahead(reader, first, steps[-1:])
        fitting = fits.cumsum(0)
        problem = f"The replay memory has too few sequences of {length} steps"
        demand(fitting[-1] > 0, f"{problem}. Add more batches of shape [steps, envs] first")
        wanted = torch.arange(count, device=reader.device) % fitting[-1].clamp(min=1)
        chosen = torch.searchsorted(fitting, wanted, right=True).clamp(max=len(first) - 1)
        slots, _ = streams.ahead(reader, first[chosen], steps[:, None])
        return slots.T.flatten(), None if chances is None else chances[chosen]

    def _gather(self, reader: Reader, slots: Tensor) -> dict[Key, Tensor]:
        return {key: reader.take(key, slots) for key in self._ring.columns if key != STREAM}

    def _look_ahead(self, reader: Reader, first: Tensor) -> dict[Key, Tensor]:
        """The n-step transitions that start in these slots."""
        # All the steps are read at once. If each read waited for the last, XLA's code would grow as n_step².
        steps = torch.arange(self._n_step, device=first.device)[:, None]
        slots, follows = streams.ahead(reader, first, steps)
        rewards, terminated, truncated = (
            reader.take(key, slots.flatten()).view(slots.shape) for key in ("reward", *streams.ENDS)
        )
        stops = terminated.logical_or(truncated) | ~follows.roll(-1, 0)
        taken = torch.where(stops, steps.float(), self._n_step - 1).amin(0)  # Torch's amin is slow for integers.
        last = slots.gather(0, taken.long().clamp(0, self._n_step - 1)[None])[0]

        reward = rewards[0]
        discount = torch.full_like(reward, self._gamma)
        made: dict[Key, Tensor] = {}
        if TURN_SIGN in self._ring.columns:  # Each reward counts from the side of the first step's mover.
            signs = reader.take(TURN_SIGN, slots.flatten()).view(slots.shape).where(steps <= taken, 1).cumprod(0)
            rewards, made[TURN_SIGN] = rewards * signs.roll(1, 0), signs[-1]
        for step in range(1, self._n_step):
            goes_on = taken >= step
            reward = torch.where(goes_on, reward + discount * rewards[step], reward)
            discount = torch.where(goes_on, discount * self._gamma, discount)
        made["reward"] = reward

        def entry(key: Key) -> Tensor:
            name = key if isinstance(key, str) else key[0]
            return made[key] if key in made else reader.take(key, last if name in _FROM_LAST_STEP else first)

        return {key: entry(key) for key in self._ring.columns if key != STREAM} | {"discount": discount}


def _check_for_n_step(rows: dict[Key, Tensor], shape: torch.Size) -> None:
    if len(shape) > 2:
        raise InputError(f"With n_step, a batch must be [steps, envs] or flat, not {list(shape)}.")
    for key in ("reward", *streams.ENDS):
        if key not in rows or rows[key].numel() != shape.numel():
            raise InputError(f"With n_step, a batch needs {key!r}, with one value for each transition.")


def _weights(chances: Tensor | None, beta: float | Tensor, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """The importance weights of samples of this shape, flat."""
    if isinstance(beta, Tensor):
        demand((beta >= 0) & (beta <= 1), "beta must be between 0 and 1")
    else:
        probability("beta", beta)
    if chances is None or not len(chances):
        return torch.ones(math.prod(shape), device=device)
    batches = chances.view(shape or (1,))
    return ((batches.amin(-1, keepdim=True) / batches) ** beta).clamp(max=1).flatten()


def _tensors(batch: TensorDictBase) -> dict[Key, Tensor]:
    """Every tensor of a batch, nested ones included."""
    return cast(dict[Key, Tensor], dict(batch.items(include_nested=True, leaves_only=True)))
