"""Envs in gymnax's style, without their auto-reset, and with the time limit told apart from a true end.

They are known by their methods and not by a base class, since Craftax and others have their own copies of it.
"""

import copy
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tandemrl._errors import InputError
from tandemrl.jaxenvs.adapters import gymnax_spaces
from tandemrl.jaxenvs.adapters.extras import require
from tandemrl.jaxenvs.adapters.lookup import blaming, check_names, keywords, named_keywords, spelled
from tandemrl.jaxenvs.adapters.pictures import gymnax as pictures
from tandemrl.jaxenvs.core import Env, Hints, Step
from tandemrl.jaxenvs.parameters import flag, step_limit
from tandemrl.jaxenvs.spaces import space_structs

_NEVER = 2**31 - 1
_METHODS = ("reset_env", "step_env", "action_space", "observation_space")
_LIMITS = ("max_steps_in_episode", "max_timesteps", "max_episode_length")
"""The names of the time limit in gymnax, Craftax and POPGym Arcade."""
_FINITE_HORIZON = ("DiscountingChain", "BernoulliBandit", "GaussianBandit")
"""gymnax's classes whose task is to earn the most in a fixed number of steps."""
_END_FLAGS = ("discount", "terminated", "truncated")  # entries of `info` that may take the limit for a true end
_COSTLY_STATE = 10_000  # Above this many numbers in a state and its observation, a reset is made only when needed.


def recognises(given: Any) -> bool:
    """Whether `given` is an env in gymnax's style, the class of one, or the pair of one and its params."""
    env = given[0] if isinstance(given, tuple) and len(given) == 2 else given
    return all(callable(getattr(env, name, None)) for name in _METHODS)


def make(name: str, /, **kwargs: Any) -> "Gymnax":
    """Builds the env `gymnax:name`.

    A keyword sets the field of that name in the env's `EnvParams`, or else goes to its constructor.
    """
    registration = require("gymnax.registration", "gymnax")
    name = spelled("gymnax environment", name, registration.registered_envs)
    env = build(f"gymnax:{name}", lambda **arguments: registration.make(name, **arguments), kwargs)
    if name == "SimpleBandit-bsuite" and not env.shapes[0].rewards.shape:
        raise InputError(f"{name} cannot step in this gymnax, which mixes up its state's fields. Install gymnax 1.1.")
    return env


def build(id: str, factory: Callable[..., Any], kwargs: dict[str, Any]) -> "Gymnax":
    """Builds the env `id` with a `factory`, which gets the keywords that it names and those that are no params."""
    named = named_keywords(factory)
    arguments = {name: value for name, value in kwargs.items() if name in named}
    with blaming(id, arguments):
        made = factory(**arguments)
    env, params = _with_params(made)
    settable = _settable(params)
    others = {name: value for name, value in kwargs.items() if name not in (*named, *settable)}
    if others:
        if (accepted := keywords(factory) or keywords(type(env))) is not None:
            check_names(id, others, [*accepted, *settable])
        arguments |= others
        with blaming(id, arguments, f" Its params are {', '.join(settable)}."):
            made = factory(**arguments)
    return adapt(id, made, kwargs, taken=list(arguments))


def adapt(id: str, made: Any, kwargs: dict[str, Any], taken: list[str]) -> "Gymnax":
    """Adapts an env, or the pair of one and its params.

    Args:
        id: What errors call the env.
        made: The env or the pair.
        kwargs: Values for fields of the params, and for `finite_horizon`.
        taken: The keywords of the env's factory. Those among `kwargs` need not be fields.
    """
    env, params = _with_params(made)
    if not hasattr(type(env), "step_env"):
        raise InputError(
            f"{type(env).__name__} is a gymnax wrapper, which would be bypassed: tandemrl calls reset_env and "
            "step_env. Give the env inside it, and use tandemrl's wrappers."
        )
    check_names(id, kwargs, [*taken, *_settable(params)])
    changes = {name: _like(getattr(params, name), kwargs[name]) for name in _fields(params) if name in kwargs}
    finite = kwargs.get("finite_horizon", any(cls.__name__ in _FINITE_HORIZON for cls in type(env).__mro__))
    with blaming(id, kwargs):
        params = _replace(params, changes)
        obs, state = jax.eval_shape(lambda key: env.reset_env(key, params), jax.random.key(0))
        arguments = (env, params, flag("finite_horizon", finite), (state, obs))
        draw = pictures.find(env, params, state, obs)
        adapted = DrawnGymnax(*arguments, draw=draw) if draw else Gymnax(*arguments)
        if changes:  # a value of the wrong type may be read only by a step
            jax.eval_shape(adapted.step, jax.random.key(0), state, space_structs(adapted.action_space))
    return adapted


