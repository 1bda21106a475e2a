"""Keeps apart the runs that take turns in one thread."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from tandemrl.bridge.lowering.capture.modes import Modes
from tandemrl.jaxenvs.keys import seed_data


class _Surroundings:
    """What code changes in its process without naming it: torch's modes, and the global random streams."""

    def __init__(self) -> None:
        self._modes = Modes()
        self._streams = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
        self._on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def apply(self) -> None:
        self._modes.apply()
        random.setstate(self._streams[0])
        np.random.set_state(self._streams[1])
        torch.set_rng_state(self._streams[2])
        torch.cuda.set_rng_state_all(self._on_gpus)


class Isolation:
    """A context with one run's own torch modes and random streams. The streams start from its seed."""

    def __init__(self, seed: int) -> None:
        self._set_aside = _Surroundings()
        random.seed(seed)
        np.random.seed(seed_data(seed))
        torch.manual_seed(seed)
        self._swap()

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *error: object) -> None:
        self._swap()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Inside the context, one in which other runs have their turns."""
        with self:
            yield

    def _swap(self) -> None:
        coming, self._set_aside = self._set_aside, _Surroundings()
        coming.apply()
