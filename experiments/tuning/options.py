"""The options of a study, beside those of its runs."""

import re
from dataclasses import dataclass, field
from typing import Literal

from tandemrl._errors import InputError, unknown
from tandemrl.experiments.config.options import options_in_class
from tandemrl.experiments.storage import study_folder
from tandemrl.experiments.workers.jobs import Summary
from tandemrl.experiments.workers.pool import check_jobs
from tandemrl.experiments.workers.training_tasks import check_vmap

_MOST_SEEDS = 1000
"""The length of the block of seeds that each stage of the finals has to itself."""
_SEEDS_PER_STUDY = 100_000
_SAMPLERS = "tpe", "random", "grid", "gp", "cmaes", "nsga2"
_ALIASES = {"genetic": "nsga2", "nsgaii": "nsga2"}


@dataclass(frozen=True, kw_only=True)
class TuneOptions:
    """The options of `tune` itself."""

    trials: int = 20
    """The study's trials in all, including those already done. With --scheduler pbt, the population's size."""
    space: str | None = None
    """A TOML file with the range or the choices of each option to tune (default: the agent's built-in space)."""
    metric: Literal["return", "reward-per-step", "auc"] = "return"
    """The score to maximise: a run's final return, its final reward per step, or (auc) its mean return over time."""
    sampler: str = "tpe"
    """How each trial's options are chosen: tpe, random, grid, gp, cmaes, nsga2, or an Optuna sampler's module:Class."""
    pruner: Literal["hyperband", "halving", "median", "none"] = "hyperband"
    """The rule that stops weak trials early."""
    evaluations: int = 9
    """How many times each run is evaluated, evenly spaced. A trial may be pruned after any evaluation but the last."""
    seeds_per_trial: int = 1
    """How many seeds each trial trains on. Its score is their mean."""
    finalists: int = 3
    """How many of the best trials are trained again, on new seeds, to choose the winner."""
    finalist_seeds: int = 3
    """How many new seeds each of the --finalists is trained on."""
    test_seeds: int = 5
    """How many held-out seeds the winner is trained on, for the score that the study reports."""
    jobs: int | None = None
    """How many worker processes train at once (default: 1, or with --ray as many as fit on the cluster)."""
    vmap: int | None = None
    """Train up to this many runs as one compiled program, in each worker. It implies --jit."""
    study_dir: str | None = None
    """The study's folder (default: one in studies/ that the same command finds again)."""
    study_name: str | None = None
    """The study's name in Optuna's storage (default: made from the env, the agent and the options)."""
    storage: str | None = field(default=None, repr=False)  # It may hold a password.
    """A database for the trials, such as postgresql://user@host/name (default: study.db in the study's folder)."""
    ray: str | None = None
    """Train on the Ray cluster at this address. "local" starts a cluster on this machine."""
    scheduler: Literal["pbt"] | None = None
    """Use population-based training in place of a sampler and a pruner. Each evaluation ends a generation."""

    def __post_init__(self) -> None:
        check_jobs(self.jobs)
        check_vmap(self.vmap)
        if self.vmap is not None and self.vmap < self.seeds_per_trial:
            raise InputError(f"--vmap {self.vmap} has no room for the {self.seeds_per_trial} seeds of a trial.")
        for name in ("trials", "evaluations", "seeds_per_trial", "finalists", "finalist_seeds", "test_seeds"):
            value = getattr(self, name)
            if value < 1:
                raise InputError(f"{name} must be at least 1, not {value}.")
            if name != "trials" and value > _MOST_SEEDS:
                raise InputError(f"{name} must be at most {_MOST_SEEDS}, not {value}.")
        if self.scheduler and (min(self.trials, self.evaluations) < 2 or self.seeds_per_trial > 1):
            raise InputError("--scheduler pbt needs two or more --trials and --evaluations, and one seed a trial.")

    @property
    def batch(self) -> int:
        """The most trials that one worker trains at once."""
        return max((self.vmap or 1) // self.seeds_per_trial, 1)

    def objective(self, evaluations: list[Summary]) -> float:
        """A run's score by `metric`, from its evaluations so far."""
        if self.metric == "auc":
            return sum(summary["mean"] for summary in evaluations) / len(evaluations)
        return evaluations[-1]["mean" if self.metric == "return" else "reward_per_step"]

    def fractions(self) -> list[float]:
        """The fraction of a run's steps at each evaluation."""
        return [number / self.evaluations for number in range(1, self.evaluations + 1)]

    def seeds(self, study_seed: int, stage: str, trial: int = 0) -> list[int]:
        """The seeds of a trial's runs in one stage. No two stages share a seed, nor two trials of the search."""
        first, count = {
            study_folder.FINALISTS: (_MOST_SEEDS, self.finalist_seeds),
            study_folder.HELD_OUT: (2 * _MOST_SEEDS, self.test_seeds),
            study_folder.TRIALS: (10 * _MOST_SEEDS + trial * self.seeds_per_trial, self.seeds_per_trial),
        }[stage]
        return [_SEEDS_PER_STUDY * study_seed + first + index for index in range(count)]


def sampler_name(text: str) -> str:
    """The standard spelling of a value of `--sampler`."""
    if ":" in text:
        return text
    name = re.sub("[-_]", "", text.lower())
    name = _ALIASES.get(name, name)
    if name not in _SAMPLERS:
        raise InputError(f"{unknown('sampler', text, _SAMPLERS)} Or name your own as module:Class.")
    return name


TUNE_OPTIONS = options_in_class(TuneOptions)
DEFINING_OPTIONS = "metric", "sampler", "pruner", "evaluations", "seeds_per_trial", "scheduler"
"""Trials that differ in these do not belong in one study."""
