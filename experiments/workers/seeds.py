"""`train --seeds`: the same run on several seeds, in one folder."""

import io
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tandemrl._errors import InputError, RunError
from tandemrl.experiments.config.options import options_in_class
from tandemrl.experiments.config.settings import Settings, convert
from tandemrl.experiments.runs.console import describe_scores, resume_command, shown, spread
from tandemrl.experiments.runs.interrupts import Interrupted
from tandemrl.experiments.runs.result import Result
from tandemrl.experiments.storage import run_folder, versioned
from tandemrl.experiments.tracking.sidecar import Sidecar
from tandemrl.experiments.workers.whole_runs import run_jobs
from tandemrl.experiments.workers.pool import Pool, check_jobs
from tandemrl.experiments.workers.trainer import Job, Outcome
from tandemrl.experiments.workers.user_code import UserCode

Fetch = Callable[[], Result]


@dataclass(frozen=True, kw_only=True)
class SeedOptions:
    seeds: tuple[int, ...] | None = None
    """Train once on each of these seeds, in seed-N under the run folder."""
    jobs: int | None = None
    """Worker processes for the seeds (default: 1, or with --ray all that the cluster can hold)."""
    ray: str | None = None
    """Train the seeds on the Ray cluster at this address, or on a new one here with "local"."""


SEED_OPTIONS = options_in_class(SeedOptions)


def split(given: dict[str, Any]) -> tuple[SeedOptions | None, dict[str, Any]]:
    """The options for several seeds, if there are any, and those of each run."""
    many = SeedOptions(**convert({name: given[name] for name in SEED_OPTIONS if name in given}, SEED_OPTIONS))
    rest = {name: value for name, value in given.items() if name not in SEED_OPTIONS}
    check_jobs(many.jobs)
    if many.seeds is None:
        if many != SeedOptions():
            raise InputError("--jobs and --ray share out the runs of --seeds, as in --seeds 1 2 3.")
        return None, rest
    if "seed" in rest:
        raise InputError("Give --seed or --seeds, not both.")
    if not many.seeds or min(many.seeds) < 0 or len(set(many.seeds)) < len(many.seeds):
        raise InputError(f"--seeds takes different whole numbers from 0 up, not {list(many.seeds)}.")
    return many, rest


def run_all(settings: Settings, many: SeedOptions, *, policies: bool = True) -> list[Fetch]:
    """A seed that fails does so alone, and is reported once the others have finished."""
    assert many.seeds
    options = settings.run
    name = f"{options.env_id}-{options.exp_name or settings.agent.name}"
    parent = (Path(options.run_dir).expanduser() if options.run_dir else next(run_folder.free_names(name))).absolute()
    runs = {
        folder: replace(settings, run=replace(options, run_dir=str(folder)), values=settings.values | {"seed": seed})
        for seed in many.seeds
        for folder in [parent / f"seed-{seed}"]
    }
    if (parent / run_folder.CONFIG).exists() or parent.is_file():
        raise InputError(f"{parent} is already a run folder or a file. Choose another --run-dir.")
    for folder in runs:
        run_folder.check_free(folder)
    ends = _in_turn(runs) if (many.jobs or 1) == 1 and not many.ray else _in_workers(runs, many, policies)

    results = [versioned.read_json(folder / run_folder.RESULT) for folder in runs]
    if means := [result["eval"]["mean"] for result in results if result]:
        print(f"Seeds       return {spread(means)} over {len(means)} of {len(runs)} seeds")
        print(f"Compare     tandemrl report {shlex.quote(shown(parent))}", flush=True)
    if failures := [f"{folder.name}: {end}" for folder, end in ends.items() if isinstance(end, Exception)]:
        raise RunError(f"{len(failures)} of {len(runs)} seeds failed. {' '.join(failures)}")
    return [end for folder in runs if not isinstance(end := ends[folder], Exception)]


def _in_turn(runs: dict[Path, Settings]) -> dict[Path, Fetch | Exception]:
    from tandemrl.experiments.api import run_here

    ends: dict[Path, Fetch | Exception] = {}
    for folder, settings in runs.items():
        try:
            ends[folder] = partial(lambda result: result, run_here(settings))
        except RunError as error:
            ends[folder] = error
    return ends


def _in_workers(runs: dict[Path, Settings], many: SeedOptions, policies: bool) -> dict[Path, Fetch | Exception]:
    first = next(iter(runs.values()))
    ends: dict[Path, Fetch | Exception] = {}

    def ended(job: Job, outcome: Outcome | Exception) -> None:
        failed = isinstance(outcome, Exception)
        ends[job.folder] = outcome if isinstance(outcome, Exception) else partial(_result, job.folder, outcome)
        result = versioned.read_json(job.folder / run_folder.RESULT)
        print(f"{job.folder.name}  {describe_scores(result['eval']) if result else f'failed: {outcome}'}", flush=True)
        if (job.folder / run_folder.CONFIG).exists():
            sidecar.watch(job.folder, "FAILED" if failed else "FINISHED")

    code = UserCode.of(first, remote=many.ray is not None)
    count = many.jobs and min(many.jobs, len(runs))
    with Sidecar(track=first.run.track, draw=False) as sidecar, Pool(code, count, many.ray, first.run.any_gpu) as pool:
        pool.call("check", first, {})
        print(f"Training {first.agent.name} on {first.run.env_id}: {len(runs)} seeds, {len(pool.workers)} workers")
        jobs = [Job(settings=runs[f], folder=f, resumable=True, showcase=True, returns_policy=policies) for f in runs]
        try:
            run_jobs(pool, jobs, ended, begun=sidecar.watch)
        except KeyboardInterrupt:
            stopped = [folder for folder in runs if folder not in ends and (folder / run_folder.CONFIG).exists()]
            commands = "; ".join(resume_command(folder, first) for folder in stopped)
            raise Interrupted(advice=commands and f"To go on: {commands}") from None
    for folder, run_id in sidecar.run_ids.items():
        versioned.amend_json(folder / run_folder.RESULT, mlflow_run_id=run_id)
    return ends


def _result(folder: Path, outcome: Outcome) -> Result:
    import torch

    from tandemrl.experiments.evaluation.evaluator import Scores

    assert outcome.policy is not None and outcome.scores is not None
    policy = torch.load(io.BytesIO(outcome.policy), weights_only=False)  # straight from our own worker
    return Result(policy=policy, eval=Scores(**outcome.scores), run_dir=folder)
