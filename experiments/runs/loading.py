"""Reads a run folder back."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tandemrl._errors import InputError
from tandemrl.experiments.storage import run_folder
from tandemrl.experiments.config.agent_files import BUILTIN_AGENTS, allow_imports_from, find_agent, read_toml
from tandemrl.experiments.config.settings import RunOptions, Settings, restore
from tandemrl.jaxenvs.registry import canonical_id, is_builtin, names_code

if TYPE_CHECKING:
    import torch
    from torch import nn

    from tandemrl.jaxenvs.core import Env


@dataclass(frozen=True)
class SavedRun:
    policy: "nn.Module"
    env: "Env"
    """The one that the run is scored on."""
    device: "torch.device"
    options: RunOptions
    seed: int


def load(
    run_dir: str | os.PathLike[str], *, device: "str | torch.device | None" = None, trust_code: bool = False
) -> "nn.Module":
    """The policy in the run's latest checkpoint, in eval mode: observations in, greedy actions out.

    A run made with an agent file, a `network` or a `module:Class` env needs `trust_code=True`, because loading it runs
    that code. An env that was registered under an id must be registered first.
    """
    return open_run(Path(run_dir).expanduser(), device, trust_code).policy


def open_run(folder: Path, device: "str | torch.device | None", trust_code: bool) -> SavedRun:
    settings = saved_settings(folder, trust_code)
    checkpoint = run_folder.read_checkpoint(folder)
    agent, options = settings.agent, settings.run
    config = agent.module.Config(**settings.values)

    import torch

    from tandemrl.bridge.vector import make_vec

    envs = make_vec(options.env_id, config.num_envs, device=device, env_kwargs=options.scored_on)
    # The agent builds its networks before its first report, and seeds torch's generators to do so.
    with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        policy = next(iter(agent.module.train(config, envs))).policy
    try:
        policy.load_state_dict(checkpoint["policy"])
    except (KeyError, RuntimeError) as error:
        raise InputError(
            f"The weights in {folder} do not fit the network that {run_folder.CONFIG} describes: {error}"
        ) from None
    return SavedRun(policy.eval(), envs.env, envs.device, options, config.seed)


def saved_config(folder: Path) -> dict[str, Any]:
    """A run's config.toml, as plain data."""
    path = folder / run_folder.CONFIG
    if not path.is_file():
        raise InputError(f"{folder} is not a run folder: it has no {run_folder.CONFIG}.")
    saved = {key.replace("-", "_"): value for key, value in read_toml(path).items()}
    if missing := [name for name in ("agent", "env_id") if name not in saved]:
        raise InputError(f"{path} lacks {' and '.join(missing)}.")
    return saved


def saved_settings(folder: Path, trust_code: bool) -> Settings:
    saved = saved_config(folder)
    reference = str(saved["agent"])
    if not trust_code and (code := code_named(saved)):
        raise InputError(
            f"Loading {folder} would run {code}. If you trust it, pass --trust-code (trust_code=True in Python)."
        )
    if reference in BUILTIN_AGENTS:
        agent = find_agent(reference)
    else:
        allow_imports_from(Path(reference).parent)
        agent = replace(find_agent(folder / run_folder.AGENT), name=Path(reference).stem, origin=reference)
    return restore(agent, saved | {"env_id": _known_env(str(saved["env_id"]))}, folder / run_folder.CONFIG)


def code_named(saved: dict[str, Any]) -> str | None:
    """What opening a run with this config would execute, beyond tandemrl and installed env packages."""
    if (agent := str(saved["agent"])) not in BUILTIN_AGENTS:
        return f"its agent file, a copy of {agent}"
    if str(saved.get("network", "none")).lower() != "none":
        return f"the network {saved['network']}"
    if names_code(str(saved["env_id"])):
        return f"the env {saved['env_id']}"
    if not is_builtin(str(saved["env_id"])):  # Some envs import what an argument names, as our own in Gymnasium do.
        for text in _texts([saved.get("env_kwargs"), saved.get("eval_env_kwargs")]):
            if ":" in text:
                return f"any code that its env's argument {text!r} names"
    return None


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts(part)


def _known_env(env_id: str) -> str:
    try:
        return canonical_id(env_id)
    except InputError:
        raise InputError(
            f"The run's environment {env_id!r} is not built in. Call tandemrl.register for it, then load the run."
        ) from None
