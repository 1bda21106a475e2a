"""Building the env that a run's options describe."""

from tandemrl._errors import InputError
from tandemrl.experiments.config.env_recipe import EnvRecipe
from tandemrl.jaxenvs.adapters.host import HostEnv
from tandemrl.jaxenvs.adapters.host_wrappers import WrappedHostEnv
from tandemrl.jaxenvs.core import Env
from tandemrl.jaxenvs.registry import make
from tandemrl.jaxenvs.wrappers.frame_stack import FrameStack
from tandemrl.jaxenvs.wrappers.randomize import Randomize
from tandemrl.jaxenvs.wrappers.repeat import ActionRepeat


def build_env(recipe: EnvRecipe) -> Env:
    """The env, inside `Randomize`, then `ActionRepeat`, then `FrameStack`, as far as the recipe asks for them."""
    env = make(recipe.env_id, **recipe.kwargs)
    if isinstance(env, HostEnv):
        if recipe.randomize:
            raise InputError(f"--randomize needs an env that is written in JAX, and {recipe.env_id} is not.")
        if recipe.action_repeat == recipe.frame_stack == 1:
            return env
        return WrappedHostEnv(env, repeats=recipe.action_repeat, frames=recipe.frame_stack)
    if recipe.randomize:
        env = Randomize(env, **recipe.randomize)
    if recipe.action_repeat > 1:
        env = ActionRepeat(env, recipe.action_repeat)
    if recipe.frame_stack > 1:
        env = FrameStack(env, recipe.frame_stack)
    return env
