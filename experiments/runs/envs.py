"""Building the envs that a run's options describe."""

from gymnasium import Space, spaces

from tandemrl._errors import InputError
from tandemrl.experiments.config.env_recipe import EnvRecipe
from tandemrl.experiments.evaluation.wrapping import wrapped
from tandemrl.jaxenvs.adapters.host import HostEnv
from tandemrl.jaxenvs.core import Env
from tandemrl.jaxenvs.registry import make, with_turns
from tandemrl.jaxenvs.wrappers.players import has_turns
from tandemrl.jaxenvs.wrappers.randomize import Randomize


def build_env(recipe: EnvRecipe) -> Env:
    """The env, inside `Randomize`, then `ActionRepeat`, then `FrameStack`, as far as the recipe asks for them."""
    env = make(recipe.env_id, **with_turns(recipe.env_id, recipe.kwargs) if recipe.self_play else recipe.kwargs)
    if recipe.self_play and not has_turns(env):
        raise InputError(
            f"{recipe.env_id} has no turns, which --self-play and --opponent need. pgx's games of two players have "
            "them, and so has an env of your own that defines player_to_move(state)."
        )
    if recipe.randomize:
        if isinstance(env, HostEnv):
            raise InputError(f"--randomize needs an env that is written in JAX, and {recipe.env_id} is not.")
        env = Randomize(env, **recipe.randomize)
    return wrapped(env, recipe.action_repeat, recipe.frame_stack, recipe.shapes_only)


def check_fit(ours: EnvRecipe, trained: Env, theirs: EnvRecipe, scored: Env) -> None:
    """Raises unless a policy that was trained on one env can play the env that it is scored on."""
    for name in ("observation_space", "action_space"):
        own, other = getattr(trained, name), getattr(scored, name)
        fits = _interchangeable(own, other)
        if fits and name == "action_space" and ours.env_id != theirs.env_id and isinstance(own, spaces.Box):
            fits = bool((own.low >= other.low).all() and (own.high <= other.high).all())
        if not fits:
            raise InputError(
                f"{ours} has another {name.replace('_', ' ')} than the env that the policy is scored on. "
                f"Its own is {own}, and that of {theirs} is {other}."
            )


def _interchangeable(first: Space, second: Space) -> bool:
    """Whether one network fits both spaces. Boxes may differ in their bounds."""
    if isinstance(first, spaces.Dict) and isinstance(second, spaces.Dict):
        return first.keys() == second.keys() and all(_interchangeable(first[key], second[key]) for key in first)
    if isinstance(first, spaces.Box) and isinstance(second, spaces.Box):
        return first.shape == second.shape and first.low.dtype.kind == second.low.dtype.kind
    return first == second
