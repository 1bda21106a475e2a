"""`train --seeds`: the same run on several seeds, each in a folder of its own under one parent."""

import contextlib
import shlex
import shutil
import signal
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tandemrl._errors import InputError, LoweringError, RunError, counted
from tandemrl.experiments.config.options import options_in_class
from tandemrl.experiments.config.settings import Settings, convert
from tandemrl.experiments.runs.console import describe_result, describe_scores, resume_command, shown, spread
from tandemrl.experiments.runs.interrupts import Interrupted
from tandemrl.experiments.runs.output import quietly, say
from tandemrl.experiments.runs.result import Result
from tandemrl.experiments.runs.user_callback import UserCallback
from tandemrl.experiments.storage import run_folder, seeds_file, versioned
from tandemrl.experiments.tracking.sidecar import Sidecar
from tandemrl.experiments.workers.jobs import Job, JobResult
from tandemrl.experiments.workers.pool import Pool, check_jobs, open_pool
from tandemrl.experiments.workers.training_tasks import check_vmap, in_populations
from tandemrl.experiments.workers.user_code import UserCode
from tandemrl.experiments.workers.whole_runs import WholeRun
from tandemrl.experiments.workers.worker import InlineWorker


@dataclass(frozen=True, kw_only=True)
class SeedOptions:
    """The options of `train` that ask for several seeds, and say where they run."""

    seeds: tuple[int, ...] | None = None
    """Train once on each of these seeds. Each run goes in the folder seed-N under --run-dir."""
    jobs: int | None = None
    """How many of the --seeds train at once, each in its own process (default: 1, or with --ray as many as fit)."""
    ray: str | None = None
    """Train the --seeds on the Ray cluster at this address. "local" starts a cluster on this machine."""
    vmap: int | None = None
    """Train up to this many of the --seeds as one compiled program. It implies --jit."""

    @property
    def inline(self) -> bool:
        """Whether the seeds train in this process."""
        return self.jobs in (None, 1) and self.ray is None


SEED_OPTIONS = options_in_class(SeedOptions)


def split(given: dict[str, Any]) -> tuple[SeedOptions | None, dict[str, Any]]:
    """Separates the options for several seeds, or None if `given` asks for one run, from the options of each run."""
    options = SeedOptions(**convert({name: given[name] for name in given if name in SEED_OPTIONS}, SEED_OPTIONS))
    rest = {name: value for name, value in given.items() if name not in SEED_OPTIONS}
    check_jobs(options.jobs)
    check_vmap(options.vmap)
    if options.seeds is None:
        if options != SeedOptions():
            raise InputError("--jobs, --ray and --vmap share out the runs of --seeds, as in --seeds 1 2 3.")
        return None, rest
    if "seed" in rest:
        raise InputError("Give --seed or --seeds, not both.")
    if not options.seeds or min(options.seeds) < 0 or len(set(options.seeds)) < len(options.seeds):
        raise InputError(f"--seeds takes different whole numbers from 0 up, not {list(options.seeds)}.")
    return options, rest


def run_all(
    settings: Settings, options: SeedOptions, *, command: str | None = None, callback: UserCallback | None = None
) -> list[Callable[[], Result]]:
    """Trains `settings` on each seed. A seed that fails does so alone, and is raised once the others have finished.

    Args:
        command: The shell command that asked for this, without --seeds and --run-dir, for advice on how to go on.
        callback: Sees each `Progress` of each seed in turn. True ends that seed's training.

    Returns:
        For each seed, a function that gives its result. For a `command` the list is empty, which spares
        this process the import of torch.
    """
    if callback is not None and not options.inline:
        raise InputError("A callback runs in this process, so it cannot go with jobs= or ray=.")
    parent = _parent_folder(settings)
    jobs: list[Job] = []
    for seed in options.seeds or ():
        job = job_for(settings, seed, parent, options, policies=command is None)
        run_folder.check_free(job.folder)
        jobs.append(replace(job, callback=callback, warns_if_short=not jobs))
    with quietly(settings.run.quiet):
        return run_jobs(jobs, options, command)


def job_for(settings: Settings, seed: int, parent: Path, options: SeedOptions, policies: bool) -> Job:
    """The job of one seed. With `policies`, its trained policy comes back."""
    folder = seeds_file.folder_of(parent, seed)
    settings = replace(
        settings, run=replace(settings.run, run_dir=str(folder)), values=settings.values | {"seed": seed}
    )
    return Job(
        settings=settings.compiled() if options.vmap else settings,
        folder=folder,
        resumable=True,
        gif_and_model=True,
        returns_policy=policies,
        foreground=options.inline and not options.vmap,
    )


