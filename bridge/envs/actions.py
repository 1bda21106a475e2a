"""Takes actions in any form that users have them, and finds those that the env must not get."""

from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import torch
from gymnasium import spaces

from tandemrl._errors import InputError
from tandemrl.bridge.interop.transport import Staging
from tandemrl.jaxenvs.spaces import space_bounds, space_structs


class Actions:
    """The rules for one batch of actions."""

    def __init__(self, space: gymnasium.Space, num_envs: int) -> None:
        if isinstance(space, spaces.Dict):
            raise InputError("Dict action spaces are not supported. Join the parts into one Box or MultiDiscrete.")
        self._space, self._jax_dtype = space, space_structs(space).dtype
        self._whole = self._jax_dtype.kind in "biu"
        self._bounds = space_bounds(space)
        self._choices = range(space.start, space.start + space.n) if isinstance(space, spaces.Discrete) else None
        self.shape = (num_envs, *(space.shape or ()))
        self.dtype = torch.int64 if self._whole else getattr(torch, self._jax_dtype.name)
        """What a batch holds them as."""

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if tuple(shape) != self.shape:
            raise InputError(
                f"Got actions of shape {tuple(shape)}, but {self.shape[0]} envs of {self._space} need {self.shape}."
            )

    def take(self, actions: Any, staging: Staging) -> jax.Array:
        """A 32-bit copy, so that the caller may overwrite `actions` at once."""
        if not isinstance(actions, torch.Tensor):
            try:
                actions = torch.from_numpy(np.array(actions, order="C"))
            except (TypeError, ValueError):
                raise InputError(f"Actions must be a tensor or an array of numbers, not {actions!r}.") from None
        self.check_shape(actions.shape)
        if actions.dtype == torch.int64:  # narrowing must not wrap an invalid action into a valid one
            actions = actions.clamp(-(2**31), 2**31 - 1)
        dtype = torch.int32 if self._whole and not actions.is_floating_point() else torch.float32
        return staging.put("actions", actions, dtype)

    def on_host(self, actions: Any) -> np.ndarray:
        """A NumPy copy in the env's dtype, once it is known to be valid."""
        try:
            array = actions.numpy(force=True) if isinstance(actions, torch.Tensor) else np.asarray(actions)
            self.check_shape(array.shape)
            if self._choices and array.dtype.kind in "iu" and all(map(self._choices.__contains__, array.tolist())):
                return array.astype(self._jax_dtype)  # for a few envs, far quicker than NumPy's comparisons
            if not self._whole:
                valid = np.isfinite(array)
            else:
                valid = (array >= self._bounds[0]) & (array <= self._bounds[1])
                valid &= array.dtype.kind in "biu" or array == array.round()
        except TypeError:
            raise InputError(f"Actions must be a tensor or an array of numbers, not {actions!r}.") from None
        if not valid.all():
            raise InputError(f"The action {array[~valid][0]} is not in the action space {self._space}.")
        return array.astype(self._jax_dtype)

    def cast(self, actions: jax.Array) -> jax.Array:
        return actions.astype(self._jax_dtype)

    def fault(self, actions: jax.Array) -> jax.Array:
        """0 if all `actions` are valid, else one that is not. It stays on the device until `raise_for` reads it.

        An invalid 0 is reported as the smallest normal float.
        """
        actions = actions.astype(jnp.int32) if actions.dtype == jnp.bool_ else actions
        valid = jnp.isfinite(actions)
        if self._whole:
            low, high = (bound.astype(np.int32) for bound in self._bounds)
            valid = (actions >= low) & (actions <= high) & (actions == jnp.round(actions))
        values = jnp.where(valid, 0, jnp.where(actions == 0, np.finfo(np.float32).tiny, actions.astype(jnp.float32)))
        return jnp.where(values.max() == 0, values.min(), values.max())

    def raise_for(self, fault: jax.Array) -> None:
        if (value := float(np.asarray(fault))) != 0:
            raise InputError(f"The action {round(value, 6):.10g} is not in the action space {self._space}.")
