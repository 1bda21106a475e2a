"""The machine's GPUs, found without starting CUDA, so that a process can still be confined to one, or to none."""

import contextlib
import importlib.metadata
import os
import subprocess
import sys
from collections.abc import Iterator

_NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}


def visible_gpus() -> list[str]:
    """The GPUs that this process may use, each as a value for CUDA_VISIBLE_DEVICES."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in visible.split(",") if name]
    try:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()
    except (OSError, subprocess.CalledProcessError):
        return []


def can_use_one() -> bool:
    """Whether there is a GPU, and both torch and JAX are builds for it."""
    if os.environ.get("JAX_PLATFORMS") == "cpu" or not visible_gpus():
        return False
    jax_can = any("cuda" in plugin.name for plugin in importlib.metadata.entry_points(group="jax_plugins"))
    return jax_can and any(file.name == "libtorch_cuda.so" for file in importlib.metadata.files("torch") or ())


@contextlib.contextmanager
def hidden(hide: bool) -> Iterator[None]:
    """With `hide`, a context in which this process and its children start without any GPU.

    JAX opens every device that it sees, and so does torch's Adam, even for work on the CPU. That takes memory from the
    GPU's other users. A library that has started CUDA already is not affected.
    """
    before = {name: os.environ.get(name) for name in _NO_GPU if hide}
    if hide:
        os.environ.update(_NO_GPU)
        if "jax" in sys.modules:  # it has read its variable by now
            sys.modules["jax"].config.update("jax_platforms", "cpu")
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
