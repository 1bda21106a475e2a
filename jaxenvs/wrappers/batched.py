"""A batch of envs as pure functions, with the time limit, episode statistics and auto-reset.

With its subclasses in `multiplayer.py`, this is the only code that steps or resets a JAX env. Every vector env,
rollout and evaluation compiles it.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from tandemrl.jaxenvs.core import Env
from tandemrl.jaxenvs.keys import advanced, far_from, take_keys
from tandemrl.jaxenvs.parameters import integer, limit_for, step_limit
from tandemrl.jaxenvs.spaces import check_action_space
from tandemrl.jaxenvs.wrappers.strict import Strict


class Episode(NamedTuple):
    """An env's own state, and the totals of its episode so far."""

    env_state: Any
    episode_return: jax.Array
    episode_length: jax.Array
    is_out: jax.Array | None = None  # for each agent, in a team whose agents end one by one


class BatchedState(NamedTuple):
    """All that a batch of envs needs to carry on, as plain arrays. Checkpoints store its leaves in this order."""

    episodes: Episode  # one row for each env
    stream: jax.Array  # uint32[2]; see `keys.py`
    starts: jax.Array | None = None  # if resets are costly, a stream of their own, with one key for each episode


Spares = Callable[[jax.Array], tuple[Any, Any]]
"""Gives the first states and observations that were made ahead for these counts of `BatchedState.starts`."""


class Transition(NamedTuple):
    """One step of every env. The episode's totals include this step, so they are complete where it ended."""

    obs: Any  # after any reset
    final_obs: Any  # before any reset
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    episode_return: jax.Array
    episode_length: jax.Array
    info: dict[str, jax.Array]
    marks: dict[str, jax.Array]  # what a team or a game adds; see `players.py`

    @property
    def ended(self) -> jax.Array:
        """Whether each env's episode ended in this step."""
        return self.terminated | self.truncated


