"""Population-based training (Jaderberg et al., 2017), in synchronous generations.

In a generation, every member trains up to its next evaluation. Before the next one:

1. Exploit, by truncation selection: each member of the worst quarter, and each that has failed, takes the whole state
   and the options of a random member of the best quarter.
2. Explore: each range of floats among those options is drawn again, or else is multiplied by 0.8 or 1.2.

These choices follow from the study's seed and the members' stored schedules alone. So they depend neither on the number
of workers, nor on which member finishes first, nor on whether the study was stopped.
"""

import math
import random
from dataclasses import dataclass

import optuna
from optuna.trial import TrialState

from tandemrl._errors import InputError, LateInputError, RunError
from tandemrl.experiments.storage import study_folder
from tandemrl.experiments.tuning.console import describe_options, print_progress, print_trial
from tandemrl.experiments.tuning.population_folder import Generation, PopulationFolder, Schedule
from tandemrl.experiments.tuning.settings import StudySettings
from tandemrl.experiments.tuning.space import Range, Space, Values, with_values
from tandemrl.experiments.tuning.trials import Trials
from tandemrl.experiments.workers.jobs import Evaluation, Job, JobResult
from tandemrl.experiments.workers.pool import Pool
from tandemrl.experiments.workers.training_tasks import Training, in_populations

_TRUNCATION = 0.25
_RESAMPLE_PROBABILITY = 0.25
_PERTURBATIONS = 0.8, 1.2


def check_space(space: Space) -> None:
    """Refuses a space in which nothing can mutate."""
    if not _mutable(space):
        raise InputError("--scheduler pbt mutates ranges of floats, such as a learning rate's, and the space has none.")


def check_size(settings: StudySettings) -> None:
    """Refuses a `--trials` that would drop members, or add some that could not compete with the others."""
    folder = PopulationFolder(settings.folder)
    size = folder.size()
    selection_began = any(len(folder.schedule(member)) > 1 for member in range(size))
    if settings.options.trials < size or (settings.options.trials > size and selection_began):
        raise InputError(
            f"The population in {settings.folder} has {size} members, and cannot change its size. "
            f"Give --trials {size}, or choose another --study-dir for a population of {settings.options.trials}."
        )


def generations_done(settings: StudySettings) -> int:
    """How many generations the whole population has behind it."""
    folder = PopulationFolder(settings.folder)
    return min(len(folder.schedule(member)) for member in range(settings.options.trials))


def evolve(trials: Trials, pool: Pool) -> None:
    """Trains the population to its end, from wherever it stands, and then records each member as a trial."""
    _claim(trials)
    settings = trials.settings
    folder = PopulationFolder(settings.folder)
    members = range(trials.budget)
    first_values = _first_values(settings, len(members))
    while True:
        schedules = {member: folder.schedule(member) for member in members}
        unfinished = {member: past for member, past in schedules.items() if len(past) < settings.options.evaluations}
        if not unfinished:
            break
        tasks = _next_generation(settings, folder, unfinished, first_values)
        pool.run(
            in_populations((task for task in tasks if not folder.is_staged(task.member)), settings.options.vmap, pool)
        )
        folder.commit()
    recorded = {trial.user_attrs.get("member") for trial in trials.in_state("COMPLETE", "FAIL")}
    for member in members:
        if member not in recorded:
            _record_as_trial(trials, folder, member)


def exploit(scores: dict[int, float], rng: random.Random) -> dict[int, int]:
    """Truncation selection. Gives each member that is to be replaced the member that it copies.

    Args:
        scores: Each member's objective, or minus infinity if it has failed.
    """
    ranked = sorted(scores, key=lambda member: scores[member])
    quarter = min(math.ceil(_TRUNCATION * len(ranked)), len(ranked) // 2)
    failed = sum(score == -math.inf for score in scores.values())
    worst = ranked[: max(quarter, failed)]
    best = ranked[max(len(ranked) - quarter, failed) :]
    return {member: rng.choice(best) for member in worst} if best else {}


def explore(values: Values, space: Space, rng: random.Random) -> Values:
    """`values` with each range of floats drawn again or perturbed, within its ends."""
    mutated = dict(values)
    for name, span in _mutable(space).items():
        if rng.random() >= _RESAMPLE_PROBABILITY:
            value = values[name] * rng.choice(_PERTURBATIONS)
        elif span.log:
            value = math.exp(rng.uniform(math.log(span.low), math.log(span.high)))
        else:
            value = rng.uniform(span.low, span.high)
        mutated[name] = span.clamp(value)
    return mutated


def _claim(trials: Trials) -> None:
    """Refuses to train a second population under one name in a storage. Its members would repeat the first one's."""
    if trials.study.user_attrs.get("population", trials.owner) != trials.owner:
        raise LateInputError(
            f"The population {trials.study.study_name!r} in this storage is trained in another folder. "
            "Give that --study-dir, with --jobs or --ray for more workers, or choose another --study-name."
        )
    trials.study.set_user_attr("population", trials.owner)


def _mutable(space: Space) -> dict[str, Range]:
    """The ranges of floats. Other options may set shapes or counts in a checkpoint, so they stay with the weights."""
    return {
        name: dimension
        for name, dimension in space.dimensions.items()
        if isinstance(dimension, Range) and isinstance(dimension.low, float) and not dimension.step
    }


def _first_values(settings: StudySettings, size: int) -> list[Values]:
    """Each member's options in the first generation, drawn at random."""
    draws = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=settings.base.seed % 2**32))
    return [settings.space.suggest(draws.ask()) for _ in range(size)]