def run_jobs(jobs: list[Job], options: SeedOptions, command: str | None) -> list[Callable[[], Result]]:
    """`run_all`, for the seeds' jobs."""
    settings = jobs[0].settings
    sidecar = Sidecar(track=settings.run.track, draw=False, several_runs=True)
    try:
        with sidecar, _pool(settings, options, len(jobs)) as pool:
            runs = _SeedRuns(jobs, options, pool, sidecar, command)
            runs.train()
    finally:
        for folder, run_id in sidecar.run_ids.items():
            versioned.amend_json(folder / run_folder.RESULT, mlflow_run_id=run_id)

    finished = [runs.results[job.folder] for job in jobs if job.folder in runs.results]
    if finished and options.vmap:
        _gather_pictures(finished[0].folder.parent)
    if finished:
        means = [result.evaluations[-1].summary["mean"] for result in finished]
        say(f"Seeds       return {spread(means)} over {len(means)} of {counted(len(jobs), 'seed')}")
        if sidecar.run_ids:
            say("MLflow      one run for each seed (see them with `tandemrl ui`)")
        say(f"Compare     tandemrl report {shlex.quote(shown(jobs[0].folder.parent))}")
    if runs.errors:
        errors = {job.folder.name: runs.errors[job.folder] for job in jobs if job.folder in runs.errors}
        failed = [job for job in jobs if job.folder in runs.errors]
        raise _combined(errors, len(jobs), _advice_on_failure(failed, command))
    return [result.load for result in finished if result.load is not None]


def _gather_pictures(parent: Path) -> None:
    """Gives the folder of a population one picture of its members' curves, and the GIF that one of them has made."""
    from tandemrl.experiments.storage import curve  # noqa: PLC0415  (matplotlib takes a second)

    planned = seeds_file.read(parent)
    folders = [seeds_file.folder_of(parent, seed) for seed in (planned.seeds if planned else ())]
    folders = [folder for folder in folders if (folder / run_folder.RESULT).exists()]
    try:
        for folder in folders:
            if (folder / run_folder.GIF).exists() and not (parent / run_folder.GIF).exists():
                shutil.copy(folder / run_folder.GIF, parent)
        curve.save_curves(parent, folders)
    except Exception as error:  # Runs do not fail for want of their picture.
        warnings.warn(f"The curves were not drawn ({type(error).__name__}: {error}).", stacklevel=1)


def _parent_folder(settings: Settings) -> Path:
    if settings.run.run_dir:
        parent = Path(settings.run.run_dir).expanduser().absolute()
    else:
        parent = next(run_folder.free_names(f"{settings.run.env_id}-{settings.display_name}")).absolute()
    if (parent / run_folder.CONFIG).exists() or parent.is_file():
        raise InputError(f"{parent} is already a run folder or a file. Choose another --run-dir.")
    return parent


def _pool(settings: Settings, options: SeedOptions, seeds: int) -> AbstractContextManager[Pool]:
    if options.inline:
        return contextlib.nullcontext(Pool([InlineWorker(settings.agent)]))
    code = UserCode.of(settings, shares_disk=options.ray is None)
    count = min(options.jobs, seeds) if options.jobs else None
    return open_pool(code, count, options.ray, settings.run.any_gpu)


