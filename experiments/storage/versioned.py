"""The version of the stored formats, and JSON files that carry it."""

import json
from pathlib import Path
from typing import Any

from tandemrl._errors import InputError
from tandemrl.experiments.storage import atomic

FORMAT_VERSION = 1


def check_version(path: Path, version: int) -> None:
    """Refuses a file that a later release wrote."""
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade it.")


def write_json(path: Path, contents: dict[str, Any]) -> None:
    """Writes `contents` with the format's version, in one step."""
    atomic.write_text(path, json.dumps({"format_version": FORMAT_VERSION, **contents}, indent=2) + "\n")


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


def amend_json(path: Path, **changes: Any) -> dict[str, Any] | None:
    """Changes some entries of the file, if there is one, and returns what it then holds."""
    contents = read_json(path)
    if contents is not None:
        contents |= changes
        write_json(path, contents)
    return contents
