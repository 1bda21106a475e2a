"""pgx's games: in self-play, or with every player but the agent choosing its legal moves at random."""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from tandemrl._errors import InputError
from tandemrl.jaxenvs.adapters.extras import require
from tandemrl.jaxenvs.adapters.lookup import blaming, check_call, spelled
from tandemrl.jaxenvs.adapters.pictures import pgx as pictures
from tandemrl.jaxenvs.core import Env, Hints, Step
from tandemrl.jaxenvs.keys import FAST_IMPL

_BRIDGE = "bridge_bidding"
_DEFAULTS = {"go_9x9": {"size": 9}}  # what `pgx.make` passes to a constructor, where that is not its default
_BOUNDS = {"animal_shogi": (0, 1), "chess": (0, 1), "gardner_chess": (0, 1), "backgammon": (-15, 15)}
"""The range of each observation that is not boolean. pgx declares none."""


def make(name: str, /, self_play: bool = False, **kwargs: Any) -> "Solitaire":
    """Builds the env `pgx:name`. With `self_play` it has turns. Other keywords go to the game's constructor."""
    pgx = require("pgx", "pgx")
    if name.lower() == _BRIDGE:
        raise InputError(f"pgx:{_BRIDGE} is not supported, since it needs tables of deals that have to be downloaded.")
    name = spelled("pgx game", name, pgx.available_envs())
    id = f"pgx:{name}"
    game = pgx.make(name)
    check_call(id, type(game), kwargs)
    with blaming(id, kwargs):
        if kwargs:
            game = type(game)(**_DEFAULTS.get(name, {}) | kwargs)
        if self_play:
            if game.num_players != 2:
                raise InputError(f"Self-play needs two players who take turns, and {id} has {game.num_players}.")
            return TakingTurns(game)
        if game.num_players == 1:
            return Solitaire(game)
        env = AgainstRandom(game)
    rivals = "a random opponent, which picks" if game.num_players == 2 else "random opponents, which pick"
    warnings.warn(f"{id} is played against {rivals} uniformly among the legal moves.", stacklevel=3)
    return env


class Solitaire(Env):
    """A pgx game for one player. The state is pgx's own."""

    def __init__(self, game: Any) -> None:
        self.game = game
        position = jax.eval_shape(game.init, jax.random.key(0))
        (moves,) = position.legal_action_mask.shape
        self.action_space = spaces.Discrete(moves)
        self.observation_space = spaces.Dict(
            {"observation": _space(game.id, position.observation), "action_mask": spaces.MultiBinary(moves)}
        )
        if pictures.can_draw(game.id):
            self.render = _draw  # type: ignore[method-assign]  # `can_render` is false without it

    def __tandemrl_hints__(self) -> Hints:
        return Hints(key_impl=FAST_IMPL, costly_reset=True)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        position = self.game.init(key)
        return position, _with_mask(position.observation, position)

    def step(self, key: jax.Array, state: Any, action: Any) -> Step:
        position = self.game.step(state, action, key)
        obs = _with_mask(position.observation, position)
        return Step(position, obs, position.rewards[0], position.terminated, position.truncated)


class TakingTurns(Solitaire):
    """A pgx game for two players, of whom each step moves one."""

    def __tandemrl_hints__(self) -> Hints:
        return Hints(key_impl=FAST_IMPL)

    def step(self, key: jax.Array, state: Any, action: Any) -> Step:
        step = super().step(key, state, action)
        return replace(step, reward=step.state.rewards[state.current_player])

    def player_to_move(self, state: Any) -> jax.Array:
        return state.current_player


class Match(NamedTuple):
    """The state of a game for several players."""

    position: Any  # pgx's own state
    agent: jax.Array  # the id of the player that the policy moves for


class AgainstRandom(Solitaire):
    """A pgx game for several players. The agent takes a random seat, and a step lasts until it is to move again."""

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        seat_key, key = jax.random.split(key)
        agent = jax.random.randint(seat_key, (), 0, self.game.num_players)

        def deal(carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
            key, init_key, play_key = jax.random.split(carry[0], 3)
            return key, self._play(play_key, Match(self.game.init(init_key), agent), None)[0]

        # A game that ends before the agent's first move, as mahjong can, is dealt again.
        undealt = self.game.init(key).replace(terminated=jnp.bool_(True))
        _, position = jax.lax.while_loop(lambda carry: _over(carry[1]), deal, (key, undealt))
        match = Match(position, agent)
        return match, self._observe(match)

    def step(self, key: jax.Array, state: Match, action: Any) -> Step:
        position, reward = self._play(key, state, action)
        match = Match(position, state.agent)
        return Step(match, self._observe(match), reward, position.terminated, position.truncated)

    def _play(self, key: jax.Array, match: Match, action: jax.Array | None) -> tuple[Any, jax.Array]:
        """Plays the agent's `action`, if any, and then the others' moves until its next turn or the game's end.

        Returns:
            The position then, and the sum of the agent's rewards on the way.
        """

        def goes_on(carry: tuple) -> jax.Array:
            _, position, _, agents_move = carry
            return agents_move | ((position.current_player != match.agent) & ~_over(position))

        def move(carry: tuple) -> tuple:
            key, position, reward, agents_move = carry
            key, choice_key, step_key = jax.random.split(key, 3)
            chosen = _random_move(choice_key, position.legal_action_mask)
            if action is not None:
                chosen = jnp.where(agents_move, action, chosen)
            position = self.game.step(position, chosen, step_key)
            return key, position, reward + position.rewards[match.agent], jnp.bool_(False)

        start = (key, match.position, jnp.float32(0), jnp.bool_(action is not None))
        _, position, reward, _ = jax.lax.while_loop(goes_on, move, start)
        return position, reward

    def _observe(self, match: Match) -> dict[str, jax.Array]:
        """What the agent sees. pgx's own `observation` is the next player's, who at the end may be an opponent."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # pgx has no other way to name the player
            return _with_mask(self.game.observe(match.position, match.agent), match.position)


def _draw(state: Any) -> np.ndarray:
    return pictures.draw(state.position if isinstance(state, Match) else state)


def _space(name: str, observation: jax.ShapeDtypeStruct) -> gymnasium.Space:
    if observation.dtype == bool:
        return spaces.MultiBinary(observation.shape)
    low, high = _BOUNDS.get(name, (-np.inf, np.inf))
    return spaces.Box(low, high, observation.shape)


def _with_mask(observation: jax.Array, position: Any) -> dict[str, jax.Array]:
    return {"observation": observation, "action_mask": position.legal_action_mask}


def _over(position: Any) -> jax.Array:
    return position.terminated | position.truncated


def _random_move(key: jax.Array, legal: jax.Array) -> jax.Array:
    """One of the legal moves, each as likely as the others. It draws one number, however many moves there are."""
    counted = jnp.cumsum(legal)
    return jnp.argmax(counted > jax.random.randint(key, (), 0, counted[-1]))
