"""The exceptions that every layer shares, and the wording that their messages share."""

import difflib
from collections.abc import Iterable
from pathlib import PurePath


class InputError(ValueError):
    """Something the user gave is wrong. The command line prints the message and exits with 2."""


class ActionSpaceError(InputError):
    """An agent cannot act in its env's action space."""


class LoweringError(RuntimeError):
    """A torch function cannot run as a JAX program. No tensor or Python value was changed."""


class RunError(RuntimeError):
    """A run or study has begun and cannot go on. The command line prints the message and exits with 1."""


class LateInputError(RunError, ValueError):
    """A mistake of the user's, such as an invalid action, that showed only after the run had written its folder."""


class DivergedError(RunError):
    """A run has diverged: a loss, reward, observation or weight is NaN or infinite."""


def unknown(kind: str, name: str, choices: Iterable[str]) -> InputError:
    """The error for a `name` that is none of `choices`, with the nearest match."""
    by_lower = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(str(name).lower(), by_lower, n=1, cutoff=0.5)
    message = f"Unknown {kind} {name!r}."
    if near:
        message += f" Did you mean {by_lower[near[0]]!r}?"
    if by_lower and (not near or len(by_lower) <= 8):
        message += f" Choose from: {', '.join(by_lower.values())}."
    return InputError(message)


def refuse_file_as_module(reference: str) -> None:
    """Raises if a `module:Class` reference names a .py file in place of its module."""
    file, _, name = reference.partition(":")
    if not file.endswith(".py"):
        return
    path = PurePath(file).with_suffix("")
    importable = all(part.isidentifier() for part in path.parts)
    module = ".".join(path.parts) if importable else path.name
    where = "" if importable else f", with {path.parent} on PYTHONPATH"
    raise InputError(f"{reference} names a file. Name its module instead: {module}:{name or 'Class'}{where}.")


def counted(number: int, noun: str) -> str:
    """The number with its noun, as in "1 trial" or "2,000 steps"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
