"""Batches of envs with several players. Agents see rows of ordinary transitions, so they need no code for them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from tandemrl._errors import InputError
from tandemrl.jaxenvs.core import Env
from tandemrl.jaxenvs.wrappers.batched import Batched, BatchedState, Episode, Spares, Transition
from tandemrl.jaxenvs.wrappers.players import IN_PLAY, TURN_SIGN, agent_axes, has_turns


def batch_of(env: Env, copies: int, max_episode_steps: int | None = None) -> Batched:
    """So many copies of an env of any kind."""
    if agent_axes(env) and has_turns(env):
        raise InputError(f"{type(env).__name__} has both num_agents and player_to_move. A game needs only the second.")
    kind = Teams if agent_axes(env) else Games if has_turns(env) else Batched
    return kind(env, copies, max_episode_steps)


class Teams(Batched):
    """Copies of a team. Each agent is a row of the batch, and a team's rows lie side by side.

    If agents end one by one, an agent's row stays `terminated` until the whole team has ended. Meanwhile it earns
    nothing, and observes what the first teammate in play does, so that nothing which the env gives it is ever used.
    """

    def __init__(self, env: Env, copies: int, max_episode_steps: int | None = None) -> None:
        super().__init__(env, copies, max_episode_steps)
        self.num_envs = self.copies * env.num_agents
        self.marks = (IN_PLAY,) if self._strict.ends_one_by_one else ()

    def reset(self, seed_data: ArrayLike) -> tuple[BatchedState, Any]:
        state, obs = super().reset(seed_data)
        return state, self._as_rows(obs)

    def advance(self, state: BatchedState, actions: Any) -> tuple[BatchedState, Transition]:
        state, transition = super().advance(state, self._by_team(actions))
        return state, self._as_rows(transition)

    def restart(
        self, state: BatchedState, obs: Any, mask: jax.Array, spares: Spares | None = None
    ) -> tuple[BatchedState, Any]:
        """Starts a new episode for the teams of which `mask` selects every row."""
        state, obs = super().restart(state, self._by_team(obs), self._by_team(mask).all(1), spares)
        if (is_out := state.episodes.is_out) is not None:
            obs = jax.vmap(_seen_by_teammates)(obs, is_out)
        return state, self._as_rows(obs)

    def _begun(self, state: Any) -> Episode:
        is_out = jnp.zeros(self.env.num_agents, bool) if self.marks else None
        return Episode(state, jnp.zeros(self.env.num_agents, jnp.float32), jnp.zeros((), jnp.int32), is_out)

    def _advance_one(self, key: jax.Array, episode: Episode, action: Any) -> tuple[Episode, Transition]:
        after, new = super()._advance_one(key, episode, action)
        if (was_out := episode.is_out) is not None:
            reward = jnp.where(was_out, 0, new.reward)
            after = after._replace(episode_return=episode.episode_return + reward, is_out=was_out | new.terminated)
            obs, info = _seen_by_teammates((new.obs, jax.tree.map(self._for_every_agent, new.info)), was_out)
            new = new._replace(obs=obs, final_obs=obs, info=info, reward=reward, episode_return=after.episode_return)
            new = new._replace(terminated=was_out | new.terminated, marks={IN_PLAY: ~was_out})
        return after, jax.tree.map(self._for_every_agent, new)

    def _for_every_agent(self, value: jax.Array) -> jax.Array:
        agents = self.env.num_agents
        return value if value.shape[:1] == (agents,) else jnp.broadcast_to(value, (agents, *value.shape))

    def _as_rows(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: x.reshape(self.num_envs, *x.shape[2:]), tree)

    def _by_team(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: x.reshape(self.copies, self.env.num_agents, *x.shape[1:]), tree)


def _seen_by_teammates(obs: Any, is_out: jax.Array) -> Any:
    """One team's observations or infos, with those of the first agent in play for each agent that is out."""
    rows = jnp.where(is_out, jnp.argmin(is_out), jnp.arange(len(is_out)))
    return jax.tree.map(lambda x: x[rows], obs)


class Games(Batched):
    """Copies of a game in which one policy moves for both players. All of a transition is from its mover's side."""

    marks = (TURN_SIGN,)

    def _advance_one(self, key: jax.Array, episode: Episode, action: Any) -> tuple[Episode, Transition]:
        after, new = super()._advance_one(key, episode, action)
        mover, next_mover = (self._strict.player_to_move(each.env_state) for each in (episode, after))
        sign = jnp.where(mover == next_mover, jnp.float32(1), jnp.float32(-1))
        return after._replace(episode_return=sign * after.episode_return), new._replace(marks={TURN_SIGN: sign})
