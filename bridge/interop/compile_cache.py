"""Tidies the folder of JAX's compile cache, which never replaces an entry.

JAX's own limit on the size reads every entry's date at each write, which would add seconds to a run.
"""

import contextlib
import functools
import os
from pathlib import Path

from jax._src.compilation_cache import compress_executable, decompress_executable

MOST_BYTES = 2 << 30
_LEAST_COUNTED = 128 << 10  # for an entry, so that there are never too many to list quickly


def drop_oldest(folder: Path) -> None:
    """Deletes the entries that were used longest ago, until the others fit in `MOST_BYTES`."""
    total = 0
    for path, status in sorted(_entries(folder), key=lambda entry: -max(entry[1].st_atime, entry[1].st_mtime)):
        total += max(status.st_size, _LEAST_COUNTED)
        if total > MOST_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()


@functools.cache
def drop_damaged(folder: Path) -> None:
    """Deletes the entries that a kill or a full disk has cut short, so that JAX writes them again.

    It reads only those that have changed since it last ran.
    """
    kind = compress_executable(b"")[:1]  # Another environment may use the same folder, with another compression.
    stamp, new_stamp = folder / f".checked-{kind.hex()}", folder / f".checking-{kind.hex()}"
    with contextlib.suppress(OSError):  # The folder may be remote, read-only, or in use by another process.
        since = stamp.stat().st_mtime if stamp.exists() else 0
        new_stamp.touch()
        for path, status in _entries(folder):
            if status.st_ctime >= since and _is_damaged(path.read_bytes(), kind):
                path.unlink()
        new_stamp.replace(stamp)


def _is_damaged(data: bytes, kind: bytes) -> bool:
    if data[:1] not in (kind, b"", b"\0"):
        return False
    try:
        return not decompress_executable(data)
    except Exception:  # Each compression has an error of its own.
        return True


def _entries(folder: Path) -> list[tuple[Path, os.stat_result]]:
    found = []
    for path in folder.glob("*-cache"):
        with contextlib.suppress(OSError):
            found.append((path, path.stat()))
    return found
