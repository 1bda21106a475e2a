"""The `callback=` of `train` and `resume`."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING

from tandemrl._errors import InputError

if TYPE_CHECKING:
    from tandemrl.agents.progress import Progress

UserCallback = Callable[["Progress"], object]


def check_callback(callback: object) -> None:
    """Refuses anything but None or a function of one argument."""
    if callback is None:
        return
    try:
        inspect.signature(callback).bind(None)  # type: ignore[arg-type]
    except ValueError:  # Some of Python's own functions have no signature to read.
        pass
    except TypeError:
        raise InputError(f"callback must be a function that takes one Progress, not {callback!r}.") from None


def asks_to_stop(answer: object) -> bool:
    """Whether a callback has returned True: Python's, NumPy's or torch's. A `file.write` returns a count, for one."""
    return (answer.tolist() if hasattr(answer, "tolist") else answer) is True
