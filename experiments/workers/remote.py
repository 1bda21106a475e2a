"""Both ends of a call to a worker in another process. The request and the reply travel as pickles."""

import contextlib
import gc
import sys
import tempfile
import warnings
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Generic, cast

import cloudpickle

from tandemrl.experiments.workers.failures import RUN_FAILURES, as_run_failures
from tandemrl.experiments.workers.user_code import UserCode
from tandemrl.experiments.workers.worker import Value, Worker, import_trainer

if TYPE_CHECKING:
    from tandemrl.experiments.workers.trainer import Trainer


def thread_limits(count: int) -> dict[str, str]:
    """The environment variables that hold torch, NumPy and XLA to `count` threads, if set before their import."""
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PJRT_NPROC"), str(count))


class RemoteWorker(Worker):
    """The driver's end. It raises the worker's errors and repeats its warnings."""

    def _call(self, request: Callable[["Trainer"], Value]) -> Value:
        reply: _Reply[Value] = cloudpickle.loads(self._exchange(cloudpickle.dumps(request)))
        for warning in reply.warnings:
            warnings.warn(warning.text, warning.category(), stacklevel=1)
        if reply.error is not None:
            raise reply.error
        return cast(Value, reply.value)

    @abstractmethod
    def _exchange(self, request: bytes) -> bytes:
        """Has the worker's `TrainerServer` serve `request`, and returns the reply. May raise `WorkerLostError`."""


class TrainerServer:
    """The worker's end. It has its process to itself, so it keeps compiled programs from one job to the next.

    Args:
        shares_disk: Whether it can reach the driver's files. If not, it works in a temporary folder.
    """

    def __init__(self, code: UserCode, *, shares_disk: bool) -> None:
        trainer_class = import_trainer()
        gc.freeze()  # The garbage collector need never scan what has been imported.
        self._temporary = None if shares_disk else tempfile.TemporaryDirectory(prefix="tandemrl-")
        scratch = Path(self._temporary.name) if self._temporary else None
        self._trainer = trainer_class(code.install(scratch), inline=False, scratch=scratch)

    def serve(self, request: bytes) -> bytes:
        """Applies the pickled function to the trainer. The reply holds its value or its error, and its warnings."""
        reply: _Reply[object] = _Reply()
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("default", category=DeprecationWarning)  # The driver's filters decide on these.
            try:
                with as_run_failures():
                    reply.value = cloudpickle.loads(request)(self._trainer)
            except RUN_FAILURES as error:
                reply.error = error
        for warning in caught:
            classes = [(base.__module__, base.__qualname__) for base in warning.category.__mro__]
            reply.warnings.append(_Warning(str(warning.message), classes))
        return cloudpickle.dumps(reply)


@dataclass(frozen=True)
class _Warning:
    """A warning whose category travels by name, since unpickling one of torch's would import torch in the driver."""

    text: str
    classes: list[tuple[str, str]]
    """The module and the name of its category, and then of each of the category's bases."""

    def category(self) -> type[Warning]:
        """The first of the classes that this process has imported."""
        for module, name in self.classes:
            with contextlib.suppress(KeyError, AttributeError):
                found = attrgetter(name)(sys.modules[module])
                if isinstance(found, type) and issubclass(found, Warning):
                    return found
        return Warning


@dataclass
class _Reply(Generic[Value]):
    value: Value | None = None
    error: Exception | None = None
    warnings: list[_Warning] = field(default_factory=list)
