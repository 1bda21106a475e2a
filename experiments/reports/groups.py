"""Finding run folders, and sorting them into groups that differ only in their seed. No code of theirs is run."""

import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tandemrl._errors import InputError
from tandemrl.experiments.config.env_recipe import EnvRecipe
from tandemrl.experiments.config.upgrade import TURNED_OFF, has_own_option
from tandemrl.experiments.config.user_modules import BUILTIN_AGENTS
from tandemrl.experiments.runs.console import shown
from tandemrl.experiments.storage import run_folder, study_folder, versioned
from tandemrl.experiments.storage.run_folder import read_config
from tandemrl.jaxenvs.registry import is_builtin

_WITHOUT_EFFECT = {
    *("seed", "preset", "track", "threads", "cuda", "checkpoint_every"),
    *("tensorboard", "capture_video", "save_model", "torch_deterministic", "whole_rounds"),
}
"""Options that may differ within a group."""
_MOST_OPTIONS_IN_NAME = 3


@dataclass
class Group:
    """The runs that share one config and one agent's code, apart from their seeds."""

    config: dict[str, Any]
    """Their options and, under "agent.py", a digest of that file if they have one."""
    name: str = ""
    runs: dict[int, Path] = field(default_factory=dict)
    """The folders of the finished runs, by seed."""
    unfinished: list[Path] = field(default_factory=list)
    repeats: list[Path] = field(default_factory=list)
    """Finished runs on a seed that another run of the group has already."""

    note: str = ""
    """What a reader needs to know to tell the group from the others."""

    @property
    def first(self) -> Path:
        """The folder of one of its runs."""
        return [*self.runs.values(), *self.unfinished][0]

    @property
    def budget(self) -> int | None:
        """The env steps that each run was given, if its config says so."""
        steps = self.config.get("total_timesteps")
        return steps if isinstance(steps, int) else None

    @property
    def env(self) -> str:
        """The env that the runs were scored on, with its arguments and ranges. Only groups that share it are compared.

        Stacking frames and repeating actions leave the returns comparable, so they count as the agent's options.
        """
        config = {name: value for name, value in self.config.items() if value != "none"}
        trained = EnvRecipe(config["env_id"], config.get("env_kwargs", {}), randomize=config["randomize"])
        scored = str(trained.for_scoring(config.get("eval_env_id"), config.get("eval_env_kwargs")))
        opponent = Path(str(config.get("opponent")))  # Random play is also what a run without self-play meets.
        return f"{scored} against {shown(opponent)}" if opponent.is_absolute() else scored


def find_groups(paths: list[Path]) -> dict[str, list[Group]]:
    """The groups of the runs in or under `paths`, by the env that they were scored on."""
    groups: dict[str, Group] = {}
    for folder in dict.fromkeys(folder.resolve() for path in paths for folder in _runs_under(path)):
        saved = read_config(folder)
        copy = folder / run_folder.AGENT
        code = copy.read_bytes() if copy.is_file() and saved["agent"] not in BUILTIN_AGENTS else None
        config = _options_with_effect(saved, code)
        group = groups.setdefault(json.dumps(config, sort_keys=True, default=str), Group(config))
        result = versioned.read_json(folder / run_folder.RESULT)
        if result is None:
            group.unfinished.append(folder)
        elif group.runs.setdefault(result["seed"], folder) != folder:
            group.repeats.append(folder)
    by_env = defaultdict(list)
    for group in groups.values():
        by_env[group.env].append(group)
    for rivals in by_env.values():
        _name(rivals)
    return by_env


def _options_with_effect(saved: dict[str, Any], code: bytes | None) -> dict[str, Any]:
    """The options of a config.toml that may change its result.

    Args:
        code: The run's agent file, if it is the user's own.
    """
    config = {name: value for name, value in saved.items() if name not in _WITHOUT_EFFECT}
    if not (code and has_own_option(code, "eval_every")):
        del config["eval_every"]
    # `legacy_spaces` changes nothing on a built-in env's own spaces. Another env's are not known without running it.
    stacks_frames = config["frame_stack"] != 1
    changes_spaces = stacks_frames or (config.get("scale_obs") and config.get("normalize_obs"))
    if is_builtin(str(config["env_id"])) and not changes_spaces:
        config["legacy_spaces"] = False
    if not stacks_frames and not str(config["env_id"]).startswith("gymnasium:"):
        config["shapes_only"] = False
    if code is not None:
        config[run_folder.AGENT] = hashlib.sha256(b"\n".join(code.splitlines())).hexdigest()[:8]
    return config


def _runs_under(path: Path) -> list[Path]:
    if not path.is_dir():
        raise InputError(f"There is no folder {path}.")
    if not (found := _search(path)):
        raise InputError(f"{path} holds no run folder and no finished study.")
    return found


def _search(path: Path) -> list[Path]:
    """The run folders in or under `path`.

    Of a study, only its winner's held-out runs count. Its trials were selected, so they would flatter it.
    """
    if (path / run_folder.CONFIG).is_file() and (path / run_folder.METRICS).is_file():
        return [path]
    if (path / study_folder.DEFINITION).is_file():
        return study_folder.held_out_runs(path)
    inside = (sub for sub in sorted(path.iterdir()) if sub.is_dir() and not sub.is_symlink() and sub.name[0] != ".")
    return [folder for sub in inside for folder in _search(sub)]


def _name(rivals: list[Group]) -> None:
    """Names each group by its agent and the options that set it apart or, if those are many, by its folder."""

    def agent(group: Group) -> str:
        name = group.config.get("exp_name", "none")
        return Path(group.config["agent"]).stem if name == "none" else str(name)

    for group in rivals:
        same_agent = [other.config for other in rivals if agent(other) == agent(group)]
        in_use = [option for option in group.config.items() if option not in TURNED_OFF.items()]
        apart = [f"{key}={value}" for key, value in in_use if any(c.get(key) != value for c in same_agent)]
        first = group.first
        if any(option.startswith(f"{run_folder.AGENT}=") for option in apart):
            group.note = f"its code differs from another group's, and is in {shown(first / run_folder.AGENT)}."
        if len(apart) > _MOST_OPTIONS_IN_NAME:
            apart = [f"({shown(first.parent if first.name.startswith('seed-') else first)})"]
        group.name = " ".join([agent(group), *apart])
    for number, group in enumerate(rivals, 1):
        if any(other.name == group.name for other in rivals[: number - 1]):
            group.name += f" #{number}"
