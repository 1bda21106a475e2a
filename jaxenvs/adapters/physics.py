"""Brax and MuJoCo Playground, whose envs share one interface.

Their own auto-reset goes back to the same first state and loses the last observation, so the bare envs are used.
"""

import contextlib
import dataclasses
import importlib.metadata
import io
import math
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from tandemrl._errors import InputError, unknown
from tandemrl.jaxenvs.adapters import mjx
from tandemrl.jaxenvs.adapters.extras import install_command, require
from tandemrl.jaxenvs.adapters.lookup import blaming, check_names, spelled
from tandemrl.jaxenvs.adapters.pictures import mujoco as pictures
from tandemrl.jaxenvs.core import Env, Hints, Step
from tandemrl.jaxenvs.parameters import flag, integer
from tandemrl.jaxenvs.spaces import unbounded
from tandemrl.jaxenvs.wrappers.strict import full_precision

_IMPLS = ("jax", "warp")
_DRAWN = ("q", "qpos", "mocap_pos", "mocap_quat")
_DOWNLOAD = 'python -c "from mujoco_playground._src import mjx_env; mjx_env.ensure_menagerie_exists()"'


def brax(name: str, /, episode_length: int = 1000, action_repeat: int = 1, **kwargs: Any) -> "Physics":
    """Builds the env `brax:name`. Other keywords go to its constructor."""
    envs = require("brax.envs", "brax")
    version = importlib.metadata.version("mujoco")
    if int(version.split(".")[0]) >= 4:
        raise InputError(f"Brax's physics needs mujoco below 4, not {version}. Run: {install_command('brax')}")
    _mend_fluids()
    known = envs._envs  # noqa: SLF001  # Brax has no public list of its envs.
    if name.lower() not in known:
        raise unknown("Brax environment", name, known)
    try:
        env = envs.get_environment(name.lower(), **kwargs)
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot make brax:{name}: {error}") from None
    model = getattr(getattr(env, "sys", None), "mj_model", None)
    if model is None:
        return Physics(env, episode_length, action_repeat)
    return DrawnPhysics(env, episode_length, action_repeat, model)


def _mend_fluids() -> None:
    """Brax's fluid forces, which its swimmer needs, call `clip` with a keyword that JAX no longer has."""

    def clip(x: Any, a_min: Any = None, **bounds: Any) -> jax.Array:
        return jnp.clip(x, **{"min": a_min} | bounds)

    vars(require("brax.fluid", "brax"))["jp"] = types.SimpleNamespace(**vars(jnp) | {"clip": clip})


def playground(name: str, /, domain_randomization: bool | Callable = False, **kwargs: Any) -> "Physics":
    """Builds the env `playground:name`.

    Args:
        name: The task.
        domain_randomization: Whether the task's own randomiser draws a model for each episode, or a randomiser.
        **kwargs: Overrides of its config. `impl` is "jax" unless it is among them.
    """
    package = require("mujoco_playground", "playground")
    registry = package.registry
    name = spelled("Playground environment", name, registry.ALL_ENVS)
    id = f"playground:{name}"
    config = registry.get_default_config(name)
    check_names(id, [key.partition(".")[0] for key in kwargs], [*config.keys(), "domain_randomization"])
    impl = kwargs.get("impl", "jax")
    if impl not in _IMPLS:
        raise unknown(f"impl of {id}", impl, _IMPLS)
    randomizer = _randomizer(registry, name, domain_randomization)
    robots = require("mujoco_playground._src.mjx_env", "playground").MENAGERIE_PATH
    if name not in package.dm_control_suite.ALL_ENVS and not robots.exists():
        raise InputError(
            f"{id} needs the robots of MuJoCo Menagerie, which have not been downloaded. With git and a network, run: "
            f"{_DOWNLOAD}. The DM Control tasks, such as playground:WalkerWalk, need no download."
        )
    with blaming(id, kwargs):
        config.update_from_flattened_dict(({"impl": impl} if "impl" in config else {}) | kwargs)
        env = registry.load(name, config)
    model = env.mj_model
    kind = ClockedPhysics if name == "AlohaHandOver" else DrawnPhysics
    if randomizer is not None:
        env = mjx.Randomized(env, randomizer)
    if impl == "warp":
        env = mjx.Warp(env)
    return kind(env, config.episode_length, config.action_repeat, model)


