"""checkpoint.pt: a run's policy and, if the run can be resumed, all the rest of its state.

Every checkpoint has `step`, `updates` and `policy`, the policy's state dict. One that can be resumed also has:

- `state`, from the agent's `Progress.state_dict`, and `other_ranks`, the same from torchrun's further ranks;
- `streams`, Python's and NumPy's random streams on each rank;
- `log`, from `MetricsLog.state_dict`;
- `timing` and `seconds`, the time that the run has taken so far;
- `info`, from `InfoTally.state_dict`.

best.pt has the first three, and under `eval` the figures for which `--eval-every` chose its policy.
"""

import os
import zipfile
from pathlib import Path
from typing import Any

import torch

from tandemrl._errors import InputError
from tandemrl.experiments.storage import atomic
from tandemrl.experiments.storage.run_folder import BEST, CHECKPOINT
from tandemrl.experiments.storage.versioned import FORMAT_VERSION, check_version

Checkpoint = dict[str, Any]


def write_checkpoint(folder: Path, contents: Checkpoint, name: str = CHECKPOINT) -> None:
    """Replaces the run's checkpoint, or its file `name`, in one step."""
    with atomic.replacing(folder / name) as scratch, scratch.open("wb") as file:
        try:
            torch.save({"format_version": FORMAT_VERSION, **contents}, file)
        except RuntimeError as error:  # Torch hides the disk's own error behind one about its archive.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read_checkpoint(folder: Path, name: str = CHECKPOINT) -> Checkpoint:
    """The run's checkpoint, or its file `name`. It is memory-mapped, so an unused replay memory takes no room."""
    path = folder / name
    if not path.is_file():
        why = "only a run with --eval-every keeps one" if name == BEST else "the run stopped before its first one"
        raise InputError(f"{folder} has no {name}: {why}.")
    if not os.access(path, os.R_OK):
        raise InputError(f"There is no permission to read {path}.")
    if problem := _damage(path):
        raise _damaged(path, problem)
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        version = int(checkpoint["format_version"])
    except Exception as error:
        raise _damaged(path, "holds more than tensors and numbers") from error
    check_version(path, version)
    return checkpoint


def checkpoint_if_any(folder: Path | None) -> Checkpoint | None:
    """The checkpoint to go on from, or None if there is no folder or the run stopped before its first one."""
    return read_checkpoint(folder) if folder and (folder / CHECKPOINT).exists() else None


def _damage(path: Path) -> str | None:
    """What is wrong with the file as an archive. Torch writes a checksum for each part, but does not check them."""
    if not zipfile.is_zipfile(path):
        return "was cut short"
    try:
        with zipfile.ZipFile(path) as archive:
            # Under `torch.serialization.set_crc32_options(False)` every checksum is 0.
            intact = not any(part.CRC for part in archive.infolist()) or archive.testzip() is None
    except Exception:  # A damaged header can fail in any way.
        intact = False
    return None if intact else "fails its checksum"


def _damaged(path: Path, problem: str) -> InputError:
    then = "keeps a new best policy" if path.name == BEST else "starts the run again"
    return InputError(f"{path} is damaged: it {problem}. Without that file, `tandemrl resume` {then}.")
