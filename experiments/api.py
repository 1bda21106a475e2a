"""`train` and `resume`: the entry points that put a run together with tracking and workers.

The command line imports this module, so torch and JAX are imported only inside its functions. That also lets the
tracking process start first, and do its own slow imports meanwhile.
"""

import contextlib
import gc
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, overload

from tandemrl.experiments.config import gpus
from tandemrl.experiments.config.agent_files import find_agent
from tandemrl.experiments.config.resume_options import RESUME_OPTIONS, ResumeOptions
from tandemrl.experiments.config.settings import Settings, convert, resolve
from tandemrl.experiments.runs import torchrun
from tandemrl.experiments.runs.console import describe_result
from tandemrl.experiments.runs.exclusive import ONE_RUN
from tandemrl.experiments.runs.output import quietly, say, say_compiling
from tandemrl.experiments.runs.result import Result
from tandemrl.experiments.runs.user_callback import UserCallback, check_callback
from tandemrl.experiments.storage import run_folder, versioned
from tandemrl.experiments.tracking.sidecar import Sidecar
from tandemrl.experiments.workers import resuming_seeds, seeds

AgentName = str | os.PathLike[str]


@overload
def train(agent: AgentName, env_id: str | None = None, *, seeds: None = None, **options: Any) -> Result: ...
@overload
def train(agent: AgentName, env_id: str | None = None, *, seeds: Sequence[int], **options: Any) -> list[Result]: ...
def train(
    agent: AgentName, env_id: str | None = None, *, callback: UserCallback | None = None, **options: Any
) -> Result | list[Result]:
    """Trains an agent, evaluates it, and fills a run folder.

    Args:
        agent: A built-in agent's name, such as "dqn", or the path of an agent file.
        env_id: The environment. A preset or a config file may name it instead.
        callback: Is called with each `Progress`. If it returns True, training ends there, and the run is finished.
        **options: The flags of `tandemrl train AGENT --help`, with underscores for hyphens.

    Returns:
        The run's result or, with the option `seeds`, a list with one result for each seed.

    Raises:
        ValueError: An option is wrong. Nothing has been written.
        RunError: The run began and could not go on.
    """
    agent_file = find_agent(agent)
    many, given = seeds.split({"env_id": env_id, **options})
    check_callback(callback)
    settings = resolve(agent_file, given)
    if many is None:
        return _run_here(settings, callback=callback)
    return [fetch() for fetch in seeds.run_all(settings, many, callback=callback)]


def resume(run_dir: str | os.PathLike[str], *, callback: UserCallback | None = None, **options: Any) -> Any:
    """Continues a run from its checkpoint, or from the start if it has none.

    On a CPU, the run ends exactly as if it had never stopped. A finished run is returned as it is, unless
    `total_timesteps` extends it.

    Args:
        run_dir: The run's folder, or the one that holds the seeds of `train(..., vmap=N)`.
        callback: As in `train`.
        **options: The flags of `tandemrl resume --help`, with underscores for hyphens.

    Returns:
        The run's `Result`, or for a folder of seeds a list with one for each.
    """
    from tandemrl.experiments.runs.resuming import reopened

    check_callback(callback)
    folder = Path(run_dir).expanduser().absolute()
    chosen = ResumeOptions(**convert(options, RESUME_OPTIONS))
    if members := resuming_seeds.members_in(folder):
        results = [fetch() for fetch in resuming_seeds.resume_members(*members, chosen, callback, policies=True)]
        return results if members[0] == folder else results[0]
    with reopened(folder, chosen) as settings:
        if settings:
            return _run_here(settings, resumed=folder, callback=callback)
        from tandemrl.experiments.runs.loading import result_of_finished

        return result_of_finished(folder, chosen.device, chosen.trust_code)


def _run_here(
    settings: Settings, *, resumed: Path | None = None, callback: UserCallback | None = None, own_process: bool = False
) -> Result:
    """Carries out one run in this process, with a progress bar and tracking.

    Args:
        resumed: The folder of a run to continue, which the caller has locked.
        own_process: Whether the process exists only for this run, so that its garbage collector may be changed.
    """
    requested = None
    if settings.run.run_dir and not resumed:
        requested = Path(settings.run.run_dir).expanduser()
        run_folder.check_free(requested)
    with ONE_RUN, quietly(settings.run.quiet):
        started = time.perf_counter()
        with Sidecar(track=settings.run.track) as sidecar, contextlib.ExitStack() as surroundings:
            with _garbage_collector_paused(freeze=own_process):
                from tandemrl.bridge.interop import clock
                from tandemrl.experiments.runs import training
                from tandemrl.experiments.runs.isolation import Isolation
                from tandemrl.experiments.runs.run import Run
                from tandemrl.experiments.storage.checkpoints import checkpoint_if_any

                surroundings.enter_context(Isolation())
                surroundings.enter_context(clock.telling(say_compiling))
                run = Run(settings, checkpoint=checkpoint_if_any(resumed), callback=callback, started=started)
            with run, training.advice_on_stopping(run):
                if resumed:
                    run.reopen(resumed)
                else:
                    run.warn_of_likely_mistakes()
                    run.create(requested)
                say(training.headline(run, resumed is not None))
                sidecar.watch(run.folder)
                training.train_with_progress_bar(run)
                scores, _ = run.finish(on_logged=lambda: sidecar.draw_curve(run.folder))
        run_id = sidecar.run_ids.get(run.folder)
        with training.advice_on_the_folder(run):
            result = versioned.amend_json(run.folder / run_folder.RESULT, seconds=run.seconds, mlflow_run_id=run_id)
        if result is None:
            raise training.folder_is_gone(run.folder)
        say(describe_result(result, run.folder))
    return Result(policy=run.progress.policy, eval=scores, run_dir=run.folder)


def run_command(settings: Settings, resumed: Path | None = None) -> None:
    """`_run_here` for the command line. Of several ranks under torchrun, only the first writes or prints."""
    with gpus.hidden(settings.run.on_the_cpu), torchrun.joined(settings) as own:
        if torchrun.rank() == 0:
            _run_here(own, resumed=resumed, own_process=True)
            return
        from tandemrl.experiments.runs.run import Run
        from tandemrl.experiments.storage.checkpoints import checkpoint_if_any

        with Run(own, checkpoint=checkpoint_if_any(resumed)) as run:
            run.advance()


@contextlib.contextmanager
def _garbage_collector_paused(*, freeze: bool) -> Iterator[None]:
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