class Gymnax(Env):
    """An env in gymnax's style. The state is the env's own.

    Args:
        env: The env, whose `reset_env` and `step_env` are called.
        params: Its params, kept as `self.params`. `reset` and `step` read them at each call.
        finite_horizon: Whether reaching the time limit is a true end.
        shapes: The shapes and dtypes of a state and of an observation, if they are already known.
    """

    def __init__(self, env: Any, params: Any, finite_horizon: bool = False, shapes: Any = None) -> None:
        self.env = env
        self.params = params
        self.finite_horizon = finite_horizon
        self.max_episode_steps = _time_limit(env, params)
        self.action_space = gymnax_spaces.converted(env.action_space(params))
        self.shapes = shapes or jax.eval_shape(self.reset, jax.random.key(0))
        self.observation_space = gymnax_spaces.observation_space(env.observation_space(params), self.shapes[1])

    def __tandemrl_hints__(self) -> Hints:
        size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(self.shapes))
        return Hints(costly_reset=size > _COSTLY_STATE or _is_craftax(self.env))  # It generates a world.

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        obs, state = self.env.reset_env(key, self.params)
        return state, obs

    def step(self, key: jax.Array, state: Any, action: Any) -> Step:
        params = _with_sums(self.env, self.params)
        obs, after, reward, done, info = self.env.step_env(key, state, action, params)
        if self.finite_horizon:
            terminated = jnp.logical_or(done, _is_truncated(self.env, after, self.params))
            truncated: Any = False
        else:
            # `done` may include the limit. Some observations depend on that, so it is lifted for the flags alone.
            env, params = _without_limit(self.env, params)
            if _is_craftax(env):  # Its `done` is just this, and a second step would take long to compile.
                terminated = env.is_terminal(after, params)
            else:
                terminated = env.step_env(key, state, action, params)[3]
            truncated = _is_truncated(env, after, params)
            if self.max_episode_steps is None:  # No limit is applied outside, so the env's own is passed on.
                truncated |= jnp.logical_and(done, jnp.logical_not(terminated))
        terminated, truncated = (jnp.reshape(value, ()).astype(bool) for value in (terminated, truncated))
        info = {name: value for name, value in info.items() if name not in _END_FLAGS}
        return Step(after, obs, jnp.reshape(reward, ()), terminated, truncated, info)


class DrawnGymnax(Gymnax):
    """An env in gymnax's style that has a picture, which is `draw(env, params, state)`."""

    def __init__(self, env: Any, params: Any, finite_horizon: bool, shapes: Any, draw: pictures.Draw) -> None:
        super().__init__(env, params, finite_horizon, shapes)
        self.draw = draw

    def render(self, state: Any) -> np.ndarray:
        return self.draw(self.env, self.params, state)


def _with_params(made: Any) -> tuple[Any, Any]:
    return made if isinstance(made, tuple) else (made, getattr(made, "default_params", None))


def _fields(params: Any) -> list[str]:
    """The names in params that are a dataclass or a named tuple."""
    if dataclasses.is_dataclass(params):
        return [field.name for field in dataclasses.fields(params)]
    return list(getattr(params, "_fields", ()))


def _settable(params: Any) -> list[str]:
    return [*_fields(params), "finite_horizon"]


def _like(usual: Any, value: Any) -> Any:
    """A whole number as a float, if that is what it replaces. Some of JAX's functions will not mix the two."""
    return float(value) if type(usual) is float and type(value) is int else value


def _replace(params: Any, changes: dict[str, Any]) -> Any:
    if not changes:
        return params
    return params._replace(**changes) if hasattr(params, "_replace") else dataclasses.replace(params, **changes)


def _with_sums(env: Any, params: Any) -> Any:
    """CartPole's params hold a sum and a product of its others. Each follows those, unless it has been set itself."""
    if not {"total_mass", "polemass_length", "masscart", "masspole", "length"} <= set(_fields(params)):
        return params

    def is_usual(name: str) -> bool:
        return isinstance(value := getattr(params, name), float) and value == getattr(env.default_params, name)

    following = {"total_mass": params.masscart + params.masspole, "polemass_length": params.masspole * params.length}
    return _replace(params, {name: value for name, value in following.items() if is_usual(name)})


def _time_limit(env: Any, params: Any) -> int | None:
    """The limit in `params`, or `None` if the env has none or keeps it elsewhere."""
    name = next((name for name in _LIMITS if name in _fields(params)), None)
    if name is None:
        return None
    limit = getattr(params, name)
    # gymnax's base params hold a limit of 1, which an env with no use for it inherits and never reads.
    declared = sum(name in vars(cls).get("__annotations__", ()) for cls in type(params).__mro__)
    if limit == 1 and declared == 1 and not hasattr(env, "is_truncated"):
        return None
    if isinstance(limit, float | jax.Array) and math.isfinite(limit):
        limit = int(limit)
    return step_limit(limit)


def _without_limit(env: Any, params: Any) -> tuple[Any, Any]:
    """An env and its params with the time limit out of reach, whichever of the two holds it."""
    if held := [name for name in _LIMITS if name in getattr(env, "__dict__", ())]:
        env = copy.copy(env)
        vars(env).update(dict.fromkeys(held, _NEVER))
    return env, _replace(params, {name: _NEVER for name in _LIMITS if name in _fields(params)})


def _is_truncated(env: Any, state: Any, params: Any) -> Any:
    """The env's own flag, in the releases of gymnax whose `step` returns six values."""
    return env.is_truncated(state, params) if hasattr(env, "is_truncated") else False


def _is_craftax(env: Any) -> bool:
    return type(env).step_env.__module__.startswith("craftax.")