def _objective(settings: StudySettings, schedule: Schedule) -> float:
    if "error" in schedule[-1]:
        return -math.inf
    return settings.options.objective([generation["eval"] for generation in schedule])


def _next_generation(
    settings: StudySettings, folder: PopulationFolder, schedules: dict[int, Schedule], first_values: list[Values]
) -> list["_MemberTask"]:
    """The tasks of the members that are furthest behind. Selection waits until all are level.

    Members are out of step if `--trials` was raised before any selection, or if a stored study has them so.
    """
    completed = min(map(len, schedules.values()))
    members = [member for member, schedule in schedules.items() if len(schedule) == completed]
    rng = random.Random(f"{settings.base.seed} {completed}")
    parents: dict[int, int] = {}
    if completed and len(members) == len(schedules):
        parents = exploit({member: _objective(settings, schedules[member]) for member in members}, rng)
    tasks = []
    for member in members:
        parent = parents.get(member, member)
        schedule = schedules[parent]
        values = schedule[-1]["values"] if schedule else first_values[member]
        if parent != member:
            values = explore(values, settings.space, rng)
        seed = schedule[-1]["seed"] if schedule else settings.seeds(study_folder.TRIALS, member)[0]
        tasks.append(_MemberTask(settings, folder, member, parent, schedule, values, seed))
    return tasks


@dataclass
class _MemberTask(Training[Evaluation]):
    """The training of one member for one generation."""

    settings: StudySettings
    folder: PopulationFolder
    member: int
    parent: int
    """The member whose state it starts from: itself, unless it is being replaced."""
    schedule: Schedule
    """The parent's generations so far."""
    values: Values
    seed: int

    def __post_init__(self) -> None:
        self.fractions = [self.settings.options.fractions()[len(self.schedule)]]

    def jobs(self) -> list[Job]:
        if self.schedule and "error" in self.schedule[-1]:  # There was no member fit to replace it.
            raise RunError(self.schedule[-1]["error"])
        job = Job(
            settings=with_values(self.settings.base, self.values, self.seed),
            folder=self.folder.draft(self.member, self.parent),
            resumable=True,
            resumes=bool(self.schedule),
        )
        return [job]

    def value(self, results: list[JobResult]) -> Evaluation:
        return results[0].evaluations[-1]

    def succeed(self, value: Evaluation) -> None:
        self._stage(Generation(values=self.values, seed=self.seed, step=value.step, eval=value.summary))

    def fail(self, error: Exception) -> None:
        self.folder.draft(self.member, self.parent)  # It keeps the files of its last good generation.
        self._stage(Generation(values=self.values, seed=self.seed, error=str(error)))

    def _stage(self, generation: Generation) -> None:
        schedule = [*self.schedule, generation]
        self.folder.stage(self.member, schedule)
        if "error" in generation:
            ending = f"failed: {generation['error']}"
        else:
            ending = f"{_objective(self.settings, schedule):.4g}"
        line = f"Generation {len(schedule)}, member {self.member}: {ending}  {describe_options(self.values)}"
        print_progress(line, self.settings, failed="error" in generation)


def _record_as_trial(trials: Trials, folder: PopulationFolder, member: int) -> None:
    """Enters a finished member in the study, with its last options, its whole curve and a copy of its run folder."""
    settings = trials.settings
    schedule = folder.schedule(member)
    last = schedule[-1]
    if not trials.in_state("WAITING"):  # If one is, a killed command had got as far as queueing this member.
        params = settings.space.params_of(last["values"])
        trials.study.enqueue_trial(params, user_attrs={"member": member, "seeds": [last["seed"]]})
    trial = trials.start()
    assert trial is not None
    trial.set_user_attr("member", member)
    for count, generation in enumerate(schedule, 1):
        if "error" not in generation:
            trials.report(trial, generation["step"], _objective(settings, schedule[:count]))
    folder.copy(member, study_folder.run_of(settings.folder, study_folder.TRIALS, trial.number, last["seed"]))
    state = TrialState.FAIL if "error" in last else TrialState.COMPLETE
    print_trial(trials.end(trial.number, state, last.get("error", "")), settings)
