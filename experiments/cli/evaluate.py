"""`tandemrl eval`."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from tandemrl._errors import InputError
from tandemrl.experiments.cli.parser import Parser
from tandemrl.experiments.config.env_recipe import EnvRecipe, as_ranges
from tandemrl.experiments.config.options import Option
from tandemrl.experiments.config.resume_options import RESUME_OPTIONS
from tandemrl.experiments.config.settings import RUN_OPTIONS, RunOptions, as_saved, convert, opponent_named
from tandemrl.experiments.runs.console import describe_info, describe_scores
from tandemrl.jaxenvs import registry

_OPTIONS = [
    Option(name="episodes", kind="int", help="Episodes to play (default: as in the run's own evaluation, or 100)."),
    Option(name="seed", kind="int", help="The episodes' seed (default: as in the run's own evaluation, or 0)."),
    Option(name="epsilon", kind="float", help="The chance of a random action at each step (default: 0)."),
    Option(name="max_steps", kind="int", help="Cut episodes off at this length (default: the env's limit, or 10,000)."),
    replace(
        RUN_OPTIONS["randomize"],
        help="Draw these parameters anew for each episode, as in g=8:12. g=none turns off one that the run drew.",
    ),
    Option(
        name="num_envs",
        kind="int",
        help="Of Gymnasium's own envs, the most to open at once (default: as in the run, or 10).",
    ),
    RUN_OPTIONS["device"],
    replace(RUN_OPTIONS["env_id"], help="The environment to play (default: the one that the run is scored on)."),
    replace(RUN_OPTIONS["env_kwargs"], help="Arguments for the environment, in place of all of the run's."),
    replace(RUN_OPTIONS["opponent"], help='In a game with turns, play the run in this folder, or "random".'),
    Option(name="opening_moves", kind="int", help="A game's first moves that are random (default: 2 against a run)."),
]
_ENV_OPTIONS = [RUN_OPTIONS["frame_stack"], RUN_OPTIONS["action_repeat"]]


def run(parser: Parser, arguments: list[str]) -> None:
    """Score a saved run's policy, a model that CleanRL saved, or random play."""
    add = parser.add_argument
    add("run_dir", metavar="DIR", type=Path, nargs="?", help="A run's folder, or a .cleanrl_model file.")
    add("--best", action="store_true", help="Score the best policy that --eval-every found, not the last one.")
    add("--random", action="store_true", help="Play random actions, on the run's env or on --env-id.")
    add("--gif", metavar="FILE", type=Path, help="Save the first episode as an animation.")
    add("--json", action="store_true", help="Print the scores as one JSON object.")
    add("--trust-code", action="store_true", help=RESUME_OPTIONS["trust_code"].help)
    add("--agent", metavar="NAME", help="The CleanRL script that saved the model file: dqn, ddpg or td3.")
    parser.add_options("evaluation", _OPTIONS)
    parser.add_options("without a run folder", _ENV_OPTIONS)
    args = parser.read(arguments)
    options = {option.name: option for option in _OPTIONS + _ENV_OPTIONS}
    given = convert({name: value for name, value in vars(args).items() if name in options}, options)
    is_model = args.run_dir and (args.run_dir.suffix == ".cleanrl_model" or args.run_dir.is_file())
    model_file = args.run_dir if is_model else None
    _check(args, given, model_file)
    _score(args, given, model_file)


