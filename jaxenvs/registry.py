"""Environments by id. Importing this module does not import JAX."""

import importlib
import pkgutil
import re
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import gymnasium

from tandemrl._errors import InputError, nearest, refuse_file_as_module, unknown
from tandemrl.jaxenvs.adapters.lookup import check_call

if TYPE_CHECKING:
    from tandemrl.jaxenvs.core import Env

_BUILTIN = {
    "Acrobot-v1": "classic.acrobot:Acrobot",
    "CartPole-v1": "classic.cartpole:CartPole",
    "CartPoleNoVel-v1": "classic.no_velocity:CartPoleNoVel",
    "Doors-v0": "classic.doors:Doors",
    "MountainCar-v0": "classic.mountain_car:MountainCar",
    "MountainCarContinuous-v0": "classic.mountain_car_continuous:MountainCarContinuous",
    "Pendulum-v1": "classic.pendulum:Pendulum",
    "PendulumNoVel-v1": "classic.no_velocity:PendulumNoVel",
    **{
        f"MinAtar/{game}-{version}": f"minatar.{module}:{game}.{version}"
        for module, game in [
            ("asterix", "Asterix"),
            ("breakout", "Breakout"),
            ("freeway", "Freeway"),
            ("seaquest", "Seaquest"),
            ("space_invaders", "SpaceInvaders"),
        ]
        for version in ("v0", "v1")
    },
}
_SOURCES = {
    "gymnax": "gymnax:make",
    "brax": "physics:brax",
    "playground": "physics:playground",
    "jaxmarl": "jaxmarl:make",
    "jumanji": "jumanji:make",
    "pgx": "pgx:make",
    "xminigrid": "xminigrid:make",
    "gymnasium": "host:HostEnv",
}
"""An id's prefix, and what in `adapters` builds its envs."""
_registered: dict[str, Callable[..., Any]] = {}


def env_ids() -> list[str]:
    """The built-in ids, then those registered in this process."""
    return [*_BUILTIN, *_registered]


def canonical_id(id: str) -> str:
    """The registered spelling of `id`, which may be in any letter case. Other packages check their own ids later."""
    if found := _find(id, env_ids()):
        return found
    source, _, name = str(id).partition(":")
    if name and source.lower() in _SOURCES:
        return f"{source.lower()}:{name}"
    refuse_file_as_module(str(id))
    if re.fullmatch(r"[\w.]+:[\w.]+", str(id)):
        return id
    if name:
        raise InputError(f"{unknown('source of environments', source, _SOURCES)} Or name your own as module:Class.")

    for ours in _BUILTIN:
        if gymnasium_id(ours).lower() == str(id).lower():
            return ours
    if found := _find(id, list(gymnasium.registry)):
        warnings.warn(f"{found} has no JAX version here, so it runs as gymnasium:{found}, on the host.", stacklevel=2)
        return f"gymnasium:{found}"
    raise InputError(
        f"{unknown('environment', id, env_ids())} Or name your own as module:Class: "
        "an id from tandemrl.register is known only in the process that called it."
    )


def gymnasium_id(id: str) -> str:
    """A built-in env's id in Gymnasium's registry, which allows one slash."""
    return "tandemrl/" + id.replace("/", "-")


def names_code(id: str) -> bool:
    """Whether making `id` imports a module that the id itself names."""
    source, _, name = id.partition(":")
    return _find(id, env_ids()) is None and (":" in name if source.lower() in _SOURCES else bool(name))


def is_builtin(id: str) -> bool:
    """Whether `id` ships with tandemrl, so that any process can make it."""
    return _find(id, list(_BUILTIN)) is not None


def registered(id: str) -> Callable[..., Any] | None:
    """The factory that this process has registered under `id`, if any."""
    return _registered.get(id)


def register(id: str, factory: Callable[..., Any]) -> None:
    """Gives an env of your own an id, in this process.

    Registering one of your own ids again replaces it. Built-in ids cannot be replaced.

    Args:
        id: The new id, such as "Mine-v0".
        factory: An `Env` subclass, or any callable that returns an `Env`. Envs in gymnax's style count too.
    """
    if not isinstance(id, str) or not id.strip():
        raise InputError(f"An environment id must be a non-empty string such as 'Mine-v0', not {id!r}.")
    if is_builtin(id):
        raise InputError(f"{canonical_id(id)!r} is built in. Register your environment under another id.")
    if not callable(factory):
        raise InputError(
            f"register({id!r}, ...) takes an Env class or a function that returns an Env, "
            f"not an instance of {type(factory).__name__}."
        )
    _registered.pop(_find(id, list(_registered)) or id, None)
    _registered[id] = factory


def make(id: Any, **kwargs: Any) -> "Env":
    """Builds one environment, as pure JAX functions. `make_vec` makes a batch that torch code can step.

    Args:
        id: A built-in or registered id, another package's env such as "brax:hopper", or "module:Class". In place of
            an id, an env in gymnax's style or its class.
        **kwargs: The env's parameters.
    """
    if not isinstance(id, str) and _objects().is_gymnax(id):
        return as_env(id, kwargs)
    id = canonical_id(id)
    source, _, name = id.partition(":")
    if id in _BUILTIN:
        factory = pkgutil.resolve_name(f"tandemrl.jaxenvs.{_BUILTIN[id]}")
        check_call(id, factory, kwargs)
        return factory(**kwargs)
    if id in _registered:
        return _objects().from_factory(id, _registered[id], kwargs)
    if source in _SOURCES:
        return pkgutil.resolve_name(f"tandemrl.jaxenvs.adapters.{_SOURCES[source]}")(name, **kwargs)
    return _objects().from_factory(id, _imported(source, name), kwargs)


def with_turns(id: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments with which a game leaves both players' moves to the caller. pgx's otherwise play one at random."""
    return kwargs | {"self_play": True} if canonical_id(id).startswith("pgx:") else kwargs


def as_env(given: Any, env_kwargs: dict[str, Any] | None = None) -> "Env":
    """The `Env` for an id, an `Env`, one of Gymnasium's functional envs, or an env in gymnax's style or its class."""
    if isinstance(given, str):
        return make(given, **(env_kwargs or {}))
    return _objects().from_object(given, env_kwargs or {})


def _objects() -> ModuleType:
    """The module that adapts objects and factories. It imports JAX, so it is loaded only once an env is made."""
    return importlib.import_module("tandemrl.jaxenvs.adapters.objects")


def _imported(module: str, name: str) -> Any:
    try:
        factory = pkgutil.resolve_name(f"{module}:{name}")
    except (ModuleNotFoundError, AttributeError, ValueError) as error:
        if module in sys.modules:
            other = nearest(name, dir(sys.modules[module]))
            meant = other and f"{module}:{other}"
        else:
            other = nearest(module, _SOURCES)
            meant = other and f"{other}:{name}"
        sources = ", ".join(f"{source}:" for source in _SOURCES)
        advice = f"Did you mean {meant}?" if meant else f"The other prefixes are {sources}"
        raise InputError(f"Cannot import the env {module}:{name}: {error}. {advice}") from None
    if not callable(factory):
        raise InputError(f"{module}:{name} must be an Env class, or a function that returns an Env.")
    return factory


def _find(id: str, ids: list[str]) -> str | None:
    """The one of `ids` that equals `id` in any letter case."""
    return next((known for known in ids if known.lower() == str(id).lower()), None)
