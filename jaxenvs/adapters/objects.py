"""Turns an object of the user's, or what a factory of theirs returns, into an `Env`."""

from collections.abc import Callable
from typing import Any

from gymnasium.experimental.functional import FuncEnv

from tandemrl._errors import InputError
from tandemrl.jaxenvs.adapters import gymnax
from tandemrl.jaxenvs.adapters.functional import Functional
from tandemrl.jaxenvs.adapters.lookup import check_call, keywords, named_keywords
from tandemrl.jaxenvs.core import Env


def is_gymnax(given: Any) -> bool:
    """Whether `given` is an env in gymnax's style, the class of one, or the pair of one and its params."""
    return not isinstance(given, Env) and gymnax.recognises(given)


def from_object(given: Any, kwargs: dict[str, Any]) -> Env:
    """The `Env` for an object. Only those in gymnax's style take `kwargs`, since they keep their params apart."""
    if is_gymnax(given):
        if isinstance(given, type):
            return from_factory(given.__name__, given, kwargs)
        name = type(given[0] if isinstance(given, tuple) else given).__name__
        return gymnax.adapt(name, given, kwargs, taken=[])
    env = _adapted(given)
    if env is None:
        raise InputError(
            f"Give an env id, or an instance of tandemrl.Env, of Gymnasium's FuncEnv or of a gymnax env, not {given!r}."
        )
    if kwargs:
        raise InputError("env_kwargs go with an env id. Pass them to the Env's constructor instead.")
    return env


def from_factory(id: str, factory: Callable[..., Any], kwargs: dict[str, Any]) -> Env:
    """The `Env` that a class or function builds. Errors call it `id`."""
    named = named_keywords(factory)
    arguments = {name: value for name, value in kwargs.items() if name in named}
    is_class = isinstance(factory, type)
    if is_class and is_gymnax(factory):
        check_call(id, factory, arguments)
        return gymnax.build(id, factory, kwargs)
    # Only a function's result shows whether the keywords that it does not take are params in gymnax's style.
    if is_class or keywords(factory) is None or not _binds(id, factory, arguments):
        arguments = kwargs
    check_call(id, factory, arguments)
    made = factory(**arguments)
    if is_gymnax(made):
        return gymnax.adapt(id, made, kwargs, taken=[*named, *arguments])
    check_call(id, factory, kwargs)
    env = _adapted(made)
    if env is None:
        raise InputError(f"The factory of {id!r} returned {type(made).__name__}, which is not a tandemrl.Env.")
    return env


def _binds(id: str, factory: Callable[..., Any], arguments: dict[str, Any]) -> bool:
    try:
        check_call(id, factory, arguments)
    except InputError:
        return False
    return True


def _adapted(env: Any) -> Env | None:
    """`env` as an `Env`, or `None` if it is neither that nor a `FuncEnv`."""
    if isinstance(env, Env):
        return env
    return Functional(env) if isinstance(env, FuncEnv) else None
