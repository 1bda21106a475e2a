"""What MLflow gets of a run folder and of a study."""

import os
import re
import time
import uuid
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from tandemrl._errors import InputError, without_password
from tandemrl._version import __version__
from tandemrl.experiments.storage import run_folder, study_folder, versioned
from tandemrl.experiments.storage.metrics import SPEED, read_rows, seconds_at
from tandemrl.experiments.storage.run_folder import read_config
from tandemrl.experiments.tracking import destinations, store
from tandemrl.experiments.tracking.destinations import LastingError, Place
from tandemrl.experiments.tracking.remote import Point, RemoteRun
from tandemrl.experiments.tracking.store import Destination

_LINK = ".tracking.json"
_NAME = "mlflow.runName"
_TRIAL_STATUS = {"RUNNING": "RUNNING", "COMPLETE": "FINISHED", "PRUNED": "FINISHED", "FAIL": "FAILED", "LOST": "KILLED"}


def mirror_of(folder: Path, wanted: Destination) -> "Mirror":
    """The mirror for a run's folder or a study's."""
    kind = _StudyMirror if (folder / study_folder.DEFINITION).is_file() else _RunMirror
    return kind(folder, wanted)


class Mirror(ABC):
    """Keeps an MLflow run up to date with a folder.

    Everything is read from the folder, so a mirror can start at any time, and catch up after any failure.

    Args:
        wanted: Where the user wants runs to go now. A folder stays where it first went, as long as that place exists.
    """

    def __init__(self, folder: Path, wanted: Destination) -> None:
        self.folder = folder
        self._wanted = wanted
        self.run_id: str | None = None
        self._remote: RemoteRun | None = None
        self._lock = FileLock(folder / ".tracking.lock", thread_local=False)

    def update(self, status: str = "RUNNING") -> None:
        """Sends what is new, and ends the run unless `status` is RUNNING. After an error, the next call carries on."""
        if not self.folder.is_dir():  # The run says so itself. Taking the lock would make the folder again.
            if self._remote is not None and status != "RUNNING":
                self._remote.set_status(status)
            return
        if not self._lock.is_locked:
            self._lock.acquire()  # The sidecar of a killed run may still be at work.
        try:
            self._remote = self._remote or self._attach()
            self.run_id = self._remote.run_id
            self._send(self._remote)
            self._remote.set_status(status)
            if status != "RUNNING":
                self._conclude(self._remote)
                self.release()
        except Exception:
            if self.folder.is_dir():
                self._remote = None
            raise

    def release(self) -> None:
        """Lets another mirror of the folder have its turn."""
        self._lock.release()

    def _attach(self) -> RemoteRun:
        link = self._link()
        self._identity = link["id"]
        uri = store.tracking_uri()
        # Only a store that is a file here is followed: someone else's folder must not send data to their server.
        if link["store"] and Path(link["store"]).is_file() and not os.environ.get("MLFLOW_TRACKING_URI"):
            uri = f"sqlite:///{link['store']}"
        # Ids mean nothing in another store, so there only the experiment's name is kept.
        same_store = link.get("in") == _fingerprint(uri)
        earlier = link["destination"] if same_store else Destination(experiment=link["experiment"])
        try:
            self._place = self._find(uri, earlier)
        except LastingError:
            now = self._wanted or Destination(experiment=self._params()["env_id"])
            if now == earlier:
                raise
            self._place = self._find(uri, now)
            versioned.write_json(self.folder / _LINK, link | self._choice(uri))
        tags = {_NAME: self.folder.name, "tandemrl.run_dir": str(self.folder), "tandemrl.version": __version__}
        return RemoteRun(self._client, self._place, self._identity, link["started"], tags)

    def _find(self, uri: str, destination: Destination) -> Place:
        destinations.check_name(uri, destination)
        self._client = destinations.connect(uri)
        return destinations.find(self._client, destination)

    def _choice(self, uri: str) -> dict[str, Any]:
        """The link's entries that say where the run goes."""
        name = self._wanted.get("experiment") or self._params()["env_id"]
        return {"experiment": name, "destination": self._wanted or {"experiment": name}, "in": _fingerprint(uri)}

    def _link(self) -> dict[str, Any]:
        """Which MLflow run belongs to this folder. It is written before the first call, whose answer may be lost."""
        path = self.folder / _LINK
        if (link := versioned.read_json(path)) is None:
            file = store.sqlite_file(store.tracking_uri())
            link = {
                "id": uuid.uuid4().hex,
                "started": time.time(),
                "store": str(file.absolute()) if file else None,
                **self._choice(store.tracking_uri()),
            }
            versioned.write_json(path, link)
        if not (re.fullmatch(r"\w+", str(link.get("id"))) and link.keys() >= {"started", "store", "experiment"}):
            raise InputError(f"{path} is damaged. Without it, the folder gets a new MLflow run.")
        return link

    @abstractmethod
    def _params(self) -> dict[str, Any]:
        """The run's parameters."""

    @abstractmethod
    def _send(self, remote: RemoteRun) -> None:
        """Sends what may change while the work goes on."""

    @abstractmethod
    def _conclude(self, remote: RemoteRun) -> None:
        """Sends the files and the model, once the work has ended."""


