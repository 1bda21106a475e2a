"""Imports an optional package, or says how to install it."""

import importlib
from types import ModuleType

from tandemrl._errors import InputError


def require(module: str, extra: str) -> ModuleType:
    """Imports `module`, or raises an error that names the `extra` of tandemrl which installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == module.partition(".")[0]
        problem = "is not installed" if absent else f"cannot be imported ({error})"
        raise InputError(f"{module} {problem}. Run: {install_command(extra)}") from None


def install_command(extra: str) -> str:
    """The shell command that installs one of tandemrl's extras."""
    return f'pip install "tandemrl[{extra}]"'
