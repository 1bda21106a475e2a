"""Gymnasium spaces as JAX shapes, dtypes and bounds."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from tandemrl._errors import InputError

_NARROWED = {"float64": "float32", "int64": "int32", "uint64": "uint32"}


def space_structs(space: gymnasium.Space) -> Any:
    """One env's `jax.ShapeDtypeStruct` for `space`, or a dict of them, with 64-bit types narrowed to 32."""
    if isinstance(space, spaces.Dict):
        return {name: space_structs(part) for name, part in space.spaces.items()}
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        if np.dtype(space.dtype).itemsize > 8:
            raise InputError(f"The space {space!r} has a dtype that neither JAX nor torch has. Use float32.")
        name = np.dtype(space.dtype).name
        return jax.ShapeDtypeStruct(space.shape, np.dtype(_NARROWED.get(name, name)))
    raise InputError(
        f"The space {space!r} is not supported. Use Box, Discrete, MultiDiscrete or MultiBinary from "
        "gymnasium.spaces, or a Dict of them."
    )


def space_bounds(space: gymnasium.Space) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest values, both included, of a space other than Dict."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        start = np.asarray(space.start, np.int64)
        count = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec, np.int64)
        return start, start + count - 1
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, np.int64), np.ones(space.shape, np.int64)
    raise InputError(f"The space {space!r} has no single pair of bounds.")


def check_action_space(space: gymnasium.Space, *, compiled: bool) -> None:
    """Raises unless a batch of envs can take actions from `space`. `compiled` says that the envs are JAX's."""
    if isinstance(space, spaces.Dict):
        raise InputError("Dict action spaces are not supported. Join the parts into one Box or MultiDiscrete.")
    struct = space_structs(space)
    if struct.size == 0:
        raise InputError(f"The action space {space} is empty. For an env with nothing to choose, use Discrete(1).")
    low, high = space_bounds(space)
    if compiled and struct.dtype.kind in "iu" and (int(low.min()) < -(2**31) or int(high.max()) >= 2**31):
        raise InputError(f"The actions of {space} do not fit in int32, which an env computes in. Narrow the bounds.")


def unbounded(example: Any) -> gymnasium.Space:
    """The space of all float32 arrays, or dicts of them, that are shaped like `example`."""
    if isinstance(example, Mapping):
        return spaces.Dict({name: unbounded(part) for name, part in example.items()})
    return spaces.Box(-np.inf, np.inf, example.shape)


def conform(value: Any, structs: Any, name: str) -> Any:
    """Casts `value` to the dtypes of `structs`. Other keys or shapes raise an error that calls the value `name`."""
    if isinstance(structs, dict):
        if not isinstance(value, Mapping) or set(value) != set(structs):
            found = f"has the keys {list(value)}" if isinstance(value, Mapping) else "is not a dict"
            raise InputError(f"{name} {found}, but its space has the keys {list(structs)}.")
        return {key: conform(value[key], part, f"{name}[{key!r}]") for key, part in structs.items()}
    if isinstance(value, Mapping):
        raise InputError(f"{name} is a dict, but should be one array. Dicts need a gymnasium.spaces.Dict.")
    if isinstance(value, tuple | list) and len({jnp.shape(part) for part in value}) > 1:
        raise InputError(f"{name} is {len(value)} arrays of unlike shapes, but should be one of shape {structs.shape}.")
    array = jnp.asarray(value)
    if array.shape != structs.shape:
        raise InputError(f"{name} has shape {array.shape}, but should have shape {structs.shape}.")
    return jax.lax.convert_element_type(array, structs.dtype)
