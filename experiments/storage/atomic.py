"""Writing files so that a kill, a full disk or a second process leaves none of them half written."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from tandemrl._errors import InputError

DISK_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
LOCK = ".lock"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a scratch path to write to, which replaces `path` once it is written in full."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        yield scratch
        with scratch.open("ab") as file:
            os.fsync(file.fileno())
        os.replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Replaces the file's contents in one step."""
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def remove_scratch(folder: Path) -> None:
    """Deletes the scratch files that a killed process left in `folder`."""
    for path in folder.glob(".*.part"):
        path.unlink()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other processes out of `folder`. The system releases the lock however this process ends."""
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