class _RunMirror(Mirror):
    """A run folder as one MLflow run."""

    def _params(self) -> dict[str, Any]:
        return read_config(self.folder)

    def _send(self, remote: RemoteRun) -> None:
        remote.set_labels(self._params(), {})
        remote.log_metrics(_points(self.folder))

    def _conclude(self, remote: RemoteRun) -> None:
        remote.log_files(self.folder / name for name in (run_folder.CONFIG, run_folder.CURVE, run_folder.GIF))
        if result := versioned.read_json(self.folder / run_folder.RESULT):
            remote.log_model(self.folder, result["steps"], str(result["steps"]))
            for name in run_folder.MODEL_FILES:
                (self.folder / name).unlink(missing_ok=True)


class _StudyMirror(Mirror):
    """A study as a parent run, with a child run for each trial."""

    def _attach(self) -> RemoteRun:
        self._children: dict[Path, RemoteRun] = {}
        return super()._attach()

    def _params(self) -> dict[str, Any]:
        definition = study_folder.read_definition(self.folder)
        space = {name: str(values) for name, values in definition["space"].items()}
        fixed = {name: value for name, value in definition["options"].items() if name not in space}
        return fixed | {"study": definition["study"], "space": space}

    def _send(self, remote: RemoteRun) -> None:
        remote.set_labels(self._params(), {})
        for path in study_folder.trial_records(self.folder):
            if path not in self._children or self._children[path].status == "RUNNING":
                self._send_trial(remote, path)

    def _send_trial(self, parent: RemoteRun, path: Path) -> None:
        trial = versioned.read_json(path)
        assert trial is not None
        number = trial["number"]
        state = trial["state"]
        name = f"trial {number}" + ("" if state in ("RUNNING", "COMPLETE") else f" ({state.lower()})")
        if path not in self._children:
            place = Place(self._place.experiment_id, parent=parent.run_id)
            identity = f"{self._identity}_{number}"
            self._children[path] = RemoteRun(self._client, place, identity, trial["started"], {_NAME: name})
        child = self._children[path]
        if child.status != "RUNNING":
            return
        fixed = study_folder.read_definition(self.folder)["options"]
        params = {key: value for key, value in fixed.items() if key != "seed"} | {"seeds": trial["seeds"]}
        labels = {_NAME: name, "state": state, "optuna.number": number}
        if trial["note"]:
            labels["note"] = trial["note"]
        child.set_labels(params | trial["params"] | trial["options"], labels)
        points: list[Point] = [("objective", value, step, 0) for step, value in trial["curve"]]
        runs = sorted(path.parent.glob("seed-*"))
        for run in runs:
            points += _points(run, f"{run.name}/" if len(trial["seeds"]) > 1 else "")
        child.log_metrics(points)
        if state == "COMPLETE":
            parent.log_metrics([("trials/objective", trial["value"], number, 0)])
        if state != "RUNNING":
            for run in runs:
                child.log_files((run / run_folder.CONFIG, run / run_folder.CURVE), run.name)
            child.set_status(_TRIAL_STATUS[state])  # last, so that a child which has ended is whole

    def _conclude(self, remote: RemoteRun) -> None:
        names = study_folder.DEFINITION, study_folder.BEST, study_folder.REPORT, study_folder.SUMMARY
        remote.log_files(self.folder / name for name in names)
        summary = versioned.read_json(self.folder / study_folder.SUMMARY)
        if summary is None:
            return
        # Tags, since more trials may change the winner, and MLflow never changes a parameter.
        remote.set_labels({}, {"best": summary["best"] | {"trial": summary["winner"]}})
        scores = {"held_out/mean": summary["score"], "held_out/std": summary["std"], "search": summary["search_score"]}
        remote.log_metrics((f"score/{name}", value, summary["trials"], 0) for name, value in scores.items())
        if summary["model"]:
            run = study_folder.run_of(self.folder, study_folder.HELD_OUT, summary["winner"], summary["model"])
            remote.log_model(run, summary["trials"], f"{summary['winner']} {summary['model']}")


def _points(folder: Path, prefix: str = "") -> Iterator[Point]:
    seconds = 0.0
    for row in read_rows(folder / run_folder.METRICS):
        if SPEED in row:  # An evaluation's line has none, and takes the time of the line before.
            seconds = seconds_at(row)
        yield from ((prefix + name, value, row["step"], seconds) for name, value in row.items() if name != "step")


def _fingerprint(uri: str) -> int:
    """Tells one store from another, and gives away neither its address nor its password."""
    file = store.sqlite_file(uri)
    return zlib.crc32(str(file.resolve() if file else without_password(uri).rstrip("/")).encode())
