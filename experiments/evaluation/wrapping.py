"""What a run's options put around its env. A trained policy keeps a note of that for `evaluate`."""

from typing import Any

from tandemrl.experiments.config.env_recipe import EnvRecipe
from tandemrl.jaxenvs.adapters.host import HostEnv
from tandemrl.jaxenvs.adapters.host_wrappers import WrappedHostEnv
from tandemrl.jaxenvs.core import Env
from tandemrl.jaxenvs.wrappers.frame_stack import FrameStack
from tandemrl.jaxenvs.wrappers.repeat import ActionRepeat

_NOTE = "_tandemrl_wrappers"


def wrapped(env: Env, action_repeat: int = 1, frame_stack: int = 1, shapes_only: bool = False) -> Env:
    """The env inside `ActionRepeat` and then `FrameStack`, as far as the options of these names ask for them."""
    if isinstance(env, HostEnv):
        env = env.without_its_mask() if shapes_only else env
        if action_repeat == frame_stack == 1:
            return env
        return WrappedHostEnv(env, repeats=action_repeat, frames=frame_stack)
    if action_repeat > 1:
        env = ActionRepeat(env, action_repeat)
    return FrameStack(env, frame_stack) if frame_stack > 1 else env


def note_wrappers(policy: Any, recipe: EnvRecipe) -> None:
    """Notes on a policy how the env that it was trained on is wrapped."""
    vars(policy)[_NOTE] = recipe.action_repeat, recipe.frame_stack, recipe.shapes_only


def wrapped_for(policy: Any, env: Env) -> Env:
    """The env as the policy's note says, unless it has no note or the env has such wrappers already."""
    return env if isinstance(env, ActionRepeat | FrameStack) else wrapped(env, *getattr(policy, _NOTE, ()))
