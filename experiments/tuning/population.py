"""Population-based training on Ray Tune.

Tune needs one disk for its checkpoints, so its trials stay on the driver's node and do no training. Each sends its run
folder to a task anywhere in the cluster, which trains it for one generation and sends it back.
"""

import contextlib
import functools
import json
import logging
import math
import os
import random
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import optuna
from optuna.trial import TrialState

from tandemrl._errors import InputError, RunError
from tandemrl.experiments.storage import study_folder, versioned
from tandemrl.experiments.tuning.console import describe_options
from tandemrl.experiments.tuning.trials import Ledger, Plan
from tandemrl.experiments.tuning.search import announce
from tandemrl.experiments.tuning.space import Range, Values, applied
from tandemrl.experiments.workers import cluster
from tandemrl.experiments.workers.whole_runs import RUN_FAILURES
from tandemrl.experiments.workers.pool import ATTEMPTS, read_reply
from tandemrl.experiments.workers.trainer import Files, Job, read_files, write_files
from tandemrl.experiments.workers.user_code import UserCode
from tandemrl.jaxenvs.adapters.extras import require

POPULATION = "population"
SCHEDULE = "schedule.json"


def mutable(plan: Plan) -> dict[str, Range]:
    """Ranges of floats. Other options set shapes or counts that a checkpoint holds, so they travel with the weights."""
    dimensions = plan.space.dimensions.items()
    return {name: d for name, d in dimensions if isinstance(d, Range) and isinstance(d.low, float) and not d.step}


def check(plan: Plan) -> None:
    require("ray.tune", "ray")
    if not mutable(plan):
        raise InputError("--scheduler pbt mutates ranges of floats, such as a learning rate's, and the space has none.")


def clamped(ranges: dict[str, Range], config: dict[str, Any]) -> dict[str, Any]:
    """Tune multiplies by 0.8 or 1.2, whatever the range is."""
    return config | {"values": config["values"] | {k: r.clamp(config["values"][k]) for k, r in ranges.items()}}


def evolve(ledger: Ledger, code: UserCode) -> None:
    """Enters each member in the study at the end, with its last options. A stopped population goes on where it was."""
    import ray
    from ray import tune

    plan = ledger.plan
    homes = [plan.folder / POPULATION / f"{index:04}" for index in range(ledger.budget)]
    pending = [home for home in homes if len(_history(home)) < plan.options.evaluations]
    if pending:
        founders = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=plan.base.values["seed"] % 2**32))
        drawn = {home: plan.space.suggest(founders.ask()) for home in homes}
        members = [{"values": history[-1]["values"] if (history := _history(h)) else drawn[h]} for h in pending]
        here = {"CPU": 0, f"node:{ray.util.get_node_ip_address()}": 0.001}
        member = tune.with_resources(_member_class(plan, code, pending), tune.PlacementGroupFactory([here]))
        with _scratch(plan.folder) as scratch:
            results = tune.Tuner(
                member,
                param_space={"index": tune.grid_search(list(range(len(pending))))}
                | {"values": tune.sample_from(lambda config: members[config["index"]]["values"])},
                tune_config=tune.TuneConfig(
                    metric="objective",
                    mode="max",
                    scheduler=_scheduler(mutable(plan), plan.base.values["seed"]),
                    reuse_actors=True,
                    trial_name_creator=lambda trial: str(trial.config["index"]),
                ),
                run_config=tune.RunConfig(
                    storage_path=scratch,
                    verbose=0,
                    callbacks=[_announcer(pending)],
                    checkpoint_config=tune.CheckpointConfig(num_to_keep=3, checkpoint_at_end=False),
                ),
            ).fit()
        if results.errors:
            raise RunError(f"Population-based training stopped: {results.errors[0]}")
        if any(len(_history(home)) < plan.options.evaluations for home in pending):
            raise KeyboardInterrupt  # Tune takes Ctrl-C itself, and returns.
    entered = {trial.user_attrs.get("member") for trial in ledger.trials("COMPLETE", "FAIL")}
    for index, home in enumerate(homes):
        if index not in entered:
            _enter(ledger, index, home)


def _scheduler(ranges: dict[str, Range], seed: int) -> Any:
    from ray.tune.schedulers import PopulationBasedTraining

    class Seeded(PopulationBasedTraining):
        """Tune selects and mutates with the global `random`, when a generation's last result arrives."""

        def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
            outside = random.getstate()
            random.seed(f"{seed} {result['generation']}")
            try:
                return super().on_trial_result(tune_controller, trial, result)
            finally:
                random.setstate(outside)

    return Seeded(
        time_attr="generation",
        perturbation_interval=1,
        hyperparam_mutations={"values": {name: functools.partial(_draw, span) for name, span in ranges.items()}},
        custom_explore_fn=functools.partial(clamped, ranges),
        synch=True,
        log_config=False,
    )


def _announcer(homes: list[Path]) -> Any:
    from ray import tune

    class Announcer(tune.Callback):
        """Reads the options from the result, since the trial's own may already be the next generation's."""

        def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **_: Any) -> None:
            member, options = int(homes[int(str(trial))].name), result["options"]
            print(f"Generation {result['generation']}, member {member}: {result['objective']:.4g}  {options}")

    return Announcer()


@contextlib.contextmanager
def _scratch(folder: Path) -> Iterator[str]:
    os.environ.setdefault("RAY_AIR_NEW_OUTPUT", "0")  # The newer kind prints its tables at any verbosity.
    os.environ.setdefault("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS", "1")
    for stale in folder.glob(".tune-*"):
        shutil.rmtree(stale)
    with tempfile.TemporaryDirectory(prefix=".tune-", dir=folder, ignore_cleanup_errors=True) as scratch:
        yield scratch


