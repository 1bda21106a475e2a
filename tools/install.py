"""Install the pinned dependencies and this checkout in the running Python's environment. `make setup` runs this.

Any arguments go to `pip install`. It uses only the standard library, since nothing else is installed yet.
"""

import importlib.metadata
import platform
import re
import runpy
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MANUAL = "docs/getting-started.md"
CUDA_NEEDS = {13: (580, 7.5), 12: (525, 5.2)}
"""The oldest driver and the lowest compute capability that each major version of CUDA runs on."""
DEFAULT_CUDA = 13
"""The CUDA of the pinned torch's default build for Linux."""


@dataclass(frozen=True)
class Torch:
    """An installed torch, with the major version of its CUDA, or None if it was built without."""

    version: str
    cuda: int | None


@dataclass(frozen=True)
class Gpu:
    """The major version of the NVIDIA driver, and the compute capability of the oldest GPU."""

    driver: int
    capability: float

    def runs(self, cuda: int) -> bool:
        """Whether programs built for this major version of CUDA run here."""
        if cuda not in CUDA_NEEDS:
            return False
        driver, capability = CUDA_NEEDS[cuda]
        return self.driver >= driver and self.capability >= capability


def find_torch() -> Torch | None:
    """This environment's torch. It is not imported, since its dependencies may be missing."""
    try:
        package = importlib.metadata.distribution("torch")
    except importlib.metadata.PackageNotFoundError:
        return None
    cuda = runpy.run_path(str(package.locate_file("torch/version.py")))["cuda"]
    return Torch(package.version, int(cuda.split(".")[0]) if cuda else None)


def find_gpu() -> Gpu | None:
    """What nvidia-smi reports. It is None without a working driver, or with one too old to answer this query."""
    query = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, check=True, capture_output=True, text=True, timeout=60).stdout
        rows = [line.split(",") for line in answer.strip().splitlines()]
        return Gpu(int(rows[0][0].split(".")[0]), min(float(capability) for _, capability in rows))
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return None


def torch_to_keep(pinned: str) -> Torch | None:
    """The installed torch, unless it is a default build of another version, which the pin then replaces."""
    torch = find_torch()
    if torch is None or torch.version.partition("+")[0] == pinned:
        return torch
    is_default_build = torch.cuda == DEFAULT_CUDA or platform.system() != "Linux"
    return None if is_default_build else torch


def require_supported(torch: Torch) -> None:
    """Exits if this torch is older than pyproject.toml allows."""
    [oldest] = re.findall(r'"torch>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())
    found, needed = ([int(part) for part in re.findall(r"\d+", text)[:2]] for text in (torch.version, oldest))
    if found < needed:
        sys.exit(f"tandemrl needs torch {oldest} or newer, not {torch.version}. Install one as {MANUAL} shows.")


def device_note(cuda: int | None, gpu: Gpu | None) -> str:
    """Where tandemrl will run, given the CUDA of its torch, and what to do if that leaves a GPU idle."""
    if gpu is None:
        return "No usable NVIDIA GPU was found, so tandemrl will run on the CPU."
    found = f"Found an NVIDIA GPU with driver {gpu.driver} and compute capability {gpu.capability}"
    if cuda and gpu.runs(cuda):
        return f"{found}: adding jax[cuda{cuda}]."
    build = f"is built for CUDA {cuda}" if cuda else "has no CUDA"
    if usable := next(filter(gpu.runs, CUDA_NEEDS), None):
        remedy = f"To use the GPU, start from a torch for CUDA {usable}, as {MANUAL} shows."
    else:
        remedy = "The GPU needs at least driver {} and compute capability {}.".format(*CUDA_NEEDS[min(CUDA_NEEDS)])
    return f"{found}, but torch {build}, so tandemrl will run on the CPU. {remedy}"


def pip_install(*arguments: str) -> None:
    """Runs pip with its progress shown. If it fails, this exits with its status."""
    sys.stdout.flush()
    if status := subprocess.call([sys.executable, "-m", "pip", "install", *arguments]):
        sys.exit(status)


def main(pip_flags: list[str]) -> None:
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if line and not line.startswith("#"))
    gpu = find_gpu()
    print("Installing the pinned dependencies. The first time, this takes a few minutes.")
    if kept := torch_to_keep(pins["torch"]):
        require_supported(kept)
        print(f"Keeping the installed torch {kept.version}.")
        pins["torch"] = kept.version
    elif platform.system() == "Linux":
        print(f"On Linux, torch's default build brings about 3 GB of CUDA {DEFAULT_CUDA} libraries, even with no GPU.")
        print(f"To avoid that, press Ctrl-C and install a CPU torch first, as {MANUAL} shows.")
        if gpu and not gpu.runs(DEFAULT_CUDA):
            print(device_note(DEFAULT_CUDA, gpu))

    with tempfile.TemporaryDirectory() as folder:
        requirements = Path(folder, "requirements.txt")
        requirements.write_text("".join(f"{name}=={version}\n" for name, version in pins.items()))
        pip_install(*pip_flags, "-r", str(requirements))
        # JAX must share torch's CUDA libraries. Those of two major versions would overwrite each other.
        torch = find_torch()
        cuda = torch.cuda if torch else None
        note = device_note(cuda, gpu)
        if gpu and cuda and gpu.runs(cuda):
            print(note)
            pip_install(*pip_flags, "-r", str(requirements), f"jax[cuda{cuda}]=={pins['jax']}")
            note = f"tandemrl will run on the GPU, with CUDA {cuda}."
    pip_install("--quiet", "--no-deps", "--no-build-isolation", "--editable", str(ROOT))
    print(note)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
