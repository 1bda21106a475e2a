"""Where this process's time goes: compiling, or collecting. It also says what a long wait is for."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS_BEFORE_TELLING = 2.0


class _Ledger(threading.local):
    """The seconds that one thread has spent in each section."""

    def __init__(self) -> None:
        self.seconds = {"compile": 0.0, "collect": 0.0}
        self.listener: Callable[[str], None] | None = None
        self.subject = "a program"


_ledger = _Ledger()


class section:
    """A context that books its time under `name`, less what nested sections book for themselves."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        self._unbooked = time.perf_counter() - sum(_ledger.seconds.values())

    def __exit__(self, *error: object) -> None:
        seconds = _ledger.seconds
        seconds[self._name] += time.perf_counter() - sum(seconds.values()) - self._unbooked


def totals() -> dict[str, float]:
    """The seconds that the calling thread has booked so far, by section."""
    return dict(_ledger.seconds)


@contextmanager
def telling(listener: Callable[[str], None]) -> Iterator[None]:
    """A context in which `listener` is told, from another thread, what this one has been compiling for a while."""
    before, _ledger.listener = _ledger.listener, listener
    try:
        yield
    finally:
        _ledger.listener = before


@contextmanager
def waiting_for(subject: str) -> Iterator[None]:
    """A context that gives the words for what is compiled in it."""
    before, _ledger.subject = _ledger.subject, subject
    try:
        yield
    finally:
        _ledger.subject = before


@contextmanager
def compiling() -> Iterator[None]:
    """A context for XLA's own work. Loading a program from the cache is over before any listener is told."""
    timer = threading.Timer(_SECONDS_BEFORE_TELLING, _ledger.listener or str, [_ledger.subject])
    if _ledger.listener:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if _ledger.listener:
            timer.join()  # A check is less strict beside another thread.
