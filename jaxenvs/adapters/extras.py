"""Imports an optional package, or says how to install it."""

import importlib
from types import ModuleType

from tandemrl._errors import InputError


def require(module: str, extra: str) -> ModuleType:
    """Imports `module`, or raises an error that names the `extra` of tandemrl which installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        absent = isinstance(error, ModuleNotFoundError) and error.name == package
        problem = f"{package} is not installed" if absent else f"{module} cannot be imported ({error})"
        raise InputError(f"{problem}. Run: {install_command(extra)}") from None


def install_command(extra: str) -> str:
    """The shell command that installs one of tandemrl's extras."""
    return f'pip install "tandemrl[{extra}]"'
