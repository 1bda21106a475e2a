"""Holding back Ctrl-C and SIGTERM until a run is at a point from which it can be resumed."""

import signal
import threading
from typing import Any, Self


class Interrupted(KeyboardInterrupt):
    """A signal has stopped a run or a study. The text, if any, says how to go on."""

    def __init__(self, number: int = signal.SIGINT, advice: str = "") -> None:
        super().__init__(advice)
        self.signal_number = number
        self.exit_status = 128 + number
        """What a shell reports of a program that this signal has ended."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Keeps the signal's number when a process pool pickles what its worker raised."""
        return Interrupted, (self.signal_number, str(self))


class Interrupts:
    """A context manager that notes SIGINT and SIGTERM in `pending`, instead of letting them stop the program.

    A second Ctrl-C raises at once. Outside the main thread, where Python takes no signals, it does nothing.
    """

    def __init__(self) -> None:
        self.pending = 0
        """The number of the signal that has come, or 0."""
        self.is_urgent = False
        """Whether a second Ctrl-C has come."""
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous_handlers[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def _receive(self, number: int, _: object) -> None:
        if self.pending == number == signal.SIGINT:
            self.is_urgent = True
            raise Interrupted(number)
        self.pending = self.pending or number
