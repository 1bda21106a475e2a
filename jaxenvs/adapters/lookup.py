"""Finds an env by its name and checks its parameters, with errors that suggest near names. It imports no JAX."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tandemrl._errors import InputError, unknown


def spelled(kind: str, name: str, names: Iterable[str]) -> str:
    """The one of `names` that equals `name` in any letter case. `kind` says in the error what they are names of."""
    known = {candidate.lower(): candidate for candidate in names}
    if name.lower() not in known:
        raise unknown(kind, name, known.values())
    return known[name.lower()]


def check_names(id: str, given: Iterable[str], names: Iterable[str]) -> None:
    """Raises if one of the parameters that were `given` to the env `id` is not among its `names`."""
    names = list(names)
    for name in given:
        if name not in names:
            raise unknown(f"{id} parameter", name, names)


def named_keywords(factory: Callable[..., Any]) -> list[str]:
    """The keywords that the signature of `factory` names."""
    return [p.name for p in _parameters(factory) or () if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def keywords(factory: Callable[..., Any]) -> list[str] | None:
    """All the keywords that `factory` takes, or `None` if it may take any."""
    parameters = _parameters(factory)
    if parameters is None or any(p.kind is p.VAR_KEYWORD for p in parameters):
        return None
    return named_keywords(factory)


def check_call(id: str, factory: Callable[..., Any], kwargs: dict[str, Any]) -> None:
    """Raises a clear error if `factory` cannot be called with `kwargs`."""
    if (names := keywords(factory)) is not None:
        check_names(id, kwargs, names)
    try:
        inspect.signature(factory).bind(**kwargs)
    except ValueError:
        return
    except TypeError as error:
        raise InputError(f"Cannot make {id!r}: {error}.") from None


@contextmanager
def blaming(id: str, kwargs: dict[str, Any], advice: str = "") -> Iterator[None]:
    """Reports another package's failure to build the env `id` as a mistake in `kwargs`, if any were given."""
    try:
        yield
    except InputError:
        raise
    except (TypeError, ValueError, AssertionError, AttributeError, LookupError, ArithmeticError) as error:
        if not kwargs:
            raise
        given = ", ".join(f"{name}={value!r:.40}" for name, value in kwargs.items())
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise InputError(f"Cannot make {id} with {given}: {reason.rstrip('.')}.{advice}") from error


def _parameters(factory: Callable[..., Any]) -> list[inspect.Parameter] | None:
    try:
        return list(inspect.signature(factory).parameters.values())
    except ValueError:  # some compiled callables publish no signature
        return None
