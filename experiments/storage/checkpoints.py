"""checkpoint.pt: a run's policy and, if the run can be resumed, all the rest of its state.

Every checkpoint has `step`, `updates` and `policy`, the policy's state dict. One that can be resumed also has:

- `state`, from the agent's `Progress.state_dict`, and `other_ranks`, the same from torchrun's further ranks;
- `log`, from `MetricsLog.state_dict`;
- `timing` and `seconds`, the time that the run has taken so far.
"""

import zipfile
from pathlib import Path
from typing import Any

import torch

from tandemrl._errors import InputError
from tandemrl.experiments.storage import atomic
from tandemrl.experiments.storage.run_folder import CHECKPOINT
from tandemrl.experiments.storage.versioned import FORMAT_VERSION, check_version

Checkpoint = dict[str, Any]


def write_checkpoint(folder: Path, contents: Checkpoint) -> None:
    """Replaces the run's checkpoint in one step."""
    with atomic.replacing(folder / CHECKPOINT) as scratch, scratch.open("wb") as file:
        try:
            torch.save({"format_version": FORMAT_VERSION, **contents}, file)
        except RuntimeError as error:  # Torch hides the disk's own error behind one about its archive.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read_checkpoint(folder: Path) -> Checkpoint:
    """The run's checkpoint. It is memory-mapped, so the replay memory in it costs nothing until it is used."""
    path = folder / CHECKPOINT
    if not path.is_file():
        raise InputError(f"{folder} has no {CHECKPOINT}: the run stopped before its first one.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        version = int(checkpoint["format_version"])
    except Exception as error:
        problem = "holds more than tensors and numbers" if zipfile.is_zipfile(path) else "was cut short"
        raise InputError(
            f"{path} is damaged: it {problem}. Without that file, `tandemrl resume` starts the run again."
        ) from error
    check_version(path, version)
    return checkpoint


def checkpoint_if_any(folder: Path | None) -> Checkpoint | None:
    """The checkpoint to go on from, or None if there is no folder or the run stopped before its first one."""
    return read_checkpoint(folder) if folder and (folder / CHECKPOINT).exists() else None
