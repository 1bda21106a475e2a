"""The sidecar process. It ends when told to, or when its input closes because the training process has died.

It reads one JSON message a line, of the kinds "watch", "curve" and "end", and writes one reply at the end.
"""

import gc
import importlib
import json
import os
import queue
import sys
import threading
from pathlib import Path
from typing import Any

from tandemrl.experiments.tracking import store

_LOCAL_PATIENCE = 120.0
"""The seconds that a store on this machine gets at the end. It is never down, but may be busy."""

Message = dict[str, Any]


def main() -> None:
    """Does the jobs that the first argument names, as the JSON of `Sidecar`'s keywords."""
    if hasattr(os, "nice"):
        os.nice(5)
    replies = sys.stdout
    sys.stdout = sys.stderr  # Nothing that a library prints may get into the reply.
    try:
        print(json.dumps(_serve(**json.loads(sys.argv[1]))), file=replies, flush=True)
    finally:
        os._exit(0)  # A thread may be stuck in a call to the server.


def _serve(track: bool, draw: bool, patience: float, destination: store.Destination) -> Message:
    messages: queue.SimpleQueue[Message] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(messages,), daemon=True).start()
    reply: Message = {"run_ids": {}, "problems": [], "unsent": {}, "refused": {}}

    # MLflow and matplotlib each take seconds to import, so each is loaded only if it has a job.
    tracker = curve = None
    gc.disable()
    if track:
        try:
            tracker = importlib.import_module("tandemrl.experiments.tracking.tracker").Tracker(destination)
            tracker.start()
        except Exception as error:
            reply["problems"].append(f"MLflow did not start ({store.describe(error)})")
    if draw:
        curve = importlib.import_module("tandemrl.experiments.storage.curve")
        curve.draw_curve([], "")  # loads the fonts while there is time
    gc.freeze()
    gc.enable()

    watched: set[str] = set()
    drawn: set[str] = set()
    while True:
        message = messages.get()
        if message["kind"] == "watch":
            watched.add(message["folder"])
        elif curve is not None:  # At the end, a run that stopped early gets its curve too.
            for folder in ({message["folder"]} if message["kind"] == "curve" else watched) - drawn:
                drawn.add(folder)
                try:
                    curve.save_curve(Path(folder))
                except Exception as error:
                    if message.get("status") != "FAILED":  # The run's own error is the one to read.
                        reply["problems"].append(f"The curve was not drawn ({store.describe(error)})")
        if tracker is not None:
            tracker.messages.put(message)
        if message["kind"] == "end":
            break

    if tracker is not None:
        delivered = -1
        while delivered < (delivered := len(tracker.delivered)):  # Each folder that arrives earns the store more time.
            tracker.join(patience if store.is_server(store.tracking_uri()) else _LOCAL_PATIENCE)
        reply["run_ids"] = {name: mirror.run_id for name, mirror in dict(tracker.mirrors).items() if mirror.run_id}
        reply["refused"] = dict(tracker.refused)
        for folder in watched - set(tracker.delivered) - set(reply["refused"]):
            reply["unsent"][folder] = tracker.errors.get(folder, "it is not answering in time")
    return reply


def _listen(messages: queue.SimpleQueue[Message]) -> None:
    """Queues the lines of the input. Its end means that the training process has gone."""
    started = False
    for line in sys.stdin:
        started = True
        messages.put(json.loads(line))
    if not started:
        os._exit(0)
    messages.put({"kind": "end", "status": "KILLED"})


if __name__ == "__main__":
    main()
