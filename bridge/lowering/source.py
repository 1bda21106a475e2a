"""Tells the user's code from the libraries under it."""

import linecache
import sys
from types import FrameType

_LIBRARIES = {"torch", "tensordict", "numpy", "jax", "jaxlib", "gymnasium", *sys.stdlib_module_names} - {"__main__"}


def is_library(module: str | None) -> bool:
    """Whether a module's own variables are beyond the user's reach, and its lines of no use in an error."""
    module = module or ""
    return module.partition(".")[0] in _LIBRARIES or module.startswith("tandemrl.bridge")


def user_line() -> str:
    """The innermost line of the user's code that is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame and is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    if frame is None:
        return "the backward pass"
    text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" + (f" (`{text}`)" if text else "")
