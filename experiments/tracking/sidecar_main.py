"""The sidecar process. It ends when told to, or when its input closes because the training process has died."""

import contextlib
import gc
import importlib
import json
import os
import queue
import sys
import threading
from pathlib import Path
from typing import Any

from tandemrl.experiments.storage import curve
from tandemrl.experiments.tracking import store

_MIRROR_EVERY = 2.0
_LOCAL_PATIENCE = 120.0

Message = dict[str, Any]


class _Tracker(threading.Thread):
    """Makes every MLflow call, so that the main thread can give up on one that hangs."""

    def __init__(self) -> None:
        from tandemrl.experiments.tracking import mirrors, model

        super().__init__(daemon=True)
        if store.sqlite_file(store.tracking_uri()):  # slow work that needs no run and writes nothing
            importlib.import_module("mlflow.store.tracking.sqlalchemy_store")
        model.requirements()
        self._mirror_of = mirrors.mirror_of
        self.inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self.mirrors: dict[str, mirrors.Mirror] = {}
        self.delivered: set[str] = set()
        self.errors: dict[str, str] = {}

    def run(self) -> None:
        statuses: dict[str, str] = {}
        ending = False
        while not ending:
            for message in self._messages():
                if ending := message["kind"] == "end":
                    statuses = {name: message["status"] if old == "RUNNING" else old for name, old in statuses.items()}
                elif message["kind"] == "watch":
                    statuses[message["folder"]] = message["status"]
            for name, status in statuses.items():
                if name not in self.delivered:
                    self._update(name, status)

    def _messages(self) -> list[Message]:
        messages = []
        with contextlib.suppress(queue.Empty):
            messages.append(self.inbox.get(timeout=_MIRROR_EVERY))
            while True:
                messages.append(self.inbox.get_nowait())
        return messages

    def _update(self, name: str, status: str) -> None:
        try:
            self.mirrors.setdefault(name, self._mirror_of(Path(name))).update(status)
        except Exception as error:
            self.errors[name] = store.describe(error)
        else:
            self.errors.pop(name, None)
            if status != "RUNNING":
                self.delivered.add(name)


def _listen(inbox: "queue.SimpleQueue[Message]") -> None:
    started = False
    for line in sys.stdin:
        started = True
        inbox.put(json.loads(line))
    if not started:
        os._exit(0)
    inbox.put({"kind": "end", "status": "KILLED"})


def _serve(track: bool, draw: bool, patience: float) -> Message:
    inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(inbox,), daemon=True).start()
    reply: Message = {"run_ids": {}, "problems": [], "unsent": {}}
    tracker = None
    gc.disable()
    if track:
        try:
            tracker = _Tracker()
            tracker.start()
        except Exception as error:
            reply["problems"].append(f"MLflow did not start ({store.describe(error)})")
    if draw:
        curve.draw_curve([], "")  # Loads matplotlib and its fonts while there is time.
    gc.freeze()
    gc.enable()

    drawn: dict[str, bool] = {}
    ending = False
    while not ending:
        message = inbox.get()
        if not (ending := message["kind"] == "end"):
            drawn.setdefault(message["folder"], not draw)
        for name in drawn if ending else [message["folder"]] * (message["kind"] == "curve"):
            if not drawn[name]:
                drawn[name] = True
                try:
                    curve.save_curve(Path(name))
                except Exception as error:
                    reply["problems"].append(f"The curve was not drawn ({store.describe(error)})")
        if tracker is not None:
            tracker.inbox.put(message)

    if tracker is not None:
        tracker.join(patience if store.is_server(store.tracking_uri()) else _LOCAL_PATIENCE)
        reply["run_ids"] = {name: mirror.run_id for name, mirror in dict(tracker.mirrors).items() if mirror.run_id}
        for name in drawn.keys() - set(tracker.delivered):
            reply["unsent"][name] = tracker.errors.get(name, "it is not answering in time")
    return reply


def main() -> None:
    if hasattr(os, "nice"):
        os.nice(5)
    replies, sys.stdout = sys.stdout, sys.stderr
    try:
        print(json.dumps(_serve(**json.loads(sys.argv[1]))), file=replies, flush=True)
    finally:
        os._exit(0)  # A thread may be stuck in a call to the server.


if __name__ == "__main__":
    main()
