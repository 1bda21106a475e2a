"""Takes a study through its stages: checks, the search or the population, the finals, and the report."""

import signal
from functools import partial

import optuna
from optuna.storages import BaseStorage

from tandemrl._errors import InputError, counted
from tandemrl.experiments.config.settings import Settings
from tandemrl.experiments.runs.interrupts import Interrupted
from tandemrl.experiments.runs.output import say
from tandemrl.experiments.storage import atomic, run_folder, study_folder
from tandemrl.experiments.tracking.sidecar import Sidecar
from tandemrl.experiments.tuning import algorithms, finals, optuna_storage, population, search, study_page
from tandemrl.experiments.tuning.console import StudySummary
from tandemrl.experiments.tuning.options import DEFINING_OPTIONS
from tandemrl.experiments.tuning.optuna_logging import quiet_optuna
from tandemrl.experiments.tuning.settings import FREE_OPTIONS, StudySettings
from tandemrl.experiments.tuning.space import with_values
from tandemrl.experiments.tuning.trials import COUNTED, Trials, curve_of
from tandemrl.experiments.workers.pool import Pool


def run_stages(settings: StudySettings, pool: Pool, sidecar: Sidecar) -> tuple[optuna.Study, StudySummary]:
    """Runs the study, or what is left of it. Bad options are refused before anything is written."""
    with quiet_optuna(), optuna_storage.failures_explained(settings.options.storage):
        storage = _check(settings, pool)
        _make_folder(settings)
        with atomic.locked(settings.folder):
            if settings.options.scheduler:
                population.check_size(settings)
            trials = _open_trials(settings, storage)
            sidecar.watch(settings.folder)
            say(_headline(trials))
            summary = _train(trials, pool)
            study_page.write_study_page(trials, summary)
    return trials.study, summary


def _check(settings: StudySettings, pool: Pool) -> BaseStorage | None:
    """Tries the sampler, the space and the runs' options. Returns the storage that `--storage` names, if any."""
    options = settings.options
    algorithms.make_sampler(options, settings.space, study_seed=0, first_trial=0)
    if options.scheduler:
        population.check_space(settings.space)
    storage = optuna_storage.open_storage(options.storage) if options.storage else None
    members = options.vmap and min(options.vmap, settings.most_runs_at_once())
    pool.check(settings.base, _extremes(settings), members, watched=options.evaluations > 1)
    if storage and settings.name in optuna.get_all_study_names(storage):
        stored = optuna.load_study(study_name=settings.name, storage=storage).user_attrs
        changes = study_folder.differences(stored.get("command", settings.command), settings.command)
        if changes:
            raise InputError(
                f"The storage has another study named {settings.name!r}. {changes} Choose another --study-name."
            )
    return storage


def _extremes(settings: StudySettings) -> dict[str, Settings]:
    """A run's settings for every choice and for both ends of every range, each under the words that name it."""
    source = settings.options.space or "The space"
    return {
        f"{source}: {name} = {value}": with_values(settings.base, {name: value}, settings.base.seed)
        for name, dimension in settings.space.dimensions.items()
        for value in dimension.extremes()
    }


def _make_folder(settings: StudySettings) -> None:
    try:
        settings.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create the study folder {settings.folder}: {error.strerror}.") from None


def _open_trials(settings: StudySettings, external_storage: BaseStorage | None) -> Trials:
    """Creates or loads the study. The caller has locked its folder."""
    folder = settings.folder
    options = settings.options
    if not study_folder.existing_definition(folder, settings.command):
        defining = {name: settings.command[name] for name in DEFINING_OPTIONS}
        study_folder.write_definition(
            folder,
            name=settings.name,
            command=settings.command,
            study=defining | {"external_storage": external_storage is not None},
            options={name: value for name, value in settings.base.record().items() if name not in FREE_OPTIONS},
            space=settings.space.record(),
        )
    storage = external_storage or optuna_storage.open_file(folder / study_folder.STORAGE)
    study = optuna.create_study(
        storage=storage,
        study_name=settings.name,
        direction="maximize",
        pruner=algorithms.make_pruner(options),
        load_if_exists=True,
    )
    study.set_user_attr("command", settings.command)
    sampler_from = partial(algorithms.make_sampler, options, settings.space, settings.base.seed)
    owner = study_folder.read_definition(folder)["id"]
    trials = Trials(settings, study, storage, owner, algorithms.trial_budget(options, settings.space), sampler_from)
    _refuse_other_code(trials)
    trials.recover()
    return trials


def _refuse_other_code(trials: Trials) -> None:
    """Raises if the agent's file is no longer the one with which the study's trials have earned their scores."""
    agent, folder = trials.settings.base.agent, trials.settings.folder
    for trial in filter(curve_of, trials.in_state(*COUNTED)):
        for copy in study_folder.trial_folder(folder, study_folder.TRIALS, trial.number).glob(f"*/{run_folder.AGENT}"):
            if agent.differs_from(copy):
                raise InputError(
                    f"{agent.path} has changed since the study in {folder} began, so new trials would not compare "
                    f"with the others. Choose another --study-dir, or put back the code that is in {copy}."
                )
            return


def _headline(trials: Trials) -> str:
    settings = trials.settings
    options = settings.options
    if options.scheduler:
        done = population.generations_done(settings)
        plan = f"{trials.budget} members, {done} of {options.evaluations} generations done, {options.scheduler}"
    else:
        method = f"{options.sampler} with pruner {options.pruner}"
        plan = f"{trials.spent()} of {counted(trials.budget, 'trial')} done, {method}"
    return f"Tuning {settings.base.agent.name} on {settings.base.run.env_id}: {plan}, in {settings.folder}"


def _train(trials: Trials, pool: Pool) -> StudySummary:
    """Runs the trials that are still to do, and then the finals."""
    settings = trials.settings
    try:
        if trials.spent() < trials.budget:
            (settings.folder / study_folder.SUMMARY).unlink(missing_ok=True)
            if settings.options.scheduler:
                population.evolve(trials, pool)
            else:
                search.search(trials, pool)
        return finals.run_finals(trials, pool)
    except KeyboardInterrupt as interrupt:
        number = interrupt.signal_number if isinstance(interrupt, Interrupted) else signal.SIGINT
        raise Interrupted(number, "The same command resumes the study.") from None
