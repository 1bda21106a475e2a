"""Building the env that a run's options describe."""

from tandemrl._errors import InputError
from tandemrl.experiments.config.env_recipe import EnvRecipe
from tandemrl.experiments.evaluation.wrapping import wrapped
from tandemrl.jaxenvs.adapters.host import HostEnv
from tandemrl.jaxenvs.core import Env
from tandemrl.jaxenvs.registry import make
from tandemrl.jaxenvs.wrappers.randomize import Randomize


def build_env(recipe: EnvRecipe) -> Env:
    """The env, inside `Randomize`, then `ActionRepeat`, then `FrameStack`, as far as the recipe asks for them."""
    env = make(recipe.env_id, **recipe.kwargs)
    if recipe.randomize:
        if isinstance(env, HostEnv):
            raise InputError(f"--randomize needs an env that is written in JAX, and {recipe.env_id} is not.")
        env = Randomize(env, **recipe.randomize)
    return wrapped(env, recipe.action_repeat, recipe.frame_stack, recipe.shapes_only)
