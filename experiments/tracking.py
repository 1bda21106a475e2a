"""Mirrors a run folder into MLflow. Only the sidecar process imports this."""

import importlib.metadata
import math
import os
import platform
import re
import shutil
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import Any

import mlflow
import yaml
from filelock import FileLock
from mlflow.entities import LoggedModelOutput, Metric, Param
from mlflow.exceptions import MlflowException
from mlflow.models import Model

import tandemrl
from tandemrl.experiments import run_folder, store
from tandemrl.experiments.metrics import read_rows

_MODEL_NAME = "model"
_PICKLE_MODULE = "mlflow.pytorch.pickle_module"


def warm_up() -> None:
    """Does the slow work that needs no run and writes nothing."""
    if store.sqlite_file(store.tracking_uri()):
        importlib.import_module("mlflow.store.tracking.sqlalchemy_store")
    _requirements()


def connect(uri: str) -> mlflow.MlflowClient:
    """A client. A new SQLite store appears whole or not at all, however many processes want it or get killed."""
    path = store.sqlite_file(uri)
    if path is not None and not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                scratch = Path(f"{path}.new")
                scratch.unlink(missing_ok=True)
                mlflow.MlflowClient(f"sqlite:///{scratch}").search_experiments(max_results=1)
                scratch.replace(path)
    return mlflow.MlflowClient(uri)


class Mirror:
    """One MLflow run. After a failed call, the next `update` carries on where that one stopped."""

    def __init__(self, folder: Path, params: dict[str, Any]) -> None:
        self.run_id: str | None = None
        self._folder = folder
        self._params = params
        self._started = _now()
        self._described = False
        self._model_id: str | None = None
        self._rows_read = 0
        self._unsent: list[Metric] = []

    def update(self) -> None:
        """Creates the run if need be, and sends the new lines of metrics.jsonl."""
        rows = read_rows(self._folder / run_folder.METRICS)[self._rows_read :]
        self._rows_read += len(rows)
        # A metric keeps its timestamp when it is sent again, so MLflow sees the repeat and drops it.
        self._unsent += [
            Metric(_key(name), math.nan if value is None else value, _now(), row["step"])
            for row in rows
            for name, value in row.items()
            if name != "step"
        ]
        run_id = self.run_id or self._create()
        if not self._described:
            self._client.log_batch(run_id, params=self._flat_params())
            self._described = True
        if self._unsent:
            self._client.log_batch(run_id, metrics=self._unsent)
            self._unsent = []

    def log_model(self, pickled: Path, step: int) -> None:
        assert self.run_id is not None
        if self._model_id is None:
            model = self._client.create_logged_model(self._experiment_id, name=_MODEL_NAME, source_run_id=self.run_id)
            self._model_id = model.model_id
        with tempfile.TemporaryDirectory(dir=pickled.parent) as scratch:
            _write_model(Path(scratch), pickled, Model(run_id=self.run_id, model_id=self._model_id))
            self._client.log_model_artifacts(self._model_id, scratch)
        self._client.log_outputs(self.run_id, [LoggedModelOutput(self._model_id, step)])
        self._client.finalize_logged_model(self._model_id, "READY")

    def log_files(self) -> None:
        assert self.run_id is not None
        for name in (run_folder.CONFIG, run_folder.CURVE, run_folder.GIF):
            if (self._folder / name).exists():
                self._client.log_artifact(self.run_id, str(self._folder / name))

    def end(self, status: str) -> None:
        assert self.run_id is not None
        self._client.set_terminated(self.run_id, status)

    def _create(self) -> str:
        self._client = connect(store.tracking_uri())
        self._experiment_id = self._experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME") or self._params["env_id"])
        tags = {"tandemrl.run_dir": str(self._folder), "tandemrl.version": tandemrl.__version__}
        run = self._client.create_run(self._experiment_id, self._started, tags, run_name=self._folder.name)
        self.run_id = run.info.run_id
        return run.info.run_id

    def _experiment(self, name: str) -> str:
        experiment = self._client.get_experiment_by_name(name)
        if experiment is None:
            try:
                return self._client.create_experiment(name)
            except MlflowException:
                # Another run may have created it in between.
                if (experiment := self._client.get_experiment_by_name(name)) is None:
                    raise
        return experiment.experiment_id

    def _flat_params(self) -> list[Param]:
        params = dict(self._params)
        params |= {f"env_kwargs.{name}": value for name, value in params.pop("env_kwargs").items()}
        return [Param(_key(name), str(value)) for name, value in params.items()]


def _write_model(folder: Path, pickled: Path, model: Model) -> None:
    """Lays out MLflow's PyTorch flavour. `mlflow.pytorch.save_model` would import torch, which takes seconds."""
    (folder / "data").mkdir()
    shutil.copy(pickled, folder / "data" / "model.pth")
    (folder / "data" / "pickle_module_info.txt").write_text(_PICKLE_MODULE)
    (folder / "requirements.txt").write_text("\n".join(_requirements()) + "\n")
    python = platform.python_version()
    environment = {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
    (folder / "python_env.yaml").write_text(yaml.safe_dump(environment))
    conda = {"name": "mlflow-env", "dependencies": [f"python={python}", "pip", {"pip": _requirements()}]}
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
def _requirements() -> list[str]:
    pins = [f"{name}=={importlib.metadata.version(name).partition('+')[0]}" for name in ("torch", "cloudpickle")]
    return [f"mlflow=={mlflow.__version__}", *pins, f"tandemrl=={tandemrl.__version__}"]


def _key(name: str) -> str:
    """A name that MLflow accepts: a single bad one would fail its whole batch."""
    return "/".join(filter(None, re.sub(r"[^\w./ -]", "_", name).split("/")))[:250]


def _now() -> int:
    return int(time.time() * 1000)
