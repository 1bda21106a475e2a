"""Tells the user's code from the libraries under it, by where its file lies."""

import enum
import functools
import importlib.util
import linecache
import os
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any


class Origin(enum.Enum):
    """Whose code something is."""

    USER = enum.auto()
    PACKAGE = enum.auto()
    """An installed package, which may be the user's own."""
    FOUNDATION = enum.auto()
    """What the lowering stands on: the standard library, torch, tensordict, NumPy, JAX, Gymnasium, the bridge."""


def _folders(*packages: str) -> list[Path]:
    specs = filter(None, map(importlib.util.find_spec, packages))
    return [Path(folder).resolve() for spec in specs for folder in spec.submodule_search_locations or ()]


_BRIDGE = Path(__file__).resolve().parents[1]
_FOUNDATIONS = [_BRIDGE, *_folders("torch", "tensordict", "numpy", "jax", "jaxlib", "gymnasium")]
_STANDARD_LIBRARY = Path(os.__file__).resolve().parent
_CALLERS = f"{__package__}.recording.record", f"{__package__}.checking.effects"  # of the user's function


@functools.cache
def _origin_of_file(file: str) -> Origin:
    path = Path(file).resolve()
    if any(map(path.is_relative_to, _FOUNDATIONS)):
        return Origin.FOUNDATION
    if "site-packages" in path.parts or "dist-packages" in path.parts:
        return Origin.PACKAGE
    return Origin.FOUNDATION if path.is_relative_to(_STANDARD_LIBRARY) else Origin.USER


def origin_of_code(code: CodeType, module_globals: dict[str, Any]) -> Origin:
    """Whose a function is. Generated code, such as a dataclass's `__init__`, belongs to the module that it runs in."""
    file = code.co_filename
    if file.startswith("<frozen "):
        return Origin.FOUNDATION
    if file.startswith("<"):
        file = module_globals.get("__file__") or ""
    return _origin_of_file(file) if file else Origin.USER


def origin_of_module(module: ModuleType) -> Origin:
    """Whose a module is. One without a file is built into Python, or else belongs to its top-level package."""
    attributes = vars(module)
    file = attributes.get("__file__")
    if isinstance(file, str) and os.path.isabs(file):
        return _origin_of_file(file)
    name = attributes.get("__name__") or ""
    if name in sys.builtin_module_names:
        return Origin.FOUNDATION
    package = sys.modules.get(name.partition(".")[0], module)
    return Origin.USER if package is module else origin_of_module(package)


def origin_of_class(kind: type) -> Origin:
    """Whose a class is."""
    name = kind.__module__
    module = sys.modules.get(name) if isinstance(name, str) else None
    return origin_of_module(module) if isinstance(module, ModuleType) else Origin.USER


def is_bridge(module_name: object) -> bool:
    """Whether a module is one of the bridge's own."""
    return isinstance(module_name, str) and module_name.startswith("tandemrl.bridge")


def describe_line(file: str, number: int) -> str:
    """A line's place and text, as errors quote it."""
    text = linecache.getline(file, number).strip()
    return f"{file}:{number}" + (f" (`{text}`)" if text else "")


def user_line() -> str:
    """The innermost line of the user's code that is running."""
    return _blame(traceback.walk_stack(sys._getframe(1))) or "the backward pass"  # noqa: SLF001  (documented)


def failing_line(error: BaseException) -> str | None:
    """The innermost line of the user's code that `error` passed through."""
    return _blame(reversed(list(traceback.walk_tb(error.__traceback__))))


def user_stacklevel() -> int:
    """The `stacklevel` with which the caller's warning points to the code that called the bridge."""
    for level, (frame, _) in enumerate(traceback.walk_stack(sys._getframe(1)), start=1):  # noqa: SLF001
        if origin_of_code(frame.f_code, frame.f_globals) is not Origin.FOUNDATION:
            return level
    return 1


def _blame(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """The first line of the user's. A package's line stands in where the recorded function is all the package's."""
    in_package = None
    for frame, number in frames:
        origin = origin_of_code(frame.f_code, frame.f_globals)
        if origin is Origin.USER:
            return describe_line(frame.f_code.co_filename, number)
        if origin is Origin.PACKAGE:
            in_package = in_package or describe_line(frame.f_code.co_filename, number)
        elif in_package and frame.f_globals.get("__name__") in _CALLERS:
            break
    return in_package
