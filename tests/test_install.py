"""`make setup` on machines with and without a GPU, and the command on Windows. pip and nvidia-smi are stand-ins."""

import importlib.metadata
import os
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tandemrl._errors import InputError
from tandemrl.experiments.cli import dispatch as cli

ROOT = Path(__file__).parents[1]
PINS = dict(re.findall(r"^([\w.-]+)==(.+)$", (ROOT / "requirements.txt").read_text(), re.MULTILINE))
PINNED = PINS["torch"]
DOWNLOAD = "GB of CUDA"


@pytest.fixture
def setup(tmp_path, monkeypatch, capsys):
    """Runs the installer. Returns what it said before pip began and afterwards, torch's pin, and JAX's extras."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(
        "importlib.metadata.distribution",
        lambda name: next(iter(importlib.metadata.distributions(name=name, path=[str(tmp_path)])), None) or missing(),
    )

    def missing():
        raise importlib.metadata.PackageNotFoundError

    def put_torch(version, cuda):
        for folder in ("torch", "torch.dist-info"):
            (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / "torch.dist-info" / "METADATA").write_text(f"Name: torch\nVersion: {version}\n")
        (tmp_path / "torch" / "version.py").write_text(f"cuda = {cuda!r}\n")
        os.utime(tmp_path, (0, 0))  # importlib lists a folder again only when its time has changed

    def run(smi=None, torch=None, system="Linux", status=0):
        calls = []

        def pip(command):
            pins = Path(command[command.index("-r") + 1]).read_text().split() if "-r" in command else []
            calls.append((capsys.readouterr().out, command, dict(pin.split("==") for pin in pins)))
            if pins and not (torch and f"torch=={torch[0]}" in pins):
                put_torch(PINNED, "13.0" if system == "Linux" else None)
            return status

        monkeypatch.setattr("subprocess.call", pip)
        monkeypatch.setattr("platform.system", lambda: system)
        if torch:
            put_torch(*torch)
        if smi:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{smi}\n")
            (tmp_path / "nvidia-smi").chmod(0o755)
        runpy.run_path(str(ROOT / "tools" / "install.py"))["main"](["--no-compile"])

        (before, first, pins), *_, (_, last, _) = calls
        assert "--no-compile" in first and "--quiet" not in first and "--editable" in last
        assert pins | {"torch": PINNED} == PINS
        extras = re.findall(rf"jax\[(\w+)\]=={PINS['jax']}", str([command for _, command, _ in calls]))
        return before, capsys.readouterr().out, pins["torch"], extras

    return run


@pytest.mark.parametrize("smi", [None, "echo NVIDIA-SMI has failed; exit 9", "true", "echo '580.65.06, [N/A]'"])
def test_with_no_gpu_the_download_is_announced_before_it_starts(setup, smi):
    before, after, pin, extras = setup(smi)
    assert DOWNLOAD in before and "CPU torch" in before
    assert "on the CPU" in after
    assert (pin, extras) == (PINNED, [])


def test_macos_hears_nothing_of_cuda_and_follows_the_pin(setup):
    before, _, pin, _ = setup(system="Darwin", torch=("2.11.0", None))
    assert DOWNLOAD not in before
    assert pin == PINNED


@pytest.mark.parametrize("version", [f"{PINNED}+cpu", "2.12.1+cpu", "2.12.1"])
def test_a_cpu_torch_is_kept_even_beside_a_gpu(setup, version):
    before, after, pin, extras = setup("echo 580.65.06, 9.0", (version, None))
    assert DOWNLOAD not in before
    assert "start from a torch for CUDA 13" in after
    assert (pin, extras) == (version, [])


def test_a_cpu_torch_that_is_too_old_is_neither_used_nor_replaced(setup):
    with pytest.raises(SystemExit, match=r"or newer, not 2\.9\.1\+cpu"):
        setup(torch=("2.9.1+cpu", None))


def test_a_default_torch_follows_the_pin(setup):
    before, _, pin, _ = setup(torch=("2.12.1", "13.0"))
    assert DOWNLOAD in before
    assert pin == PINNED


@pytest.mark.parametrize(
    ("gpus", "torch", "extra"),
    [
        ("580.65.06, 7.5", None, "cuda13"),
        ("590.48.01, 9.0", (f"{PINNED}+cu126", "12.6"), "cuda12"),
        ("535.104.05, 7.0", ("2.11.0+cu126", "12.6"), "cuda12"),
    ],
)
def test_jax_gets_the_cuda_of_torch(setup, gpus, torch, extra):
    _, after, _, extras = setup(f"echo {gpus}", torch)
    assert extras == [extra]
    assert "on the GPU" in after


@pytest.mark.parametrize(
    ("smi", "advice"),
    [
        ("echo 575.57.08, 9.0", "torch for CUDA 12"),
        ("echo 580.65.06, 9.0; echo 580.65.06, 7.0", "torch for CUDA 12"),
        ("echo 515.65.01, 8.0", "at least driver 525"),
    ],
)
def test_cuda_13_is_not_chosen_where_it_cannot_run(setup, smi, advice):
    before, after, _, extras = setup(smi)
    assert advice in before and advice in after
    assert extras == []


def test_a_failure_of_pip_fails_the_setup(setup):
    with pytest.raises(SystemExit, match="3"):
        setup(status=3)


def test_the_manual_has_the_pinned_torch_and_every_extra():
    manual = (ROOT / "docs" / "getting-started.md").read_text()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert re.findall(r"torch==(\S+)", manual) == [PINNED]
    assert [name for name in extras if f"`{name}`" not in manual] == []


def test_make_on_windows_points_to_wsl2(tmp_path):
    for name in ("Makefile", "requirements.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    environment = {"PATH": os.environ["PATH"], "OS": "Windows_NT"}
    done = subprocess.run(["make", "demo"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode and "WSL2" in done.stderr
    assert not (tmp_path / ".venv").exists()


@pytest.mark.slow
def test_help_and_loading_need_no_module_that_windows_lacks(tmp_path):
    code = """
import builtins, platform
platform.system = lambda: "Windows"
def as_on_windows(name, globals=None, *rest, real=builtins.__import__, **keywords):
    if name in ("resource", "fcntl", "pwd", "grp", "termios") and globals["__name__"].startswith("tandemrl"):
        raise ModuleNotFoundError(name)
    return real(name, globals, *rest, **keywords)
builtins.__import__ = as_on_windows
import tandemrl
from tandemrl.experiments.cli import main
[getattr(tandemrl, name) for name in tandemrl.__all__]
main(["train", "dqn", "--help"])
"""
    assert "--learning-rate" in subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)


@pytest.mark.parametrize(
    "command",
    [
        "train dqn --env-id CartPole-v1",
        "train dqn --env-id CartPole-v1 --seeds 1 2 --jobs 2",
        "tune dqn --env-id CartPole-v1",
        "resume saved --trust-code",
    ],
)
def test_a_run_on_windows_points_to_wsl2_and_writes_nothing(command, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests" / "fixtures" / "format-1" / "stopped" / "dqn", tmp_path / "saved")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("platform.system", lambda: "Windows")
    before = {path: path.read_bytes() for path in tmp_path.glob("saved/[!.]*")}
    with pytest.raises(InputError, match="WSL2"):
        cli.dispatch(command.split())
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]
    assert {path: path.read_bytes() for path in tmp_path.glob("saved/[!.]*")} == before
