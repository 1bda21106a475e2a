"""A row of envs with NumPy in and out, which reset only when told. JAX envs and Gymnasium's own both fit."""

import copy
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from tandemrl._errors import InputError
from tandemrl.bridge.envs.actions import Actions
from tandemrl.bridge.interop.programs import IN_SEQUENCE, compile_for
from tandemrl.jaxenvs.adapters.host import HostEnv
from tandemrl.jaxenvs.core import Env
from tandemrl.jaxenvs.keys import seed_data, take_keys
from tandemrl.jaxenvs.parameters import integer, step_limit
from tandemrl.jaxenvs.wrappers.batched import episodic, restart_if

_CPU = torch.device("cpu")

Packed = dict[str, jax.Array]


class Outcome(NamedTuple):
    """One step of every env, in new arrays. Observations have their space's dtype."""

    obs: Any
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    episode_return: np.ndarray
    episode_length: np.ndarray
    info: dict[str, Any]


class Slots:
    """`limit=None` is no time limit."""

    def __init__(self, env: Env, count: int, limit: int | None) -> None:
        self.env, self.count, self.limit = env, integer("num_envs", count, minimum=1), step_limit(limit)
        self.actions = Actions(env.action_space, self.count)
        self.started = False

    def reset(self, seed: int | None = None, where: np.ndarray | None = None) -> Any:
        """Restarts all the envs, or those in the mask `where`. Returns every env's observation."""
        if where is not None:
            self._check_started()
        elif seed is None and not self.started:
            seed = np.random.SeedSequence().entropy  # type: ignore[assignment]
        obs = self._reset(None if seed is None else seed_data(seed), where)
        self.started = True
        return obs

    def step(self, actions: Any) -> Outcome:
        self._check_started()
        return self._step(self.actions.on_host(actions))

    def step_and_restart(self, actions: Any) -> tuple[Any, np.ndarray, Outcome]:
        """The observations after any reset, the mask of the episodes that ended, and the step before the reset."""
        outcome = self.step(actions)
        ended = outcome.terminated | outcome.truncated
        return self.reset(where=ended) if ended.any() else outcome.obs, ended, outcome

    def spaces(self) -> tuple[gymnasium.Space, gymnasium.Space]:
        """Copies of one env's observation and action spaces, for callers that seed or change them."""
        return copy.deepcopy((self.env.observation_space, self.env.action_space))

    def render(self, index: int) -> np.ndarray:
        raise NotImplementedError

    def close(self) -> None:
        pass

    def _reset(self, words: np.ndarray | None, where: np.ndarray | None) -> Any:
        raise NotImplementedError

    def _step(self, actions: np.ndarray) -> Outcome:
        raise NotImplementedError

    def _check_started(self) -> None:
        if not self.started:
            raise gymnasium.error.ResetNeeded("Call reset() first.")


