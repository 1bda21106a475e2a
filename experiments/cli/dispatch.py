"""The `tandemrl` command. Each command imports what it needs only after its flags have been read."""

import argparse
import gc
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tandemrl import __version__
from tandemrl._errors import InputError, LoweringError, RunError, unknown
from tandemrl.experiments.cli import eval as eval_command
from tandemrl.experiments.cli.parser import Parser
from tandemrl.experiments.config.agent_files import BUILTIN_AGENTS, Agent, agents_for, allow_imports_from, find_agent
from tandemrl.experiments.config.settings import RUN_OPTIONS, all_options, resolve
from tandemrl.experiments.runs.console import columns
from tandemrl.experiments.tracking import store
from tandemrl.jaxenvs import registry


def _train(parser: Parser, arguments: list[str]) -> None:
    """Train an agent, evaluate it, and save the run."""
    from tandemrl.experiments.runs import torchrun, training
    from tandemrl.experiments.workers import seeds

    parser.add_options("the run", RUN_OPTIONS.values())
    parser.add_options("several seeds", seeds.SEED_OPTIONS.values())
    agent, flags = _read_with_agent(parser, arguments)
    many, given = seeds.split(flags)
    if many is None:
        training.run_command(resolve(agent, given))
    else:
        torchrun.refuse("--seeds")
        seeds.run_all(resolve(agent, given), many, policies=False)


def _resume(parser: Parser, arguments: list[str]) -> None:
    """Continue a run from its checkpoint, or extend a finished one."""
    from tandemrl.experiments.runs import resuming

    parser.add_argument("run_dir", metavar="DIR", help="A run folder.")
    parser.add_options("changes", resuming.RESUME_OPTIONS.values())
    resuming.from_flags(**vars(parser.read(arguments)))


def _tune(parser: Parser, arguments: list[str]) -> None:
    """Search for an agent's best options, and score them on held-out seeds."""
    from tandemrl.experiments.runs import torchrun
    from tandemrl.experiments.tuning.options import TUNE_OPTIONS
    from tandemrl.experiments.tuning.study import run_study

    parser.add_options("the study", TUNE_OPTIONS.values())
    parser.add_options("each run", (option for name, option in RUN_OPTIONS.items() if name != "run_dir"))
    agent, flags = _read_with_agent(parser, arguments)
    torchrun.refuse("A study")
    run_study(agent, flags)


def _report(parser: Parser, arguments: list[str]) -> None:
    """Compare groups of runs: scores with intervals, and curves."""
    from tandemrl.experiments.reports import compare

    compare.add_arguments(parser)
    compare.run(parser.read(arguments))


def _sync(parser: Parser, arguments: list[str]) -> None:
    """Give MLflow whatever it lacks of these runs or studies."""
    from tandemrl.experiments.tracking.sync import sync

    parser.add_argument("folders", metavar="DIR", type=Path, nargs="+", help="A run folder or a study.")
    for folder in parser.read(arguments).folders:
        print(f"{folder}: MLflow run {sync(folder)} is up to date", flush=True)


def _read_with_agent(parser: Parser, arguments: list[str]) -> tuple[Agent, dict[str, Any]]:
    """The agent decides which flags exist, so it is found first."""
    parser.usage = "%(prog)s AGENT --env-id ID [flags]"
    parser.epilog = f"AGENT is {', '.join(BUILTIN_AGENTS)} or a .py file. `%(prog)s AGENT --help` lists its flags too."
    names = [word for word in arguments[:1] if not word.startswith("-")]
    names += [word for word in arguments if word.lower() in BUILTIN_AGENTS or word.endswith(".py")]
    if not names:
        if {"-h", "--help"} & set(arguments):
            parser.read(["--help"])
        parser.error(f"name an agent: {', '.join(BUILTIN_AGENTS)} or a .py file")
    agent = find_agent(names[0])
    arguments.remove(names[0])
    all_options(agent)
    parser.epilog = f"Presets: {', '.join(agent.presets) or 'none'}."
    try:
        parser.add_options(
            agent.name, agent.options.values(), "A preset, then a config file, overrides these defaults."
        )
    except argparse.ArgumentError as error:
        raise InputError(
            f"The Config in {agent.path} has a field that tandemrl needs: {error.argument_name}."
        ) from None
    return agent, vars(parser.read(arguments))


def _eval(parser: Parser, arguments: list[str]) -> None:
    """Score a saved run's policy, a model that CleanRL saved, or random play."""
    eval_command.add_arguments(parser)
    eval_command.run(parser.read(arguments))


