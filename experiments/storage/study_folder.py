"""A study's folder: where its files and runs lie, and study.toml, which defines the study."""

import contextlib
import json
import uuid
import zlib
from pathlib import Path
from typing import Any

import tomli_w

from tandemrl._errors import InputError
from tandemrl.experiments.config.toml_files import read_toml
from tandemrl.experiments.config.upgrade import upgraded, upgraded_command
from tandemrl.experiments.storage import atomic, run_folder, versioned

BEST = "best.toml"
DEFINITION = "study.toml"
REPORT = "report.html"
STORAGE = "study.db"
SUMMARY = "study.json"
TRIAL = "trial.json"

# The stages of a study, each of which has a folder.
TRIALS = "trials"
FINALISTS = "finalists"
HELD_OUT = "held-out"


def trial_folder(folder: Path, stage: str, trial: int) -> Path:
    """The folder that holds one trial's runs in one stage."""
    return folder / stage / f"{trial:04}"


def run_of(folder: Path, stage: str, trial: int, seed: int) -> Path:
    """The run folder of one seed of a trial."""
    return trial_folder(folder, stage, trial) / f"seed-{seed:d}"


def held_out_runs(folder: Path) -> list[Path]:
    """The folders of the winner's held-out runs. A study that is not finished has none."""
    summary = versioned.read_json(folder / SUMMARY) or {"held_out": []}
    runs = (run_of(folder, HELD_OUT, summary["winner"], run["seed"]) for run in summary["held_out"])
    return [run for run in runs if run.is_dir()]


def trial_records(folder: Path) -> list[Path]:
    """Every trial's trial.json, in order."""
    return sorted((folder / TRIALS).glob(f"*/{TRIAL}"))


def default_name(env_id: str, agent: str, command: dict[str, Any]) -> str:
    """A new study's default name. Hyperband draws its brackets from it, so the same command gives the same name."""
    digest = zlib.crc32(json.dumps(command, sort_keys=True).encode())
    return f"{run_folder.file_name(f'{env_id}-{agent}')}-{digest:08x}"


def default_folder(name: str, command: dict[str, Any]) -> Path:
    """The folder in ./studies that holds this command's study, or else a new one of its `default_name`."""
    for folder in [Path("studies", name), *sorted(Path("studies").glob(f"{name.rpartition('-')[0]}-{'[0-9a-f]' * 8}"))]:
        with contextlib.suppress(InputError):
            if not differences(read_definition(folder)["command"], command):
                return folder
    return Path("studies", name)


def read_definition(folder: Path) -> dict[str, Any]:
    """The contents of study.toml, in today's form."""
    path = folder / DEFINITION
    definition = read_toml(path)
    if missing := {"format_version", "id", "name", "command", "study", "options", "space"} - definition.keys():
        raise InputError(f"{path} lacks {', '.join(sorted(missing))}.")
    versioned.check_version(path, definition["format_version"])
    return definition | {"options": upgraded(definition["options"])}


def existing_definition(folder: Path, command: dict[str, Any]) -> dict[str, Any] | None:
    """The definition of the study in `folder`, or None if the folder is free. Another command's study is refused."""
    if not (folder / DEFINITION).is_file():
        if folder.is_file() or (folder.is_dir() and any(not path.name.startswith(".") for path in folder.iterdir())):
            raise InputError(f"{folder} exists and is not a study. Choose another --study-dir.")
        return None
    definition = read_definition(folder)
    if changes := differences(definition["command"], command):
        raise InputError(f"{folder} holds another study. {changes} Repeat its command, or choose another --study-dir.")
    return definition


def differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    """Sentences on how two `tune` commands differ. They are empty if the commands are the same."""
    old = upgraded_command(old, new)
    names = [name for name in sorted({*old, *new}) if old.get(name) != new.get(name)]
    return " ".join(
        "Its search space is a different one."
        if name == "space"
        else f"Its command had {_as_typed(old, name)}, and this one has {_as_typed(new, name)}."
        for name in names
    )


def _as_typed(command: dict[str, Any], name: str) -> str:
    flag = "the agent" if name == "agent" else f"--{name.replace('_', '-')}"
    return f"{flag} {command[name]}" if name in command else f"no {flag}"


def write_definition(folder: Path, **contents: Any) -> None:
    """Writes study.toml, with a new id that tells this folder's trials from others in a shared storage."""
    definition = {"format_version": versioned.FORMAT_VERSION, "id": uuid.uuid4().hex, **contents}
    atomic.write_text(folder / DEFINITION, tomli_w.dumps(definition))


def refuse_as_run(folder: Path) -> None:
    """Raises if `folder` is a study, for those who need one run."""
    if (folder / DEFINITION).is_file():
        runs = held_out_runs(folder)
        advice = f"Name a held-out run of its winner, such as {runs[0]}." if runs else "It has no winner yet."
        raise InputError(f"{folder} is a study, not a run folder. {advice}")
