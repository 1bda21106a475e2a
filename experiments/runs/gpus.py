"""The machine's GPUs, found without starting CUDA, so that a process can still be confined to one of them."""

import os
import subprocess


def visible_gpus() -> list[str]:
    """The GPUs that this process may use, each as a value for CUDA_VISIBLE_DEVICES."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in visible.split(",") if name]
    try:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()
    except (OSError, subprocess.CalledProcessError):
        return []