def _draw(span: Range) -> float:
    if span.log:
        return span.clamp(math.exp(random.uniform(math.log(span.low), math.log(span.high))))
    return random.uniform(span.low, span.high)


def _history(home: Path) -> list[dict[str, Any]]:
    """Each generation of the member's line: its options, seed, and step and evaluation, or else its error."""
    return (versioned.read_json(home / SCHEDULE) or {"generations": []})["generations"]


def _enter(ledger: Ledger, index: int, home: Path) -> None:
    plan, history = ledger.plan, _history(home)
    values, seed = history[-1]["values"], history[-1]["seed"]
    params = {
        name: d.grid()[d.extremes().index(values[name])] if not isinstance(d, Range) else values[name]
        for name, d in plan.space.dimensions.items()
    }
    if not ledger.trials("WAITING"):
        ledger.study.enqueue_trial(params, user_attrs={"member": index, "seeds": [seed]})
    trial = ledger.start()
    assert trial is not None
    evaluations = [generation["eval"] for generation in history if "eval" in generation]
    for count, generation in enumerate(history[: len(evaluations)], 1):
        ledger.report(trial, generation["step"], plan.options.objective(evaluations[:count]))
    shutil.copytree(
        home, study_folder.run_of(plan.folder, study_folder.TRIALS, trial.number, seed), copy_function=_link
    )
    error = history[-1].get("error", "")
    announce(ledger.end(trial, TrialState.FAIL if error else TrialState.COMPLETE, error))


def _link(source: str, target: str) -> None:
    """A member's files are replaced and never changed, so copies can share them."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)


@functools.lru_cache(1)
def _trainer(code: bytes) -> Any:
    return cluster.remote_trainer(cloudpickle.loads(code))


def _generation(code: bytes, job: Job, share: float) -> tuple[dict[str, Any], Files]:
    """Runs in one of Ray's processes, which lives on with its imports and programs."""
    from tandemrl.experiments.tuning.population import _trainer  # this process's own, not a pickled copy

    def call(method: str, *arguments: Any) -> Any:
        return read_reply(_trainer(code).serve(cloudpickle.dumps((method, arguments))))

    try:
        call("begin", [job])
        [(step, summary)] = call("advance", share)
    except RUN_FAILURES as error:
        call("end")
        return {"error": str(error)}, {}
    return {"step": step, "eval": summary}, call("end")[0].files


def _member_class(plan: Plan, code: UserCode, homes: list[Path]) -> type:
    import ray
    from ray import tune

    needs = cluster.needs(plan.base.run.any_gpu)
    shipped, shares, objective = cloudpickle.dumps(code), plan.options.shares(), plan.options.objective
    seeds = {home: plan.seeds(study_folder.TRIALS, int(home.name))[0] for home in homes}
    base, anywhere = plan.base, {"scheduling_strategy": "DEFAULT"}  # and not inside the member's own placement group

    class Member(tune.Trainable):
        """All its state is its folder. Its name says which, since an exploit replaces its config."""

        @property
        def home(self) -> Path:
            return homes[int(self.trial_name)]

        def setup(self, config: dict[str, Any]) -> None:
            logging.getLogger("ray").setLevel(logging.WARNING)  # It would announce every checkpoint.

        def step(self) -> dict[str, Any]:
            history, home = _history(self.home), self.home
            values: Values = self.config["values"]
            seed = history[-1]["seed"] if history else seeds[home]
            files: Files
            if history and "error" in history[-1]:  # It waits to be replaced by a better member.
                outcome, files = {"error": history[-1]["error"]}, {}
            else:
                earlier = read_files(home) if history else None
                job = Job(settings=applied(base, values, seed), folder=home, resumable=True, earlier=earlier)
                task = ray.remote(**needs, **anywhere, max_calls=0, max_retries=ATTEMPTS)(_generation)
                outcome, files = ray.get(task.remote(shipped, job, shares[len(history)]))
            history.append({"values": values, "seed": seed, **outcome})
            schedule = json.dumps({"format_version": versioned.FORMAT_VERSION, "generations": history}, indent=2)
            with _replacing(home) as fresh:
                write_files(fresh, (files or read_files(home)) | {SCHEDULE: schedule.encode()})
            score = -math.inf if "error" in outcome else objective([generation["eval"] for generation in history])
            progress = {"generation": len(history), "done": len(history) == len(shares)}
            return {"objective": score, "options": describe_options(values), **progress}

        def save_checkpoint(self, checkpoint_dir: str) -> None:
            shutil.copytree(self.home, Path(checkpoint_dir, "member"), copy_function=_link)

        def load_checkpoint(self, checkpoint_dir: Any) -> None:
            with _replacing(self.home) as fresh:
                shutil.copytree(Path(checkpoint_dir, "member"), fresh, copy_function=_link)

        def reset_config(self, new_config: dict[str, Any]) -> bool:
            self.config = new_config
            return True

    return Member


@contextlib.contextmanager
def _replacing(home: Path) -> Iterator[Path]:
    fresh, old = home.with_name(f".{home.name}.new"), home.with_name(f".{home.name}.old")
    for path in (fresh, old):
        shutil.rmtree(path, ignore_errors=True)
    yield fresh
    if home.exists():
        home.rename(old)
    fresh.rename(home)
    shutil.rmtree(old, ignore_errors=True)
