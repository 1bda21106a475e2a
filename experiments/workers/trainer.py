"""What a worker does. It lives as long as its process, and keeps its envs and compiled programs from job to job."""

import contextlib
import gc
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import cloudpickle

from tandemrl._errors import DivergedError, InputError, LoweringError, RunError
from tandemrl.experiments.config.settings import Settings
from tandemrl.experiments.runs.env_cache import EnvCache
from tandemrl.experiments.runs.run import Run
from tandemrl.experiments.storage import atomic, checkpoints, curve, run_folder
from tandemrl.experiments.storage.policy_pickle import pickle_policy, pickled
from tandemrl.experiments.workers.user_code import UserCode

Files = dict[str, bytes]


@dataclass(frozen=True, kw_only=True)
class Job:
    """One run."""

    settings: Settings
    folder: Path
    """On the driver's disk."""
    resumable: bool = False
    showcase: bool = False
    """Also make the GIF, and the model for MLflow."""
    returns_policy: bool = False
    earlier: Files | None = None
    """The files of a run to go on from."""


@dataclass(kw_only=True)
class Outcome:
    files: Files = field(default_factory=dict)
    """The run folder, from a worker that cannot reach the driver's disk."""
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    scores: dict[str, Any] | None = None
    policy: bytes | None = None


@dataclass
class _Active:
    job: Job
    run: Run
    outcome: Outcome
    random: Any
    failed: bool = False


class Trainer:
    """A `remote` one writes in a folder of its own, and hands the files back."""

    def __init__(self, code: UserCode, remote: bool) -> None:
        gc.disable()
        from tandemrl.bridge.interop.programs import keep_programs
        from tandemrl.experiments.evaluation import evaluator as evaluation  # noqa: F401  # so that the slow imports happen at once

        gc.freeze()
        gc.enable()
        keep_programs()
        self._scratch = tempfile.TemporaryDirectory(prefix="tandemrl-") if remote else None
        self._code, self._source = code, EnvCache()
        code.install(Path(self._scratch.name) if self._scratch else None)
        self._active: list[_Active] = []
        self._stack = contextlib.ExitStack()

    def serve(self, request: bytes) -> bytes:
        """Makes the pickled call. The reply holds its result or its error, and its warnings."""
        result, error = None, None
        with warnings.catch_warnings(record=True) as caught:
            try:
                method, arguments = cloudpickle.loads(request)
                result = getattr(self, method)(*arguments)
            except (InputError, RunError, LoweringError) as known:
                error = known
            except Exception as other:
                error = RunError(f"{type(other).__name__}: {other}")
                error.add_note(traceback.format_exc())
        return cloudpickle.dumps((result, error, [str(warning.message) for warning in caught]))

    def check(self, base: Settings, variants: dict[str, Settings]) -> None:
        """Raises for what would fail every run, or a variant's. Errors begin with that variant's name."""
        with Run(self._local(base), cache=self._source) as run:
            run.warn_if_short()
        for name, settings in variants.items():
            try:
                self._local(settings).agent.module.Config(**settings.values)
                self._source.for_training(settings)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None

    def begin(self, jobs: list[Job]) -> None:
        for job in jobs:
            folder = job.folder
            if self._scratch:
                folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(dir=self._scratch.name)))
            write_files(folder, job.earlier or {})
            checkpoint = checkpoints.read_checkpoint(folder) if job.earlier else None
            run = Run(self._local(job.settings), checkpoint=checkpoint, resumable=job.resumable, cache=self._source)
            self._stack.enter_context(run)
            run.reopen(folder) if job.earlier else run.create(folder)
            self._active.append(_Active(job, run, Outcome(), _random_state(run)))

    def advance(self, share: float) -> list[tuple[int, dict[str, Any]]]:
        """Trains each run to this share of its steps. Returns its step and evaluation, which at 1 is the final one."""
        reports = []
        for active in self._active:
            job, run = active.job, active.run
            with _turn(active):
                if share < 1:
                    run.advance(share * run.total_steps)
                    scores, summary = run.evaluate()
                else:
                    run.advance()
                    scores, summary = run.finish(gif=job.showcase)
                    if job.showcase and job.settings.run.track:
                        pickle_policy(run.progress.policy, run.folder / run_folder.MODEL)
                    if job.returns_policy:
                        active.outcome.scores, active.outcome.policy = vars(scores), pickled(run.progress.policy)
            active.outcome.evaluations.append(summary)
            reports.append((int(run.progress.step), summary))
        return reports

    def end(self) -> list[Outcome]:
        """Closes the runs where they stand: finished, pruned or failed."""
        ending, self._active = self._active, []
        with self._stack:
            for active in ending:
                run = active.run
                if active.failed or not active.job.resumable:
                    run.log.flush()
                if not active.failed and run.saved_step != run.progress.step:
                    with _turn(active), contextlib.suppress(DivergedError):
                        run.save()
                curve.save_curve(run.folder)
                if self._scratch:
                    active.outcome.files = read_files(run.folder)
        return [active.outcome for active in ending]

    def _local(self, settings: Settings) -> Settings:
        return replace(settings, agent=self._code.agent)


def read_files(folder: Path) -> Files:
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.name != atomic.LOCK}


def write_files(folder: Path, files: Files) -> None:
    """result.json comes last, since it says that the rest is there."""
    for name in sorted(files, key=lambda name: name == run_folder.RESULT):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with atomic.replacing(folder / name) as scratch:
            scratch.write_bytes(files[name])


def _generator(run: Run) -> Any:
    from tandemrl.bridge.interop.devices import default_generator

    return default_generator(run.device)


def _random_state(run: Run) -> Any:
    return _generator(run).get_state()


@contextlib.contextmanager
def _turn(active: _Active) -> Iterator[None]:
    """Gives the run its own state of torch's generator. If runs shared one, none could be repeated alone."""
    _generator(active.run).set_state(active.random)
    try:
        yield
    except BaseException:
        active.failed = True
        raise
    finally:
        active.random = _random_state(active.run)
