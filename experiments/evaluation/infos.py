"""The scalar entries of an env's infos, averaged into one figure each."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tandemrl.bridge.envs.base import Infos

_SUCCESS = ("success", "is_success")
"""Names that are flags even as numbers, since robotics envs give them as 0.0 and 1.0."""
_MOST_WAITING = 256


class Mean(NamedTuple):
    """An average, and the number of steps or episodes that it is over."""

    value: float
    weight: int


class InfoTally:
    """An `InfoObserver` that averages each scalar entry. A nested one is named by its path, as in "reward/speed".

    A number is averaged over the steps that have it, and NaN counts as not having it. A flag gives the share of the
    finished episodes in which it was true at any step.

    Args:
        num_envs: How many envs step together.
        quotas: For each env, the number of its episodes that count. By default all do.
    """

    def __init__(self, num_envs: int, quotas: np.ndarray | None = None) -> None:
        self._num_envs = num_envs
        self._quotas = quotas
        self._waiting: list[tuple[Infos, Tensor]] = []
        """Steps that have not been read yet, since a read from a GPU makes the host wait."""
        self._raised: dict[str, np.ndarray] = {}
        """For each flag, whether it has been true in each env's unfinished episode."""
        self._sums: dict[str, float] = defaultdict(float)
        self._steps: dict[str, int] = defaultdict(int)
        self._episodes = 0
        self.has_entries = False
        """Whether the envs have given any info."""

    def observe(self, infos: Infos, ended: Tensor) -> None:
        """Takes one step or a rollout."""
        self.has_entries = True
        self._waiting.append((infos, ended))
        if len(self._waiting) >= _MOST_WAITING:
            self._read()

    def restart(self, quotas: np.ndarray | None = None) -> None:
        """Forgets the unfinished episodes. With `quotas`, that many of each env's next episodes count."""
        self._read()
        self._raised = {name: np.zeros(self._num_envs, bool) for name in self._raised}
        if quotas is not None:
            self._quotas = quotas

    def take(self) -> dict[str, Mean]:
        """The averages since the previous call."""
        self._read()
        counts = self._steps | dict.fromkeys(self._raised, self._episodes)
        means = {name: Mean(self._sums[name] / count, count) for name, count in sorted(counts.items()) if count}
        self._sums.clear()
        self._steps.clear()
        self._episodes = 0
        return means

    def state_dict(self) -> dict[str, Tensor]:
        """The flags of the unfinished episodes, which is all that is left after `take`."""
        return {name: torch.tensor(raised) for name, raised in self._raised.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Goes on from a `state_dict`."""
        self._raised = {name: raised.numpy().copy() for name, raised in state.items()}

    def _read(self) -> None:
        if not self._waiting:
            return
        steps, ends = zip(*self._waiting, strict=True)
        self._waiting = []
        ended = torch.cat([end.reshape(-1, self._num_envs) for end in ends]).numpy(force=True)
        counted = np.ones_like(ended)
        if self._quotas is not None:
            counted = ended.cumsum(0) - ended < self._quotas
            self._quotas = self._quotas - ended.sum(0)
        columns = _from_tensors(steps, ends) if isinstance(steps[0], Mapping) else _from_dicts(steps)
        self._episodes += int((ended & counted).sum())
        for name in self._raised.keys() | columns.keys():
            values = columns.get(name, np.zeros_like(ended))
            if name in self._raised or values.dtype == bool or name.rpartition("/")[2] in _SUCCESS:
                self._add_flag(name, values > 0, ended, counted)
            else:
                present = counted & ~np.isnan(values)
                self._sums[name] += float(values.sum(where=present, dtype=np.float64))
                self._steps[name] += int(present.sum())

    def _add_flag(self, name: str, flag: np.ndarray, ended: np.ndarray, counted: np.ndarray) -> None:
        times_true = flag.cumsum(0) + self._raised.get(name, False)
        at_latest_end = np.maximum.accumulate(np.where(ended, times_true, 0))
        at_previous_end = np.concatenate([np.zeros_like(at_latest_end[:1]), at_latest_end[:-1]])
        self._sums[name] += int((ended & counted & (times_true > at_previous_end)).sum())
        self._raised[name] = times_true[-1] > at_latest_end[-1]


def _from_tensors(steps: Sequence[Any], ends: Sequence[Tensor]) -> dict[str, np.ndarray]:
    """The scalar entries of a JAX env's infos, each as `[steps, envs]`."""
    parts = defaultdict(list)
    for info, ended in zip(steps, ends, strict=True):
        for name, value in _entries(info):
            if isinstance(value, Tensor) and value.numel() == ended.numel() and not value.is_complex():
                parts[name].append(value.reshape(-1, ended.shape[-1]))
    joined = {name: torch.cat(tensors) for name, tensors in parts.items()}
    return {name: (x if x.dtype == torch.bool else x.double()).numpy(force=True) for name, x in joined.items()}


def _from_dicts(steps: Sequence[Any]) -> dict[str, np.ndarray]:
    """The same of Gymnasium's own envs. Where an entry is missing, a number is NaN and a flag is false."""
    columns: dict[str, np.ndarray] = {}
    numbers = set()
    for step, infos in enumerate(steps):
        for index, info in enumerate(infos):
            for name, value in _entries(info):
                if isinstance(value, np.ndarray | np.generic) and value.size == 1:
                    value = value.item()
                if isinstance(value, int | float):
                    if name not in columns:
                        columns[name] = np.full((len(steps), len(infos)), np.nan)
                    columns[name][step, index] = value
                    if not isinstance(value, bool):
                        numbers.add(name)
    return {name: values if name in numbers else values > 0 for name, values in columns.items()}


def _entries(info: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in info.items():
        if isinstance(value, Mapping):
            yield from _entries(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value
