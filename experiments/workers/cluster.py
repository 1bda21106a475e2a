"""Workers on a Ray cluster. Code goes out and files come back in the calls themselves, so no disk is shared."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import replace

from tandemrl._errors import InputError
from tandemrl.experiments.workers.failures import WorkerLostError
from tandemrl.experiments.workers.jobs import Job, JobResult, read_files, write_files
from tandemrl.experiments.workers.remote import RemoteWorker, TrainerServer, thread_limits
from tandemrl.experiments.workers.user_code import UserCode
from tandemrl.experiments.workers.worker import Worker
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
    local_options = {"include_dashboard": False} if address == "local" else {}
    try:
        ray.init(address, logging_level="error", **local_options)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"Cannot reach a Ray cluster at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def start(code: UserCode, count: int | None, use_gpus: bool) -> list[Worker]:
    """Starts `count` workers, or as many as the cluster holds. Each takes a CPU, and a GPU if the cluster has any."""
    resources = require("ray", "ray").cluster_resources()
    with_gpu = use_gpus and resources.get("GPU", 0) >= 1
    count = count or int(resources.get("GPU" if with_gpu else "CPU", 0))
    if not count:
        raise InputError("The Ray cluster has no CPUs yet. Give --jobs, and the workers will wait for them.")
    return [RayWorker(code, with_gpu) for _ in range(count)]


class RayWorker(RemoteWorker):
    """A worker in a Ray actor. If its node dies, it waits for room on another, and takes no work until then."""

    _starting: bool
    """Whether the actor has yet to answer its first call."""

    def __init__(self, code: UserCode, with_gpu: bool) -> None:
        self._ray = require("ray", "ray")
        self._actor_class = self._ray.remote(num_cpus=1, num_gpus=int(with_gpu))(_Actor)
        self._code = code
        self._stopped = False
        self._launch()

    def begin(self, jobs: list[Job], together: bool = False, shows_progress: bool = False) -> dict[int, Exception]:
        """Sends the folders of the runs that resume along with their jobs."""
        return super().begin(_with_files(jobs), together, shows_progress)

    def end(self) -> list[JobResult]:
        """Writes the folders that come back to the driver's disk."""
        results = super().end()
        for result in results:
            write_files(result.folder, result.files)
            result.files = {}
        return results

    def ready(self) -> bool:
        """See `Worker.ready`."""
        if self._stopped:
            time.sleep(0.05)
            return False
        if self._starting:
            answered, _ = self._ray.wait([self._first_ping], timeout=0.2)
            if answered:
                self._get(self._first_ping)
                self._starting = False
        return not self._starting

    def stop(self) -> None:
        """Kills the actor. What its runs have written is lost with it."""
        self._stopped = True
        self._ray.kill(self._actor)

    def _exchange(self, request: bytes) -> bytes:
        return self._get(self._actor.serve.remote(request))

    def _launch(self) -> None:
        self._actor = self._actor_class.remote(self._code)
        self._first_ping = self._actor.ping.remote()
        self._starting = True

    def _get(self, reference: object) -> bytes:
        """Waits for the answer to a call. If the actor has died, it asks Ray for another."""
        try:
            return self._ray.get(reference)
        except self._ray.exceptions.RayError as error:
            if not self._stopped:
                self._ray.kill(self._actor)
                self._launch()
            raise WorkerLostError(f"Does every node have this tandemrl? {error}") from None


def _with_files(jobs: list[Job]) -> list[Job]:
    return [replace(job, files=read_files(job.folder)) if job.resumes else job for job in jobs]


class _Actor:
    """What Ray runs on a node for each worker."""

    def __init__(self, code: UserCode) -> None:
        os.environ.update(thread_limits(1))
        self._server = TrainerServer(code, shares_disk=False)

    def ping(self) -> bytes:
        return b""

    def serve(self, request: bytes) -> bytes:
        return self._server.serve(request)
