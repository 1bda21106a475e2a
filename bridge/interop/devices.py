"""Pairs each torch device with the JAX device that shares its memory."""

import functools
import os
import sys
import warnings
import zlib
from pathlib import Path

import jax
import torch

from tandemrl._errors import InputError
from tandemrl.bridge.interop import compile_cache


def _jax_gpus() -> list[jax.Device]:
    try:
        return list(jax.local_devices(backend="cuda"))
    except RuntimeError:
        return []


def _missing_jax_cuda(device: torch.device | str) -> str:
    if sys.platform == "win32":
        return f'torch can use {device}, but JAX has no CUDA build for Windows. Use WSL2, or choose the device "cpu".'
    major = (torch.version.cuda or "13").split(".")[0]
    return (
        f"torch can use {device} but JAX cannot. Install JAX for the same CUDA version with "
        f'`pip install "jax[cuda{major}]=={jax.__version__}"`, or choose the device "cpu".'
    )


@functools.cache
def _default_device_type() -> str:
    if not torch.cuda.is_available():
        return "cpu"
    if _jax_gpus():
        return "cuda"
    warnings.warn(f"Running on the CPU: {_missing_jax_cuda('the GPU')}", RuntimeWarning, stacklevel=4)
    return "cpu"


def resolve_device(device: str | torch.device | None) -> torch.device:
    """The device that both libraries will use. `None` takes the current GPU if both can use it, else the CPU."""
    if device is None:
        device = _default_device_type()
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError):
        raise InputError(f'Unknown device {device!r}. Use "cpu", "cuda" or "cuda:N".') from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise InputError(
                f"torch {torch.__version__} cannot use {device}. On a machine with an NVIDIA GPU, install a CUDA build "
                'of both libraries with `pip install --force-reinstall torch "jax[cuda13]"`; otherwise choose "cpu".'
            )
        device = with_index(device)
        if device.index >= torch.cuda.device_count():
            raise InputError(f"There is no {device}: torch sees {torch.cuda.device_count()} GPU(s).")
    jax_device(device)
    return device


def with_index(device: torch.device) -> torch.device:
    """The device as its tensors name it. `cuda` means the current GPU, but does not compare equal to `cuda:0`."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def is_asynchronous(device: torch.device) -> bool:
    """Whether the host queues work for the device and goes on, as for a GPU.

    All that the bridge does differently there hangs on this answer, so a test can run that path on a CPU.
    """
    return device.type != "cpu"


def wait_for_torch(device: torch.device) -> None:
    """Waits for the work that torch has queued. It goes before any work of JAX's that imports nothing."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@functools.cache
def jax_device(device: torch.device) -> jax.Device:
    """The JAX device behind a torch one."""
    if device.type == "cpu":
        return jax.local_devices(backend="cpu")[0]
    if device.type != "cuda":
        raise InputError(f'torch and JAX cannot share memory on {device}. Use "cpu", "cuda" or "cuda:N".')
    # DLPack numbers a GPU by its hardware id, which need not be its position in JAX's list.
    for gpu in _jax_gpus():
        if gpu.local_hardware_id == device.index:
            return gpu
    raise InputError(_missing_jax_cuda(device))


def default_generator(device: torch.device) -> torch.Generator:
    """The generator that torch draws from on `device`."""
    if device.type == "cpu":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[device.index]


def restore_stream(generator: torch.Generator, state: torch.Tensor) -> None:
    """Continues a saved random stream.

    A state saved on a CPU does not fit a GPU's generator, nor the reverse. It then serves as the seed of a new stream.
    """
    state = state.cpu()
    if state.shape == generator.get_state().shape:
        generator.set_state(state)
    else:
        generator.manual_seed(zlib.crc32(state.numpy().tobytes()))


def use_compilation_cache() -> None:
    """Keeps compiled programs between processes: in $JAX_COMPILATION_CACHE_DIR, or else the user's cache folder."""
    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        try:
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tandemrl" / "jax"
            folder.mkdir(parents=True, exist_ok=True)
        except (OSError, RuntimeError):  # no writable home folder: compile every time
            return
        compile_cache.drop_oldest(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))
    compile_cache.drop_damaged(Path(jax.config.jax_compilation_cache_dir))  # type: ignore[attr-defined]
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
