"""The package as users install it: from a wheel, a folder or a git URL."""

import ast
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = ["jaxenvs", "bridge", "agents", "experiments"]
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]


def run(*command, **options):
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_project(destination):
    """A copy to build from, so that no build output lands in the checkout."""
    for folder in [*FOLDERS, "src"]:
        ignored = shutil.ignore_patterns("__pycache__", "*.egg-info")
        shutil.copytree(ROOT / folder, destination / folder, symlinks=True, ignore=ignored)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, destination)
    return destination


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", folder, copy_project(folder / "project"))
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_module_and_preset_under_one_name(wheel):
    expected = {f"tandemrl/{path.name}" for path in (ROOT / "src/tandemrl").iterdir() if path.is_file()}
    for folder in FOLDERS:
        files = [path for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".toml")]
        expected |= {f"tandemrl/{path.relative_to(ROOT).as_posix()}" for path in files}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    assert any(name.endswith(".toml") for name in expected)


@pytest.mark.parametrize("origin", ["wheel", "folder", "git"])
@pytest.mark.slow
def test_an_install_gives_a_command_that_works_outside_the_checkout(origin, wheel, tmp_path):
    source = wheel if origin == "wheel" else copy_project(tmp_path / "project")
    if origin == "git":
        if not shutil.which("git"):
            pytest.skip("needs git")
        git = ["git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
        run(*git, "init")
        run(*git, "add", ".")
        run(*git, "commit", "--no-gpg-sign", "--message", "Add the project")
        source = f"git+{source.as_uri()}"
    target = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "--target", target, source)

    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(target)}}
    assert "train" in run(target / "bin" / "tandemrl", "--help", **outside)
    location = run(
        sys.executable, "-c", "import tandemrl.experiments.cli.dispatch as cli; print(cli.__file__)", **outside
    )
    assert Path(location.strip()).is_relative_to(target)


def test_importing_the_package_loads_neither_torch_nor_jax(tmp_path):
    run(sys.executable, "-c", "import sys, tandemrl; assert not {'torch', 'jax'} & set(sys.modules)", cwd=tmp_path)


def test_every_dependency_has_a_plain_pin_within_its_range():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if line and not line.startswith("#"))
    assert not any("+" in version or "/" in version for version in pins.values())
    for dependency in map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]):
        assert pins[canonicalize_name(dependency.name)] in dependency.specifier


def test_every_package_that_the_source_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = [line for lines in project["optional-dependencies"].values() for line in lines]
    declared = {canonicalize_name(Requirement(line).name) for line in project["dependencies"] + optional}
    imported = set()
    for path in (path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                imported.update(name.partition(".")[0] for name in names)
    providers = importlib.metadata.packages_distributions()
    outside = imported - sys.stdlib_module_names - {"tandemrl"}
    assert [name for name in outside if not declared & {*map(canonicalize_name, providers.get(name, [name]))}] == []
