"""The sidecar process. It ends when told to, or when its input closes because the training process has died."""

import gc
import json
import os
import queue
import sys
import threading
from pathlib import Path
from typing import Any

from tandemrl.experiments import media, run_folder, store
from tandemrl.experiments.metrics import read_rows

_MIRROR_EVERY = 2.0
_SERVER_PATIENCE = 5.0
_LOCAL_PATIENCE = 120.0

Message = dict[str, Any]


class _Tracker(threading.Thread):
    """Makes every MLflow call, so that the main thread can give up on one that hangs."""

    def __init__(self) -> None:
        from tandemrl.experiments import tracking

        super().__init__(daemon=True)
        tracking.warm_up()
        self.inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self.mirror: tracking.Mirror | None = None
        self.problem: str | None = "it is not answering in time"

    def run(self) -> None:
        from tandemrl.experiments.tracking import Mirror

        start = self.inbox.get()
        mirror = self.mirror = Mirror(Path(start["folder"]), start["params"])
        model: Message | None = None
        message = start
        while True:
            model = message if message["kind"] == "model" else model
            try:
                mirror.update()
                if model is not None:
                    mirror.log_model(Path(model["path"]), model["step"])
                    model = None
                problem = None
            except Exception as error:
                problem = _describe(error)
            if message["kind"] == "end":
                break
            try:
                message = self.inbox.get(timeout=_MIRROR_EVERY)
            except queue.Empty:
                message = {"kind": "tick"}
        if mirror.run_id is not None:
            try:
                mirror.end(message["status"])
                mirror.log_files()
            except Exception as error:
                problem = _describe(error)
        self.problem = problem


def _listen(inbox: "queue.SimpleQueue[Message]") -> None:
    started = False
    for line in sys.stdin:
        started = True
        inbox.put(json.loads(line))
    if not started:
        os._exit(0)
    inbox.put({"kind": "end", "status": "KILLED"})


def _describe(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300].rstrip(".")


def _serve(track: bool) -> Message:
    inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(inbox,), daemon=True).start()
    problems = []
    tracker = None
    gc.disable()
    if track:
        try:
            tracker = _Tracker()
            tracker.start()
        except Exception as error:
            problems.append(f"MLflow did not start ({_describe(error)})")
    media.draw_curve([], "")  # Loads matplotlib and its fonts while there is time.
    gc.freeze()
    gc.enable()

    start = message = inbox.get()
    drawn = False
    while True:
        if message["kind"] in ("curve", "end") and not drawn:
            drawn = True
            try:
                _save_curve(Path(start["folder"]), start["params"])
            except Exception as error:
                problems.append(f"The curve was not drawn ({_describe(error)})")
        if tracker is not None:
            tracker.inbox.put(message)
        if message["kind"] == "end":
            break
        message = inbox.get()

    if tracker is None:
        return {"run_id": None, "problems": problems}
    tracker.join(_SERVER_PATIENCE if store.is_server(store.tracking_uri()) else _LOCAL_PATIENCE)
    if tracker.problem:
        problems.append(f"MLflow did not get the whole run ({tracker.problem})")
    return {"run_id": tracker.mirror and tracker.mirror.run_id, "problems": problems}


def _save_curve(folder: Path, params: dict[str, Any]) -> None:
    title = f"{Path(params['agent']).stem} on {params['env_id']}, seed {params['seed']}"
    with run_folder.replacing(folder / run_folder.CURVE) as scratch:
        scratch.write_bytes(media.draw_curve(read_rows(folder / run_folder.METRICS), title))


def main() -> None:
    if hasattr(os, "nice"):
        os.nice(5)
    # The tracker retries by itself, where MLflow's own retries would hold one call for minutes.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
    os.environ["MLFLOW_ENABLE_ASYNC_LOGGING"] = "false"
    replies, sys.stdout = sys.stdout, sys.stderr
    try:
        print(json.dumps(_serve(track="--track" in sys.argv)), file=replies, flush=True)
    finally:
        os._exit(0)  # A thread may be stuck in a call to the server.


if __name__ == "__main__":
    main()
