"""Keeps a run's global state apart from its caller's, and from that of the runs that it takes turns with."""

import json
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from tandemrl.bridge.lowering.capture.modes import Modes
from tandemrl.experiments.evaluation.policies import GENERATORS
from tandemrl.jaxenvs.keys import seed_data


def seed_streams(seed: int) -> None:
    """Seeds Python's and NumPy's global random streams."""
    random.seed(seed)
    np.random.seed(seed_data(seed))


def streams_as_text() -> str:
    """Where Python's and NumPy's streams stand, for a checkpoint. The agent's own state has torch's."""
    return json.dumps([random.getstate(), np.random.get_state(legacy=False)], default=np.ndarray.tolist)


def restore_streams(text: str) -> None:
    """Goes back to what `streams_as_text` gave."""
    (version, words, gauss), numpys = json.loads(text)
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(numpys)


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
    """A context with one run's own torch modes and random streams. They begin as copies of the process's."""

    def __init__(self) -> None:
        self._set_aside = _Surroundings()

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
        with GENERATORS:
            coming, self._set_aside = self._set_aside, _Surroundings()
            coming.apply()