def _envs(parser: Parser, arguments: list[str]) -> None:
    """List the environments, and the agents that fit each."""
    parser.read(arguments)
    rows = [("ID", "OBSERVATIONS", "ACTIONS", "STEP LIMIT", "AGENTS")]
    for env_id in registry.env_ids():
        env = registry.make(env_id)
        spaces = _brief(env.observation_space), _brief(env.action_space)
        rows.append((env_id, *spaces, str(env.max_episode_steps or "none"), ", ".join(agents_for(env.action_space))))
    print(columns(rows))


def _doctor(parser: Parser, arguments: list[str]) -> None:
    """Show versions and devices, and check that torch and JAX share memory."""
    from tandemrl.experiments.cli.doctor import report

    parser.read(arguments)
    if not report():
        raise SystemExit(1)


def _bench(parser: Parser, arguments: list[str]) -> None:
    """Measure throughput against the number of environments."""
    from tandemrl.experiments.cli import bench

    bench.add_arguments(parser)
    bench.run(parser.read(arguments))


def _ui(parser: Parser, arguments: list[str]) -> None:
    """Serve MLflow's pages for the runs tracked from this folder, on 127.0.0.1."""
    parser.add_argument("--port", metavar="N", type=int, default=5000, help="The port (default: 5000).")
    port = parser.read(arguments).port
    if not 0 < port < 65536:
        raise InputError(f"port must be between 1 and 65535, not {port}.")
    uri = store.tracking_uri()
    if uri.startswith(("http://", "https://", "databricks")):
        print(f"Runs go to the server in MLFLOW_TRACKING_URI. Open {uri}")
        return
    if (path := store.sqlite_file(uri)) is not None and not path.is_file():
        raise InputError(f"There is no MLflow store at {path.absolute()}. Run this where you ran `tandemrl train`.")
    print(f"Starting MLflow at http://127.0.0.1:{port} (Ctrl-C stops it)", flush=True)
    server = ["server", "--backend-store-uri", uri, "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    # Job execution serves MLflow's LLM features, and starts several more processes.
    environment = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", **store.mlflow_environment()}
    os.execve(sys.executable, [sys.executable, "-P", "-m", "mlflow", *server], environment)


_COMMANDS: dict[str, Callable[[Parser, list[str]], None]] = {
    "train": _train,
    "resume": _resume,
    "eval": _eval,
    "tune": _tune,
    "report": _report,
    "envs": _envs,
    "doctor": _doctor,
    "bench": _bench,
    "ui": _ui,
    "sync": _sync,
}


def main(argv: list[str] | None = None) -> None:
    """Exits with 2 for bad input, 130 for Ctrl-C, 143 for SIGTERM and 1 for any other failure."""
    allow_imports_from(Path.cwd())
    warnings.formatwarning = lambda message, *_, **__: f"tandemrl: warning: {message}\n"
    try:
        _dispatch(list(sys.argv[1:] if argv is None else argv))
    except (InputError, LoweringError, RunError) as error:
        notes = [*getattr(error, "__notes__", ()), *getattr(error.__cause__, "__notes__", ())]  # a worker's traceback
        print(*notes, f"tandemrl: error: {error}", sep="\n", file=sys.stderr)
        raise SystemExit(2 if isinstance(error, InputError) else 1) from None
    except KeyboardInterrupt as interrupt:
        print(f"tandemrl: interrupted. {interrupt}".rstrip(), file=sys.stderr)
        raise SystemExit(getattr(interrupt, "exit_status", 130)) from None
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit.
        raise SystemExit(1) from None
    finally:
        if "triton" in sys.modules:  # It comes with torch's CUDA build, and would report frozen objects as leaks.
            gc.unfreeze()
        else:
            gc.freeze()  # Spares the interpreter a last search of every torch and JAX object.


def _dispatch(arguments: list[str]) -> None:
    if arguments and not arguments[0].startswith("-"):
        name = arguments[0]
        if name not in _COMMANDS:
            raise unknown("command", name, _COMMANDS)
        _COMMANDS[name](Parser(prog=f"tandemrl {name}", description=_COMMANDS[name].__doc__), arguments[1:])
        return
    listing = "\n".join(f"  {name:<8}{command.__doc__}" for name, command in _COMMANDS.items())
    parser = Parser(
        prog="tandemrl",
        usage="%(prog)s COMMAND [flags]",
        description=f"Reinforcement learning in PyTorch, on environments compiled by JAX.\n\ncommands:\n{listing}",
        epilog="For example: tandemrl train dqn --env-id CartPole-v1 --jit",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"tandemrl {__version__}")
    parser.read(arguments)
    parser.print_help()


def _brief(space: Any) -> str:
    kind = type(space).__name__
    return f"{kind}{list(space.shape)} {space.dtype}" if kind in ("Box", "MultiDiscrete", "MultiBinary") else str(space)
