"""Where this process's time goes: compiling, or collecting."""

import threading
import time


class _Ledger(threading.local):
    """The seconds that one thread has spent in each section."""

    def __init__(self) -> None:
        self.seconds = {"compile": 0.0, "collect": 0.0}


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
