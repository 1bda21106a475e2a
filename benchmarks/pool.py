"""Training runs on workers of one core each. A finished run is recorded, so that it can be skipped the next time."""

import hashlib
import json
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

Record = dict[str, Any]


@dataclass(frozen=True)
class Run:
    agent: str
    env_id: str
    mode: str
    seed: int
    digest: str
    """Of the options that the run resolves to, so that a changed preset is run again."""


def options_digest(agent: str, env_id: str, **given: Any) -> str:
    from tandemrl.experiments.config.agent_files import find_agent
    from tandemrl.experiments.config.settings import resolve

    options = resolve(find_agent(agent), {"env_id": env_id, **given}).values
    return hashlib.sha256(json.dumps(options, sort_keys=True, default=str).encode()).hexdigest()[:12]


def recorded(path: Path) -> dict[Run, Record]:
    lines = path.read_text().splitlines() if path.exists() else []
    return {Run(**record["run"]): record for record in map(json.loads, lines)}


def pin(cores: "multiprocessing.SimpleQueue[int]") -> None:
    """Keep this worker to one core. torch and JAX, imported later, size their thread pools to match."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {cores.get()})
    os.environ["OMP_NUM_THREADS"] = "1"
    sys.stdout = sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115


def train_all(train: Callable[[Run], Record], pending: list[Run], jobs: int, path: Path) -> None:
    """Adds each run's record, which has its "return" and "seconds", to `path`. A run that fails is reported."""
    context = multiprocessing.get_context("spawn")
    available = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [0]
    cores = context.SimpleQueue()
    for job in range(jobs):
        cores.put(available[job % len(available)])
    path.parent.mkdir(exist_ok=True)
    pool = ProcessPoolExecutor(jobs, context, initializer=pin, initargs=(cores,))
    try:
        futures = {pool.submit(train, run): run for run in pending}
        for count, future in enumerate(as_completed(futures), 1):
            run = futures[future]
            label = f"[{count}/{len(pending)}] {run.agent} {run.env_id} {run.mode} seed {run.seed}"
            if error := future.exception():
                print(f"{label}: FAILED, {error.__cause__ or repr(error)}", flush=True)
                continue
            record = {"run": asdict(run), **future.result()}
            with path.open("a") as file:
                file.write(json.dumps(record) + "\n")
            print(f"{label}: return {record['return']:.1f} in {record['seconds']:.0f} s", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
