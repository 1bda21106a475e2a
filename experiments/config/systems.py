"""The operating systems that runs work on."""

import platform

from tandemrl._errors import InputError

WINDOWS_ADVICE = (
    "Runs and studies need Linux or macOS. On Windows, use WSL2: run `wsl --install`, and install tandemrl inside it."
)


def on_windows() -> bool:
    """Whether this is Windows itself. WSL2 counts as Linux."""
    return platform.system() == "Windows"


def refuse_windows() -> None:
    """Runs need process groups, inherited sockets, and to replace files that another process has open."""
    if on_windows():
        raise InputError(WINDOWS_ADVICE)
