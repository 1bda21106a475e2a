"""Judges a run's sizes before it starts: against the memory that is free, and against its step budget."""

import contextlib
import math
import re
import resource
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tandemrl._errors import InputError

if TYPE_CHECKING:
    import torch

    from tandemrl.jaxenvs.core import Env

_FEWEST_ROLLOUTS = 10
_SCALARS = 14
"""The bytes of a transition's reward, flags and episode totals."""


def check_memory(values: dict[str, Any], env: "Env", device: "torch.device") -> None:
    """Counts each twice: a checkpoint copies the replay memory, and a learner copies the rollout."""
    import jax

    from tandemrl.jaxenvs.spaces import space_structs

    obs, action = (jax.tree.leaves(space_structs(space)) for space in (env.observation_space, env.action_space))
    row = 2 * sum(part.size * part.dtype.itemsize for part in obs) + _SCALARS
    row += sum(part.size * (4 if part.dtype.kind == "f" else 8) for part in action)
    needs = [
        (2 * row * rows, f"{name} of {rows:,} transitions needs {_size(row * rows)}, and as much again {copy}", flag)
        for name, rows, copy, flag in [
            ("A replay memory", values.get("buffer_size") or 0, "to be saved", "--buffer-size"),
            ("A rollout", _rollout(values), "to be learned from", "--num-envs or --num-steps"),
        ]
    ]
    free = free_memory(device)
    if sum(size for size, _, _ in needs) > free:
        _, need, flag = max(needs)
        raise InputError(f"{need}, but {_size(free)} is free on {device}. Lower {flag}.")


def warn_if_short(values: dict[str, Any]) -> None:
    total, rollout = values["total_timesteps"], _rollout(values)
    if values.get("learning_starts", 0) >= total:
        message = f"learning_starts is {values['learning_starts']:,}, so these {total:,} steps make no update."
        warnings.warn(f"{message} Lower --learning-starts, or raise --total-timesteps.", stacklevel=2)
    elif total < _FEWEST_ROLLOUTS * rollout:
        message = f"{total:,} steps are only {math.ceil(total / rollout)} rollouts of {values['num_envs']:,} envs,"
        warnings.warn(f"{message} too few to learn from. Lower --num-envs, or raise --total-timesteps.", stacklevel=2)


def free_memory(device: "torch.device") -> float:
    """The bytes that this process can still take, or infinity where the system does not tell."""
    if device.type == "cuda":
        import torch

        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    free = [_field("/proc/meminfo", "MemAvailable", math.inf)]
    for limit, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (most := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            free.append(most - _field("/proc/self/status", used, 0))
    for path in _cgroup_limits():
        with contextlib.suppress(OSError, ValueError):  # no such controller, or "max"
            free.append(int(path.read_text()) - _field("/proc/self/status", "RssAnon", 0))
    return max(min(free), 0)


def _cgroup_limits() -> list[Path]:
    root, folders = Path("/sys/fs/cgroup"), [Path()]
    with contextlib.suppress(OSError):
        for group in re.findall(r"^\d+:(?:memory)?:/(.*)", Path("/proc/self/cgroup").read_text(), re.MULTILINE):
            folders += [Path(group), *Path(group).parents]
    return [path for f in folders for path in (root / f / "memory.max", root / "memory" / f / "memory.limit_in_bytes")]


def _field(path: str, name: str, default: float) -> float:
    with contextlib.suppress(OSError):
        if match := re.search(rf"^{name}:\s*(\d+) kB", Path(path).read_text(), re.MULTILINE):
            return 1024 * int(match[1])
    return default


def _rollout(values: dict[str, Any]) -> int:
    return values["num_envs"] * (values.get("num_steps") or 1)


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"
