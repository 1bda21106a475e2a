"""Reads a run folder back."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tandemrl._errors import InputError
from tandemrl.experiments import run_folder
from tandemrl.experiments.catalog import BUILTIN_AGENTS, allow_imports_from, find_agent, read_toml
from tandemrl.experiments.settings import RUN_OPTIONS, RunOptions, as_saved, convert
from tandemrl.jaxenvs.registry import canonical_id, names_code

if TYPE_CHECKING:
    import torch
    from torch import nn

    from tandemrl.jaxenvs.core import Env


@dataclass(frozen=True)
class SavedRun:
    policy: "nn.Module"
    env: "Env"
    device: "torch.device"
    options: RunOptions
    seed: int


def load(
    run_dir: str | os.PathLike[str], *, device: "str | torch.device | None" = None, trust_code: bool = False
) -> "nn.Module":
    """The run's final policy, in eval mode: observations in, greedy actions out.

    A run made with an agent file, a `network` or a `module:Class` env needs `trust_code=True`, because loading it runs
    that code. An env that was registered under an id must be registered first.
    """
    return open_run(Path(run_dir).expanduser(), device, trust_code).policy


def open_run(folder: Path, device: "str | torch.device | None", trust_code: bool) -> SavedRun:
    path = folder / run_folder.CONFIG
    if not path.is_file():
        raise InputError(f"{folder} is not a run folder: it has no {run_folder.CONFIG}.")
    saved = {key.replace("-", "_"): value for key, value in read_toml(path).items()}
    if missing := [name for name in ("agent", "env_id") if name not in saved]:
        raise InputError(f"{path} lacks {' and '.join(missing)}.")
    reference = str(saved.pop("agent"))
    if not trust_code and (code := _code_named(reference, saved)):
        raise InputError(
            f"Loading {folder} would run {code}. If you trust it, pass --trust-code (trust_code=True in Python)."
        )
    if reference not in BUILTIN_AGENTS:
        allow_imports_from(Path(reference).parent)
        reference = str(folder / run_folder.AGENT)
    agent = find_agent(reference)
    values = convert(saved, RUN_OPTIONS | agent.options, source=str(path))
    options = RunOptions(**{name: values.pop(name) for name in RUN_OPTIONS if name in values})
    checkpoint = run_folder.read_checkpoint(folder)
    config = agent.module.Config(**values)

    import torch

    from tandemrl.bridge.vector import make_vec

    envs = make_vec(_known_env(options.env_id), config.num_envs, device=device, env_kwargs=as_saved(options.env_kwargs))
    # The agent builds its networks before its first report, and seeds torch's generators to do so.
    with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        policy = next(iter(agent.module.train(config, envs))).policy
    try:
        policy.load_state_dict(checkpoint["policy"])
    except (KeyError, RuntimeError) as error:
        raise InputError(
            f"The weights in {folder} do not fit the network that {path.name} describes: {error}"
        ) from None
    return SavedRun(policy.eval(), envs.env, envs.device, options, config.seed)


def _code_named(agent: str, saved: dict[str, Any]) -> str | None:
    if agent not in BUILTIN_AGENTS:
        return f"its agent file, a copy of {agent}"
    if str(saved.get("network", "none")).lower() != "none":
        return f"the network {saved['network']}"
    if names_code(str(saved["env_id"])):
        return f"the env {saved['env_id']}"
    return None


def _known_env(env_id: str) -> str:
    try:
        return canonical_id(env_id)
    except InputError:
        raise InputError(
            f"The run's environment {env_id!r} is not built in. Call tandemrl.register for it, then load the run."
        ) from None