class _SeedRuns:
    """The runs of one command. It tells the user and MLflow as each begins and ends."""

    def __init__(
        self, jobs: list[Job], options: SeedOptions, pool: Pool, sidecar: Sidecar, command: str | None
    ) -> None:
        self.results: dict[Path, JobResult] = {}
        self.errors: dict[Path, Exception] = {}
        self._jobs = jobs
        self._options = options
        self._pool = pool
        self._sidecar = sidecar
        self._command = command
        self._announced = False
        self._printing = threading.Lock()

    def train(self) -> None:
        tasks = (WholeRun(job, self._succeeded, self._failed, self._begun) for job in self._jobs)
        try:
            self._pool.run(in_populations(tasks, self._options.vmap, self._pool, shows_progress=self._options.inline))
        except KeyboardInterrupt as interrupt:
            number = interrupt.signal_number if isinstance(interrupt, Interrupted) else signal.SIGINT
            if self._options.vmap and self._announced:
                first = self._jobs[0]
                raise Interrupted(number, f"To go on: {resume_command(first.folder.parent, first.settings)}") from None
            advice = [str(interrupt) or self._advice_on_stopped()]  # A foreground run gives its own.
            if waiting := [job for job in self._jobs if not _has_folder(job)]:
                advice.append(f"To train the seeds that have no folder yet: {_training(waiting, self._command)}")
            raise Interrupted(number, "\n".join(filter(None, advice))) from None

    def _begun(self, job: Job) -> None:
        with self._printing:
            if not (self._announced or job.foreground):
                self._announced = True
                sizes = f"{counted(len(self._jobs), 'seed')}, {counted(len(self._pool.workers), 'worker')}"
                if vmap := self._options.vmap:
                    sizes += f", up to {min(vmap, len(self._jobs))} in one program"
                    if not any(other.resumes for other in self._jobs):
                        planned = seeds_file.Planned(self._options.seeds or (), vmap, self._options.jobs)
                        seeds_file.add(job.folder.parent, planned)
                say(f"Training {job.settings.agent.name} on {job.settings.run.env_id}: {sizes}")
        if _has_folder(job):
            self._sidecar.watch(job.folder)

    def _succeeded(self, job: Job, result: JobResult) -> None:
        self.results[job.folder] = result
        self._sidecar.watch(job.folder, "FINISHED")
        stored = versioned.read_json(job.folder / run_folder.RESULT)
        if stored and job.foreground:
            say(describe_result(stored, job.folder))
        elif stored:
            say(f"{job.folder.name}  {describe_scores(stored['eval'])}")

    def _failed(self, job: Job, error: Exception) -> None:
        self.errors[job.folder] = error
        if _has_folder(job):  # If not, the options may be wrong for every seed, which is better said once.
            self._sidecar.watch(job.folder, "FAILED")
            say(f"{job.folder.name}  failed: {error}")

    def _advice_on_stopped(self) -> str:
        ended = self.results.keys() | self.errors.keys()
        stopped = [job for job in self._jobs if job.folder not in ended and _has_folder(job)]
        commands = [resume_command(job.folder, job.settings) for job in stopped]
        return f"To go on: {'; '.join(commands)}" if commands else ""


def _has_folder(job: Job) -> bool:
    """Whether the run is on this disk. It is not if it could not be built, nor while it trains on Ray."""
    return (job.folder / run_folder.CONFIG).exists()


def _training(jobs: list[Job], command: str | None) -> str:
    """The command that trains these seeds beside the others, or else words for the call."""
    seeds = [job.settings.seed for job in jobs]
    parent = shown(jobs[0].folder.parent)
    if command is None:
        return f"the same call, with seeds={seeds} and run_dir={parent!r}"
    return f"{command} --seeds {' '.join(map(str, seeds))} --run-dir {shlex.quote(parent)}"


def _advice_on_failure(failed: list[Job], command: str | None) -> str:
    """How to go on with the seeds that failed, once their fault is mended."""
    begun = [job for job in failed if _has_folder(job)]
    removal = f"delete {', '.join(shown(job.folder) for job in begun)}, and then run" if begun else "run"
    lines = [f"To start again after a fix, {removal}: {_training(failed, command)}"]
    if begun:
        lines.append(f"Or, to go on: {'; '.join(resume_command(job.folder, job.settings) for job in begun)}")
        if not begun[0].settings.agent.builtin:
            lines.append(
                f"Resuming runs the folder's own copy of your agent, {run_folder.AGENT}, so make the fix there."
            )
    return "\n".join(lines)


def _combined(errors: dict[str, Exception], seeds: int, advice: str) -> Exception:
    """The error to raise for the seeds that failed, with their tracebacks as notes."""
    first = next(iter(errors.values()))
    alike = len(errors) == seeds and all(type(error) is type(first) for error in errors.values())
    if alike and isinstance(first, InputError | LoweringError):  # The fault is the command's, and no seed's.
        return first
    reasons = " ".join(f"{name}: {error}" for name, error in errors.items())
    combined = RunError(f"{len(errors)} of {counted(seeds, 'seed')} failed. {reasons}\n{advice}")
    sufferers: dict[str, list[str]] = {}
    for name, error in errors.items():
        for note in getattr(error, "__notes__", ()):
            sufferers.setdefault(note, []).append(name)
    for note, names in sufferers.items():
        combined.add_note(f"{', '.join(names)}: {note}")
    return combined
