"""Domain randomisation: an env's parameters, drawn anew for each episode. Tobin et al., 2017; Peng et al., 2018."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from tandemrl._errors import InputError, unknown
from tandemrl.jaxenvs.core import Env, Step
from tandemrl.jaxenvs.parameters import integer, interval
from tandemrl.jaxenvs.wrappers import rebuild
from tandemrl.jaxenvs.wrappers.base import Wrapper
from tandemrl.jaxenvs.wrappers.players import env_structs


class RandomizedState(NamedTuple):
    """The wrapped env's state, and this episode's value of each randomised parameter."""

    inner: Any
    parameters: dict[str, jax.Array]


class _Layer(NamedTuple):
    """What changes in one env of a chain of wrappers."""

    parameters: list[str]
    dependents: list[str]  # the attributes that its `__init__` computes from those, or from the env that it wraps


class Randomize(Wrapper):
    """An env whose parameters are drawn uniformly and independently at the start of each episode.

    A parameter is an attribute that holds one number, of the wrapped env or of any env inside it. One that cannot vary
    between episodes, or that has no effect, is refused.

    Args:
        env: The env to wrap.
        **ranges: For each parameter, the pair (low, high). The draws are integers if both ends and the parameter's own
            value are, and then `high` is included.
    """

    def __init__(self, env: Env, /, **ranges: tuple[float, float]) -> None:
        super().__init__(env)
        if not ranges:
            raise InputError("Randomize needs a parameter and its range, as in Randomize(env, g=(8.0, 12.0)).")
        owned = [rebuild.parameters_of(layer) for layer in _chain(env)]
        depths = {name: _depth_of(name, owned, env) for name in sorted(ranges)}
        self.ranges = {name: _range(name, ranges[name], owned[depth][name]) for name, depth in depths.items()}
        self._layers = [
            _Layer([name for name in depths if depths[name] == depth], []) for depth in range(max(depths.values()) + 1)
        ]
        for name, depth in depths.items():
            with _refusing(name):
                for end in self.ranges[name]:
                    self._find_dependents(depth, name, end)
        for name in depths:
            with _refusing(name):
                self._check_effect(name)

    def reset(self, key: jax.Array) -> tuple[RandomizedState, Any]:
        """Draws the parameters, and starts an episode of the wrapped env with them."""
        key, *keys = jax.random.split(key, 1 + len(self.ranges))
        drawn = {name: _draw(key, *ends) for key, (name, ends) in zip(keys, self.ranges.items(), strict=True)}
        state, obs = self._env_with(drawn).reset(key)
        return RandomizedState(state, drawn), obs

    def step(self, key: jax.Array, state: RandomizedState, action: Any) -> Step:
        """Steps the wrapped env, with this episode's parameters."""
        step = self._env_with(state.parameters).step(key, state.inner, action)
        return replace(step, state=RandomizedState(step.state, state.parameters))

    def inner_state(self, state: RandomizedState) -> Any:
        """The wrapped env's state."""
        return state.inner

    def _env_to_draw(self, state: RandomizedState) -> Env:
        return self._env_with({name: value.item() for name, value in state.parameters.items()})

    def _env_with(self, values: Mapping[str, Any]) -> Env:
        """A copy of the wrapped env in which these parameters have these values."""
        wrapped: dict[str, Env] = {}
        for env, layer in reversed(list(zip(_chain(self.env), self._layers, strict=False))):
            own = {name: values[name] for name in layer.parameters if name in values}
            attributes = rebuild.as_attributes(env, own) | wrapped
            if attributes:
                wrapped = {"env": rebuild.with_attributes(env, attributes, layer.dependents)}
        return wrapped["env"]

    def _find_dependents(self, depth: int, name: str, value: float) -> None:
        """Builds the env at `depth` with `value`, and then each wrapper around it, and notes what else changes."""
        chain = _chain(self.env)
        attributes = rebuild.as_attributes(chain[depth], {name: value})
        for env, layer in zip(chain[depth::-1], self._layers[depth::-1], strict=True):
            layer.dependents[:] = sorted({*layer.dependents, *rebuild.dependents(env, attributes)})
            attributes = {"env": rebuild.with_attributes(env, attributes, layer.dependents)}

    def _check_effect(self, name: str) -> None:
        """Raises unless the env can be compiled with a drawn value of `name`, and some result then depends on it."""

        def play(value: jax.Array, action: jax.Array) -> Any:
            env = self._env_with({name: value})
            state, obs = env.reset(jax.random.key(0))
            return state, obs, env.step(jax.random.key(0), jax.tree.map(jnp.asarray, state), action)

        value = jax.ShapeDtypeStruct((), jnp.result_type(self.ranges[name][0]))
        try:
            program = jax.make_jaxpr(play)(value, env_structs(self, self.action_space)).jaxpr
        except (TypeError, IndexError) as error:  # which JAX's errors about traced values are
            summary = str(error).partition("\n")[0]
            raise InputError(
                "reset and step must take it as a JAX array. So it cannot set a shape or a loop's length, be tested by "
                f"`if`, or go to NumPy or `math`. They raised {type(error).__name__}: {summary}"
            ) from error
        _, (used, *_) = dce_jaxpr(program, [True] * len(program.outvars))
        if not used:
            raise InputError("Nothing that reset or step returns depends on it.")


def _chain(env: Env) -> list[Env]:
    """`env`, the env that it wraps, and so on."""
    return [env, *_chain(env.env)] if isinstance(env, Wrapper) else [env]


def _depth_of(name: str, owned: list[dict[str, Any]], env: Env) -> int:
    """The place in the chain of the outermost env that has the parameter `name`."""
    for depth, parameters in enumerate(owned):
        if name in parameters:
            return depth
    chain = _chain(env)
    owner = type(chain[-1]).__name__
    if name == "max_episode_steps":
        raise InputError("Cannot randomise max_episode_steps. The time limit must be the same in every episode.")
    if any(hasattr(layer, name) for layer in chain):
        raise InputError(f"Cannot randomise {name}. It is not a public attribute of {owner} that holds one number.")
    if not any(owned):
        raise InputError(f"Cannot randomise {name}. {owner} has no attribute that holds one number.")
    raise unknown(f"{owner} parameter", name, [known for parameters in owned for known in parameters])


def _range(name: str, given: Any, usual: Any) -> tuple[float, float]:
    """The range of a parameter whose own value is `usual`: two integers, or else two floats."""
    low, high = interval(name, given)
    if not all(np.issubdtype(np.asarray(value).dtype, np.integer) for value in (low, high, usual)):
        return float(low), float(high)
    label = f"Each end of the range of {name}"
    return integer(label, low, minimum=-(2**30), maximum=2**30), integer(label, high, minimum=-(2**30), maximum=2**30)


def _draw(key: jax.Array, low: float, high: float) -> jax.Array:
    if isinstance(low, int):
        return jax.random.randint(key, (), low, high + 1)
    return jax.random.uniform(key, (), jnp.float32, low, high)


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    """Puts the parameter's name before the reason why it is refused."""
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot randomise {name}. {error}") from error.__cause__
