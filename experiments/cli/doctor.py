"""`tandemrl doctor`. It prints the versions before it imports torch and JAX, in case one of them cannot load."""

import importlib.metadata
import platform
import shutil

from tandemrl._errors import InputError
from tandemrl._version import __version__
from tandemrl.experiments.cli.parser import Parser
from tandemrl.experiments.config.systems import WINDOWS_ADVICE, on_windows

_PACKAGES = "torch", "jax", "jaxlib", "gymnasium", "tensordict", "numpy", "mlflow"


def run(parser: Parser, arguments: list[str]) -> None:
    """Show versions and devices, and check that torch and JAX share memory."""
    parser.read(arguments)
    _show("tandemrl", __version__)
    _show("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    if on_windows():
        _show("note", WINDOWS_ADVICE)
    for name in _PACKAGES:
        try:
            _show(name, importlib.metadata.version(name))
        except importlib.metadata.PackageNotFoundError:
            _show(name, "not installed")

    import jax
    import torch

    from tandemrl.bridge.interop.devices import resolve_device

    gpus = {f"cuda:{index}": torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())}
    _show("torch devices", ", ".join(["cpu", *(f"{device} ({name})" for device, name in gpus.items())]))
    if not gpus and shutil.which("nvidia-smi"):
        _show("note", "an NVIDIA driver is installed, but this torch sees no GPU")
    sharing = [_check_sharing(device) for device in ("cpu", *gpus)]
    _show("JAX devices", ", ".join(str(device) for device in jax.devices()))
    _show("default device", str(resolve_device(None)))
    if not all(sharing):
        raise SystemExit(1)


def _check_sharing(device: str) -> bool:
    """Hands an array over in each direction, and prints and returns whether its address stayed the same."""
    import torch

    from tandemrl.bridge.interop.devices import resolve_device
    from tandemrl.bridge.interop.dlpack import to_jax, to_torch

    try:
        tensor = torch.ones(1024, device=resolve_device(device))
    except InputError as error:
        _show(f"DLPack on {device}", f"unusable. {error}")
        return False
    array = to_jax(tensor)
    doubled = array * 2
    shared = {
        "torch to JAX": array.unsafe_buffer_pointer() == tensor.data_ptr(),
        "JAX to torch": to_torch(doubled).data_ptr() == doubled.unsafe_buffer_pointer(),
    }
    findings = (f"{way} {'shares memory' if same else 'COPIES'}" for way, same in shared.items())
    _show(f"DLPack on {device}", ", ".join(findings))
    return all(shared.values())


def _show(name: str, value: str) -> None:
    print(f"{name:<18}{value}", flush=True)
