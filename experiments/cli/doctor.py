"""`tandemrl doctor`: versions, devices, and whether a hand-over really shares memory."""

import importlib.metadata
import platform
import shutil

from tandemrl import __version__
from tandemrl._errors import InputError


def report() -> bool:
    """Prints the findings, and returns whether all is well."""
    _show("tandemrl", __version__)
    _show("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for name in ("torch", "jax", "jaxlib", "gymnasium", "tensordict", "numpy", "mlflow"):
        try:
            _show(name, importlib.metadata.version(name))
        except importlib.metadata.PackageNotFoundError:
            _show(name, "not installed")

    import torch

    from tandemrl.bridge.interop.devices import resolve_device

    gpus = {f"cuda:{index}": torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())}
    _show("torch devices", ", ".join(["cpu", *(f"{device} ({name})" for device, name in gpus.items())]))
    if not gpus and shutil.which("nvidia-smi"):
        _show("note", "an NVIDIA driver is installed, but this torch sees no GPU")
    checks = [_check_sharing(device) for device in ("cpu", *gpus)]

    import jax

    _show("JAX devices", ", ".join(str(device) for device in jax.devices()))
    _show("default device", str(resolve_device(None)))
    return all(checks)


def _check_sharing(name: str) -> bool:
    import torch

    from tandemrl.bridge.interop.devices import resolve_device
    from tandemrl.bridge.interop.dlpack import to_jax, to_torch

    try:
        tensor = torch.ones(1024, device=resolve_device(name))
    except InputError as error:
        _show(f"DLPack on {name}", f"unusable. {error}")
        return False
    array = to_jax(tensor)
    doubled = array * 2
    shared = {
        "torch to JAX": array.unsafe_buffer_pointer() == tensor.data_ptr(),
        "JAX to torch": to_torch(doubled).data_ptr() == doubled.unsafe_buffer_pointer(),
    }
    _show(f"DLPack on {name}", ", ".join(f"{way} {'shares memory' if ok else 'COPIES'}" for way, ok in shared.items()))
    return all(shared.values())


def _show(name: str, value: str) -> None:
    print(f"{name:<18}{value}", flush=True)
