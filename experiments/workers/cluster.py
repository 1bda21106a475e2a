"""Workers on a Ray cluster. Code goes out and files come back in the calls themselves, so no disk is shared."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any

from tandemrl._errors import InputError, RunError
from tandemrl.experiments.workers.pool import ATTEMPTS, Worker, WorkerLostError
from tandemrl.experiments.workers.processes import thread_limits
from tandemrl.experiments.workers.user_code import UserCode
from tandemrl.jaxenvs.adapters.extras import require


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """Joins the cluster, or starts one on this machine for "local". A connection that the caller has made is kept."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == "local":
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps its ports on loopback
    ray = require("ray", "ray")
    if ray.is_initialized():
        yield
        return
    try:
        ray.init(address, logging_level="error", **({"include_dashboard": False} if address == "local" else {}))
    except (ConnectionError, ValueError) as error:
        raise InputError(f"Cannot reach a Ray cluster at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def needs(gpus: bool) -> dict[str, Any]:
    """What one worker asks Ray for: a core, and a GPU if the cluster has any."""
    import ray

    return {"num_cpus": 1, "num_gpus": int(gpus and ray.cluster_resources().get("GPU", 0) >= 1)}


def start(code: UserCode, jobs: int | None, gpus: bool) -> list[Worker]:
    import ray

    resources = needs(gpus)
    jobs = jobs or int(ray.cluster_resources().get("GPU" if resources["num_gpus"] else "CPU", 0))
    if not jobs:
        raise InputError("The Ray cluster has no CPUs yet. Give --jobs, and the workers will wait for them.")
    return [_Actor(code, resources) for _ in range(jobs)]


def remote_trainer(code: UserCode) -> Any:
    from tandemrl.experiments.workers.trainer import Trainer

    os.environ.update(thread_limits(1))
    return Trainer(code, remote=True)


class _Host:
    def __init__(self, code: UserCode) -> None:
        self._trainer = remote_trainer(code)

    def serve(self, request: bytes | None) -> bytes | None:
        return request and self._trainer.serve(request)


class _Actor(Worker):
    """After its node has died, it waits for room on another, and takes no work until then."""

    _handle: Any
    _greeting: Any
    """Its answer to a first call, until that has come."""

    def __init__(self, code: UserCode, resources: dict[str, Any]) -> None:
        import ray

        self._create = lambda: ray.remote(**resources)(_Host).remote(code)
        self._false_starts, self._stopped = 0, False
        self._launch()

    def ready(self) -> bool:
        import ray

        if self._stopped:
            time.sleep(0.05)
        elif self._greeting is not None and ray.wait([self._greeting], timeout=0.2)[0]:
            try:
                ray.get(self._greeting)
                self._greeting, self._false_starts = None, 0
            except ray.exceptions.RayError as error:
                self._false_starts += 1
                if self._false_starts == ATTEMPTS:
                    raise RunError(f"A worker cannot start. Does every node have this tandemrl? {error}") from None
                self._launch()
        return self._greeting is None and not self._stopped

    def stop(self) -> None:
        import ray

        self._stopped = True
        ray.kill(self._handle)

    def _launch(self) -> None:
        self._handle = self._create()
        self._greeting = self._handle.serve.remote(None)

    def _exchange(self, request: bytes) -> bytes:
        import ray

        try:
            return ray.get(self._handle.serve.remote(request))
        except ray.exceptions.RayError:
            if not self._stopped:
                ray.kill(self._handle)
                self._launch()
            raise WorkerLostError from None
