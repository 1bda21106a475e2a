"""Run one case in an empty folder, and gather what it did, how long it took and what it ran on."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
import tomllib
from dataclasses import asdict
from importlib.metadata import distributions, version
from pathlib import Path
from statistics import fmean
from typing import Any

import process
import venvs
from cases import EVAL_EPISODES, Case
from overlays import overlay

from tandemrl import __version__
from tandemrl.experiments.storage.metrics import RETURN, read_rows

WORKERS = venvs.HERE / "workers"
VENVS = {
    "sb3": "sb3",
    "sbx": "sb3",
    "rejax": "rejax",
    "gymnax": "gymnax",
    "envpool": "gymnax",
    "rltools": "rltools",
}
"""The virtual environment of each peer that needs one."""
PACKAGES = {
    "tandemrl": ("torch", "jax", "mlflow"),
    "sb3": ("stable_baselines3", "torch", "gymnasium"),
    "sbx": ("sbx_rl", "jax", "gymnasium"),
    "rejax": ("rejax", "gymnax", "jax"),
    "rltools": ("rltools", "mkl", "gymnasium"),
    "gymnax": ("gymnax", "jax"),
    "envpool": ("envpool",),
    "gymnasium": ("gymnasium", "numpy"),
}
"""The packages whose versions are recorded for each library."""


def interpreter(case: Case) -> Path:
    """The Python that runs the case. A peer's is installed first, if need be."""
    if case.library in VENVS and not overlay_name(case):
        return venvs.python(VENVS[case.library])
    return Path(sys.executable)


def overlay_name(case: Case) -> str | None:
    """The overlay of a peer in a GPU table, which lets it share our CUDA builds of torch and JAX."""
    if case.ours or not case.shares_packages:
        return None
    return "gpu-rejax" if case.library == "rejax" else "gpu-peers"


def overlays(case: Case) -> list[str]:
    """The folders to put on the case's path, installed first if need be."""
    name = overlay_name(case)
    return [str(overlay(name))] if name else []


def flags(settings: dict[str, Any]) -> list[str]:
    """The settings as tandemrl's command-line flags."""
    words = []
    for name, value in settings.items():
        words.append("--" + name.replace("_", "-"))
        if value is not True:
            words += map(str, value if isinstance(value, list) else [value])
    return words


def command(case: Case, seed: int) -> list[str]:
    """The command that runs the case, and leaves its results in the working directory."""
    python = interpreter(case)
    tandemrl = str(python), "-m", "tandemrl"
    if case.ours and case.job != "envs":
        fixed = {"env_id": case.env_id, "eval_episodes": EVAL_EPISODES, "run_dir": "run", "device": case.device}
        count = case.settings.get("seeds")
        seeds = {"seeds": [1000 * seed + number for number in range(count)]} if count else {"seed": seed}
        return [*tandemrl, "train", case.job, *flags(fixed | case.settings | seeds)]
    job = {"library": case.library, "seed": seed, "settings": case.settings}
    if case.job == "envs":
        worker = "step_envs"
    else:
        worker = "train_sb3" if case.library == "sbx" else f"train_{case.library}"
        worker += "_seeds" if "seeds" in case.settings else ""
        job |= {"agent": case.job, "env_id": case.env_id, "episodes": EVAL_EPISODES}
    return [str(python), str(WORKERS / f"{worker}.py"), json.dumps(job)]


def read_results(case: Case, folder: Path) -> dict[str, Any]:
    """What the case's command reported in `folder`."""
    if not case.ours or case.job == "envs":
        return json.loads((folder / "outcome.json").read_text())
    return _of_seeds(sorted(folder.glob("run/seed-*"))) if "seeds" in case.settings else _of_run(folder / "run")


def _of_seeds(folders: list[Path]) -> dict[str, Any]:
    """The seeds' total work, mean return and training curves. The compile time is the first seed's."""
    runs = list(map(_of_run, folders))
    totals = {name: sum(run[name] for run in runs) for name in ("steps", "updates")}
    rows = (read_rows(folder / "metrics.jsonl") for folder in folders)
    curves = [[(row["step"], round(row[RETURN])) for row in own if RETURN in row] for own in rows]
    del runs[0]["train"]  # A seed's own seconds are no measure of them all.
    return runs[0] | totals | {"return": fmean(run["return"] for run in runs), "curves": curves}


def _of_run(folder: Path) -> dict[str, Any]:
    result = json.loads((folder / "result.json").read_text())
    config = tomllib.loads((folder / "config.toml").read_text())
    return {
        "steps": result["steps"],
        "updates": result["updates"],
        "return": result["eval"]["mean"],
        "compile": result["timing"]["compile"],
        "train": result["timing"]["collect"] + result["timing"]["learn"],
        "num_envs": config["num_envs"],
        "num_steps": config["num_steps"],
    }


def machine(device: str = "cpu") -> str:
    """A description of this machine, as far as this process may use it."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    cores = len(os.sched_getaffinity(0))
    unit = "core" if cores == 1 else "cores"
    host = f"{cores} {unit} of {cpu}, {memory:.0f} GiB, Python {platform.python_version()}"
    return host if device == "cpu" else f"{host}, with one {gpu()}"


def gpu() -> str:
    """The name of the first GPU."""
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    return subprocess.run(query, check=True, capture_output=True, text=True).stdout.splitlines()[0]


def origin(device: str = "cpu", packages: tuple[str, ...] = ("torch", "jax")) -> dict[str, str]:
    """The machine, versions and date to record for work that used this Python's packages."""
    listed = [f"tandemrl {__version__}", *(f"{name} {version(name)}" for name in packages)]
    return {"machine": machine(device), "versions": ", ".join(listed), "date": time.strftime("%Y-%m-%d")}


def versions(case: Case) -> str:
    """The versions of the case's packages, as its own interpreter finds them."""
    site = [*overlays(case), *map(str, interpreter(case).parents[1].glob("lib/*/site-packages")), *sys.path]
    found = [next(iter(distributions(name=name, path=site))) for name in PACKAGES[case.library]]
    ours = [f"tandemrl {__version__}"] if case.ours else []
    return ", ".join(ours + [f"{package.name} {package.version}" for package in found])


def measure(case: Case, seed: int, log: Path, limit: float = process.TIME_LIMIT) -> dict[str, Any]:
    """Run one seed of the case with nothing compiled, and return what it did and what that cost."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "XLA_", "MLFLOW_"))}
    env["MLFLOW_DISABLE_TELEMETRY"] = "true"
    if case.device == "cpu":
        env |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    if overlay_name(case):
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [*overlays(case), env.get("PYTHONPATH")]))
    log.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="tandemrl-bench-") as folder:
        if case.ours:
            env["JAX_COMPILATION_CACHE_DIR"] = str(Path(folder, "compiled"))
        usage = process.run(command(case, seed), cwd=Path(folder), env=env, log=log, limit=limit)
        try:
            results = read_results(case, Path(folder))
        except (OSError, KeyError) as error:
            raise process.Failed(f"its results could not be read: {error!r}") from error
    return asdict(usage) | results | origin(case.device, ()) | {"versions": versions(case)}
