"""Keeps compiled calls apart from recordings. Calls may run side by side, but a recording runs alone.

A recording changes tensors, random generators and torch's settings for a moment, and then puts them back. A call in
another thread would see those changes, or have its own undone.
"""

import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from tandemrl.bridge.lowering.checking.audit import Schedule

_exclusive = threading.RLock()
_of_threads: weakref.WeakSet[Any] = weakref.WeakSet()
_local = threading.local()


def calling() -> AbstractContextManager[Any]:
    """A context in which no other thread records. Do not enter `recording` from inside it."""
    lock = getattr(_local, "lock", None)
    if lock is None:
        lock = threading.RLock()
        with _exclusive:
            _of_threads.add(lock)
        _local.lock = lock
    return lock


class running:
    """`calling`, which also books its time as the work of the recordings that have these schedules."""

    def __init__(self, schedules: Iterable[Schedule]) -> None:
        self._schedules = schedules

    def __enter__(self) -> None:
        calling().__enter__()
        self._start = time.perf_counter()

    def __exit__(self, *error: object) -> None:
        for schedule in self._schedules:
            schedule.working_seconds += time.perf_counter() - self._start
        calling().__exit__(None, None, None)


@contextmanager
def recording() -> Iterator[None]:
    """A context in which no other thread records or is `calling`."""
    with _exclusive, ExitStack() as stack:
        for lock in list(_of_threads):
            stack.enter_context(lock)
        yield
