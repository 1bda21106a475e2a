"""One `tune` command, from its options to its report. Optuna is imported only once the options have been read."""

import contextlib
import json
import math
import os
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tandemrl._errors import InputError
from tandemrl.experiments.config.agent_files import AgentFile, find_agent
from tandemrl.experiments.config.settings import Settings, all_options, convert, resolve, restore
from tandemrl.experiments.config.toml_files import read_toml
from tandemrl.experiments.runs.interrupts import Interrupted
from tandemrl.experiments.storage import atomic, study_folder, versioned
from tandemrl.experiments.tracking.sidecar import Sidecar
from tandemrl.experiments.tuning.console import describe_study
from tandemrl.experiments.tuning.options import DEFINING, TUNE_OPTIONS, TuneOptions, sampler_name
from tandemrl.experiments.tuning.space import Space, applied, default_space, read_space
from tandemrl.experiments.workers.pool import Pool
from tandemrl.experiments.workers.user_code import UserCode

if TYPE_CHECKING:
    import optuna

    from tandemrl.experiments.tuning.trials import Ledger, Plan

_OF_THE_MACHINE = "track", "device", "cuda", "threads", "checkpoint_every"
"""Run options that may change when a study is resumed."""
_SERVER_PATIENCE = 30.0


@dataclass(frozen=True, kw_only=True)
class Study:
    """What `tune` returns."""

    best_config: dict[str, Any]
    """The winner's options, as keywords for `train`."""
    score: float
    """Its mean on the held-out seeds, or NaN if one of them failed."""
    search_score: float
    """What its trial scored, which is biased upwards."""
    optuna: "optuna.Study"
    study_dir: Path


def tune(agent: str | os.PathLike[str], env_id: str | None = None, **options: Any) -> Study:
    """Searches for the best options of `agent`, a name or the path of a file, and scores them on unseen seeds.

    The keywords are the flags of `tandemrl tune AGENT --help`, with underscores. `space` may also be a dict like a
    space file's contents, or a function that takes the Optuna trial and returns a dict of options. The same call
    resumes the study.
    """
    return run_study(find_agent(agent), {"env_id": env_id, **options})


def run_study(agent: AgentFile, given: dict[str, Any]) -> Study:
    started = time.perf_counter()
    options, base, space, command = _read(agent, given)
    name = options.study_name or study_folder.default_name(base.run.env_id, agent.name, command)
    folder = (Path(options.study_dir).expanduser() if options.study_dir else Path("studies", name)).absolute()
    if definition := study_folder.existing_definition(folder, command):
        name, base, space = _as_defined(folder, definition, options, base, space)

    networks = space.dimensions["network"].extremes() if "network" in space.dimensions else []
    code = UserCode.of(base, networks, remote=options.ray is not None)
    with contextlib.ExitStack() as stack:
        sidecar = stack.enter_context(Sidecar(track=base.run.track, draw=False, patience=_SERVER_PATIENCE))
        jobs = 1 if options.scheduler else options.jobs  # Ray Tune has workers of its own.
        pool = stack.enter_context(Pool(code, jobs, options.ray, base.run.any_gpu))
        stack.enter_context(_quiet_optuna())
        from tandemrl.experiments.tuning import algorithms, finals, population, search
        from tandemrl.experiments.tuning.trials import Plan
        from tandemrl.experiments.tuning.study_page import write_study_page

        plan = Plan(folder, base, space, options)
        algorithms.make_sampler(options, space, 0, 0)
        if options.scheduler:
            population.check(plan)
        storage = options.storage and algorithms.open_storage(options.storage)
        pool.call("check", base, _extremes(base, space, options.space or "The space"))
        ledger = _open(plan, name, command, storage, stack)
        sidecar.watch(folder)
        print(
            f"Tuning {agent.name} on {base.run.env_id}: {ledger.budget} trials, {ledger.spent()} of them done, "
            f"{options.scheduler or f'{options.sampler} with pruner {options.pruner}'}, in {folder}",
            flush=True,
        )
        try:
            if ledger.spent() < ledger.budget:
                (folder / study_folder.SUMMARY).unlink(missing_ok=True)
                if options.scheduler:
                    pool.stop()
                    population.evolve(ledger, code)
                    pool = stack.enter_context(Pool(code, options.jobs, options.ray, base.run.any_gpu))
                else:
                    search.search(ledger, pool)
            summary = finals.conclude(ledger, pool)
        except KeyboardInterrupt:
            raise Interrupted(advice="The same command resumes the study.") from None
        write_study_page(ledger, summary)
    summary |= {"mlflow_run_id": sidecar.run_ids.get(folder), "seconds": round(time.perf_counter() - started, 3)}
    versioned.write_json(folder / study_folder.SUMMARY, summary)
    print(describe_study(summary, folder), flush=True)
    best = applied(base, summary["best"], summary["held_out"][0]["seed"])
    config = {name: vars(best.run).get(name, best.values.get(name)) for name in finals.best_config(best)}
    return Study(
        best_config={name: value for name, value in config.items() if name != "agent"} | {"preset": "none"},
        score=math.nan if summary["score"] is None else summary["score"],
        search_score=summary["search_score"],
        optuna=ledger.study,
        study_dir=folder,
    )


