"""How much memory a device has left."""

import contextlib
import math
import re
import sys
from pathlib import Path

import torch


def free_memory(device: torch.device) -> float:
    """The bytes that this process can still take on `device`, or infinity where the system does not tell."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    if sys.platform == "win32":
        return math.inf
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


def in_words(count: float) -> str:
    """A number of bytes, as in "1.5 GB"."""
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"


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
