"""`check_env`: plays a few episodes of an environment, and says what its author has to fix."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from tandemrl._errors import InputError
from tandemrl.jaxenvs.core import Env, overrides
from tandemrl.jaxenvs.keys import seed_data
from tandemrl.jaxenvs.spaces import space_bounds, space_structs
from tandemrl.jaxenvs.wrappers.base import can_render
from tandemrl.jaxenvs.wrappers.batched import Batched, BatchedState, Transition
from tandemrl.jaxenvs.wrappers.legal import (
    AS_ONES_AND_ZEROS,
    MASK,
    NOTHING_LEGAL_ADVICE,
    LegalActions,
    legal_actions,
    refuse_a_misnamed_mask,
)
from tandemrl.jaxenvs.wrappers.multiplayer import batch_of
from tandemrl.jaxenvs.wrappers.players import env_structs, has_turns

_NUM_ENVS = 8
_NUM_STEPS = 256
_PURITY = (
    "Draw random numbers from `key` with jax.random, not from NumPy or `random`, and keep all that changes in the "
    "state, not on `self`."
)


def check_env(env: Env) -> None:
    """Checks that `env` keeps the contract of `tandemrl.Env`, and raises a `ValueError` that says what to fix.

    It checks the spaces, purity, `jit` and `vmap`, shapes, dtypes and `render`, then bounds and NaNs under random
    actions, which keep to any `action_mask`. A fault that only skilled play reaches can escape it.
    """
    _check_definition(env)
    name = type(env).__name__
    attributes = _attributes(env)
    with _explained(f"{name}.reset or step"):
        batched = batch_of(env, _NUM_ENVS)
    _check_attributes(env, attributes)

    legal = legal_actions(env)
    refuse_a_misnamed_mask(env)
    if legal is None and MASK in getattr(env.observation_space, "spaces", ()):
        warnings.warn(f'No built-in agent takes an "{MASK}" with the actions {env.action_space}.', stacklevel=2)
    actions = _random_actions(env.action_space, batched.num_envs)
    with _explained(f"{name}.reset or step"):
        _check_one_step(env, actions[0, : env.num_agents].reshape(env_structs(env, env.action_space).shape))
    with _explained(f"{name} under jax.vmap"):
        state = _check_rollout(batched, actions, legal)
    _check_render(env, batched.env_states(state, [0])[0])


def _check_definition(env: Any) -> None:
    if isinstance(env, type):
        raise InputError(f"check_env takes an instance, not a class: call check_env({env.__name__}()).")
    name = type(env).__name__
    if not isinstance(env, Env):
        raise InputError(f"{name} is not a tandemrl.Env. Subclass that, or build an env with tandemrl.make(id).")
    for attribute in ("observation_space", "action_space"):
        if not isinstance(getattr(env, attribute, None), gymnasium.Space):
            raise InputError(f"Set {name}.{attribute} to a space from gymnasium.spaces.")
    for method in ("reset", "step"):
        if not overrides(env, Env, method):
            raise InputError(f"{name} must define {method}.")


@contextmanager
def _explained(where: str) -> Iterator[None]:
    """Turns the errors of tracing into advice. The original stays attached, with the line that raised it."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        advice = ""
        if isinstance(error, jax.errors.TracerArrayConversionError | jax.errors.TracerIntegerConversionError):
            advice = " Use jax.numpy in place of NumPy, and jnp.asarray(table)[index] to look values up."
        elif isinstance(error, jax.errors.ConcretizationTypeError):
            advice = (
                " It has to run under jax.jit: use jnp.where or lax.cond in place of `if`, & | ~ in place of "
                "`and`, `or` and `not`, and no int(), float() or bool() on arrays."
            )
        summary = str(error).partition("\n")[0].rstrip(".")
        raise InputError(f"{where} raised {type(error).__name__}: {summary}.{advice}") from error


def _attributes(env: Env) -> dict[str, list[Any]]:
    return {name: jax.tree.leaves(value) for name, value in vars(env).items()}


def _check_attributes(env: Env, before: dict[str, list[Any]]) -> None:
    """Raises if tracing the env has rebound one of its attributes, or left a tracer in one."""
    for name, leaves in _attributes(env).items():
        rebound = name in before and [*map(id, leaves)] != [*map(id, before[name])]
        if rebound or any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            raise InputError(
                f"{type(env).__name__}.reset or step changes self.{name}, which would happen only once under jax.jit. "
                "Keep that value in the state."
            )


def _random_actions(space: gymnasium.Space, rows: int) -> jax.Array:
    space = copy.deepcopy(space)  # seeding must not disturb the env's own
    space.seed(0)
    samples = [space.sample() for _ in range(_NUM_STEPS * rows)]
    struct = space_structs(space)
    return jnp.asarray(np.array(samples, struct.dtype).reshape(_NUM_STEPS, rows, *struct.shape))


