"""`tune`: reads a study's options and starts its workers, and only then imports Optuna to run it."""

import json
import math
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tandemrl._errors import InputError
from tandemrl.experiments.config.agent_files import AgentFile, find_agent
from tandemrl.experiments.config.settings import Settings, all_options, convert, resolve, restore
from tandemrl.experiments.config.toml_files import read_toml
from tandemrl.experiments.runs.output import quietly, say
from tandemrl.experiments.storage import study_folder, versioned
from tandemrl.experiments.tracking.sidecar import Sidecar
from tandemrl.experiments.tracking.store import tracking_uri
from tandemrl.experiments.tuning.options import DEFINING_OPTIONS, TUNE_OPTIONS, TuneOptions, sampler_name
from tandemrl.experiments.tuning.settings import FREE_OPTIONS, StudySettings
from tandemrl.experiments.tuning.space import Space, default_space, read_space
from tandemrl.experiments.workers.pool import open_pool
from tandemrl.experiments.workers.user_code import UserCode

if TYPE_CHECKING:
    import optuna

_SERVER_PATIENCE = 30.0
"""The seconds that a tracking server gets, at the end, to take what is left of the study."""


@dataclass(frozen=True, kw_only=True)
class Study:
    """A finished study, as `tune` returns it."""

    best_config: dict[str, Any]
    """The winner's options, as keywords for `train`."""
    score: float
    """The winner's mean score on the held-out seeds, or NaN if one of them failed."""
    search_score: float
    """The winner's score in the search. It is biased upwards, since the winner was chosen partly for its luck."""
    optuna: "optuna.Study"
    """Optuna's study, with every trial."""
    study_dir: Path
    """The study's folder."""


def tune(agent: str | os.PathLike[str], env_id: str | None = None, **options: Any) -> Study:
    """Searches for an agent's best options, and scores them on unseen seeds. The same call resumes the study.

    Args:
        agent: A built-in agent's name, such as "dqn", or the path of an agent file.
        env_id: The environment. A preset or a config file may name it instead.
        **options: The flags of `tandemrl tune AGENT --help`, with underscores for hyphens. `space` may also be a dict
            like a space file's contents, or a function that takes the Optuna trial and returns a dict of options.

    Raises:
        ValueError: An option or the search space is wrong.
        RunError: No trial ran to its end, or the workers cannot start.
    """
    return run_study(find_agent(agent), {"env_id": env_id, **options})


def run_study(agent: AgentFile, given: dict[str, Any]) -> Study:
    """`tune`, for an agent that has been found and the flags or keywords that were given."""
    started = time.perf_counter()
    settings = _read(agent, given)
    definition = study_folder.existing_definition(settings.folder, settings.command)
    if definition:
        settings = _as_defined(settings, definition)
    with quietly(settings.base.run.quiet):
        return _run(settings, started)


def _run(settings: StudySettings, started: float) -> Study:
    """Starts the sidecar and the workers, and runs what is left of the study."""
    options = settings.options
    base = settings.base
    dimensions = settings.space.dimensions
    networks = dimensions["network"].extremes() if "network" in dimensions else []
    code = UserCode.of(base, networks, shares_disk=options.ray is None)
    if base.run.track:  # The sidecar makes MLflow's tables as soon as it starts.
        from tandemrl.experiments.tuning import databases  # noqa: PLC0415

        storage = options.storage or databases.file_url(settings.folder / study_folder.STORAGE)
        databases.check_tracking(tracking_uri(), storage)
    with (
        Sidecar(track=base.run.track, draw=False, patience=_SERVER_PATIENCE) as sidecar,
        open_pool(code, options.jobs, options.ray, base.run.any_gpu) as pool,
    ):
        # These import Optuna, while the workers import torch and JAX.
        from tandemrl.experiments.tuning import console, finals, stages  # noqa: PLC0415

        optuna_study, summary = stages.run_stages(settings, pool, sidecar)
    summary["mlflow_run_id"] = sidecar.run_ids.get(settings.folder)
    summary["seconds"] = round(time.perf_counter() - started, 3)
    versioned.write_json(settings.folder / study_folder.SUMMARY, summary)
    say(console.describe_study(summary, settings.folder))
    return Study(
        best_config=finals.train_keywords(finals.best_run(settings, summary)),
        score=math.nan if summary["score"] is None else summary["score"],
        search_score=summary["search_score"],
        optuna=optuna_study,
        study_dir=settings.folder,
    )


