"""Calls to MLflow that are safe to repeat: a run gets each parameter, metric and model only once."""

import functools
import itertools
import math
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import mlflow
from mlflow.entities import LoggedModelOutput, Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.models import Model

from tandemrl.experiments.storage import run_folder
from tandemrl.experiments.tracking.destinations import Place
from tandemrl.experiments.tracking.model import write_model

_IDENTITY = "tandemrl.id"
_MODEL = "tandemrl.model"
_LONGEST_VALUE = 6000

Point = tuple[str, float | None, int, float]
"""A metric's name, value, step, and seconds since the run's start."""


class RemoteRun:
    """One run in MLflow, with a note of what it has been sent.

    After a failed call, discard the object and make a new one, which asks MLflow what really arrived.

    Args:
        place: Where the run is, or is to be. If that is a run which is another folder's already, this goes under it.
        identity: Our own id for the run, kept in a tag. The run is created if none has it.
        started: When the run began, in seconds since the epoch.
        tags: The tags that a new run starts with.
    """

    def __init__(
        self, client: mlflow.MlflowClient, place: Place, identity: str, started: float, tags: dict[str, str]
    ) -> None:
        self._client = client
        self._experiment = experiment = place.experiment_id
        self._started = started
        query = f"tags.`{_IDENTITY}` = '{identity}'"
        found = client.search_runs([experiment], query, max_results=1, order_by=["attributes.run_id"])
        tags = tags | {_IDENTITY: identity}
        if found:
            run = found[0]
        elif place.run is not None and _IDENTITY not in place.run.data.tags:
            run = place.run
            new_tags = [RunTag(*item) for item in tags.items() if item[0] not in run.data.tags]
            client.log_batch(run.info.run_id, tags=new_tags)
        else:
            parent = place.parent if place.run is None else place.run.info.run_id
            run = client.create_run(
                experiment, self._time(0), tags | ({"mlflow.parentRunId": parent} if parent else {})
            )
        self.run_id: str = run.info.run_id
        self.status: str = run.info.status
        self._params = dict(run.data.params)
        self._tags = dict(run.data.tags)
        self._unread = set(run.data.metrics)
        """Metrics that the run had already, and whose steps are not yet in `_sent`."""
        self._sent: Counter[tuple[str, int]] = Counter()
        """How many points it has, by name and step. Reports on a data set may share a step."""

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
        """Sends the points of each name and step, beyond as many as the run has already."""
        for key in sorted(self._unread):
            self._sent.update((key, metric.step) for metric in self._client.get_metric_history(self.run_id, key))
        self._unread.clear()
        points = sorted(points, key=lambda point: (point[2], point[0] != _cleaned(point[0])))
        keys = _keys(name for name, *_ in points)
        seen: Counter[tuple[str, int]] = Counter()
        new = []
        for name, value, step, seconds in points:
            earlier = seen[place := (keys[name], step)]
            seen[place] += 1
            if earlier >= self._sent[place]:
                # The time follows from the point, so MLflow also drops the repeat of a call that it had not answered.
                new.append(
                    Metric(keys[name], math.nan if value is None else value, self._time(seconds) + earlier, step)
                )
        if new:
            self._client.log_batch(self.run_id, metrics=new)
            self._sent |= seen

    def log_files(self, paths: Iterable[Path], place: str | None = None) -> None:
        """Uploads those of the files that exist, into the artifact folder `place`."""
        for path in paths:
            if path.is_file() and not path.is_symlink():  # A link in someone's folder could point at any file.
                self._client.log_artifact(self.run_id, str(path), place)

    def log_model(self, folder: Path, step: int, version: str) -> None:
        """Uploads the policy that a run's folder has staged, unless the run already has the model of this `version`."""
        pickled = folder / run_folder.MODEL
        if self._tags.get(_MODEL) == version or not pickled.is_file() or pickled.is_symlink():
            return
        with tempfile.TemporaryDirectory(prefix="tandemrl-") as scratch:
            if model_id := self._new_model():
                write_model(Path(scratch), folder, Model(run_id=self.run_id, model_id=model_id))
                self._client.log_model_artifacts(model_id, scratch)
                self._client.finalize_logged_model(model_id, "READY")
                self._client.log_outputs(self.run_id, [LoggedModelOutput(model_id, step)])
            else:
                write_model(Path(scratch), folder, Model("model", run_id=self.run_id))
                self._client.log_artifacts(self.run_id, scratch, "model")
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

    def _new_model(self) -> str | None:
        """The id of a new logged model. A server of MLflow 2 has none, and keeps a model among the run's files."""
        try:
            return self._client.create_logged_model(self._experiment, "model", source_run_id=self.run_id).model_id
        except MlflowException as error:
            if error.error_code != "ENDPOINT_NOT_FOUND":
                raise
            return None

    def _time(self, seconds: float) -> int:
        return int(1000 * (self._started + seconds))


def _texts(values: dict[str, Any]) -> dict[str, str]:
    """Nested values as MLflow takes them: flat, with dotted keys, and as text."""
    flat = dict(_flattened(values))
    return {key: str(flat[name])[:_LONGEST_VALUE] for name, key in _keys(flat).items()}


def _flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _keys(names: Iterable[str]) -> dict[str, str]:
    """A key of its own for each name. Of those cleaned to the same text, the later ones get -2, -3 and so on."""
    keys: dict[str, str] = {}
    for name in dict.fromkeys(names):
        cleaned = _cleaned(name)
        numbered = (f"{cleaned[:240]}-{number}" for number in itertools.count(2))
        keys[name] = next(key for key in itertools.chain([cleaned], numbered) if key not in keys.values())
    return keys


@functools.cache
def _cleaned(name: str) -> str:
    """A name that MLflow accepts: a single bad one would fail its whole batch."""
    parts = re.sub(r"[^\w./ -]", "_", name).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts if part)[:250] or "_"
