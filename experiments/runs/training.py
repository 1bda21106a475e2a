"""Taking a run to its end in the foreground: with a progress bar, and with advice if it stops early."""

import contextlib
import errno
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

from tandemrl._errors import DivergedError, RunError
from tandemrl.agents.distributions import StochasticActor
from tandemrl.agents.progress import Progress
from tandemrl.bridge.interop import clock, devices
from tandemrl.experiments.evaluation.evaluator import Evaluator
from tandemrl.experiments.runs.console import resume_command, shown
from tandemrl.experiments.runs.interrupts import Interrupted
from tandemrl.experiments.runs.progress_bar import ProgressBar
from tandemrl.experiments.runs.run import Run
from tandemrl.experiments.storage import atomic, run_folder

_NOT_WRITABLE = errno.EACCES, errno.EPERM, errno.EROFS


def headline(run: Run, resumed: bool) -> str:
    """The lines that say what is about to be trained, and how its policy reads observations and actions."""
    settings = run.settings
    options = settings.run
    preset = f"preset {options.preset}" if options.preset else "no preset"
    details = f"{preset}, seed {settings.seed}, {options.device}, {'jit' if settings.jit else 'eager'}"
    subject = f"{settings.agent.name} on {options.env_id}{' by self-play' * options.self_play}"
    task = f"Resuming {subject} from step {run.progress.step:,}" if resumed else f"Training {subject}"
    lines = [f"{task}: {details}"]
    if options.eval_env_id:
        lines.append(f"Scored on: {options.evaluation_env}")
    if run.encoder:
        lines.append(f"Encoder: {run.encoder}")
    if options.init_from and run.saved_step is None:
        lines.append(f"Networks: from {shown(Path(options.init_from))}")
    policy = run.progress.policy
    if isinstance(policy, StochasticActor) and policy.ignores_bounds:
        lines.append("Actions: a bound of a million or more counts as none, so exploration starts at about 1")
    return "\n".join(lines)


def train_with_progress_bar(run: Run) -> None:
    """Trains to the end of the agent's loop, while on a CPU another thread compiles the final evaluation."""
    bar = ProgressBar(run.total_steps, run.progress.step)
    compiler = threading.Thread(target=_compile_quietly, args=(run.scoring.evaluator,))

    def on_progress(progress: Progress) -> None:
        greedy = run.scoring.latest["mean"] if run.scoring.latest else None
        bar.update(progress.step, run.log.latest_return, greedy, clock.totals()["compile"])
        # The agent's own compiling is over, so a core is free. On a GPU, XLA tries kernels out while it compiles, and
        # from another thread nothing would order those after torch's work.
        if progress.updates and compiler.ident is None and not devices.is_asynchronous(run.device):
            compiler.start()

    try:
        run.advance(on_progress=on_progress)
    finally:
        bar.close()
        if compiler.ident is not None:
            compiler.join()


@contextlib.contextmanager
def advice_on_stopping(run: Run) -> Iterator[None]:
    """Adds to an interrupt or a divergence what is left of the run, and how to go on."""
    try:
        with advice_on_the_folder(run):
            yield
    except BaseException as error:
        if not run.opened:
            raise
        if isinstance(error, KeyboardInterrupt):
            number = error.signal_number if isinstance(error, Interrupted) else signal.SIGINT
            raise Interrupted(number, f"{_kept(run)} To go on: {resume_command(run.folder, run.settings)}") from None
        if not isinstance(error, FolderError):
            with contextlib.suppress(OSError):
                run.log.flush()
        if isinstance(error, DivergedError):
            raise DivergedError(f"{error} {_kept(run)}") from None
        raise


class FolderError(RunError):
    """A run can no longer write in its folder."""


@contextlib.contextmanager
def advice_on_the_folder(run: Run) -> Iterator[None]:
    """Turns the error from a folder that has vanished, is read-only or has no room into one message."""
    try:
        yield
    except OSError as error:
        if not run.opened:
            raise
        folder = run.folder
        if not os.path.exists(folder / run_folder.CONFIG) and error.errno not in _NOT_WRITABLE:
            raise folder_is_gone(folder) from None
        if error.errno in atomic.DISK_FULL:
            remedy = "Make room"
        elif error.errno in _NOT_WRITABLE and Path(error.filename or folder).is_relative_to(folder):
            remedy = "Make it writable"
        else:
            raise
        problem = f"Cannot write in {shown(folder)}: {error.strerror}."
        raise FolderError(f"{problem} {_kept(run)} {remedy}, then: {resume_command(folder, run.settings)}") from None


def folder_is_gone(folder: Path) -> FolderError:
    """The error for a run whose folder was deleted or moved while it trained."""
    return FolderError(
        f"The run's folder {folder} was deleted or moved while the run was writing to it. "
        "If it was moved, `tandemrl resume` goes on in its new place."
    )


def _kept(run: Run) -> str:
    step = run.saved_step
    return "There is no checkpoint yet." if step is None else f"The checkpoint of step {step:,} is kept."


def _compile_quietly(evaluator: Evaluator) -> None:
    with contextlib.suppress(Exception):  # The evaluation meets the same error, in the main thread.
        evaluator.compile()
