"""Holds back Ctrl-C and SIGTERM until a run is at a point from which it can be resumed."""

import signal
import threading
from typing import Any, Self


class Interrupted(KeyboardInterrupt):
    """Its text, if any, says how to go on."""

    def __init__(self, number: int = signal.SIGINT, advice: str = "") -> None:
        super().__init__(advice)
        self._number, self.exit_status = number, 128 + number

    def __reduce__(self) -> tuple[Any, ...]:
        """A process pool pickles what its workers raise."""
        return Interrupted, (self._number, str(self))


class Interrupts:
    """A context manager. A second Ctrl-C is not held back. Outside the main thread it does nothing."""

    def __init__(self) -> None:
        self.pending = 0
        """The number of the signal that has come, if one has."""
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _receive(self, number: int, _: object) -> None:
        if self.pending == number == signal.SIGINT:
            raise Interrupted(number)
        self.pending = self.pending or number
