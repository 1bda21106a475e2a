"""`tandemrl eval`. torch and JAX are imported only once the flags have been checked."""

import argparse
import json
from pathlib import Path
from typing import Any

from tandemrl._errors import InputError
from tandemrl.experiments.cli.parser import Parser
from tandemrl.experiments.config.options import Option
from tandemrl.experiments.config.settings import RUN_OPTIONS, RunOptions, as_saved, convert
from tandemrl.experiments.runs.console import describe_scores
from tandemrl.experiments.runs.loading import open_run
from tandemrl.experiments.runs.run import evaluation_seed
from tandemrl.jaxenvs import registry

_OPTIONS = [
    Option(name="episodes", kind="int", help="How many (default: as in the run's own evaluation, or 100)."),
    Option(name="seed", kind="int", help="Seeds the episodes (default: as in the run's own evaluation, or 0)."),
    Option(name="epsilon", kind="float", help="The chance of a random action at each step (default: 0)."),
    Option(name="max_steps", kind="int", help="Cut episodes off here (default: the env's limit, or else 10,000)."),
    RUN_OPTIONS["device"],
]
_ENV_OPTIONS = [RUN_OPTIONS["env_id"], RUN_OPTIONS["env_kwargs"]]


def add_arguments(parser: Parser) -> None:
    parser.add_argument("run_dir", metavar="DIR", type=Path, nargs="?", help="A run folder, or a .cleanrl_model file.")
    parser.add_argument("--random", action="store_true", help="Play random actions, on DIR's env or on --env-id.")
    parser.add_argument("--gif", metavar="FILE", type=Path, help="Save the first episode as an animation.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_argument(
        "--trust-code", action="store_true", help="Run the agent file, network or env that the run names."
    )
    parser.add_options("evaluation", _OPTIONS)
    parser.add_argument("--agent", metavar="NAME", help="The CleanRL script that saved the file: dqn, ddpg or td3.")
    parser.add_options("without a run folder", _ENV_OPTIONS)


def run(args: argparse.Namespace) -> None:
    options = {option.name: option for option in _OPTIONS + _ENV_OPTIONS}
    given = convert({name: value for name, value in vars(args).items() if name in options}, options)
    model = (
        args.run_dir if args.run_dir and (args.run_dir.suffix == ".cleanrl_model" or args.run_dir.is_file()) else None
    )
    _check(args, given, model)
    saved = open_run(args.run_dir, given.get("device"), args.trust_code) if args.run_dir and not model else None
    env_id = saved.options.env_id if saved else registry.canonical_id(given["env_id"])

    from tandemrl.bridge.interop.devices import resolve_device, use_compilation_cache
    from tandemrl.experiments.evaluation.evaluator import Evaluator
    from tandemrl.experiments.storage import cleanrl_models

    use_compilation_cache()
    if saved:
        env, device, episodes, seed = saved.env, saved.device, saved.options.eval_episodes, evaluation_seed(saved.seed)
    else:
        env = registry.make(env_id, **as_saved(given.get("env_kwargs", {})))
        device, episodes, seed = resolve_device(given.get("device")), RunOptions.eval_episodes, 0
    policy = cleanrl_models.read(model, args.agent, env).to(device) if model else saved.policy if saved else None
    evaluator = Evaluator(env, given.get("episodes", episodes), device, given.get("max_steps"))
    if args.gif and not evaluator.renders:
        raise InputError(f"{env_id} has no render(state), so there can be no GIF.")
    seed, epsilon = given.get("seed", seed), given.get("epsilon", float(args.random))
    if policy is not None and not args.random:
        scores = evaluator.run(policy, seed, epsilon, film=bool(args.gif))
    else:
        scores = evaluator.play_randomly(seed, film=bool(args.gif))
    if args.gif:
        evaluator.write_gif(args.gif)
    summary = evaluator.summarize(scores, seed, epsilon)
    print(json.dumps(summary) if args.json else f"{env_id}: {describe_scores(summary)}")


def _check(args: argparse.Namespace, given: dict[str, Any], model: Path | None) -> None:
    if model and not model.is_file():
        raise InputError(f"There is no model file {model}.")
    if model and not (args.agent and given.get("env_id")):
        raise InputError(
            f"{model} is not a run folder. For a model that CleanRL saved, add --agent and --env-id, "
            "as in --agent dqn --env-id CartPole-v1."
        )
    if args.agent and not model:
        raise InputError("--agent goes with a .cleanrl_model file. A run folder names its own agent.")
    if args.run_dir and not model and given.keys() & {"env_id", "env_kwargs"}:
        raise InputError("A run is scored on its own env. --env-id and --env-kwargs are for --random without a run.")
    if not args.run_dir and not (args.random and given.get("env_id")):
        raise InputError("Name a run folder, or ask for a baseline, as in --random --env-id CartPole-v1.")
    if args.random and "epsilon" in given:
        raise InputError("--random makes every action random, so it takes no --epsilon.")
    if not 0 <= given.get("epsilon", 0) <= 1:
        raise InputError(f"--epsilon must be between 0 and 1, not {given['epsilon']}.")
    if args.gif and (args.gif.is_dir() or not args.gif.parent.is_dir()):
        raise InputError(f"--gif needs the name of a file in an existing folder, not {args.gif}.")
