"""The files of a run folder."""

import itertools
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tandemrl._errors import InputError

FORMAT_VERSION = 1

AGENT = "agent.py"
CHECKPOINT = "checkpoint.pt"
CONFIG = "config.toml"
CURVE = "curve.png"
GIF = "policy.gif"
METRICS = "metrics.jsonl"
RESULT = "result.json"
VIDEOS = "videos"


def check_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise _taken(folder)


def create(folder: Path | None, name: str, config: str) -> Path:
    """Claims `folder`, or a new one in ./runs, by writing config.toml. Of two processes, only one can."""
    if folder is not None:
        if not _claim(folder, config):
            raise _taken(folder)
        return folder.absolute()
    stem = file_name(name) + time.strftime("-%Y%m%d-%H%M%S")
    candidates = (Path("runs", stem if count == 1 else f"{stem}-{count}") for count in itertools.count(1))
    return next(path for path in candidates if _claim(path, config)).absolute()


def file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a scratch path that replaces `path` once it is written in full."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        yield scratch
        os.replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def write_result(folder: Path, result: dict[str, Any]) -> None:
    with replacing(folder / RESULT) as scratch:
        scratch.write_text(json.dumps({"format_version": FORMAT_VERSION, **result}, indent=2) + "\n")


def write_checkpoint(folder: Path, contents: dict[str, Any]) -> None:
    import torch

    with replacing(folder / CHECKPOINT) as scratch, scratch.open("wb") as file:
        torch.save({"format_version": FORMAT_VERSION, **contents}, file)


def read_checkpoint(folder: Path) -> dict[str, Any]:
    """The checkpoint, mapped rather than read, so that the replay memory in it costs nothing until used."""
    import torch

    path = folder / CHECKPOINT
    if not path.is_file():
        raise InputError(f"{folder} has no {CHECKPOINT}: the run did not finish.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        version = int(checkpoint["format_version"])
    except Exception as error:
        raise InputError(f"{path} is damaged, or holds something other than a run's tensors and numbers.") from error
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade it.")
    return checkpoint


def _claim(folder: Path, config: str) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with (folder / CONFIG).open("x", encoding="utf-8") as file:
                file.write(config)
        except FileExistsError:
            return False
    except OSError as error:
        raise InputError(f"Cannot create the run folder {folder}: {error.strerror}.") from None
    return True


def _taken(folder: Path) -> InputError:
    return InputError(f"{folder} exists and is not an empty folder. Choose another --run-dir.")