class JaxSlots(Slots):
    """Each array that enters or leaves a program has a fixed cost, so the state is kept as one for each dtype."""

    def __init__(self, env: Env, count: int, limit: int | None, device: torch.device = _CPU) -> None:
        super().__init__(env, count, limit)
        self._one, self._device = episodic(env, self.limit), device
        self._programs: dict[str, Callable[..., Any]] = {}
        self._layout = jax.eval_shape(self._fresh, seed_data(0))
        self._state: Packed = {}

    def render(self, index: int) -> np.ndarray:
        self._check_started()
        _, (episodes, _) = self._unpack(jax.device_get(self._state))
        return self.env.render(jax.tree.map(itemgetter(index), episodes.env_state))

    def _reset(self, words: np.ndarray | None, where: np.ndarray | None) -> Any:
        if where is None and words is not None:
            self._state, obs = self._run(self._start, words)
        else:
            seed = (np.zeros(2, np.uint32), np.False_) if words is None else (words, np.True_)
            where = np.ones(self.count, bool) if where is None else where
            self._state, obs = self._run(self._restart, self._state, where, *seed)
        return _on_host(obs, self.env.observation_space)

    def _step(self, actions: np.ndarray) -> Outcome:
        self._state, obs, words, info = self._run(self._advance, self._state, actions)
        words = np.array(words)
        floats, flags = words.view(np.float32), words.astype(bool)
        info = jax.tree.map(np.array, info) if info else {}
        obs = _on_host(obs, self.env.observation_space)
        return Outcome(obs, floats[0], flags[2], flags[3], floats[1], words[4], info)

    def _run(self, function: Callable[..., Any], *args: Any) -> Any:
        if (program := self._programs.get(function.__name__)) is None:
            program = compile_for(self._device, function, *args, cpu_options=IN_SEQUENCE)
            self._programs[function.__name__] = program
        return program(*args)

    def _fresh(self, stream: jax.Array) -> Any:
        stream, keys = take_keys(stream, self.count, self.env._key_impl)
        return stream, jax.vmap(self._one.reset)(keys)

    def _start(self, stream: jax.Array) -> Any:
        stream, (episodes, obs) = self._fresh(stream)
        return _pack((stream, (episodes, obs))), obs

    def _restart(self, state: Packed, where: jax.Array, words: jax.Array, reseed: jax.Array) -> Any:
        stream, running = self._unpack(state)
        stream, keys = take_keys(jnp.where(reseed, words, stream), self.count, self.env._key_impl)
        episodes, obs = jax.vmap(lambda chosen, *rest: restart_if(chosen, self._one, *rest))(where, keys, running)
        return _pack((stream, (episodes, obs))), obs

    def _advance(self, state: Packed, actions: jax.Array) -> Any:
        stream, (episodes, _) = self._unpack(state)
        stream, keys = take_keys(stream, self.count, self.env._key_impl)
        step = jax.vmap(self._one.step)(keys, episodes, actions)
        floats = (jnp.asarray(x).view(jnp.int32) for x in (step.reward, step.state.episode_return))
        words = jnp.stack([*floats, step.terminated, step.truncated, step.state.episode_length], dtype=jnp.int32)
        return _pack((stream, (step.state, step.obs))), step.obs, words, step.info

    def _unpack(self, state: Packed) -> Any:
        taken = dict.fromkeys(state, 0)

        def take(like: jax.ShapeDtypeStruct) -> Any:
            name = like.dtype.name
            taken[name] += like.size
            return state[name][taken[name] - like.size : taken[name]].reshape(like.shape)

        return jax.tree.map(take, self._layout)


def _pack(tree: Any) -> Packed:
    groups: dict[str, list[jax.Array]] = {}
    for leaf in jax.tree.leaves(tree):
        groups.setdefault(leaf.dtype.name, []).append(leaf.ravel())
    return {name: jnp.concatenate(group) for name, group in groups.items()}


class HostSlots(Slots):
    """With `filmed`, the first env can render. The envs' infos are dropped, as their keys may come and go."""

    def __init__(self, env: HostEnv, count: int, limit: int | None, filmed: bool = False) -> None:
        super().__init__(env, count, limit)
        camera = {"render_mode": "rgb_array"} if filmed else {}
        self._envs = [
            env.create(max_episode_steps=self.limit or -1, **(camera if index == 0 else {}))
            for index in range(self.count)
        ]
        self._obs: list[Any] = [None] * self.count
        self._returns, self._lengths = np.zeros(self.count), np.zeros(self.count, np.int32)

    def render(self, index: int) -> np.ndarray:
        if self._envs[index].render_mode != "rgb_array":
            raise InputError("To render Gymnasium's own envs, pass env_kwargs={'render_mode': 'rgb_array'}.")
        try:
            return np.asarray(self._envs[index].render())
        except gymnasium.error.DependencyNotInstalled as error:
            raise InputError(f"This env cannot render: {error}") from None

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _reset(self, words: np.ndarray | None, where: np.ndarray | None) -> Any:
        seeds = None if words is None else np.random.SeedSequence(words.tolist()).generate_state(self.count)
        for index in range(self.count) if where is None else np.flatnonzero(where):
            self._obs[index], _ = self._envs[index].reset(seed=None if seeds is None else int(seeds[index]))
            self._returns[index] = self._lengths[index] = 0
        return self._stacked()

    def _step(self, actions: np.ndarray) -> Outcome:
        reward, (terminated, truncated) = np.zeros(self.count), np.zeros((2, self.count), bool)
        actions = actions.astype(self.env.action_space.dtype)
        for index, env in enumerate(self._envs):
            self._obs[index], reward[index], terminated[index], truncated[index], _ = env.step(actions[index])
        self._returns += reward
        self._lengths += 1
        totals = self._returns.astype(np.float32), self._lengths.copy()
        return Outcome(self._stacked(), reward.astype(np.float32), terminated, truncated, *totals, {})

    def _stacked(self) -> Any:
        space = self.env.observation_space
        empty: Any = create_empty_array(space, self.count)
        return concatenate(space, self._obs, empty)


def _on_host(obs: Any, space: gymnasium.Space) -> Any:
    if isinstance(space, spaces.Dict):
        return {name: _on_host(obs[name], part) for name, part in space.spaces.items()}
    return np.array(obs, space.dtype)
