"""The options of `tandemrl resume`, and what they do to a saved run's settings."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

from tandemrl._errors import InputError
from tandemrl.experiments.config.options import options_in_class
from tandemrl.experiments.config.settings import Settings


@dataclass(frozen=True, kw_only=True)
class ResumeOptions:
    """What may change when a run is resumed."""

    total_timesteps: int | None = None
    """Extend the run, finished or not, to this many transitions. Its schedules still end where they did, unless
    the learning rate would be 0 from there on."""
    schedule_timesteps: int | None = None
    """Move the end of the exploration and learning-rate schedules to this step."""
    checkpoint_every: int | None = None
    """Steps between checkpoints (default: as before)."""
    device: str | None = None
    """Where to go on: cpu, cuda or cuda:N (default: as before)."""
    quiet: bool = False
    """Print nothing but warnings and errors."""
    trust_code: bool = False
    """Run the code that the folder names: its agent file, network or env."""

    def applied_to(self, saved: Settings) -> Settings:
        """The settings that the run goes on with."""
        run = replace(saved.run, quiet=self.quiet)
        if self.checkpoint_every is not None:
            run = replace(run, checkpoint_every=self.checkpoint_every)
        if self.device not in (None, run.device):  # The saved number of threads suited the old device.
            run = replace(run, device=self.device, cuda=True, threads=None)
        return replace(saved, run=run, values=saved.values | self._new_lengths(saved))

    def _new_lengths(self, saved: Settings) -> dict[str, Any]:
        """The run's `total_timesteps`, and its `schedule_timesteps` if that has to change."""
        before = saved.total_steps
        total = before if self.total_timesteps is None else self.total_timesteps
        if total < before:
            raise InputError(f"--total-timesteps can only extend the run, which has {before:,}.")
        changes = {"total_timesteps": total}
        if "schedule_timesteps" not in saved.values:
            if self.schedule_timesteps is not None:
                raise InputError("This agent's Config has no schedule_timesteps.")
            if total > before:
                warnings.warn("This agent's Config has no schedule_timesteps, so any schedules stretch.", stacklevel=4)
        elif self.schedule_timesteps is not None:
            changes["schedule_timesteps"] = self.schedule_timesteps
        elif total > before:
            horizon = saved.values["schedule_timesteps"] or before
            changes["schedule_timesteps"] = max(horizon, total) if saved.values.get("anneal_lr") else horizon
        return changes


RESUME_OPTIONS = options_in_class(ResumeOptions)
