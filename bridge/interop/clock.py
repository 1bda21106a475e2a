"""Where this process's time goes: compiling, or collecting."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class _Ledger(threading.local):
    def __init__(self) -> None:
        self.seconds = {"compile": 0.0, "collect": 0.0}


_ledger = _Ledger()


@contextmanager
def section(name: str) -> Iterator[None]:
    """Books the time spent inside under `name`, less what nested sections book for themselves."""
    seconds = _ledger.seconds
    booked, start = sum(seconds.values()), time.perf_counter()
    try:
        yield
    finally:
        seconds[name] += time.perf_counter() - start - (sum(seconds.values()) - booked)


def totals() -> dict[str, float]:
    """The seconds that the calling thread has booked so far, by section."""
    return dict(_ledger.seconds)
