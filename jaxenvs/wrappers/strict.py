"""Gives any environment the fixed types that a scan's carry and a checkpoint need."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tandemrl._errors import InputError
from tandemrl.jaxenvs.core import Env, Step
from tandemrl.jaxenvs.keys import DEFAULT_IMPL
from tandemrl.jaxenvs.spaces import conform
from tandemrl.jaxenvs.wrappers.base import has_own_render
from tandemrl.jaxenvs.wrappers.players import agent_axes, env_structs, has_turns
from tandemrl.jaxenvs.wrappers.scratch import needed_leaves

_FOR_A_TEAM = {
    "reward": "Give one array with a reward for each agent. For a shared one, that is jnp.full(num_agents, reward).",
    "terminated": "Give one flag for the team, or one array with a flag for each agent.",
    "truncated": "A team is cut off as a whole, so give one flag.",
}
_FOR_A_GAME = "In a game with turns, give only the reward of the player who has moved."


def full_precision() -> AbstractContextManager[Any]:
    """A context in which matrix products are in float32, unless the user has set JAX's precision.

    JAX's default on a GPU is TensorFloat-32, whose three digits are too few for physics.
    """
    return jax.default_matmul_precision(jax.config.values["jax_default_matmul_precision"] or "highest")


class Strict:
    """One env, made to return only plain arrays of fixed types.

    Observations take their space's dtype, rewards are float32 and the flags bool. A state leaf takes the dtype that
    holds both what `reset` and what `step` put there, and typed keys in the state are stored as their uint32 data.
    A scratch leaf that no step needs is stored as None.

    Attributes:
        hints: The env's speed hints, as far as they hold.
        kept: For each leaf of the env's own state, whether it is stored.
        ends_one_by_one: Whether the env is a team that gives `terminated` for each agent.
    """

    def __init__(self, env: Env) -> None:
        self._name = type(env).__name__
        self._env = env
        self._agents = agent_axes(env)
        self._obs = env_structs(env, env.observation_space)
        self._action = env_structs(env, env.action_space)
        # Each is traced once, here, and the trace is reused under vmap. The lambdas keep JAX's cache from serving a
        # trace made before one of the env's attributes was changed.
        self._reset = jax.jit(lambda key: self._checked_reset(env, key), inline=True)
        self._step = jax.jit(lambda key, state, action: self._checked_step(env, key, state, action), inline=True)

        self.hints = env.__tandemrl_hints__()
        if self._agents:  # A stock of starts has one for each row of the batch.
            self.hints = replace(self.hints, costly_reset=False)
        try:
            self._settle_state_types()
        except NotImplementedError:  # A subclass or a wrapper may use a sampler that refuses the faster keys.
            if self.hints.key_impl == DEFAULT_IMPL:
                raise
            self.hints = replace(self.hints, key_impl=DEFAULT_IMPL)
            self._settle_state_types()
        self.kept = jax.tree.map(lambda _: True, self._state)
        if self.hints.scratch and not has_own_render(env):
            self.kept = needed_leaves(self._step, self._key, self._state, self._action, self.hints.scratch)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        """The env's `reset`."""
        state, obs = self._reset(key)
        return jax.tree.map(_store, self._state, self.kept, state), obs

    def step(self, key: jax.Array, state: Any, action: Any) -> Step:
        """The env's `step`."""
        whole = self.with_typed_keys(jax.tree.map(_or_zeros, self._state, state))
        step = self._step(key, whole, conform(action, self._action, "One env's action"))
        return replace(step, state=jax.tree.map(_store, self._state, self.kept, step.state))

    def observe(self, state: Any) -> Any:
        """The observation of `state`, for an env that has the hint `observe`."""
        assert self.hints.observe is not None
        with full_precision():
            obs = self.hints.observe(self.with_typed_keys(state))
        return self._conformed(obs, self._obs, f"The observation of {self._name}")

    def player_to_move(self, state: Any) -> jax.Array:
        """The game's `player_to_move`."""
        player = self._env.player_to_move(self.with_typed_keys(state))
        return conform(player, jax.ShapeDtypeStruct((), np.int32), f"The result of {self._name}.player_to_move")

    def with_typed_keys(self, state: Any) -> Any:
        """A stored state as the env itself knows it."""
        return jax.tree.map(_restore, self._state, state)

    def _settle_state_types(self) -> None:
        """Finds the shape and dtype of each leaf of the state."""
        impl = self.hints.key_impl
        self._key = jax.eval_shape(lambda data: jax.random.wrap_key_data(data, impl=impl), np.zeros(2, np.uint32))
        first, _ = self._reset.eval_shape(self._key)
        self._state = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), first)
        while True:  # widening one leaf can widen another that is computed from it
            step = self._step.eval_shape(self._key, self._state, self._action)
            self.ends_one_by_one = step.terminated.ndim > 0
            widened = self._widen(step.state)
            if jax.tree.leaves(widened) == jax.tree.leaves(self._state):
                return
            self._state = widened

    def _checked_reset(self, env: Env, key: jax.Array) -> tuple[Any, Any]:
        with full_precision():
            result = env.reset(key)
        if not isinstance(result, tuple) or len(result) != 2:
            raise InputError(f"{self._name}.reset must return the pair (state, obs), not {type(result).__name__}.")
        return result[0], self._conformed(result[1], self._obs, f"The observation from {self._name}.reset")

    def _checked_step(self, env: Env, key: jax.Array, state: Any, action: Any) -> Step:
        with full_precision():
            step = env.step(key, state, action)
        if not isinstance(step, Step):
            raise InputError(
                f"{self._name}.step must return tandemrl.Step(state, obs, reward, terminated), "
                f"not {type(step).__name__}."
            )
        if not isinstance(step.info, dict):
            raise InputError(f"The info from {self._name}.step must be a dict, not {type(step.info).__name__}.")

        def entry(field: str, dtype: type, shape: tuple[int, ...]) -> jax.Array:
            value, like = getattr(step, field), jax.ShapeDtypeStruct(shape, dtype)
            name = f"`{field}` from {self._name}.step"
            if self._agents:
                return self._conformed(value, like, name, _FOR_A_TEAM[field])
            is_of_mover = field == "reward" and has_turns(env)
            return self._conformed(value, like, name, _FOR_A_GAME) if is_of_mover else conform(value, like, name)

        return Step(
            state=step.state,
            obs=self._conformed(step.obs, self._obs, f"The observation from {self._name}.step"),
            reward=entry("reward", np.float32, self._agents),
            terminated=entry("terminated", np.bool_, self._agents if np.shape(step.terminated) else ()),
            truncated=entry("truncated", np.bool_, ()),
            info=jax.tree.map_with_path(self._info_array, step.info),
        )

    def _conformed(self, value: Any, structs: Any, name: str, advice: str = "") -> Any:
        """`conform`, with advice on the mistakes that are common with several players."""
        try:
            return conform(value, structs, name)
        except InputError as error:
            raise InputError(f"{error} {advice or self._advice_on_observations(value)}".rstrip()) from None

    def _advice_on_observations(self, obs: Any) -> str:
        if self._agents:
            return (
                f"Its num_agents is {self._agents[0]}, so each array needs a first axis with one entry for each agent. "
                "If it is not a team, give that attribute another name."
            )
        pairs = zip(jax.tree.leaves(obs), jax.tree.leaves(self._obs), strict=False)
        has_one_more_axis = any(jnp.ndim(given) and jnp.shape(given)[1:] == wanted.shape for given, wanted in pairs)
        return "If its first axis is a team's agents, set num_agents." if has_one_more_axis else ""

    def _info_array(self, path: Any, leaf: Any) -> jax.Array:
        """An entry of the info, as an array that torch can take."""
        if isinstance(leaf, str | bytes) or (hasattr(leaf, "dtype") and (_is_key(leaf) or _is_narrow(leaf))):
            raise InputError(
                f"info{jax.tree_util.keystr(path)} from {self._name}.step is {getattr(leaf, 'dtype', 'text')}, which "
                "no tensor can hold. Give numbers of 8 bits or more, or leave it out."
            )
        return jnp.asarray(leaf, jnp.result_type(leaf))

    def _widen(self, stepped: Any) -> Any:
        """The state's types, widened to hold those of `stepped` too."""
        before: object = jax.tree.structure(self._state)
        after: object = jax.tree.structure(stepped)
        if before != after:
            raise InputError(
                f"{self._name}.reset and step must return states of the same structure, but reset gives {before} "
                f"and step gives {after}."
            )

        def widen(path: Any, old: Any, new: Any) -> jax.ShapeDtypeStruct:
            if old.shape != new.shape or ((_is_key(old) or _is_key(new)) and old.dtype != new.dtype):
                raise InputError(
                    f"state{jax.tree_util.keystr(path)} is {old.dtype} of shape {old.shape} after {self._name}.reset, "
                    f"but {new.dtype} of shape {new.shape} after step. Make them the same."
                )
            if _is_narrow(old):
                raise InputError(f"state{jax.tree_util.keystr(path)} is {old.dtype}. Use a dtype of 8 bits or more.")
            return old if _is_key(old) else jax.ShapeDtypeStruct(old.shape, jnp.result_type(old.dtype, new.dtype))

        return jax.tree.map_with_path(widen, self._state, stepped)


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_narrow(leaf: Any) -> bool:
    """Whether several of the leaf's elements share a byte, which DLPack cannot describe."""
    return not _is_key(leaf) and jax.dtypes.itemsize_bits(leaf.dtype) < 8 and leaf.dtype != np.bool_


def _or_zeros(struct: Any, leaf: jax.Array | None) -> jax.Array:
    if leaf is not None:
        return leaf
    stored = jax.eval_shape(jax.random.key_data, struct) if _is_key(struct) else struct
    return jnp.zeros(stored.shape, stored.dtype)


def _store(struct: Any, kept: bool, leaf: jax.Array) -> jax.Array | None:
    if not kept:
        return None
    return jax.random.key_data(leaf) if _is_key(struct) else jax.lax.convert_element_type(leaf, struct.dtype)


def _restore(struct: Any, leaf: jax.Array | None) -> jax.Array | None:
    return jax.random.wrap_key_data(leaf, dtype=struct.dtype) if leaf is not None and _is_key(struct) else leaf
