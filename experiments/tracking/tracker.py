"""The sidecar's thread for MLflow. Importing this module imports MLflow."""

import contextlib
import importlib
import queue
import threading
from pathlib import Path
from typing import Any

from tandemrl.experiments.tracking import destinations, model, store
from tandemrl.experiments.tracking.mirrors import Mirror, mirror_of

_SECONDS_BETWEEN_UPDATES = 2.0


class Tracker(threading.Thread):
    """A thread that keeps the watched folders' mirrors up to date, until a message says "end".

    It makes every call to MLflow, so that the main thread can give up on one that hangs.
    """

    def __init__(self, wanted: store.Destination) -> None:
        super().__init__(daemon=True)
        self._wanted = wanted
        # This slow work needs no run and writes nothing, so it is done before the first message.
        if store.sqlite_file(store.tracking_uri()):
            importlib.import_module("mlflow.store.tracking.sqlalchemy_store")
        for package in ("mlflow", "torch", "numpy", "cloudpickle"):
            model.pinned(package)
        self.messages: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self.mirrors: dict[str, Mirror] = {}
        self.delivered: set[str] = set()
        """The folders that have ended, and that MLflow has in full."""
        self.errors: dict[str, str] = {}
        """Why the latest update of a folder failed."""
        self.refused: dict[str, str] = {}
        """The folders that MLflow will not take until the user changes something, with the advice on that."""

    def run(self) -> None:
        """The thread's body."""
        statuses: dict[str, str] = {}
        ending = False
        while not ending:
            for message in self._new_messages():
                if message["kind"] == "watch":
                    statuses[message["folder"]] = message["status"]
                elif message["kind"] == "end":
                    ending = True
                    statuses = {name: message["status"] if old == "RUNNING" else old for name, old in statuses.items()}
            for folder, status in statuses.items():
                if folder not in self.delivered and folder not in self.refused:
                    self._update(folder, status)

    def _new_messages(self) -> list[dict[str, Any]]:
        """All that are waiting. If none is, it waits for one until the next update is due."""
        messages = []
        with contextlib.suppress(queue.Empty):
            messages.append(self.messages.get(timeout=_SECONDS_BETWEEN_UPDATES))
            while True:
                messages.append(self.messages.get_nowait())
        return messages

    def _update(self, folder: str, status: str) -> None:
        try:
            self.mirrors.setdefault(folder, mirror_of(Path(folder), self._wanted)).update(status)
        except Exception as error:
            self.errors[folder] = store.describe(error)
            if lasting := destinations.as_lasting(error):
                self.refused[folder] = str(lasting)
        else:
            self.errors.pop(folder, None)
            if status != "RUNNING":
                self.delivered.add(folder)
