"""The exceptions that every layer shares, and the wording of "did you mean"."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Something the user gave is wrong. The command line prints the message and exits with 2."""


class ActionSpaceError(InputError):
    """An agent cannot act in its env's action space."""


class LoweringError(RuntimeError):
    """A torch function cannot run as a JAX program. No tensor or Python value was changed."""


class RunError(RuntimeError):
    """A run or study has begun and cannot go on. The command line prints the message and exits with 1."""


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
