"""A run's folder: the names of its files, claiming a new one, and reading its settings back."""

import itertools
import re
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tandemrl._errors import InputError
from tandemrl.experiments.config.agent_files import AGENT_COPY, find_agent
from tandemrl.experiments.config.settings import Settings, restore
from tandemrl.experiments.config.toml_files import read_toml
from tandemrl.experiments.config.upgrade import upgraded
from tandemrl.experiments.config.user_modules import BUILTIN_AGENTS, allow_imports_from, code_named
from tandemrl.jaxenvs.registry import canonical_id

AGENT = AGENT_COPY
BEST = "best.pt"
CHECKPOINT = "checkpoint.pt"
CONFIG = "config.toml"
CURVE = "curve.png"
GIF = "policy.gif"
METRICS = "metrics.jsonl"
RESULT = "result.json"
VIDEOS = "videos"
MODEL = ".model.pth"
"""The policy as a pickle, on its way to MLflow. tandemrl never loads it."""
SERVED_MODEL = ".model.zip"
"""The same in a form that needs no tandemrl, with a description of its inputs and outputs."""
MODEL_FILES = MODEL, SERVED_MODEL


def check_free(folder: Path) -> None:
    """Refuses a folder that already holds something."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise _taken(folder)


def create(folder: Path | None, name: str, config: str) -> Path:
    """Claims `folder`, or else a new one in ./runs, by writing its config.toml. Of two processes, only one can."""
    if folder is not None:
        if not _claim(folder, config):
            raise _taken(folder)
        return folder.absolute()
    return next(path for path in free_names(name) if _claim(path, config)).absolute()


def free_names(name: str) -> Iterator[Path]:
    """Paths in ./runs that do not exist yet: `name` with the time, and then with -2, -3 and so on."""
    stem = file_name(name) + time.strftime("-%Y%m%d-%H%M%S")
    candidates = (Path("runs", stem if count == 1 else f"{stem}-{count}") for count in itertools.count(1))
    return (path for path in candidates if not path.exists())


def file_name(text: str) -> str:
    """`text` with an underscore for whatever is not safe in a file's name."""
    return re.sub(r"[^\w.-]+", "_", text)


def read_config(folder: Path) -> dict[str, Any]:
    """The run's config.toml, as plain data in today's form. Nothing that it names is run."""
    path = folder / CONFIG
    if not path.is_file():
        if inside := min(folder.glob(f"*/{CONFIG}"), default=None):
            raise InputError(f"{folder} is not a run folder, but it holds some. Name one, such as {inside.parent}.")
        raise InputError(f"{folder} is not a run folder: it has no {CONFIG}.")
    config = {key.replace("-", "_"): value for key, value in read_toml(path).items()}
    if missing := [name for name in ("agent", "env_id") if name not in config]:
        raise InputError(f"{path} lacks {' and '.join(missing)}.")
    return upgraded(config)


def read_settings(folder: Path, trust_code: bool) -> Settings:
    """The settings that the run was made with. If they name code, such as an agent file, that must be trusted."""
    config = read_config(folder)
    if not trust_code and (code := code_named(config)):
        raise InputError(
            f"Loading {folder} would run {code}. If you trust it, pass --trust-code (trust_code=True in Python)."
        )
    reference = str(config["agent"])
    if reference in BUILTIN_AGENTS:
        agent = find_agent(reference)
    else:
        allow_imports_from(Path(reference).parent)
        agent = replace(find_agent(folder / AGENT), name=Path(reference).stem, origin=reference)
    return restore(agent, config | {"env_id": _known_env(str(config["env_id"]))}, folder / CONFIG)


def _known_env(env_id: str) -> str:
    try:
        return canonical_id(env_id)
    except InputError:
        raise InputError(
            f"The run's environment {env_id!r} is not built in, so only Python can open the run. "
            "Call tandemrl.register for it, and then tandemrl.load or tandemrl.resume."
        ) from None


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
