"""Everything that defines a study, and the jobs that follow from it."""

from dataclasses import dataclass
from pathlib import Path

from tandemrl.experiments.config.settings import Settings
from tandemrl.experiments.storage import study_folder
from tandemrl.experiments.tuning.options import TuneOptions
from tandemrl.experiments.tuning.space import Space, Values, with_values
from tandemrl.experiments.workers.jobs import Job

FREE_OPTIONS = {"track", "device", "cuda", "threads", "checkpoint_every", "eval_every", "quiet"}
"""These say where runs train and how they are watched. They are no part of a study, and may change when it resumes."""


@dataclass(frozen=True, kw_only=True)
class StudySettings:
    """Every option of one study."""

    name: str
    """Its name in Optuna's storage."""
    folder: Path
    options: TuneOptions
    base: Settings
    """The settings of a run before a trial changes any. Its seed is the study's."""
    space: Space
    command: dict[str, object]
    """The options that were given and that define the study, as study.toml holds them. Resuming needs the same."""

    def seeds(self, stage: str, trial: int = 0) -> list[int]:
        """The seeds of a trial's runs in this stage, which is one of the three that `study_folder` names."""
        return self.options.seeds(self.base.seed, stage, trial)

    def most_runs_at_once(self) -> int:
        """The runs of the study's largest stage."""
        options = self.options
        finals = options.finalists * options.finalist_seeds
        return max(options.trials * options.seeds_per_trial, finals, options.test_seeds)

    def jobs(self, stage: str, trial: int, values: Values, seeds: list[int]) -> list[Job]:
        """A job for each seed, with the trial's `values`, in the stage's folder."""
        return [
            Job(
                settings=with_values(self.base, values, seed),
                folder=study_folder.run_of(self.folder, stage, trial, seed),
                gif_and_model=stage == study_folder.HELD_OUT,
            )
            for seed in seeds
        ]
