"""Continues a run from its checkpoint."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tandemrl._errors import InputError
from tandemrl.experiments.storage import run_folder
from tandemrl.experiments.runs import torchrun
from tandemrl.experiments.runs.loading import open_run, saved_settings
from tandemrl.experiments.config.options import options_in_class
from tandemrl.experiments.runs.run import evaluation_seed
from tandemrl.experiments.config.settings import Settings, convert
from tandemrl.experiments.runs.training import Result, run, run_command
from tandemrl.experiments.storage import study_folder


@dataclass(frozen=True, kw_only=True)
class ResumeOptions:
    total_timesteps: int | None = None
    """A later end for the run, finished or not. Its schedules keep their horizon."""
    schedule_timesteps: int | None = None
    """A new horizon for the schedules."""
    checkpoint_every: int | None = None
    """Transitions between checkpoints (default: as before)."""
    device: str | None = None
    """cpu, cuda or cuda:N (default: as before)."""
    trust_code: bool = False
    """Run the agent file, network or env that the run names."""


RESUME_OPTIONS = options_in_class(ResumeOptions)


def resume(run_dir: str | os.PathLike[str], **options: Any) -> Result:
    """Continues a run from its checkpoint, or from the start if it has none. On a CPU it ends as if never stopped.

    The keywords are the flags of `tandemrl resume --help`. A finished run is returned as it is, unless
    `total_timesteps` extends it.
    """
    folder, chosen = Path(run_dir).expanduser().absolute(), ResumeOptions(**convert(options, RESUME_OPTIONS))
    with _reopened(folder, chosen) as settings:
        return run(settings, resumed=folder) if settings else _finished(folder, chosen)


def from_flags(run_dir: str, **flags: Any) -> None:
    folder, chosen = Path(run_dir).expanduser().absolute(), ResumeOptions(**convert(flags, RESUME_OPTIONS))
    with _reopened(folder, chosen, lock=torchrun.world()[0] == 0) as settings:
        if settings:
            run_command(settings, folder)


@contextlib.contextmanager
def _reopened(folder: Path, chosen: ResumeOptions, lock: bool = True) -> Iterator[Settings | None]:
    """Gives the settings to go on with, or None if there is nothing left to do."""
    if (folder / study_folder.DEFINITION).is_file():
        raise InputError(f"{folder} is a study. Its own `tandemrl tune` command resumes it.")
    saved = saved_settings(folder, chosen.trust_code)
    if (folder / run_folder.METRICS).is_symlink():
        raise InputError(f"{folder / run_folder.METRICS} is a link, and resuming would write to the file behind it.")
    with run_folder.locked(folder) if lock else contextlib.nullcontext():
        result = run_folder.read_json(folder / run_folder.RESULT)
        before = saved.values["total_timesteps"]
        if result and result["steps"] >= before and chosen.total_timesteps in (None, before):
            print(f"{folder} has finished its {result['steps']:,} steps. A larger --total-timesteps extends it.")
            yield None
            return
        if (result or (folder / run_folder.CHECKPOINT).exists()) and "state" not in run_folder.read_checkpoint(folder):
            raise InputError(f"{folder} belongs to a study, which saves only the policy. Train from its config.toml.")
        if result and before < (chosen.total_timesteps or 0) <= result["steps"]:
            raise InputError(f"The run's last rollout ended at step {result['steps']:,}. Extend it to more than that.")
        yield _changed(saved, chosen)


def _changed(settings: Settings, chosen: ResumeOptions) -> Settings:
    values, before = dict(settings.values), settings.values["total_timesteps"]
    total = values["total_timesteps"] = before if chosen.total_timesteps is None else chosen.total_timesteps
    if total < before:
        raise InputError(f"--total-timesteps can only extend the run, which has {before:,}.")
    if "schedule_timesteps" not in values:
        if chosen.schedule_timesteps is not None:
            raise InputError("This agent's Config has no schedule_timesteps.")
        if total > before:
            warnings.warn("This agent's Config has no schedule_timesteps, so any schedules stretch.", stacklevel=3)
    elif chosen.schedule_timesteps is not None:
        values["schedule_timesteps"] = chosen.schedule_timesteps
    elif total > before:
        horizon = values["schedule_timesteps"] = values["schedule_timesteps"] or before
        if values.get("anneal_lr") and horizon < total:
            warnings.warn(
                f"The learning rate anneals to 0 at step {horizon:,}, so later steps learn nothing. "
                f"--schedule-timesteps {total} stretches the schedules instead.",
                stacklevel=3,
            )
    every = settings.run.checkpoint_every if chosen.checkpoint_every is None else chosen.checkpoint_every
    options = replace(settings.run, checkpoint_every=every)
    if chosen.device not in (None, options.device):  # The saved threads suited the old device.
        options = replace(options, device=chosen.device, cuda=True, threads=None)
    return replace(settings, run=options, values=values)


def _finished(folder: Path, chosen: ResumeOptions) -> Result:
    from tandemrl.experiments.evaluation.evaluator import Evaluator

    saved = open_run(folder, chosen.device, chosen.trust_code)
    scores = Evaluator(saved.env, saved.options.eval_episodes, saved.device).run(
        saved.policy, evaluation_seed(saved.seed)
    )
    return Result(policy=saved.policy, eval=scores, run_dir=folder)
