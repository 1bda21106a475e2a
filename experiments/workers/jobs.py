"""What a driver asks of a worker, and what it gets back."""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tandemrl.experiments.config.settings import Settings
from tandemrl.experiments.runs.result import Result
from tandemrl.experiments.runs.user_callback import UserCallback
from tandemrl.experiments.storage import atomic, run_folder

Files = dict[str, bytes]
"""The contents of a run folder, by each file's path inside it."""
Summary = dict[str, Any]
"""An evaluation's figures, as result.json holds them under "eval"."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """One run for a worker to train."""

    settings: Settings
    folder: Path
    """The run's folder, on the driver's disk."""
    resumable: bool = False
    """Whether its checkpoints hold the agent's whole state, and not the policy alone."""
    resumes: bool = False
    """Whether `folder` already holds the run, which then goes on from its checkpoint."""
    files: Files = field(default_factory=dict)
    """What `folder` holds, for a worker that resumes the run and cannot reach the driver's disk."""
    gif_and_model: bool = False
    """Whether the finished run gets its GIF and, if it is tracked, its model for MLflow."""
    returns_policy: bool = False
    """Whether the driver wants the trained policy itself."""
    warns_if_short: bool = False
    """Whether to warn of too few steps. Of several runs that differ only in their seed, one does."""
    foreground: bool = False
    """Whether the run has the terminal to itself, and so shows a progress bar and says how to go on if it stops."""
    callback: UserCallback | None = None
    """The user's function for each `Progress`. Only an inline worker can call it."""


@dataclass(frozen=True)
class Evaluation:
    """The scores of a run's policy at one step."""

    step: int
    summary: Summary


@dataclass(kw_only=True)
class JobResult:
    """What is left of a job once its run is closed."""

    folder: Path
    """The job's folder."""
    evaluations: list[Evaluation] = field(default_factory=list)
    files: Files = field(default_factory=dict)
    """The run folder, on its way from a worker that cannot reach the driver's disk."""
    load: Callable[[], Result] | None = None
    """Gives the policy and its scores, if the job asked for them. Calling it may import torch."""


def load_result(policy: bytes, scores: bytes, folder: Path) -> Result:
    """The result of a run in another process, from the pickles that our own worker made of its policy and scores."""
    import torch  # noqa: PLC0415

    return Result(policy=torch.load(io.BytesIO(policy), weights_only=False), eval=pickle.loads(scores), run_dir=folder)


def read_files(folder: Path) -> Files:
    """Every file under `folder`, except its locks."""
    paths = (path for path in folder.rglob("*") if path.is_file() and not path.name.endswith(atomic.LOCK))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def write_files(folder: Path, files: Files) -> None:
    """Writes `files` into `folder`. result.json comes last, since it says that the rest is there."""
    for name in sorted(files, key=lambda name: name == run_folder.RESULT):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with atomic.replacing(folder / name) as scratch:
            scratch.write_bytes(files[name])
