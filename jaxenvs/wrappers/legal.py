"""Reads an env's action mask, for code that plays actions which no agent chose in that state."""

from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from tandemrl._errors import InputError
from tandemrl.jaxenvs.core import Env
from tandemrl.jaxenvs.spaces import space_bounds

MASK = "action_mask"
_OTHER_NAMES = "action_masks", "mask", "legal_actions", "legal_action_mask", "avail_actions", "valid_actions"
"""What other libraries call the action mask."""
CHOICE_SPACES = spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
"""The action spaces whose actions are made of parts with a few choices each. A `Discrete` action is one part."""
AS_ONES_AND_ZEROS = "Make it 1 for each legal choice, and 0 for the others."
NOTHING_LEGAL_ADVICE = (
    "Terminate the episode there, or always allow something, such as waiting. A time limit does not terminate it."
)


class LegalActions:
    """The actions that an observation's mask allows. Making it checks that the mask fits the action space.

    An action is made of parts with a few choices each, and a `Discrete` action is one part. The mask holds the parts'
    choices end to end, or one row for each part. `table` and `allows` take NumPy's arrays as well as JAX's.
    """

    def __init__(self, mask_space: gymnasium.Space, action_space: gymnasium.Space) -> None:
        self._first, last = space_bounds(action_space)
        counts = (last - self._first + 1).reshape(-1, 1)
        columns = np.arange(counts.max())
        self._exists = columns < counts
        if mask_space.shape == (counts.sum(),):
            self._places = (counts.cumsum(0) - counts + columns) * self._exists
        elif mask_space.shape in (self._exists.shape, (*self._first.shape, len(columns))):
            self._places = np.arange(self._exists.size).reshape(self._exists.shape)
        else:
            rows = f", or {self._exists.shape} with one row for each part" if len(counts) > 1 else ""
            raise InputError(
                f'The env\'s "{MASK}" is {mask_space}, but the actions {action_space} need one entry for each choice: '
                f"an array of shape ({counts.sum()},){rows}."
            )
        if space_bounds(mask_space)[1].max() <= 0:
            raise InputError(
                f'The env\'s "{MASK}" is {mask_space}, as if it were to be added to the logits. {AS_ONES_AND_ZEROS}'
            )

    def table(self, obs: Any) -> Any:
        """Which choices are legal, of shape [parts, longest]. Shorter parts are padded with false."""
        mask = obs[MASK] if isinstance(obs[MASK], np.ndarray) else jnp.asarray(obs[MASK])
        return (mask.reshape(-1)[self._places] != 0) & self._exists

    def allows(self, obs: Any, action: Any) -> Any:
        """Whether every part of `action` is legal."""
        columns = (action - self._first).reshape(-1)
        return (self.table(obs) & (columns[:, None] == np.arange(self._exists.shape[1]))).any(1).all()

    def sample(self, key: jax.Array, obs: Any) -> jax.Array:
        """A uniform draw from the legal actions."""
        legal = self.table(obs)
        columns = jnp.where(legal, jax.random.uniform(key, legal.shape), -1).argmax(1)
        return columns.reshape(self._first.shape) + self._first


def legal_actions(env: Env) -> LegalActions | None:
    """The reader of the env's mask, or `None` if it has no mask or its actions are not choices."""
    space = env.observation_space
    if isinstance(env.action_space, CHOICE_SPACES) and isinstance(space, spaces.Dict) and MASK in space.spaces:
        return LegalActions(space[MASK], env.action_space)
    return None


def refuse_a_misnamed_mask(env: Env) -> None:
    """Raises if the env has no mask, but a key that is named and shaped like one. Agents would play illegal actions."""
    space = env.observation_space
    if not isinstance(env.action_space, CHOICE_SPACES) or not isinstance(space, spaces.Dict) or MASK in space.spaces:
        return
    for key in sorted(space.spaces.keys() & _OTHER_NAMES):
        try:
            LegalActions(space[key], env.action_space)
        except InputError:
            continue
        raise InputError(
            f'The observation\'s "{key}" looks like an action mask. If it says which actions are legal, name it '
            f'"{MASK}". Otherwise give it another name.'
        )
