"""A game's evaluation: a policy against an opponent, in the first seat in even episodes and the second in odd ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from tandemrl._errors import InputError
from tandemrl.agents.observations import MASK, has_part
from tandemrl.experiments.evaluation.policies import Act, RandomActions, without_extras
from tandemrl.jaxenvs.core import Env, Hints, Step
from tandemrl.jaxenvs.parameters import integer
from tandemrl.jaxenvs.wrappers.base import Wrapper
from tandemrl.jaxenvs.wrappers.strict import Strict

_OPENING_MOVES = 2


@dataclass(frozen=True)
class Opponent:
    """Whom a policy plays.

    Attributes:
        policy: Its policy, or `None` for uniformly random legal moves.
        name: What the results call it.
        opening_moves: How many of a game's first moves are random. Two greedy policies would repeat one game without
            them, so by default there are 2 against a policy, and none against random play.
    """

    policy: Callable[..., Any] | None = None
    name: str = "random"
    opening_moves: int | None = None

    @property
    def opening(self) -> int:
        """`opening_moves`, or its default."""
        if self.opening_moves is None:
            return 0 if self.policy is None else _OPENING_MOVES
        return integer("opening_moves", self.opening_moves, minimum=0, maximum=2**31 - 1)

    def against(self, own: Act, random: RandomActions) -> Act:
        """A policy for all the moves of a `Refereed` game, of which `own` makes those of its seat."""
        theirs, opening = on_the_board(self.policy or random), self.opening

        def act(obs: Any) -> dict[str, Any]:
            drawn = random(obs)
            is_own = obs["first_moves"].bool()[:, 0] == (torch.arange(len(drawn), device=drawn.device) % 2 == 0)
            chosen = _where(is_own, own(obs)["action"], theirs(obs)["action"])
            return {"action": _where(obs["moves"][:, 0] < opening, drawn, chosen)}

        return act

    def summarize(self, returns: np.ndarray) -> dict[str, Any]:
        """What result.json says of the games in which the policy earned these returns."""
        counts = {"wins": returns > 0, "draws": returns == 0, "losses": returns < 0}
        return {"opponent": self.name, "opening_moves": self.opening} | {k: int(v.sum()) for k, v in counts.items()}


def _where(rows: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    if chosen.shape != other.shape:
        raise InputError(f"The players' actions have the shapes {list(chosen.shape)} and {list(other.shape)}.")
    return torch.where(rows.view(-1, *[1] * (chosen.ndim - 1)), chosen.to(rows.device), other.to(rows.device))


def on_the_board(policy: Callable[..., Any]) -> Act:
    """A policy for a game, as one for the `Refereed` game."""
    if hasattr(policy, "initial_carry"):
        raise InputError("A policy with memory cannot play a game with turns, since it would see both players' moves.")
    act = without_extras(policy)
    return lambda obs: act(obs["board"])


def from_the_policys_side(returns: np.ndarray) -> np.ndarray:
    """The first mover's return in each episode, as the scored policy's."""
    return returns * (1 - 2 * (np.arange(len(returns)) % 2)) + 0.0  # The sum turns -0 into 0.


class _Played(NamedTuple):
    inner: Any
    first_player: jax.Array
    moves: jax.Array


class Refereed(Wrapper):
    """A game as an env for one agent, who makes all the moves and earns what the first mover does.

    It observes the game's own observation as "board", with any mask, the number of moves so far, and whether the first
    mover is to move.
    """

    player_to_move = Env.player_to_move

    def __init__(self, game: Env) -> None:
        super().__init__(game)
        Strict(game)  # It raises for a mistake in the game under the game's own name.
        space: Any = game.observation_space
        self._masks = [MASK] if has_part(space, MASK) else []
        own = {"board": space, "first_moves": spaces.MultiBinary(1), "moves": spaces.Box(0, 2**31 - 1, (1,), np.int32)}
        self.observation_space = spaces.Dict(own | {name: space[name] for name in self._masks})

    def reset(self, key: jax.Array) -> tuple[_Played, Any]:
        inner, obs = self.env.reset(key)
        state = _Played(inner, jnp.asarray(self.env.player_to_move(inner)), jnp.int32(0))
        return state, self._observed(state, obs)

    def step(self, key: jax.Array, state: _Played, action: Any) -> Step:
        step = self.env.step(key, state.inner, action)
        after = _Played(step.state, state.first_player, state.moves + 1)
        reward = jnp.where(self._first_moves(state), 1, -1) * jnp.asarray(step.reward, jnp.float32)
        return replace(step, state=after, obs=self._observed(after, step.obs), reward=reward)

    def inner_state(self, state: _Played) -> Any:
        return state.inner

    def __tandemrl_hints__(self) -> Hints:
        return replace(super().__tandemrl_hints__(), film_every_step=True)

    def _first_moves(self, state: _Played) -> jax.Array:
        return jnp.asarray(self.env.player_to_move(state.inner) == state.first_player)

    def _observed(self, state: _Played, obs: Any) -> dict[str, Any]:
        own = {"board": obs, "first_moves": self._first_moves(state)[None], "moves": state.moves[None]}
        return own | {name: obs[name] for name in self._masks}
