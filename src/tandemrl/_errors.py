"""The exceptions that every layer shares, and the wording that their messages share."""

import difflib
import re
from collections.abc import Iterable
from pathlib import PurePath
from urllib.parse import quote, unquote

# People leave @, / and spaces in a password unescaped, so it runs to the last @. Digits alone are a port.
_PASSWORD_BEFORE_HOST = re.compile(r"(:/{1,2}[^\s/:\[]*:)((?:(?!://)\S)+|(?!\d+\b)(?:(?!://).)+)(?=@)")
_PASSWORD_IN_QUERY = re.compile(
    r"((?:[?&;]|%3B)\w*(?:password|passwd|pwd|token|secret)(?:=|%3D))((?:(?!%3B)[^\s&;'\"`])+)", re.IGNORECASE
)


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


class BadValueError(RunError, ValueError):
    """A compiled call has met a value on which torch raises, or an integer beyond its 32 bits."""


class BadIndexError(BadValueError, IndexError):
    """A compiled call has met an index that is out of range."""


class DivergedError(RunError):
    """A run has diverged: a loss, reward, observation or weight is NaN or infinite."""


def unknown(kind: str, name: str, choices: Iterable[str]) -> InputError:
    """The error for a `name` that is none of `choices`, with the nearest one if that is near."""
    choices = list(dict.fromkeys(choices))
    near = nearest(str(name), choices)
    message = f"Unknown {kind} {name!r}."
    if near:
        message += f" Did you mean {near!r}?"
    if choices and (not near or len(choices) <= 8):
        message += f" Choose from: {', '.join(choices)}."
    return InputError(message)


def nearest(name: str, choices: Iterable[str]) -> str | None:
    """The one of `choices` that `name` was most likely meant to be, or None if none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    typed = name.lower()
    by_likeness = difflib.get_close_matches(typed, by_lower, n=max(len(by_lower), 1), cutoff=0)
    return next((by_lower[choice] for choice in by_likeness if _is_near(typed, choice)), None)


def _is_near(typed: str, choice: str) -> bool:
    """Whether `typed` looks like `choice` misspelt, or like some of its words."""
    typed, choice = (re.sub(r"[-_/:]", " ", text).strip() for text in (typed, choice))
    if len(typed) == len(choice) > 2:  # In a short name, one slip is a large share.
        wrong = sum(ours != theirs for ours, theirs in zip(typed, choice, strict=True))
        if wrong == 1 or (wrong == 2 and sorted(typed) == sorted(choice)):
            return True
    is_part = len(typed) > 2 and (f" {typed}" in f" {choice}" or typed.startswith(f"{choice} "))
    return is_part or difflib.SequenceMatcher(None, typed, choice).ratio() >= 0.75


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


def without_password(text: str, url: str = "") -> str:
    """`text` with *** for the password of each URL in it.

    Args:
        url: The URL that `text` is about, if it is a library's error. Its password is then hidden outside of URLs too,
            whole or in pieces, since a parser that stumbles over a password quotes the piece where it did.
    """
    patterns = _PASSWORD_BEFORE_HOST, _PASSWORD_IN_QUERY
    passwords = [match[2] for pattern in patterns for match in pattern.finditer(url)]
    for pattern in patterns:
        text = pattern.sub(r"\1***", text)
    forms = {form for password in passwords for form in (password, unquote(password), quote(password, safe=""))}
    pieces = {piece for password in passwords for piece in re.split(r"[@:/?#\[\]\s]", password) if len(piece) > 2}
    for secret in sorted(forms | pieces, key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", text, flags=re.IGNORECASE)
    return text
