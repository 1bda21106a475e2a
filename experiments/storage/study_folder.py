"""The files of a study folder."""

import json
import uuid
import zlib
from pathlib import Path
from typing import Any

import tomli_w

from tandemrl._errors import InputError
from tandemrl.experiments.config.toml_files import read_toml
from tandemrl.experiments.storage import atomic, run_folder, versioned

BEST = "best.toml"
DEFINITION = "study.toml"
REPORT = "report.html"
STORAGE = "study.db"
SUMMARY = "study.json"
TRIAL = "trial.json"

TRIALS, FINALISTS, HELD_OUT = "trials", "finalists", "held-out"


def trial_folder(folder: Path, stage: str, trial: int) -> Path:
    return folder / stage / f"{trial:04}"


def run_of(folder: Path, stage: str, trial: int, seed: int) -> Path:
    return trial_folder(folder, stage, trial) / f"seed-{seed:d}"


def trial_records(folder: Path) -> list[Path]:
    return sorted((folder / TRIALS).glob(f"*/{TRIAL}"))


def default_name(env_id: str, agent: str, command: dict[str, Any]) -> str:
    """The same for the same command. Hyperband draws its brackets from it too."""
    digest = zlib.crc32(json.dumps(command, sort_keys=True).encode())
    return f"{run_folder.file_name(f'{env_id}-{agent}')}-{digest:08x}"


def read_definition(folder: Path) -> dict[str, Any]:
    path = folder / DEFINITION
    definition = read_toml(path)
    if missing := {"format_version", "id", "name", "command", "study", "options", "space"} - definition.keys():
        raise InputError(f"{path} lacks {', '.join(sorted(missing))}.")
    versioned.check_version(path, definition["format_version"])
    return definition


def existing_definition(folder: Path, command: dict[str, Any]) -> dict[str, Any] | None:
    """The study in `folder`, if there is one. It must have come from the same command."""
    if not (folder / DEFINITION).is_file():
        if folder.is_file() or (folder.is_dir() and any(not path.name.startswith(".") for path in folder.iterdir())):
            raise InputError(f"{folder} exists and is not a study. Choose another --study-dir.")
        return None
    definition = read_definition(folder)
    if changes := differences(definition["command"], command):
        raise InputError(f"{folder} holds a study with {changes}. Repeat its command, or choose another --study-dir.")
    return definition


def differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    names = [name for name in sorted({*old, *new}) if old.get(name) != new.get(name)]
    return ", ".join(
        "another space" if name == "space" else f"{name} {old.get(name, 'unset')} (now {new.get(name, 'unset')})"
        for name in names
    )


def write_definition(folder: Path, **contents: Any) -> None:
    definition = {"format_version": versioned.FORMAT_VERSION, "id": uuid.uuid4().hex, **contents}
    atomic.write_text(folder / DEFINITION, tomli_w.dumps(definition))