def _check_one_step(env: Env, action: Any) -> None:
    """Checks what the env itself returns, before any wrapper casts it."""
    name = type(env).__name__
    reset_key, step_key = jax.random.split(jax.random.key(0))
    state, obs = env.reset(reset_key)
    if not _same((state, obs), env.reset(reset_key)):
        raise InputError(f"{name}.reset gave two results for the same key. {_PURITY}")

    given = jax.tree.map(jnp.asarray, state)  # in containers of its own, which `step` might write to
    step = env.step(step_key, given, action)
    if not _same(given, state):
        raise InputError(f"{name}.step changed the state that it was given. Build a new one and return that.")
    if not _same(step, env.step(step_key, given, action)):
        raise InputError(f"{name}.step gave two results for the same key, state and action. {_PURITY}")

    for method, observed in (("reset", obs), ("step", step.obs)):
        for label, space, leaf in _leaves(env.observation_space, observed):
            dtype = jnp.result_type(leaf)
            wanted = space_structs(space).dtype
            if jnp.issubdtype(dtype, jnp.floating) and not jnp.issubdtype(wanted, jnp.floating):
                raise InputError(
                    f"{label} from {name}.{method} has dtype {dtype}, but its space holds {wanted}, so fractions "
                    "would be lost. Cast it with .astype, or change the space."
                )
    for position in (state, step.state) if has_turns(env) else ():
        if np.asarray(player := env.player_to_move(position)).tolist() not in (0, 1):
            raise InputError(f"{name}.player_to_move must return 0 or 1, not {player}.")
    for field in ("terminated", "truncated"):
        dtype = jnp.result_type(getattr(step, field))
        if dtype != np.bool_:
            raise InputError(
                f"`{field}` from {name}.step has dtype {dtype}, but must be a bool. "
                "The order is Step(state, obs, reward, terminated)."
            )


def _same(first: Any, second: Any) -> bool:
    structure: object = jax.tree.structure(first)
    return structure == jax.tree.structure(second) and all(
        np.array_equal(_to_numpy(a), _to_numpy(b), equal_nan=True)
        for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    )


def _to_numpy(leaf: Any) -> np.ndarray:
    array = jnp.asarray(leaf)
    return np.asarray(jax.random.key_data(array) if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key) else array)


def _leaves(space: gymnasium.Space, value: Any, label: str = "obs") -> Iterator[tuple[str, gymnasium.Space, Any]]:
    """Each array of an observation, with a label for messages and its space."""
    if isinstance(space, gymnasium.spaces.Dict):
        for key, part in space.spaces.items():
            yield from _leaves(part, value[key], f"{label}[{key!r}]")
    else:
        yield label, space, value


def _check_rollout(batched: Batched, actions: jax.Array, legal: LegalActions | None) -> BatchedState:
    """Checks a rollout on `actions`, or on legal ones if the env has a mask, and returns its last state."""

    def step(latest: tuple[BatchedState, Any], row: tuple[jax.Array, jax.Array]) -> tuple[Any, Transition]:
        state, obs = latest
        keys, chosen = row
        if legal is not None:
            chosen = jax.vmap(legal.sample)(keys, obs)
        state, transition = batched.step(state, chosen)
        return (state, transition.obs), transition

    @jax.jit
    def play(stream: jax.Array, actions: Any) -> Any:
        state, obs = batched.reset(stream)
        keys = jax.random.split(jax.random.key(0), (_NUM_STEPS, batched.num_envs))
        (state, _), transitions = jax.lax.scan(step, (state, obs), (keys, actions))
        return obs, state, transitions

    name = type(batched.env).__name__
    space = batched.env.observation_space
    first_obs, state, transitions = jax.device_get(play(seed_data(0), actions))
    if legal is not None:  # first, since the illegal action that follows may cause the other faults
        masks = first_obs[MASK], transitions.final_obs[MASK][~transitions.terminated], *transitions.obs[MASK]
        _check_masks(legal, np.concatenate(masks), name)
    _check_bounds(space, first_obs, f"{name}.reset")
    _check_bounds(space, transitions.final_obs, f"{name}.step")
    _check_bounds(space, transitions.obs, f"{name}.reset")
    if not np.isfinite(transitions.reward).all():
        raise InputError(f"{name}.step gave a NaN or infinite reward. Look for a division by zero, a log or a root.")
    return state


def _check_masks(legal: LegalActions, masks: np.ndarray, name: str) -> None:
    """Raises if one of these masks, which are of states that are not terminal, is negative or allows nothing."""
    if (masks < 0).any():
        raise InputError(f'{name}\'s "{MASK}" holds {masks.min():g}. {AS_ONES_AND_ZEROS}')
    if not jax.vmap(legal.table)({MASK: masks}).any(-1).all():
        raise InputError(
            f'{name} reached a state that is not terminal, but whose "{MASK}" leaves no legal action. '
            + NOTHING_LEGAL_ADVICE
        )


def _check_bounds(observation_space: gymnasium.Space, observations: Any, source: str) -> None:
    for label, space, values in _leaves(observation_space, observations):
        if not np.isfinite(values).all():
            raise InputError(
                f"{label} from {source} holds NaN or infinity. Look for a division by zero, a log or a root."
            )
        low, high = (np.broadcast_to(bound, values.shape) for bound in space_bounds(space))
        # A value clipped to a float64 bound may lie just beyond it once rounded.
        slack = np.finfo(values.dtype).eps * np.abs(values) if values.dtype.kind == "f" else 0
        outside = (values + slack < low) | (values - slack > high)
        if outside.any():
            at = tuple(np.argwhere(outside)[0].tolist())
            index = list(at[values.ndim - len(space.shape or ()) :]) or ""
            raise InputError(
                f"{label}{index} from {source} is {values[at]}, outside its space's bounds of {low[at]} to "
                f"{high[at]}. Clip it, or widen observation_space."
            )


def _check_render(env: Env, state: Any) -> None:
    if not can_render(env):
        return
    name = type(env).__name__
    with _explained(f"{name}.render"):
        image = env.render(state)
    if not isinstance(image, np.ndarray) or image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3:
        found = f"{image.dtype} of shape {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
        raise InputError(f"{name}.render must return a NumPy uint8 array of shape (height, width, 3), not {found}.")