class Batched:
    """Copies of an env that step together. `reset`, `step`, `advance` and `restart` are pure.

    Args:
        env: The env to copy.
        copies: How many copies there are.
        max_episode_steps: The time limit. `None` takes the env's own.
        use_env_limit: If false, `None` means no limit, for callers that apply their own.

    Attributes:
        num_envs: The rows of the batch.
        marks: The keys of each transition's `marks`.
        hints: See `Strict`.
        kept: See `Strict`.
    """

    marks: tuple[str, ...] = ()

    def __init__(
        self, env: Env, copies: int, max_episode_steps: int | None = None, *, use_env_limit: bool = True
    ) -> None:
        check_action_space(env.action_space, compiled=True)
        self.env = env
        self.num_envs = self.copies = integer("num_envs", copies, minimum=1)
        self.max_episode_steps = limit_for(env, max_episode_steps) if use_env_limit else step_limit(max_episode_steps)
        self._strict = Strict(env)
        self.hints = self._strict.hints
        self.kept = self._strict.kept

    def reset(self, seed_data: ArrayLike) -> tuple[BatchedState, Any]:
        """Starts an episode in every env, from the random stream that `keys.seed_data(seed)` gives."""
        stream, keys = self._take_keys(jnp.asarray(seed_data, jnp.uint32))
        episodes, obs = jax.vmap(self._reset_one)(keys)
        return self.reseeded(BatchedState(episodes, stream), stream), obs

    def reseeded(self, state: BatchedState, stream: jax.Array) -> BatchedState:
        """The state, with its random numbers going on from `stream`."""
        return BatchedState(state.episodes, stream, far_from(stream) if self.hints.costly_reset else None)

    def step(self, state: BatchedState, actions: Any, spares: Spares | None = None) -> tuple[BatchedState, Transition]:
        """Steps every env by its row of `actions`, and starts a new episode wherever one ends."""
        state, transition = self.advance(state, actions)
        state, obs = self.restart(state, transition.final_obs, transition.ended, spares)
        return state, transition._replace(obs=obs)

    def advance(self, state: BatchedState, actions: Any) -> tuple[BatchedState, Transition]:
        """Steps every env by its row of `actions`, and resets none."""
        stream, keys = self._take_keys(state.stream)
        episodes, transition = jax.vmap(self._advance_one)(keys, state.episodes, actions)
        return state._replace(episodes=episodes, stream=stream), transition

    def restart(
        self, state: BatchedState, obs: Any, mask: jax.Array, spares: Spares | None = None
    ) -> tuple[BatchedState, Any]:
        """Starts a new episode in the envs that `mask` selects. The others keep their state and their row of `obs`.

        Costly starts are taken from `spares`. Without that, the same ones are made in a branch.
        """

        def restarted(starts: tuple[Any, Any]) -> tuple[Episode, Any]:
            return jax.vmap(self._restart_one)(starts, state.episodes, obs, mask)

        if state.starts is None:
            stream, keys = self._take_keys(state.stream)
            episodes, next_obs = restarted(jax.vmap(self._strict.reset)(keys))
            return BatchedState(episodes, stream), next_obs

        begun = jnp.cumsum(mask, dtype=jnp.uint32)
        counts = advanced(state.starts, begun - mask)

        def made_now() -> tuple[Episode, Any]:
            return restarted(jax.vmap(self._strict.reset)(jax.random.wrap_key_data(counts, impl=self.hints.key_impl)))

        if spares is None:
            episodes, next_obs = jax.lax.cond(mask.any(), made_now, lambda: (state.episodes, obs))
        else:
            episodes, next_obs = restarted(spares(counts))
        return BatchedState(episodes, state.stream, advanced(state.starts, begun[-1])), next_obs

    def env_states(self, state: BatchedState, indices: Iterable[int]) -> list[Any]:
        """Copies of some envs' own states, as `Env.render` takes them: NumPy arrays, and typed keys for keys."""
        leaves, structure = jax.tree.flatten(state.episodes.env_state)
        arrays = [np.asarray(leaf) for leaf in leaves]
        rows = (jax.tree.unflatten(structure, [array[index].copy() for array in arrays]) for index in indices)
        return [self._strict.with_typed_keys(row) for row in rows]

    def _take_keys(self, stream: jax.Array) -> tuple[jax.Array, jax.Array]:
        return take_keys(stream, self.copies, self.hints.key_impl)

    def _reset_one(self, key: jax.Array) -> tuple[Episode, Any]:
        state, obs = self._strict.reset(key)
        return self._begun(state), obs

    def _advance_one(self, key: jax.Array, episode: Episode, action: Any) -> tuple[Episode, Transition]:
        step = self._strict.step(key, episode.env_state, action)
        episode = Episode(step.state, episode.episode_return + step.reward, episode.episode_length + 1)
        truncated = jnp.asarray(step.truncated)
        if self.max_episode_steps is not None:  # As in Gymnasium, the last step may also be `terminated`.
            truncated |= episode.episode_length >= self.max_episode_steps
        return episode, Transition(
            obs=step.obs,
            final_obs=step.obs,
            reward=jnp.asarray(step.reward),
            terminated=jnp.asarray(step.terminated),
            truncated=truncated,
            episode_return=episode.episode_return,
            episode_length=episode.episode_length,
            info=step.info,
            marks={},
        )

    def _restart_one(self, start: Any, episode: Episode, obs: Any, chosen: jax.Array) -> tuple[Episode, Any]:
        fresh = self._begun(start[0]), start[1]
        episode, obs = jax.tree.map(lambda new, old: jax.lax.select(chosen, new, old), fresh, (episode, obs))
        if self.hints.observe is not None:
            obs = self._strict.observe(episode.env_state)
        return episode, obs

    def _begun(self, state: Any) -> Episode:
        return Episode(state, jnp.zeros((), jnp.float32), jnp.zeros((), jnp.int32))