def _read(agent: AgentFile, given: dict[str, Any]) -> tuple[TuneOptions, Settings, Space, dict[str, Any]]:
    """The last is the command in a normal form: all that was given and that defines the study."""
    if clashes := sorted(agent.options.keys() & TUNE_OPTIONS.keys()):
        raise InputError(f"The Config in {agent.path} has fields that `tune` needs for itself: {', '.join(clashes)}.")
    given = {name: value for name, value in given.items() if value is not None or name in agent.options}
    ranges = given.pop("space") if callable(given.get("space")) or isinstance(given.get("space"), dict) else None
    if isinstance(given.get("metric"), str):
        given["metric"] = given["metric"].replace("_", "-")
    chosen = convert(given, all_options(agent) | TUNE_OPTIONS)
    own = {name: chosen.pop(name) for name in TUNE_OPTIONS if name in chosen}
    if "run_dir" in chosen:
        raise InputError("A study names its own run folders. Choose where with --study-dir.")
    if own.get("scheduler"):
        if own.keys() & {"sampler", "pruner"}:
            raise InputError("--scheduler pbt takes the place of --sampler and --pruner.")
        own = {"sampler": "random", "pruner": "none", "ray": "local"} | own
    if "sampler" in own:
        own["sampler"] = sampler_name(own["sampler"])
    options, base = TuneOptions(**own), resolve(agent, chosen)
    if base.values["seed"] < 0:
        raise InputError(f"--seed must be 0 or more, not {base.values['seed']}.")

    if callable(ranges):
        space = Space(agent, {}, ranges)
    elif ranges is not None:
        space = read_space(agent, ranges, "space")
    elif options.space:
        space = read_space(agent, read_toml(Path(options.space).expanduser()), options.space)
    else:
        space = default_space(agent, fixed=chosen)
    if both := sorted(space.dimensions.keys() & chosen.keys()):
        raise InputError(f"{both[0]} is both given as a flag and in the search space. Leave out one of them.")

    record = base.record()
    named = {*chosen, "agent", "env_id"} | (set(record) if chosen.get("config") else set())
    command = {name: record[name] for name in sorted(named) if name in record and name not in _OF_THE_MACHINE}
    command |= {name: getattr(options, name) or "none" for name in DEFINING} | {"agent": agent.name}
    command["space"] = "function" if space.function else space.record() if ranges or options.space else "default"
    return options, base, space, json.loads(json.dumps(command))


def _as_defined(
    folder: Path, definition: dict[str, Any], options: TuneOptions, base: Settings, space: Space
) -> tuple[str, Settings, Space]:
    """A study keeps the preset and the default space that it began with, whatever a later release has."""
    if definition["study"]["external_storage"] != (options.storage is not None):
        place = "a database: give its --storage" if options.storage is None else "its own study.db: leave out --storage"
        raise InputError(f"The study in {folder} keeps its trials in {place}.")
    path = folder / study_folder.DEFINITION
    kept = restore(base.agent, definition["options"], path)
    # The code to run is the caller's to name, never the folder's.
    run = replace(kept.run, **{name: getattr(base.run, name) for name in ("env_id", *_OF_THE_MACHINE)})
    values = kept.values | {name: base.values[name] for name in {"network"} & base.values.keys()}
    if definition["command"]["space"] == "default":
        ranges = {name: entry for name, entry in definition["space"].items() if name != "network"}
        space = read_space(base.agent, ranges, str(path))
    return definition["name"], Settings(base.agent, run, values), space


def _extremes(base: Settings, space: Space, source: str) -> dict[str, Settings]:
    return {
        f"{source}: {name} = {value}": applied(base, {name: value}, base.values["seed"])
        for name, dimension in space.dimensions.items()
        for value in dimension.extremes()
    }


def _open(plan: "Plan", name: str, command: dict[str, Any], storage: Any, stack: contextlib.ExitStack) -> "Ledger":
    """Claims the folder, and creates or loads the study."""
    import optuna

    from tandemrl.experiments.tuning import algorithms
    from tandemrl.experiments.tuning.trials import Ledger

    folder, options = plan.folder, plan.options
    if storage and name in optuna.get_all_study_names(storage):
        stored = optuna.load_study(study_name=name, storage=storage).user_attrs.get("command", command)
        if changes := study_folder.differences(stored, command):
            raise InputError(f"The storage has a study {name!r} with {changes}. Choose another --study-name.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create the study folder {folder}: {error.strerror}.") from None
    stack.enter_context(atomic.locked(folder))
    if not study_folder.existing_definition(folder, command):
        fixed = {key: value for key, value in plan.base.record().items() if key not in _OF_THE_MACHINE}
        settings = {key: command[key] for key in DEFINING} | {"external_storage": bool(storage)}
        contents = {"command": command, "study": settings, "options": fixed, "space": plan.space.record()}
        study_folder.write_definition(folder, name=name, **contents)
    storage = storage or algorithms.open_file(folder / study_folder.STORAGE)
    study = optuna.create_study(
        storage=storage,
        study_name=name,
        direction="maximize",
        pruner=algorithms.make_pruner(options),
        load_if_exists=True,
    )
    study.set_user_attr("command", command)
    owner, trials = study_folder.read_definition(folder)["id"], study.get_trials(deepcopy=False)
    study.sampler = algorithms.make_sampler(options, plan.space, plan.base.values["seed"], len(trials))
    ledger = Ledger(plan, study, owner, algorithms.trial_budget(options, plan.space))
    ledger.recover()
    return ledger


@contextlib.contextmanager
def _quiet_optuna() -> Iterator[None]:
    import optuna

    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(before)
