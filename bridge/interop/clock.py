"""Where this process's time goes: compiling, or collecting."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class _Ledger(threading.local):
    """The seconds that one thread has spent in each section."""

    def __init__(self) -> None:
        self.seconds = {"compile": 0.0, "collect": 0.0}


_ledger = _Ledger()


@contextmanager
def section(name: str) -> Iterator[None]:
    """Books the time spent inside under `name`, less what nested sections book for themselves."""
    seconds = _ledger.seconds
    booked = sum(seconds.values())
    start = time.perf_counter()
    try:
        yield
    finally:
        nested = sum(seconds.values()) - booked
        seconds[name] += time.perf_counter() - start - nested


def totals() -> dict[str, float]:
    """The seconds that the calling thread has booked so far, by section."""
    return dict(_ledger.seconds)
