"""Checks on a run's sizes before it starts: against the memory that is free, and against its step budget."""

import contextlib
import math
import re
import warnings
from pathlib import Path

import jax
import torch

from tandemrl._errors import InputError, counted
from tandemrl.agents.spec import Sizes
from tandemrl.jaxenvs.core import Env
from tandemrl.jaxenvs.spaces import space_structs

_FEWEST_ROLLOUTS = 10
_SCALAR_BYTES = 14
"""A transition's reward, its two flags and its episode's two totals."""


def check_memory(sizes: Sizes, env: Env, device: torch.device) -> None:
    """Refuses a run whose replay memory and rollout cannot fit on `device`.

    Each counts twice, because a checkpoint copies the replay memory and a learner copies the rollout.
    """
    row = _transition_bytes(env)
    free = free_memory(device)
    if 2 * row * (sizes.replay + sizes.rollout) <= free:
        return
    if sizes.replay > sizes.rollout:
        need = f"A replay memory of {sizes.replay:,} transitions needs {_size(row * sizes.replay)}"
        purpose = "to be saved"
        flags = "--buffer-size"
    else:
        need = f"A rollout of {sizes.rollout:,} transitions needs {_size(row * sizes.rollout)}"
        purpose = "to be learned from"
        flags = "--num-envs or --num-steps"
    raise InputError(f"{need}, and as much again {purpose}, but {_size(free)} is free on {device}. Lower {flags}.")


def warn_if_short(sizes: Sizes, total_steps: int, num_envs: int) -> None:
    """Warns if the run would make no update, or only a handful of rollouts."""
    if sizes.warmup >= total_steps:
        message = f"learning_starts is {sizes.warmup:,}, so these {total_steps:,} steps make no update."
        warnings.warn(f"{message} Lower --learning-starts, or raise --total-timesteps.", stacklevel=2)
    elif total_steps < _FEWEST_ROLLOUTS * sizes.rollout:
        rollouts = math.ceil(total_steps / sizes.rollout)
        size = f"{counted(rollouts, 'rollout')} of {counted(num_envs, 'env')}"
        message = f"{total_steps:,} steps are only {size}, too few to learn from."
        warnings.warn(f"{message} Lower --num-envs, or raise --total-timesteps.", stacklevel=2)


def free_memory(device: torch.device) -> float:
    """The bytes that this process can still take on `device`, or infinity where the system does not tell."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    import resource  # noqa: PLC0415  # Windows lacks it, and can still load and evaluate a run.

    free = [_proc_bytes("/proc/meminfo", "MemAvailable", math.inf)]
    for limit, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        most = resource.getrlimit(limit)[0]
        if most != resource.RLIM_INFINITY:
            free.append(most - _proc_bytes("/proc/self/status", used, 0))
    for path in _cgroup_limits():
        with contextlib.suppress(OSError, ValueError):  # no such controller, or "max"
            free.append(int(path.read_text()) - _proc_bytes("/proc/self/status", "RssAnon", 0))
    return max(min(free), 0)


def _transition_bytes(env: Env) -> int:
    """Two observations, an action as float32 or int64, and the scalars."""
    obs = sum(part.size * part.dtype.itemsize for part in jax.tree.leaves(space_structs(env.observation_space)))
    action_parts = jax.tree.leaves(space_structs(env.action_space))
    action = sum(part.size * (4 if part.dtype.kind == "f" else 8) for part in action_parts)
    return 2 * obs + action + _SCALAR_BYTES


def _cgroup_limits() -> list[Path]:
    """The files that may hold a container's memory limit: of this process's cgroup and those above it, v2 and v1."""
    root = Path("/sys/fs/cgroup")
    groups = [Path()]
    with contextlib.suppress(OSError):
        for group in re.findall(r"^\d+:(?:memory)?:/(.*)", Path("/proc/self/cgroup").read_text(), re.MULTILINE):
            groups += [Path(group), *Path(group).parents]
    return [root / group / "memory.max" for group in groups] + [
        root / "memory" / group / "memory.limit_in_bytes" for group in groups
    ]


def _proc_bytes(path: str, field: str, default: float) -> float:
    with contextlib.suppress(OSError):
        if match := re.search(rf"^{field}:\s*(\d+) kB", Path(path).read_text(), re.MULTILINE):
            return 1024 * int(match[1])
    return default


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"
