"""A run's staged policy as an MLflow model. `mlflow.pytorch.save_model` would import torch, which takes seconds."""

import importlib.metadata
import importlib.resources
import json
import platform
import shutil
import zipfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from mlflow.models import Model, ModelSignature
from mlflow.types import Schema, TensorSpec

from tandemrl.experiments.storage import run_folder

_PICKLE_MODULE = "mlflow.pytorch.pickle_module"
_LOADER = "served_policy"


def write_model(folder: Path, run: Path, model: Model) -> None:
    """Fills `folder` with an MLflow model of the policy that is staged in the folder `run`.

    Its PyTorch flavour is the policy itself. Its `pyfunc` flavour is the copy that needs no tandemrl, if there is one.
    """
    (folder / "data").mkdir()
    shutil.copy(run / run_folder.MODEL, folder / "data" / "model.pth")
    (folder / "data" / "pickle_module_info.txt").write_text(_PICKLE_MODULE)
    model.add_flavor("pytorch", model_data="data", pytorch_version=importlib.metadata.version("torch"), code=None)
    loading: dict[str, Any] = {"loader_module": "mlflow.pytorch", "data": "data", "config": {"device": None}}
    packages = ["torch", "cloudpickle"]
    served = run / run_folder.SERVED_MODEL
    if served.is_file() and not served.is_symlink():
        interface = _unpack(served, folder)
        loading = {"loader_module": _LOADER, "data": "served", "code": "code"}
        packages = interface["requirements"]
        model.signature = ModelSignature(_schema(interface["inputs"], "obs"), _schema(interface["outputs"], "action"))
        if "initial_carry" in interface:
            model.metadata = {"initial_carry": interface["initial_carry"]}
    python = platform.python_version()
    environments = {"conda": "conda.yaml", "virtualenv": "python_env.yaml"}
    model.add_flavor("python_function", **loading, python_version=python, env=environments)
    _write_environments(folder, python, [pinned(name) for name in ("mlflow", *packages)])
    model.save(str(folder / "MLmodel"))


@cache
def pinned(name: str) -> str:
    """A requirement for the version that is installed, without a build's mark such as +cpu, which no index has."""
    try:
        return f"{name}=={importlib.metadata.version(name).partition('+')[0]}"
    except importlib.metadata.PackageNotFoundError:  # The run was trained elsewhere.
        return name


def _unpack(served: Path, folder: Path) -> dict[str, Any]:
    """Puts the standalone policy and the code that serves it into the model's folder. Returns its interface."""
    with zipfile.ZipFile(served) as archive:
        archive.extractall(folder / "served", ["policy.pkl", "interface.json"])
    (folder / "code").mkdir()
    source = importlib.resources.files("tandemrl.experiments.deploy") / "serving.py"
    (folder / "code" / f"{_LOADER}.py").write_bytes(source.read_bytes())
    return json.loads((folder / "served" / "interface.json").read_bytes())


def _schema(arrays: dict[str, dict[str, Any]], plain: str) -> Schema:
    """The arrays' types. One that is alone and called `plain` gets no name, so that it is passed as a bare array."""
    return Schema(
        [
            TensorSpec(np.dtype(array["dtype"]), (-1, *array["shape"]), None if list(arrays) == [plain] else name)
            for name, array in arrays.items()
        ]
    )


def _write_environments(folder: Path, python: str, requirements: list[str]) -> None:
    (folder / "requirements.txt").write_text("\n".join(requirements) + "\n")
    environment = {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
    (folder / "python_env.yaml").write_text(yaml.safe_dump(environment))
    conda = {"name": "mlflow-env", "dependencies": [f"python={python}", "pip", {"pip": requirements}]}
    (folder / "conda.yaml").write_text(yaml.safe_dump(conda))