def _read(agent: AgentFile, given: dict[str, Any]) -> StudySettings:
    """The settings of a new study with these flags or keywords."""
    if clashes := sorted(agent.options.keys() & TUNE_OPTIONS.keys()):
        raise InputError(f"The Config in {agent.path} has fields that `tune` needs for itself: {', '.join(clashes)}.")
    given = {name: value for name, value in given.items() if value is not None or name in agent.options}
    is_in_python = callable(given.get("space")) or isinstance(given.get("space"), Mapping)
    python_space = given.pop("space") if is_in_python else None
    if isinstance(given.get("metric"), str):
        given["metric"] = given["metric"].replace("_", "-")
    converted = convert(given, all_options(agent) | TUNE_OPTIONS)
    fixed = {name: value for name, value in converted.items() if name not in TUNE_OPTIONS}
    options = _tune_options({name: value for name, value in converted.items() if name in TUNE_OPTIONS})
    base = resolve(agent, fixed)
    if base.run.run_dir:
        raise InputError("A study names its own run folders. Choose where with --study-dir.")
    if options.vmap:
        base = base.compiled()
    elif base.run.whole_rounds is None:  # Trials can share the parts of a round, and seldom the whole.
        base = replace(base, run=replace(base.run, whole_rounds=False))
    if base.seed < 0:
        raise InputError(f"--seed must be 0 or more, not {base.seed}.")

    given_space = _given_space(agent, python_space, options.space)
    space = given_space or default_space(agent, base.chosen, only_floats=options.vmap is not None)
    both = sorted(space.dimensions.keys() & fixed.keys())
    if both:
        raise InputError(f"{both[0]} is both given as a flag and in the search space. Leave out one of them.")
    for name in base.run.randomize:
        if f"env_kwargs.{name}" in space.dimensions:
            raise InputError(f"{name} is both in --randomize and in the search space. Leave out one of them.")
    if "action_repeat" in space.dimensions and options.metric == "reward-per-step":
        raise InputError("With --metric reward-per-step, more repeats would win by their longer steps. Use return.")

    command = _command(base, fixed, options, given_space)
    name = options.study_name or study_folder.default_name(base.run.env_id, agent.name, command)
    folder = Path(options.study_dir).expanduser() if options.study_dir else Path("studies", name)
    if not (options.study_dir or options.study_name):
        folder = study_folder.default_folder(name, command)
    return StudySettings(name=name, folder=folder.absolute(), options=options, base=base, space=space, command=command)


def _tune_options(given: dict[str, Any]) -> TuneOptions:
    if given.get("scheduler"):
        if given.keys() & {"sampler", "pruner"}:
            raise InputError("--scheduler pbt takes the place of --sampler and --pruner.")
        given = given | {"sampler": "random", "pruner": "none"}
    if "sampler" in given:
        given = given | {"sampler": sampler_name(given["sampler"])}
    return TuneOptions(**given)


def _given_space(agent: AgentFile, python_space: object, file: str | None) -> Space | None:
    """The space that the caller gave, as a function, a dict or a file, or None for the default one."""
    if callable(python_space):
        return Space(agent, {}, python_space)
    if isinstance(python_space, Mapping):
        return read_space(agent, python_space, "space")
    return read_space(agent, read_toml(Path(file).expanduser()), file) if file else None


def _command(base: Settings, fixed: dict[str, Any], options: TuneOptions, space: Space | None) -> dict[str, object]:
    """All that was given and that defines the study, in a form that is the same however it was typed."""
    record = base.record()
    named = {*fixed, "agent", "env_id"}
    if fixed.get("config"):
        # A study keeps the first three as it began with them, and the last follows from --init-from.
        unlisted = {"whole_rounds", "legacy_spaces", "shapes_only", *["random_warmup"] * bool(base.run.init_from)}
        named |= record.keys() - unlisted
    named -= FREE_OPTIONS
    command = {name: record[name] for name in sorted(named) if name in record}
    command |= {name: getattr(options, name) or "none" for name in DEFINING_OPTIONS}
    command["agent"] = base.agent.name
    if space is None:
        command["space"] = "default"
    else:
        command["space"] = "function" if space.function else space.record()
    return json.loads(json.dumps(command))


def _as_defined(settings: StudySettings, definition: dict[str, Any]) -> StudySettings:
    """The settings of a resumed study. It keeps its first preset and default space, whatever a later release has."""
    storage = settings.options.storage
    if definition["study"]["external_storage"] != (storage is not None):
        place = "a database: give its --storage" if storage is None else "its own study.db: leave out --storage"
        raise InputError(f"The study in {settings.folder} keeps its trials in {place}.")
    path = settings.folder / study_folder.DEFINITION
    given = settings.base
    stored = restore(given.agent, definition["options"], path)
    # The env and the network may name code to run. That is the caller's to name, never the folder's.
    callers = "env_id", "eval_env_id", "init_from", "opponent", *FREE_OPTIONS
    run = replace(stored.run, **{name: getattr(given.run, name) for name in callers})
    values = dict(stored.values)
    if "network" in given.values:
        values["network"] = given.values["network"]
    space = settings.space
    if definition["command"]["space"] == "default":
        table = {name: entry for name, entry in definition["space"].items() if name != "network"}
        space = read_space(given.agent, table, str(path))
    base = Settings(given.agent, run, values)
    return replace(
        settings, name=definition["name"], base=base.compiled() if settings.options.vmap else base, space=space
    )
