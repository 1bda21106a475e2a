"""Environments by id. Importing this module does not import JAX."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tandemrl._errors import InputError, unknown

if TYPE_CHECKING:
    from tandemrl.jaxenvs.core import Env

_BUILTIN = {
    "Acrobot-v1": "acrobot:Acrobot",
    "CartPole-v1": "cartpole:CartPole",
    "Doors-v0": "doors:Doors",
    "MountainCar-v0": "mountain_car:MountainCar",
    "MountainCarContinuous-v0": "mountain_car_continuous:MountainCarContinuous",
    "Pendulum-v1": "pendulum:Pendulum",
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
_registered: dict[str, Callable[..., "Env"]] = {}


def env_ids() -> list[str]:
    """The built-in ids, then those registered in this process."""
    return [*_BUILTIN, *_registered]


def canonical_id(id: str) -> str:
    """The registered spelling of `id`, which may be in any letter case."""
    found = _find(id, env_ids())
    if found is None:
        raise unknown("environment", id, env_ids())
    return found


def is_builtin(id: str) -> bool:
    """Whether `id` ships with tandemrl, so that any process can make it."""
    return _find(id, list(_BUILTIN)) is not None


def register(id: str, factory: Callable[..., "Env"]) -> None:
    """Makes `id` name `factory`: an `Env` subclass, or any callable that returns an `Env`.

    Registering one of your own ids again replaces it. Built-in ids cannot be replaced.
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


def make(id: str, **kwargs: Any) -> "Env":
    """Builds the environment `id`, with `kwargs` as its parameters."""
    id = canonical_id(id)
    factory = pkgutil.resolve_name(f"tandemrl.jaxenvs.{_BUILTIN[id]}") if id in _BUILTIN else _registered[id]
    _check_keywords(id, factory, kwargs)
    env = factory(**kwargs)

    from tandemrl.jaxenvs.core import Env

    if not isinstance(env, Env):
        raise InputError(f"The factory of {id!r} returned {type(env).__name__}, which is not a tandemrl.Env.")
    return env


def _find(id: str, ids: list[str]) -> str | None:
    return next((known for known in ids if known.lower() == str(id).lower()), None)


def _check_keywords(id: str, factory: Callable[..., Any], kwargs: dict[str, Any]) -> None:
    try:
        signature = inspect.signature(factory)
    except ValueError:  # some compiled callables publish no signature
        return
    parameters = signature.parameters.values()
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        for name in kwargs:
            if name not in names:
                raise unknown(f"{id} parameter", name, names)
    try:
        signature.bind(**kwargs)
    except TypeError as error:
        raise InputError(f"Cannot make {id!r}: {error}.") from None
