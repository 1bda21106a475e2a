"""Train runs on workers of one core each. A journal notes each finished run, so that it is skipped the next time."""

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

from tandemrl.experiments.config.agent_files import find_agent
from tandemrl.experiments.config.settings import resolve

Result = dict[str, Any]
"""What a finished run reported: at least its "return", its "seconds" and the keys of `measure.origin`."""


@dataclass(frozen=True)
class Run:
    """One seed of one agent on one env."""

    agent: str
    env_id: str
    seed: int
    digest: str
    """The `options_digest`, so that a run is made again once its preset has changed."""


def options_digest(agent: str, env_id: str, **given: Any) -> str:
    """A digest of the options that these flags resolve to."""
    options = resolve(find_agent(agent), {"env_id": env_id, **given}).values
    return hashlib.sha256(json.dumps(options, sort_keys=True, default=str).encode()).hexdigest()[:12]


def finished(journal: Path) -> dict[Run, Result]:
    """The latest result of each run in the journal."""
    lines = journal.read_text().splitlines() if journal.exists() else []
    results = {}
    for result in map(json.loads, lines):
        run = Run(**result.pop("run"))
        results[run] = {"seed": run.seed, **result}
    return results


def pin(cores: "multiprocessing.SimpleQueue[int]") -> None:
    """Keep this worker to one core. torch and JAX, imported later, size their thread pools to match."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {cores.get()})
    os.environ["OMP_NUM_THREADS"] = "1"
    sys.stdout = sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115


def train_all(train: Callable[[Run], Result], pending: list[Run], jobs: int, journal: Path) -> list[Run]:
    """Call `train` on each run and add its result to the journal. Returns the runs that failed."""
    context = multiprocessing.get_context("spawn")
    available = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [0]
    cores = context.SimpleQueue()
    for job in range(jobs):
        cores.put(available[job % len(available)])
    journal.parent.mkdir(exist_ok=True)
    failed = []
    pool = ProcessPoolExecutor(jobs, context, initializer=pin, initargs=(cores,))
    try:
        futures = {pool.submit(train, run): run for run in pending}
        for count, future in enumerate(as_completed(futures), 1):
            run = futures[future]
            label = f"[{count}/{len(pending)}] {run.agent} {run.env_id} seed {run.seed}"
            if error := future.exception():
                print(f"{label}: FAILED, {error.__cause__ or repr(error)}", flush=True)
                failed.append(run)
                continue
            result = future.result()
            with journal.open("a") as file:
                file.write(json.dumps({"run": asdict(run), **result}) + "\n")
            print(f"{label}: return {result['return']:.1f} in {result['seconds']:.0f} s", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    return failed
