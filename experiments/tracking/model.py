"""A pickled policy as an MLflow model. `mlflow.pytorch.save_model` would import torch, which takes seconds."""

import importlib.metadata
import platform
import shutil
from functools import cache
from pathlib import Path

import mlflow
import yaml
from mlflow.models import Model

from tandemrl._version import __version__

_PICKLE_MODULE = "mlflow.pytorch.pickle_module"


def write_model(folder: Path, pickled: Path, model: Model) -> None:
    """Fills `folder` with the files of MLflow's PyTorch flavour, around the policy in the file `pickled`."""
    (folder / "data").mkdir()
    shutil.copy(pickled, folder / "data" / "model.pth")
    (folder / "data" / "pickle_module_info.txt").write_text(_PICKLE_MODULE)
    (folder / "requirements.txt").write_text("\n".join(requirements()) + "\n")
    python = platform.python_version()
    environment = {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
    (folder / "python_env.yaml").write_text(yaml.safe_dump(environment))
    conda = {"name": "mlflow-env", "dependencies": [f"python={python}", "pip", {"pip": requirements()}]}
    (folder / "conda.yaml").write_text(yaml.safe_dump(conda))
    model.add_flavor("pytorch", model_data="data", pytorch_version=importlib.metadata.version("torch"), code=None)
    model.add_flavor(
        "python_function",
        loader_module="mlflow.pytorch",
        data="data",
        pickle_module_name=_PICKLE_MODULE,
        python_version=python,
        env={"conda": "conda.yaml", "virtualenv": "python_env.yaml"},
        config={"device": None},
    )
    model.save(str(folder / "MLmodel"))


@cache
def requirements() -> list[str]:
    """The packages that loading the model needs, pinned to the installed versions."""
    pins = [f"{name}=={importlib.metadata.version(name).partition('+')[0]}" for name in ("torch", "cloudpickle")]
    return [f"mlflow=={mlflow.__version__}", *pins, f"tandemrl=={__version__}"]
