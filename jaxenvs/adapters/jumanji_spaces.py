"""Jumanji's specs as Gymnasium spaces, and its observations and actions converted to match."""

from collections.abc import Iterator
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

_MASK = "action_mask"
_CLOCKS = ("step_count", "step")
_MOST_IDS = 64  # An integer with more values than this is taken for an amount.


class Observations:
    """A Jumanji env's nested observation as one flat `Dict`, without its action mask.

    Args:
        spec: The env's observation spec.
        time_limit: The env's time limit, if it has one. The count of steps is divided by it.
    """

    def __init__(self, spec: Any, time_limit: int | None) -> None:
        self._time_limit = time_limit
        self._paths = {}
        self.spaces: dict[str, gymnasium.Space] = {}
        for path, part in _arrays(spec):
            name = "_".join(path)
            if name != _MASK:
                self._paths[name] = path
                self.spaces[name] = spaces.Box(0.0, 1.0, (1,)) if self._is_clock(name) else _space(part)
        if self.spaces.keys() == {"coordinates", "position", "trajectory"}:  # TSP starts at -1, outside its spec.
            self.spaces["position"] = _before_first(self.spaces["position"])

    def convert(self, observation: Any) -> dict[str, jax.Array]:
        """The entries of `spaces`, from one of the env's observations."""
        entries = {}
        for name, path in self._paths.items():
            value = observation
            for field in path:
                value = getattr(value, field)
            if self._is_clock(name):
                value = value / self._time_limit
            entries[name] = jnp.reshape(value, self.spaces[name].shape or ())
        return entries

    def _is_clock(self, name: str) -> bool:
        return name in _CLOCKS and self._time_limit is not None


class Actions:
    """A Jumanji env's actions and their mask.

    A mask with one axis for each part of the action, such as a row and a column, cannot be split among the parts.
    Such an action becomes one `Discrete`, which counts through the mask in row-major order.

    Args:
        spec: The env's action spec.
        observation_spec: Its observation spec, which may hold a mask.

    Attributes:
        mask_space: The space of the mask, or `None` if there is none.
    """

    def __init__(self, spec: Any, observation_spec: Any) -> None:
        self._dtype = spec.dtype
        self._joint: tuple[int, ...] | None = None
        self.mask_space: spaces.MultiBinary | None = None
        self.space: gymnasium.Space
        low, high = _bounds(spec)
        if jnp.issubdtype(spec.dtype, jnp.floating):
            self.space = spaces.Box(low.astype(np.float32), high.astype(np.float32))
            return
        counts = high.astype(np.int64) + 1
        mask = dict(_arrays(observation_spec)).get((_MASK,))
        if mask is None:
            self.space = spaces.MultiDiscrete(counts) if counts.ndim else spaces.Discrete(int(counts))
        elif mask.shape == tuple(counts.ravel()):
            self._joint = mask.shape if counts.ndim else None
            self.space = spaces.Discrete(int(counts.prod()))
            self.mask_space = spaces.MultiBinary(int(counts.prod()))
        else:  # One row for each agent. The mask's width counts, since MultiCVRP's spec has one action too many.
            self.space = spaces.MultiDiscrete(np.full(spec.shape, mask.shape[-1]))
            self.mask_space = spaces.MultiBinary(mask.shape)

    def convert(self, action: jax.Array) -> jax.Array:
        """An action of `space`, as the env takes it."""
        if self._joint is not None:
            action = jnp.stack(jnp.unravel_index(action, self._joint))
        return jnp.asarray(action, self._dtype)

    def mask(self, observation: Any, terminated: jax.Array | bool) -> dict[str, jax.Array]:
        """The observation's entry for the mask, or no entry if the env has no mask.

        Jumanji lets an episode go on with no legal action: a trapped snake dies only at its next move. Every action
        is then allowed, so that the episode ends by the env's own rule and with its own reward.
        """
        if self.mask_space is None:
            return {}
        mask = jnp.reshape(observation.action_mask, self.mask_space.shape).astype(bool)
        stuck = ~mask.any(-1, keepdims=True) & jnp.logical_not(terminated)
        return {_MASK: mask | stuck}


def _arrays(spec: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The spec of each array in a nested spec, with the names of the fields that lead to it."""
    if hasattr(spec, "dtype"):
        yield path, spec
    else:
        for name, part in spec._specs.items():  # noqa: SLF001  # Jumanji has no public list of a spec's fields.
            yield from _arrays(part, (*path, name))


def _before_first(space: Any) -> gymnasium.Space:
    """The space of one index, widened to hold -1."""
    if isinstance(space, spaces.Discrete):
        return spaces.Discrete(space.n + 1, start=-1)
    return spaces.Box(np.array([-1], np.float32), space.high)


def _bounds(spec: Any) -> tuple[np.ndarray, np.ndarray]:
    low, high = getattr(spec, "minimum", -np.inf), getattr(spec, "maximum", np.inf)
    return np.broadcast_to(low, spec.shape).astype(float), np.broadcast_to(high, spec.shape).astype(float)


def _space(spec: Any) -> gymnasium.Space:
    """The space of one array: flags are binary, small integers are ids, and all else is float32."""
    low, high = _bounds(spec)
    if not jnp.issubdtype(spec.dtype, jnp.floating):
        if spec.dtype == bool or ((low == 0) & (high == 1)).all():
            return spaces.MultiBinary(spec.shape or (1,))
        if (high - low < _MOST_IDS).all():
            start, counts = low.astype(np.int64), (high - low + 1).astype(np.int64)
            if not spec.shape:
                return spaces.Discrete(int(counts), start=int(start))
            return spaces.MultiDiscrete(counts, start=start)
    return spaces.Box(np.atleast_1d(low).astype(np.float32), np.atleast_1d(high).astype(np.float32))
