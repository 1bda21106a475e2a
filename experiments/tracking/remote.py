"""Calls to MLflow that are safe to repeat: a run gets each parameter, metric and model only once."""

import math
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import mlflow
from filelock import FileLock
from mlflow.entities import LoggedModelOutput, Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.models import Model

from tandemrl.experiments.tracking import store
from tandemrl.experiments.tracking.model import write_model

_IDENTITY = "tandemrl.id"
_MODEL = "tandemrl.model"
_LONGEST_VALUE = 6000
_TRAINING = {"mlflow.experimentKind": "custom_model_development"}
"""Without it, MLflow's pages open on their view for language models."""

Point = tuple[str, float | None, int, float]
"""A metric's name, value, step, and seconds since the run's start."""


def connect(uri: str) -> mlflow.MlflowClient:
    """A client for the store. A new SQLite store appears whole or not at all, even if processes race or are killed."""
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


def experiment_id(client: mlflow.MlflowClient, name: str) -> str:
    """The id of the experiment with this name, which is created if need be."""
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        try:
            return client.create_experiment(name, tags=_TRAINING)
        except MlflowException:
            # Another run may have created it in between.
            if (experiment := client.get_experiment_by_name(name)) is None:
                raise
    return experiment.experiment_id


class RemoteRun:
    """One run in MLflow, with a note of what it has been sent.

    After a failed call, discard the object and make a new one, which asks MLflow what really arrived.

    Args:
        identity: Our own id for the run, kept in a tag. The run is created if none has it.
        started: When the run began, in seconds since the epoch.
        tags: The tags that a new run starts with.
    """

    def __init__(
        self, client: mlflow.MlflowClient, experiment: str, identity: str, started: float, tags: dict[str, str]
    ) -> None:
        self._client = client
        self._experiment = experiment
        self._started = started
        query = f"tags.`{_IDENTITY}` = '{identity}'"
        found = client.search_runs([experiment], query, max_results=1, order_by=["attributes.run_id"])
        run = found[0] if found else client.create_run(experiment, self._time(0), tags | {_IDENTITY: identity})
        self.run_id: str = run.info.run_id
        self.status: str = run.info.status
        self._params = dict(run.data.params)
        self._tags = dict(run.data.tags)
        self._unread = set(run.data.metrics)
        """Metrics that the run had already, and whose steps are not yet in `_sent`."""
        self._sent: set[tuple[str, int]] = set()

    def set_labels(self, params: dict[str, Any], tags: dict[str, Any]) -> None:
        """Sets parameters and tags. MLflow never changes a parameter, so a new value becomes the tag `now.NAME`."""
        flat = _texts(params)
        new = {key: text for key, text in flat.items() if key not in self._params}
        changed = {f"now.{key}"[:250]: text for key, text in flat.items() if self._params.get(key, text) != text}
        labels = {key: text for key, text in (changed | _texts(tags)).items() if self._tags.get(key) != text}
        if new or labels:
            items = [Param(*item) for item in new.items()], [RunTag(*item) for item in labels.items()]
            self._client.log_batch(self.run_id, params=items[0], tags=items[1])
            self._params |= new
            self._tags |= labels

    def log_metrics(self, points: Iterable[Point]) -> None:
        """Sends the points that the run does not yet have under that name and step."""
        for key in sorted(self._unread):
            self._sent |= {(key, metric.step) for metric in self._client.get_metric_history(self.run_id, key)}
        self._unread.clear()
        # The time follows from the point, so MLflow also drops the repeat of a call that it had not yet answered.
        new = {
            (key, step): Metric(key, math.nan if value is None else value, self._time(seconds), step)
            for name, value, step, seconds in points
            if (key := _key(name), step) not in self._sent
        }
        if new:
            self._client.log_batch(self.run_id, metrics=list(new.values()))
            self._sent |= new.keys()

    def log_files(self, paths: Iterable[Path], place: str | None = None) -> None:
        """Uploads those of the files that exist, into the artifact folder `place`."""
        for path in paths:
            if path.is_file() and not path.is_symlink():  # A link in someone's folder could point at any file.
                self._client.log_artifact(self.run_id, str(path), place)

    def log_model(self, pickled: Path, step: int, version: str) -> None:
        """Uploads a pickled policy as the run's model, unless the run already has the model of this `version`."""
        if self._tags.get(_MODEL) == version or not pickled.is_file() or pickled.is_symlink():
            return
        model_id = self._client.create_logged_model(self._experiment, "model", source_run_id=self.run_id).model_id
        with tempfile.TemporaryDirectory(prefix="tandemrl-") as scratch:
            write_model(Path(scratch), pickled, Model(run_id=self.run_id, model_id=model_id))
            self._client.log_model_artifacts(model_id, scratch)
        self._client.finalize_logged_model(model_id, "READY")
        self._client.log_outputs(self.run_id, [LoggedModelOutput(model_id, step)])
        self.set_labels({}, {_MODEL: version})

    def set_status(self, status: str) -> None:
        """Sets one of MLflow's statuses. Our own STOPPED means KILLED, unless the run has already ended."""
        if status == "STOPPED":
            status = "KILLED" if self.status == "RUNNING" else self.status
        if status == self.status:
            return
        if status == "RUNNING":
            self._client.update_run(self.run_id, status)
        else:
            self._client.set_terminated(self.run_id, status)
        self.status = status

    def _time(self, seconds: float) -> int:
        return int(1000 * (self._started + seconds))


def _texts(values: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """Nested values as MLflow takes them: flat, with dotted keys, and as text."""
    texts: dict[str, str] = {}
    for name, value in values.items():
        if isinstance(value, dict):
            texts |= _texts(value, f"{prefix}{name}.")
        else:
            texts[_key(f"{prefix}{name}")] = str(value)[:_LONGEST_VALUE]
    return texts


def _key(name: str) -> str:
    """A name that MLflow accepts: a single bad one would fail its whole batch."""
    parts = re.sub(r"[^\w./ -]", "_", name).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts if part)[:250] or "_"
