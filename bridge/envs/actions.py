"""Takes actions in any form that users have them, and finds those that the env must not get."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import torch
from gymnasium import spaces

from tandemrl._errors import InputError
from tandemrl.bridge.interop.transport import Slot, Staging
from tandemrl.jaxenvs.spaces import check_action_space, space_bounds, space_structs


def as_tensor(actions: Any) -> torch.Tensor:
    """`actions` itself if it is a tensor, and otherwise a tensor copy of the array or list."""
    if isinstance(actions, torch.Tensor):
        return actions
    if isinstance(actions, Mapping):
        hint = ' Pass its ["action"].' if "action" in actions else ""
        raise InputError(
            f"Actions must be a tensor or an array of numbers, not a dict of {list(actions.keys())}.{hint}"
        )
    try:
        return torch.from_numpy(np.array(actions, order="C"))
    except (TypeError, ValueError):
        raise InputError(f"Actions must be a tensor or an array of numbers, not {actions!r}.") from None


class Actions:
    """The checks and conversions that a batch of actions goes through on its way to the envs.

    Attributes:
        shape: The shape of a batch, `[num_envs, ...]`.
        discrete: Whether the actions are whole numbers.
        dtype: Their dtype in a collected batch.
    """

    def __init__(self, space: gymnasium.Space, num_envs: int) -> None:
        check_action_space(space, compiled=False)
        self._space = space
        self._jax_dtype = space_structs(space).dtype
        self._bounds = space_bounds(space)
        self._choices = range(space.start, space.start + space.n) if isinstance(space, spaces.Discrete) else None
        self.shape = (num_envs, *(space.shape or ()))
        self.discrete = self._jax_dtype.kind in "biu"
        self.dtype = torch.int64 if self.discrete else getattr(torch, self._jax_dtype.name)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raises unless `shape` is that of one action for each env."""
        if tuple(shape) != self.shape:
            raise InputError(
                f"Got actions of shape {tuple(shape)}, but {self.shape[0]} envs of {self._space} need {self.shape}."
            )

    def to_numpy(self, actions: Any) -> np.ndarray:
        """A NumPy copy in the env's dtype, once it is known to be valid."""
        try:
            array = actions.numpy(force=True) if isinstance(actions, torch.Tensor) else np.asarray(actions)
            self.check_shape(array.shape)
            if self._choices and array.dtype.kind in "iu" and all(map(self._choices.__contains__, array.tolist())):
                return array.astype(self._jax_dtype)  # for a few envs, far quicker than NumPy's comparisons
            if not self.discrete:
                valid = np.isfinite(array)
            else:
                valid = (array >= self._bounds[0]) & (array <= self._bounds[1])
                if array.dtype.kind not in "biu":
                    valid &= array == array.round()
        except TypeError:
            raise InputError(f"Actions must be a tensor or an array of numbers, not {actions!r}.") from None
        if not valid.all():
            raise InputError(f"The action {array[~valid][0]} is not in the action space {self._space}.")
        return array.astype(self._jax_dtype)

    def cast(self, actions: jax.Array) -> jax.Array:
        """`actions` in the env's dtype."""
        return actions.astype(self._jax_dtype)

    def find_invalid(self, actions: jax.Array) -> jax.Array:
        """One of `actions` that is invalid, as a float32 scalar, or 0 if all are valid.

        It runs inside compiled programs, which cannot raise. An invalid 0 is reported as the smallest normal float.
        """
        actions = actions.astype(jnp.int32) if actions.dtype == jnp.bool_ else actions
        valid = jnp.isfinite(actions)
        if self.discrete:
            low, high = (bound.astype(np.int32) for bound in self._bounds)
            valid = (actions >= low) & (actions <= high) & (actions == jnp.round(actions))
        values = jnp.where(valid, 0, jnp.where(actions == 0, np.finfo(np.float32).tiny, actions.astype(jnp.float32)))
        found = jnp.where(values.max() == 0, values.min(), values.max())
        if not jnp.issubdtype(actions.dtype, jnp.floating):
            return found
        return jnp.where(jnp.isnan(actions).any(), jnp.nan, found)  # XLA's `max` of many elements skips NaN

    def raise_if_invalid(self, found: float) -> None:
        """Raises for the action that `find_invalid` found, if any."""
        if found != 0:
            raise InputError(f"The action {round(found, 6):.10g} is not in the action space {self._space}.")


class StagedActions:
    """The buffer in which a compiled step gets a batch of actions, so that the caller may overwrite its own at once.

    Args:
        shape: The shape of a batch.
        whole: Whether the actions are integers. Those travel with all 64 bits, as pairs of words, since narrowing
            could wrap an invalid action into a valid one. Any others travel as float32.
        device: Where the step runs.
    """

    def __init__(self, shape: tuple[int, ...], whole: bool, device: torch.device) -> None:
        self._whole = whole
        self._staging = Staging(
            device, actions=[Slot((*shape, 2), torch.int32) if whole else Slot(shape, torch.float32)]
        )
        [tensor] = self._staging.tensors["actions"]
        with torch.inference_mode(False):
            self._tensor = tensor.view(torch.int64).view(shape) if whole else tensor
        self.structs = self._staging.structs

    def send(self, actions: torch.Tensor) -> list[jax.Array]:
        """A copy of `actions`, as the argument of one call."""
        self._tensor.copy_(actions.detach() if actions.requires_grad else actions)
        return self._staging.send()

    def read(self, sent: Sequence[jax.Array]) -> jax.Array:
        """Inside the program, the actions. An integer beyond 32 bits becomes the nearest one within them."""
        [actions] = self._staging.read(sent, "actions")
        if not self._whole:
            return actions
        low, high = actions[..., 0], actions[..., 1]
        limits = jnp.iinfo(jnp.int32)
        return jnp.where(high == low >> 31, low, jnp.where(high < 0, limits.min, limits.max))
