"""The training process's handle on its sidecar, a second process that draws the curve and talks to MLflow.

Importing MLflow and matplotlib and creating a store take seconds. The sidecar does that on another core while the
training process imports torch and JAX and trains. Messages are JSON lines; `sidecar_main` is the other end.
"""

import contextlib
import copy
import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING, Any, Self

from tandemrl.experiments.store import mlflow_environment

if TYPE_CHECKING:
    from torch import nn

_LONGEST_WAIT = 300


class Sidecar:
    """A context manager. Leaving it ends the MLflow run with its true status, and the process."""

    def __init__(self, *, track: bool) -> None:
        self.run_id: str | None = None
        self._track = track
        self._folder: Path | None = None
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tandemrl.experiments.sidecar_main", *(["--track"] if track else [])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=mlflow_environment() | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MPLBACKEND": "agg"},
            text=True,
            process_group=0,  # Ctrl-C is for the training process, which then tells the sidecar.
        )

    def start(self, folder: Path, params: dict[str, Any]) -> None:
        """Announces a valid run. Until now the sidecar has written nothing."""
        self._folder = folder
        self._send("start", folder=str(folder), params=params)

    def log_model(self, policy: "nn.Module", step: int) -> None:
        if not self._track:
            return
        self._scratch = tempfile.TemporaryDirectory(prefix="tandemrl-", ignore_cleanup_errors=True)
        path = Path(self._scratch.name, "model.pth")
        try:
            _pickle(policy, path)
        except Exception as error:
            warnings.warn(f"The policy cannot be pickled, so MLflow gets no model: {error}", stacklevel=2)
        else:
            self._send("model", path=str(path), step=step)

    def draw_curve(self) -> None:
        """Says that metrics.jsonl is complete."""
        self._send("curve")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        try:
            if self._folder is not None:
                self._end("FINISHED" if kind is None else "FAILED" if issubclass(kind, Exception) else "KILLED")
        finally:
            self._process.kill()
            with contextlib.suppress(BrokenPipeError), self._process:
                pass  # Closes the pipes.
            self._process.wait()
            if self._scratch is not None:
                self._scratch.cleanup()

    def _end(self, status: str) -> None:
        self._send("end", status=status)
        try:
            reply = json.loads(self._process.communicate(timeout=_LONGEST_WAIT)[0])
        except (subprocess.TimeoutExpired, ValueError):
            reply = {"run_id": None, "problems": ["The process that tracks the run and draws its curve stopped"]}
        self.run_id = reply["run_id"]
        for problem in reply["problems"]:
            warnings.warn(f"{problem}. The metrics are all in the run folder, {self._folder}.", stacklevel=2)

    def _send(self, kind: str, **message: Any) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `_end` reports it.
            print(json.dumps({"kind": kind, **message}, default=str), file=self._process.stdin, flush=True)


def _pickle(policy: "nn.Module", path: Path) -> None:
    """Saves a CPU copy. Classes from the user's own files go in whole, so that the model loads without those files."""
    import cloudpickle
    import torch

    names = {type(module).__module__ for module in policy.modules()} - cloudpickle.list_registry_pickle_by_value()
    local = [
        module
        for name in names
        if (module := sys.modules.get(name))
        and name.partition(".")[0] not in ("tandemrl", "torch", "__main__")
        and not {"site-packages", "dist-packages"} & set(Path(getattr(module, "__file__", None) or "").parts)
    ]
    pickler = ModuleType("cloudpickle")
    pickler.__dict__["Pickler"] = cloudpickle.CloudPickler
    with contextlib.ExitStack() as stack:
        for module in local:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        torch.save(copy.deepcopy(policy).cpu(), path, pickle_module=pickler)
