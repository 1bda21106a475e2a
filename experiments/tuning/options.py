"""The options of a study, beside those of its runs."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from tandemrl._errors import InputError, unknown
from tandemrl.experiments.config.options import options_in_class
from tandemrl.experiments.workers.pool import check_jobs

_MOST_SEEDS = 1000
_SAMPLERS = "tpe", "random", "grid", "gp", "cmaes", "nsga2"
_ALIASES = {"genetic": "nsga2", "nsgaii": "nsga2"}


@dataclass(frozen=True, kw_only=True)
class TuneOptions:
    trials: int = 20
    """Trials in all, with those that the study already has. With --scheduler pbt, the population's size."""
    space: str | None = None
    """A TOML file of ranges (default: the agent's own)."""
    metric: Literal["return", "reward-per-step", "auc"] = "return"
    """What to maximise. auc is the mean return over all of a run's evaluations."""
    sampler: str = "tpe"
    """tpe, random, grid, gp, cmaes, nsga2 or module:Class."""
    pruner: Literal["hyperband", "halving", "median", "none"] = "hyperband"
    """What stops weak trials early."""
    evaluations: int = 9
    """Evaluations in each run, evenly spaced. The pruner looks at all but the last."""
    seeds_per_trial: int = 1
    """Runs that a trial averages."""
    finalists: int = 3
    """The best trials, which are trained again to choose the winner."""
    finalist_seeds: int = 3
    """New seeds for each finalist."""
    test_seeds: int = 5
    """Seeds, new again, on which the winner is scored."""
    jobs: int | None = None
    """Worker processes (default: 1, or with --ray all that the cluster can hold)."""
    study_dir: str | None = None
    """The study's folder (default: one in studies/ that the same command finds again)."""
    study_name: str | None = None
    """Its name in Optuna's storage (default: from the env, the agent and the options)."""
    storage: str | None = None
    """A database for the trials, such as postgresql://user@host/name (default: study.db in the folder)."""
    ray: str | None = None
    """Run the trials on the Ray cluster at this address, or on a new one here with "local"."""
    scheduler: Literal["pbt"] | None = None
    """Population-based training on Ray Tune, in place of a sampler and a pruner."""

    def __post_init__(self) -> None:
        check_jobs(self.jobs)
        for name in ("trials", "evaluations", "seeds_per_trial", "finalists", "finalist_seeds", "test_seeds"):
            if (value := getattr(self, name)) < 1:
                raise InputError(f"{name} must be at least 1, not {value}.")
            if name != "trials" and value > _MOST_SEEDS:
                raise InputError(f"{name} must be at most {_MOST_SEEDS}, not {value}.")
        if self.scheduler and (min(self.trials, self.evaluations) < 2 or self.seeds_per_trial > 1):
            raise InputError("--scheduler pbt needs two or more --trials and --evaluations, and one seed a trial.")

    def objective(self, evaluations: list[dict[str, Any]]) -> float:
        """A run's score so far."""
        if self.metric == "auc":
            return sum(summary["mean"] for summary in evaluations) / len(evaluations)
        return evaluations[-1]["mean" if self.metric == "return" else "reward_per_step"]

    def shares(self) -> list[float]:
        """The share of a run's steps at each evaluation."""
        return [number / self.evaluations for number in range(1, self.evaluations + 1)]

    def seeds(self, study_seed: int, stage: str, trial: int = 0) -> list[int]:
        """No two stages of a study share a seed, and no two trials do."""
        first, count = {
            "finalists": (_MOST_SEEDS, self.finalist_seeds),
            "held-out": (2 * _MOST_SEEDS, self.test_seeds),
            "trials": (10 * _MOST_SEEDS + trial * self.seeds_per_trial, self.seeds_per_trial),
        }[stage]
        return [100_000 * study_seed + first + index for index in range(count)]


def sampler_name(text: str) -> str:
    if ":" in text:
        return text
    name = re.sub("[-_]", "", text.lower())
    if _ALIASES.get(name, name) not in _SAMPLERS:
        raise InputError(f"{unknown('sampler', text, _SAMPLERS)} Or name your own as module:Class.")
    return _ALIASES.get(name, name)


TUNE_OPTIONS = options_in_class(TuneOptions)
DEFINING = "metric", "sampler", "pruner", "evaluations", "seeds_per_trial", "scheduler"
"""Trials that differ in these do not belong in one study."""
