"""What a batch of observations is, and the two keys of a `Dict` observation that have a meaning of their own."""

from collections.abc import Mapping
from typing import TypeAlias

import gymnasium
from gymnasium import spaces
from torch import Tensor

from tandemrl.jaxenvs.wrappers import legal

Observation: TypeAlias = Tensor | Mapping[str, "Observation"]
"""A batch of observations: a tensor, or for a `Dict` space a dict or TensorDict of them."""

MASK = legal.MASK
"""The key of the part that is nonzero for each legal action."""
PRIVILEGED = "privileged_state"
"""The key of the part that only critics see, since a deployed policy will not have it."""


def has_part(space: gymnasium.Space, key: str) -> bool:
    """Whether `space` is a `Dict` with this key."""
    return isinstance(space, spaces.Dict) and key in space.spaces
