"""Standard output during a run: `--quiet` turns ours off, and a reader that has gone away ends nothing."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

_READER_GONE = errno.EPIPE, errno.EIO  # a closed pipe, and a closed terminal
_silencers: list[object] = []
_line_is_open = False


def say(text: str, end: str = "\n") -> None:
    """Prints progress or a summary. One write takes all of it, so that the lines of two threads do not mix."""
    global _line_is_open
    if not _silencers and sys.stdout is not None:
        print(text + end, end="", file=_Forgiving(sys.stdout), flush=True)
        _line_is_open = not end


def say_compiling(subject: str) -> None:
    """Tells what a run is waiting for, on a line of its own below any progress bar."""
    say("\n" * _line_is_open + f"Compiling {subject} ...")


@contextlib.contextmanager
def quietly(quiet: bool) -> Iterator[None]:
    """With `quiet`, `say` prints nothing, in any thread. Either way, the user's own `print` survives a closed pipe."""
    with contextlib.ExitStack() as stack:
        if quiet:
            _silencers.append(stack)
            stack.callback(_silencers.remove, stack)
        if sys.stdout is not None and not isinstance(sys.stdout, _Forgiving):
            stack.enter_context(contextlib.redirect_stdout(_Forgiving(sys.stdout)))
        if sys.stderr is not None and not isinstance(sys.stderr, _Forgiving):
            stack.enter_context(contextlib.redirect_stderr(_Forgiving(sys.stderr)))
        yield


class _Forgiving:
    """A stream that drops its text once nothing reads it any more."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._unless_reader_gone():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._unless_reader_gone():
            self._stream.flush()

    @contextlib.contextmanager
    def _unless_reader_gone(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _READER_GONE:
                raise
            with contextlib.suppress(OSError, AttributeError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())  # Python flushes once more at exit.
