"""The files of a run folder."""

import errno
import itertools
import json
import os
import re
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tandemrl._errors import InputError

FORMAT_VERSION = 1
DISK_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG

AGENT = "agent.py"
CHECKPOINT = "checkpoint.pt"
CONFIG = "config.toml"
CURVE = "curve.png"
GIF = "policy.gif"
METRICS = "metrics.jsonl"
RESULT = "result.json"
VIDEOS = "videos"
LOCK = ".lock"
MODEL = ".model.pth"
"""The policy as a pickle, on its way to MLflow. Nothing here ever loads it."""


def check_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise _taken(folder)


def create(folder: Path | None, name: str, config: str) -> Path:
    """Claims `folder`, or a new one in ./runs, by writing config.toml. Of two processes, only one can."""
    if folder is not None:
        if not _claim(folder, config):
            raise _taken(folder)
        return folder.absolute()
    return next(path for path in free_names(name) if _claim(path, config)).absolute()


def free_names(name: str) -> Iterator[Path]:
    stem = file_name(name) + time.strftime("-%Y%m%d-%H%M%S")
    candidates = (Path("runs", stem if count == 1 else f"{stem}-{count}") for count in itertools.count(1))
    return (path for path in candidates if not path.exists())


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other processes out of `folder`. The system lets go of the lock however this one ends."""
    lock = FileLock(folder / LOCK, timeout=0, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"{folder} is in use by another process.") from None
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


def file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a scratch path that replaces `path` once it is written in full."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        yield scratch
        with scratch.open("ab") as file:
            os.fsync(file.fileno())
        os.replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def remove_scratch(folder: Path) -> None:
    """Clears what a killed process left half written."""
    for path in folder.glob(".*.part"):
        path.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, contents: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **contents}, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any] | None:
    """What `write_json` wrote, or None if there is no such file."""
    try:
        contents = json.loads(path.read_bytes())
        version = int(contents["format_version"])
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, KeyError):
        raise InputError(f"{path} is damaged, or was not written by tandemrl.") from None
    check_version(path, version)
    return contents


def check_version(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade it.")


def amend_json(path: Path, **changes: Any) -> dict[str, Any] | None:
    """Changes the file, if there is one, and returns what it then holds."""
    if contents := read_json(path):
        write_json(path, contents := contents | changes)
    return contents


def write_checkpoint(folder: Path, contents: dict[str, Any]) -> None:
    import torch

    with replacing(folder / CHECKPOINT) as scratch, scratch.open("wb") as file:
        try:
            torch.save({"format_version": FORMAT_VERSION, **contents}, file)
        except RuntimeError as error:  # Torch hides the disk's own error behind one about its archive.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read_checkpoint(folder: Path) -> dict[str, Any]:
    """The checkpoint, mapped rather than read, so that the replay memory in it costs nothing until used."""
    import torch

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
    hint = ", or continue that run with `tandemrl resume`" if (folder / CONFIG).is_file() else ""
    return InputError(f"{folder} exists and is not an empty folder. Choose another --run-dir{hint}.")
