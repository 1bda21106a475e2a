"""Taking a run to its end in the foreground: with a progress bar, and with advice if it stops early."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from tandemrl._errors import DivergedError, RunError
from tandemrl.agents.distributions import StochasticActor
from tandemrl.agents.progress import Progress
from tandemrl.bridge.interop import devices
from tandemrl.experiments.evaluation.evaluator import Evaluator
from tandemrl.experiments.runs.console import resume_command, shown
from tandemrl.experiments.runs.interrupts import Interrupted
from tandemrl.experiments.runs.progress_bar import ProgressBar
from tandemrl.experiments.runs.run import Run
from tandemrl.experiments.storage import atomic


def headline(run: Run, resumed: bool) -> str:
    """The lines that say what is about to be trained, and how its policy reads observations and actions."""
    settings = run.settings
    options = settings.run
    preset = f"preset {options.preset}" if options.preset else "no preset"
    details = f"{preset}, seed {settings.seed}, {options.device}, {'jit' if settings.jit else 'eager'}"
    subject = f"{settings.agent.name} on {options.env_id}"
    task = f"Resuming {subject} from step {run.progress.step:,}" if resumed else f"Training {subject}"
    lines = [f"{task}: {details}"]
    if run.encoder:
        lines.append(f"Encoder: {run.encoder}")
    policy = run.progress.policy
    if isinstance(policy, StochasticActor) and policy.ignores_bounds:
        lines.append("Actions: a bound of a million or more counts as none, so exploration starts at about 1")
    return "\n".join(lines)


def train_with_progress_bar(run: Run) -> None:
    """Trains to the end of the agent's loop, while on a CPU another thread compiles the final evaluation."""
    bar = ProgressBar(run.total_steps, run.progress.step)
    compiler = threading.Thread(target=_compile_quietly, args=(run.evaluator,))

    def on_progress(progress: Progress) -> None:
        bar.update(progress.step, run.log.latest_return)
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
    """Adds to an interrupt, a full disk or a divergence what is left of the run, and how to go on."""
    try:
        yield
    except BaseException as error:
        if not run.opened:
            raise
        command = resume_command(run.folder, run.settings)
        step = run.saved_step
        kept = "There is no checkpoint yet." if step is None else f"The checkpoint of step {step:,} is kept."
        if isinstance(error, KeyboardInterrupt):
            number = error.signal_number if isinstance(error, Interrupted) else signal.SIGINT
            raise Interrupted(number, f"{kept} To go on: {command}") from None
        if isinstance(error, OSError) and error.errno in atomic.DISK_FULL:
            problem = f"Cannot write in {shown(run.folder)}: {error.strerror}."
            raise RunError(f"{problem} {kept} Make room, then: {command}") from None
        with contextlib.suppress(OSError):
            run.log.flush()
        if isinstance(error, DivergedError):
            raise DivergedError(f"{error} {kept}") from None
        raise


def _compile_quietly(evaluator: Evaluator) -> None:
    with contextlib.suppress(Exception):  # The evaluation meets the same error, in the main thread.
        evaluator.compile()
