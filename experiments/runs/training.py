"""A run in this process, with its progress bar and tracking. torch and JAX load only once the options are read."""

import contextlib
import gc
import os
import shlex
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from tandemrl._errors import DivergedError, RunError
from tandemrl.experiments.runs import capacity
from tandemrl.experiments.storage import run_folder
from tandemrl.experiments.runs import torchrun
from tandemrl.experiments.config.agent_files import find_agent
from tandemrl.experiments.runs.console import ProgressBar, describe_result, shown
from tandemrl.experiments.runs.interrupts import Interrupted
from tandemrl.experiments.runs.loading import code_named
from tandemrl.experiments.storage.policy_pickle import pickle_policy
from tandemrl.experiments.runs.run import Run
from tandemrl.experiments.config.settings import Settings, resolve
from tandemrl.experiments.tracking.sidecar import Sidecar

if TYPE_CHECKING:
    from torch import nn

    from tandemrl.agents.progress import Progress
    from tandemrl.experiments.evaluation.evaluator import Evaluator, Scores

Agent = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Result:
    """What `train` returns."""

    policy: "nn.Module"
    """Observations in, greedy actions out."""
    eval: "Scores"
    run_dir: Path


@overload
def train(agent: Agent, env_id: str | None = None, *, seeds: None = None, **options: Any) -> Result: ...
@overload
def train(agent: Agent, env_id: str | None = None, *, seeds: Sequence[int], **options: Any) -> list[Result]: ...
def train(agent: Agent, env_id: str | None = None, **options: Any) -> Result | list[Result]:
    """Trains `agent`, a name or the path of a file, then evaluates it and fills a run folder.

    The keywords are the flags of `tandemrl train AGENT --help`, with underscores. With `seeds`, it returns one result
    for each. Bad input raises a `ValueError` before anything is written.
    """
    from tandemrl.experiments.workers import seeds

    many, given = seeds.split({"env_id": env_id, **options})
    settings = resolve(find_agent(agent), given)
    return run(settings) if many is None else [fetch() for fetch in seeds.run_all(settings, many)]


def run(settings: Settings, *, own_process: bool = False, resumed: Path | None = None) -> Result:
    """Carries out a run, or the rest of the one in the folder `resumed`, which the caller has locked.

    `own_process` allows changes to the garbage collector that outlast the call.
    """
    started = time.perf_counter()
    requested = Path(settings.run.run_dir).expanduser() if settings.run.run_dir and not resumed else None
    if requested is not None:
        run_folder.check_free(requested)
    with Sidecar(track=settings.run.track) as sidecar:
        with _collector_paused(freeze=own_process):
            current = Run(settings, checkpoint=_checkpoint(resumed), started=started)
        with current, _explained(current):
            if resumed:
                current.reopen(resumed)
            else:
                capacity.warn_if_short(settings.values)
                current.create(requested)
            print(_headline(current, resumed is not None), flush=True)
            sidecar.watch(current.folder)
            _follow(current)
            if settings.run.track:
                pickle_policy(current.progress.policy, current.folder / run_folder.MODEL)
            scores, _ = current.finish(logged=lambda: sidecar.draw_curve(current.folder))
    folder = current.folder
    run_id = sidecar.run_ids.get(folder)
    result = run_folder.amend_json(folder / run_folder.RESULT, seconds=current.seconds, mlflow_run_id=run_id)
    assert result is not None
    print(describe_result(result, folder), flush=True)
    return Result(policy=current.progress.policy, eval=scores, run_dir=folder)


def run_command(settings: Settings, resumed: Path | None = None) -> None:
    """`run` for the command line, where torchrun may have started several ranks. Only the first writes or prints."""
    with torchrun.joined(settings) as own:
        if torchrun.world()[0] == 0:
            run(own, own_process=True, resumed=resumed)
            return
        with Run(own, checkpoint=_checkpoint(resumed)) as current:
            current.advance()


def resume_command(folder: Path, settings: Settings) -> str:
    trust = " --trust-code" if code_named(settings.record()) else ""
    program = f"torchrun --nproc-per-node {size} -m tandemrl" if (size := torchrun.world()[1]) > 1 else "tandemrl"
    return f"{program} resume {shlex.quote(shown(folder))}{trust}"


def _checkpoint(folder: Path | None) -> dict[str, Any] | None:
    return run_folder.read_checkpoint(folder) if folder and (folder / run_folder.CHECKPOINT).exists() else None


def _headline(current: Run, resumed: bool) -> str:
    agent, options, values = current.settings.agent, current.settings.run, current.settings.values
    preset = f"preset {options.preset}" if options.preset else "no preset"
    details = f"{preset}, seed {values['seed']}, {options.device}, {'jit' if values.get('jit') else 'eager'}"
    start = f" from step {current.progress.step:,}" if resumed else ""
    return f"{'Resuming' if resumed else 'Training'} {agent.name} on {options.env_id}{start}: {details}"


def _follow(current: Run) -> None:
    bar = ProgressBar(current.total_steps, current.progress.step)
    compiler = threading.Thread(target=_compile_quietly, args=(current.evaluator,))

    def watch(progress: "Progress") -> None:
        bar.update(progress.step, current.log.latest_return)
        if progress.updates and compiler.ident is None:  # The agent's own compiling is over, so a core is free.
            compiler.start()

    try:
        current.advance(watch=watch)
    finally:
        bar.close()
        if compiler.ident is not None:
            compiler.join()


def _compile_quietly(evaluator: "Evaluator") -> None:
    with contextlib.suppress(Exception):  # The evaluation meets the same error, in the main thread.
        evaluator.compile()


@contextlib.contextmanager
def _explained(current: Run) -> Iterator[None]:
    """Says what is left of a run that stops early, and how to go on."""
    try:
        yield
    except BaseException as error:
        if not current.opened:
            raise
        command, step = resume_command(current.folder, current.settings), current.saved_step
        kept = "There is no checkpoint yet." if step is None else f"The checkpoint of step {step:,} is kept."
        if isinstance(error, KeyboardInterrupt):
            number = error.exit_status - 128 if isinstance(error, Interrupted) else 2
            raise Interrupted(number, f"{kept} To go on: {command}") from None
        if isinstance(error, OSError) and error.errno in run_folder.DISK_FULL:
            problem = f"Cannot write in {shown(current.folder)}: {error.strerror}."
            raise RunError(f"{problem} {kept} Make room, then: {command}") from None
        with contextlib.suppress(OSError):
            current.log.flush()
        if isinstance(error, DivergedError):
            raise DivergedError(f"{error} {kept}") from None
        raise


@contextlib.contextmanager
def _collector_paused(*, freeze: bool) -> Iterator[None]:
    """Importing torch and JAX makes a million lasting objects, which the garbage collector would scan many times."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if freeze:
            gc.freeze()
        if enabled:
            gc.enable()