def _score(args: argparse.Namespace, given: dict[str, Any], model_file: Path | None) -> None:
    from tandemrl.bridge.interop.devices import resolve_device, use_compilation_cache
    from tandemrl.experiments.evaluation.evaluator import Evaluator
    from tandemrl.experiments.evaluation.matches import Opponent
    from tandemrl.experiments.runs.envs import build_env
    from tandemrl.experiments.runs.loading import open_opponent, open_run
    from tandemrl.experiments.runs.scoring import evaluation_seed
    from tandemrl.experiments.storage import cleanrl_models
    from tandemrl.jaxenvs.wrappers.players import has_turns

    use_compilation_cache()
    opponent = Opponent()
    if args.run_dir and not model_file:
        saved = open_run(args.run_dir, given.get("device"), args.trust_code, args.best)
        options = _with_env(saved.settings.run, given)
        env_id = options.evaluation_env.env_id
        env, device, policy = saved.scored_env(options), saved.device, saved.policy
        if "randomize" in given:
            recipe = options.evaluation_env
            env = build_env(replace(recipe, randomize=as_ranges(recipe.randomize | given["randomize"])))
        opponent = open_opponent(replace(saved.settings, run=options), env, device, args.trust_code)
        defaults = {"episodes": saved.settings.run.eval_episodes, "seed": evaluation_seed(saved.settings.seed)}
        defaults["num_envs"] = saved.settings.num_envs
    else:
        env_id = registry.canonical_id(given["env_id"])
        counts = {name: given[name] for name in ("frame_stack", "action_repeat") if name in given}
        ranges = as_ranges(given.get("randomize", {}))
        kwargs = as_saved(given.get("env_kwargs", {}))
        env = build_env(EnvRecipe(env_id, kwargs, randomize=ranges, shapes_only=bool(model_file), **counts))
        device = resolve_device(given.get("device"))
        if model_file:
            policy = cleanrl_models.read(model_file, args.agent, env).to(device)
        defaults = {"episodes": RunOptions.eval_episodes, "seed": 0}
    chosen: dict[str, Any] = defaults | {"epsilon": float(args.random)} | given

    if "opening_moves" in given and not has_turns(env):
        raise InputError("--opening-moves goes with a self-play run, or with --opponent.")
    opponent = replace(opponent, opening_moves=given.get("opening_moves"))
    limit, most_open = chosen.get("max_steps"), chosen.get("num_envs")
    evaluator = Evaluator(env, chosen["episodes"], device, limit, most_open=most_open, opponent=opponent)
    film = args.gif is not None
    if film and not evaluator.renders:
        raise InputError(f"{env_id} has no render(state), so there can be no GIF.")
    if args.random:
        scores = evaluator.play_randomly(chosen["seed"], film=film)
    else:
        scores = evaluator.run(policy, chosen["seed"], chosen["epsilon"], film=film)
    if film:
        evaluator.write_gif(args.gif)
    summary = evaluator.summarize(scores, chosen["seed"], chosen["epsilon"])
    print(json.dumps(summary) if args.json else f"{env_id}: {describe_scores(summary)}")
    if not args.json and (info := describe_info(summary)):
        print(f"Env info: {info}")


def _with_env(options: RunOptions, given: dict[str, Any]) -> RunOptions:
    """A run's options, with `--env-id`, `--env-kwargs` and `--opponent` as those of its evaluation."""
    if given.get("opponent"):
        options = replace(options, opponent=opponent_named(given["opponent"], options.self_play))
    if given.get("env_id") and (env_id := registry.canonical_id(given["env_id"])) != options.evaluation_env.env_id:
        options = replace(options, eval_env_id=env_id, eval_env_kwargs=None)
    return replace(options, eval_env_kwargs=as_saved(given["env_kwargs"])) if "env_kwargs" in given else options


def _check(args: argparse.Namespace, given: dict[str, Any], model: Path | None) -> None:
    """Refuses flags that do not go together."""
    if model and not model.is_file():
        raise InputError(f"There is no model file {model}.")
    if model and not (args.agent and given.get("env_id")):
        raise InputError(
            f"{model} is not a run folder. For a model that CleanRL saved, add --agent and --env-id, "
            "as in --agent dqn --env-id CartPole-v1."
        )
    if args.best and (model or args.random or not args.run_dir):
        raise InputError("--best scores a policy in a run's folder. It takes neither --random nor a model file.")
    if given.get("opponent") and (model or not args.run_dir):
        raise InputError("--opponent plays against a run's policy, so name that run's folder first.")
    if args.agent and not model:
        raise InputError("--agent goes with a .cleanrl_model file. A run folder names its own agent.")
    if args.run_dir and not model and given.keys() & {"frame_stack", "action_repeat"}:
        raise InputError("A run is scored with its own --frame-stack and --action-repeat. Leave them out.")
    if args.run_dir and not args.run_dir.exists() and registry.is_builtin(args.run_dir.as_posix()):
        raise InputError(f"{args.run_dir} is an environment. To play it at random: --random --env-id {args.run_dir}.")
    if not args.run_dir and not (args.random and given.get("env_id")):
        raise InputError("Name a run folder, or ask for a baseline, as in --random --env-id CartPole-v1.")
    if args.random and "epsilon" in given:
        raise InputError("--random makes every action random, so it takes no --epsilon.")
    if not 0 <= given.get("epsilon", 0) <= 1:
        raise InputError(f"--epsilon must be between 0 and 1, not {given['epsilon']}.")
    if args.gif and (args.gif.is_dir() or not args.gif.parent.is_dir()):
        raise InputError(f"--gif needs the name of a file in an existing folder, not {args.gif}.")
    if args.gif and args.gif.suffix.lower() not in (".gif", ""):
        raise InputError(f"--gif writes a GIF, so it needs a name that ends in .gif, not {args.gif.name}.")