def _randomizer(registry: Any, name: str, wanted: bool | Callable) -> Callable | None:
    if callable(wanted):
        return wanted
    if not flag("domain_randomization", wanted):
        return None
    with contextlib.redirect_stdout(io.StringIO()):  # It prints a line for each task that has none.
        found = {task: registry.get_domain_randomizer(task) for task in registry.ALL_ENVS}
    if found[name] is None:
        tasks = ", ".join(task for task in found if found[task])
        raise InputError(f"playground:{name} has no domain randomiser. Pass a function of your own, or take {tasks}.")
    return found[name]


class Physics(Env):
    """An env of Brax or Playground. `episode_length` counts the inner env's steps, as in both packages.

    A step whose observation or reward is NaN or infinite is undone, earns nothing and terminates the episode.
    """

    def __init__(self, env: Any, episode_length: int, action_repeat: int) -> None:
        self.env = env
        self.action_repeat = integer("action_repeat", action_repeat, minimum=1)
        self.max_episode_steps = math.ceil(integer("episode_length", episode_length, minimum=1) / self.action_repeat)
        self.action_space = spaces.Box(-1.0, 1.0, (env.action_size,))
        # Tracing these takes seconds, so every program shares one trace of each.
        self._reset, self._step = jax.jit(env.reset), jax.jit(env.step)
        with full_precision():  # as it will be when stepped, or the trace could not be shared
            self.observation_space = unbounded(self._reset.eval_shape(jax.random.key(0)).obs)

    def __tandemrl_hints__(self) -> Hints:
        return Hints(costly_reset=True, scratch=_is_scratch)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        state = self._reset(key)
        return state, state.obs

    def step(self, key: jax.Array, state: Any, action: Any) -> Step:
        reward = jnp.zeros(())
        terminated = failed = jnp.zeros((), bool)
        for _ in range(self.action_repeat):
            after = self._step(state, action)
            failed |= ~terminated & ~_finite((after.obs, after.reward))
            ignored = terminated | failed
            state = _where(ignored, state, after)
            reward += jnp.where(ignored, 0, after.reward)
            terminated = ignored | (after.done > 0)
        metrics = {name: jnp.nan_to_num(value, posinf=0, neginf=0) for name, value in state.metrics.items()}
        return Step(state, state.obs, reward, terminated, info=metrics | {"nan_physics": failed})


class DrawnPhysics(Physics):
    """An env of Brax or Playground that has a MuJoCo `model`, from which it is drawn."""

    def __init__(self, env: Any, episode_length: int, action_repeat: int, model: Any) -> None:
        super().__init__(env, episode_length, action_repeat)
        self.model = model

    def render(self, state: Any) -> np.ndarray:
        if hasattr(state, "pipeline_state"):  # Brax
            return pictures.draw(self.model, state.pipeline_state.q)
        data = state.data
        return pictures.draw(self.model, data.qpos, mocap_pos=data.mocap_pos, mocap_quat=data.mocap_quat)


class ClockedPhysics(DrawnPhysics):
    """A task that observes its clock, and sets that to 0 at the time limit. So the limit is a true end."""

    def step(self, key: jax.Array, state: Any, action: Any) -> Step:
        step = super().step(key, state, action)
        return dataclasses.replace(step, terminated=step.terminated | (step.state.info["_steps"] == 0))


def _is_scratch(path: tuple[Any, ...]) -> bool:
    """Whether a leaf belongs to the physics engine, and is not one from which a picture is drawn."""
    names = [getattr(key, "name", None) for key in path]
    return not {"data", "pipeline_state"}.isdisjoint(names) and names[-1] not in _DRAWN


def _finite(tree: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def _where(condition: jax.Array, first: Any, second: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), first, second)
