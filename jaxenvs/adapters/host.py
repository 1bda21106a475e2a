"""Any Gymnasium environment. It is ordinary Python, so the bridge steps it on the host."""

import copy
from typing import Any, NoReturn, Self

import gymnasium

from tandemrl._errors import InputError
from tandemrl.jaxenvs.adapters.host_masks import MaskObserved, find_mask, may_have_mask
from tandemrl.jaxenvs.core import Env
from tandemrl.jaxenvs.spaces import space_structs
from tandemrl.jaxenvs.wrappers.frame_stack import note_frames


class HostEnv(Env):
    """A description of `gymnasium.make(name, **kwargs)`: its spaces and limit, and the means to make instances."""

    def __init__(self, name: str, /, **kwargs: Any) -> None:
        self.name = next((known for known in gymnasium.registry if known.lower() == name.lower()), name)
        self._kwargs = kwargs
        with self._make() as env:
            _note_gymnasiums_frames(env)
            self._own_space = env.observation_space
            self._looks_for_mask = may_have_mask(env)
            self.mask_space = find_mask(env) if self._looks_for_mask else None
            """That of the mask which is moved into its observations, if it has one."""
            self.observation_space = MaskObserved(env, self.mask_space).observation_space
            self.action_space = env.action_space
            self.max_episode_steps = env.spec.max_episode_steps if env.spec else None
            self.renders = "rgb_array" in env.metadata.get("render_modes", ())

    def without_its_mask(self) -> Self:
        """The same env with its own observations alone."""
        plain = copy.copy(self)
        vars(plain).update(observation_space=self._own_space, mask_space=None, _looks_for_mask=False)
        return plain

    def create(self, **overrides: Any) -> gymnasium.Env:
        """One instance."""
        env = self._make(**overrides)
        return MaskObserved(env, self.mask_space) if self._looks_for_mask else env

    def _make(self, **overrides: Any) -> gymnasium.Env:
        """Observations that fit no array or dict of arrays, such as tuples, are flattened."""
        try:
            env = gymnasium.make(self.name, **self._kwargs | overrides)
        except (gymnasium.error.Error, ImportError, TypeError) as error:
            raise InputError(f"Cannot make gymnasium:{self.name}: {error}") from None
        try:
            space_structs(env.observation_space)
        except InputError:
            if not env.observation_space.is_np_flattenable:
                env.close()
                raise
            return gymnasium.wrappers.FlattenObservation(env)
        return env

    def reset(self, key: Any) -> NoReturn:
        raise InputError(
            f"gymnasium:{self.name} is not written in JAX. Step it through tandemrl.make_vec, without a "
            "tandemrl.Wrapper around it. A run's --frame-stack and --action-repeat do work on it."
        )

    def step(self, key: Any, state: Any, action: Any) -> NoReturn:
        self.reset(key)


def _note_gymnasiums_frames(env: gymnasium.Env) -> None:
    """Notes the axis of frames, if Gymnasium's own wrapper has stacked them and no later one has changed the shape."""
    layer: Any = env
    while isinstance(layer, gymnasium.Wrapper) and layer.observation_space.shape == env.observation_space.shape:
        if isinstance(layer, gymnasium.wrappers.FrameStackObservation):
            note_frames(env.observation_space, 1)
            return
        layer = layer.env
