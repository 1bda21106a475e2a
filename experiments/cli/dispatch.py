"""Choosing the subcommand, and turning its errors into messages and exit statuses."""

import argparse
import gc
import itertools
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

from tandemrl._errors import InputError, LoweringError, RunError, unknown, without_password
from tandemrl._version import __version__
from tandemrl.experiments.cli import bench, doctor, envs, evaluate, export, report, resume, sync, train, tune, ui
from tandemrl.experiments.cli.parser import Parser
from tandemrl.experiments.config import gpus
from tandemrl.experiments.config.user_modules import allow_imports_from, users_traceback

COMMANDS: dict[str, Callable[[Parser, list[str]], None]] = {
    "train": train.run,
    "resume": resume.run,
    "eval": evaluate.run,
    "export": export.run,
    "tune": tune.run,
    "report": report.run,
    "envs": envs.run,
    "doctor": doctor.run,
    "bench": bench.run,
    "ui": ui.run,
    "sync": sync.run,
}
"""Each adds its flags, reads the arguments, and only then imports what is slow. Its docstring is its help text."""


def main(argv: list[str] | None = None) -> None:
    """The `tandemrl` command. It exits with 2 for bad input, 130 for Ctrl-C, 143 for SIGTERM and 1 for other faults."""
    allow_imports_from(Path.cwd())
    warnings.formatwarning = lambda message, *_, **__: f"tandemrl: warning: {message}\n"
    try:
        dispatch(list(sys.argv[1:] if argv is None else argv))
    except (InputError, LoweringError, RunError) as error:
        notes = [*getattr(error, "__notes__", ()), *getattr(error.__cause__, "__notes__", ())]  # a worker's traceback
        notes = [note for note in notes if "JAX has removed its internal frames" not in note]
        print(*map(without_password, [*notes, f"tandemrl: error: {error}"]), sep="\n", file=sys.stderr)
        raise SystemExit(2 if isinstance(error, InputError) else 1) from None
    except KeyboardInterrupt as interrupt:
        print(f"tandemrl: interrupted. {interrupt}".rstrip(), file=sys.stderr)
        raise SystemExit(getattr(interrupt, "exit_status", 130)) from None
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit.
        raise SystemExit(1) from None
    except Exception as error:
        if not (report := users_traceback(error)):
            raise
        print(report, file=sys.stderr)
        raise SystemExit(1) from None
    finally:
        if "triton" in sys.modules:  # It comes with torch's CUDA build, and would report frozen objects as leaks.
            gc.unfreeze()
        else:
            gc.freeze()  # Spares the interpreter a last search of every torch and JAX object.


def dispatch(arguments: list[str]) -> None:
    """Runs the subcommand that `arguments` begin with, or else prints the list of them."""
    if arguments and not arguments[0].startswith("-"):
        name = arguments[0]
        if name not in COMMANDS:
            raise unknown("command", name, COMMANDS)
        with gpus.hidden(_asks_for_the_cpu(arguments)):  # before an agent's file is imported, which may start JAX
            COMMANDS[name](Parser(prog=f"tandemrl {name}", description=COMMANDS[name].__doc__), arguments[1:])
        return
    listing = "\n".join(f"  {name:<8}{command.__doc__}" for name, command in COMMANDS.items())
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


def _asks_for_the_cpu(arguments: list[str]) -> bool:
    words = [part for argument in arguments for part in argument.replace("_", "-").split("=")]
    devices = [value for flag, value in itertools.pairwise(words) if flag == "--device"]
    return "--no-cuda" in words or devices[-1:] == ["cpu"]
