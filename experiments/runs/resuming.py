"""Deciding how a saved run goes on."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path

from tandemrl._errors import InputError
from tandemrl.experiments.config.resume_options import ResumeOptions
from tandemrl.experiments.config.settings import Settings
from tandemrl.experiments.runs.output import quietly, say
from tandemrl.experiments.storage import atomic, run_folder, study_folder, versioned
from tandemrl.experiments.storage.checkpoints import read_checkpoint


@contextlib.contextmanager
def reopened(folder: Path, options: ResumeOptions, lock: bool = True) -> Iterator[Settings | None]:
    """Locks the run's folder, and gives the settings to go on with, or None if the run has nothing left to do."""
    if (folder / study_folder.DEFINITION).is_file():
        raise InputError(f"{folder} is a study. Its own `tandemrl tune` command resumes it.")
    saved = run_folder.read_settings(folder, options.trust_code)
    if (folder / run_folder.METRICS).is_symlink():
        raise InputError(f"{folder / run_folder.METRICS} is a link, and resuming would write to the file behind it.")
    with atomic.locked(folder) if lock else contextlib.nullcontext():
        result = versioned.read_json(folder / run_folder.RESULT)
        planned = saved.total_steps
        if result and result["steps"] >= planned and options.total_timesteps in (None, planned):
            with quietly(options.quiet):
                say(f"{folder} has finished its {result['steps']:,} steps. A larger --total-timesteps extends it.")
            yield None
            return
        if (result or (folder / run_folder.CHECKPOINT).exists()) and "state" not in read_checkpoint(folder):
            raise InputError(f"{folder} belongs to a study, which saves only the policy. Train from its config.toml.")
        if result and planned < (options.total_timesteps or 0) <= result["steps"]:
            raise InputError(f"The run's last rollout ended at step {result['steps']:,}. Extend it to more than that.")
        agent = saved.agent
        if agent.origin and agent.differs_from(Path(agent.origin)):
            warnings.warn(
                f"This resumes with the run's own copy, {agent.path}, which differs from {agent.origin}.", stacklevel=4
            )
        yield options.applied_to(saved)
