"""Count the kernels that an H100 would launch for one round of training, ours and rejax's. It needs no GPU.

It records the counts and rewrites docs/benchmarks.md. With --json it only prints them.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any

from measure import origin
from overlays import overlay
from records import Records, from_runs
from round_cases import WORKS
from tables import publish
from venvs import HERE

SIDES = "tandemrl", "rejax"
OVERLAYS = {"jax_cuda13_plugin": "cuda-compiler", "rejax": "gpu-rejax"}
"""For each module that this Python may lack, the overlay that has it."""


def count_all(names: list[str]) -> dict[str, dict[str, Any]]:
    """What count_round.py reports, by work and side. Each count has a process of its own."""
    folders = [str(overlay(name)) for module, name in OVERLAYS.items() if not find_spec(module)]
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *folders])),
        "CUDA_VISIBLE_DEVICES": "",
        "JAX_PLATFORMS": "cpu",
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
    }

    def count(name: str, side: str) -> Any:
        command = [sys.executable, str(HERE / "count_round.py"), side, name]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{done.stderr}\nCould not count {name} for {side}.")
        return json.loads(done.stdout.splitlines()[-1])

    with ThreadPoolExecutor(2) as threads:
        jobs = {name: {side: threads.submit(count, name, side) for side in SIDES} for name in names}
        return {name: {side: job.result() for side, job in sides.items()} for name, sides in jobs.items()}


def figures(sides: dict[str, Any]) -> dict[str, int]:
    """Each side's launches, and how often the host waits within our round."""
    return {side: sides[side]["launches"] for side in SIDES} | {"waits": sides["tandemrl"]["waits"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKS, default=list(WORKS), help="the work to count")
    parser.add_argument("--json", action="store_true", help="print the counts as JSON, and write nothing")
    args = parser.parse_args()
    counts = count_all(args.only)
    if args.json:
        print(json.dumps({name: figures(sides) for name, sides in counts.items()}))
        return
    sys.path.append(str(overlay("gpu-rejax")))
    records, counted_with = Records(), origin(packages=("jax", "rejax"))
    for name, sides in counts.items():
        ours, theirs, waits = figures(sides).values()
        print(f"{name:<10}{ours:>6,} launches, {ours / theirs:.2f} of rejax's {theirs:,}, and {waits} waits")
        runs = [{"side": side, **sides[side], **counted_with} for side in SIDES]
        records.put([from_runs("launches", {"work": name}, figures(sides), runs)])
    publish(records)


if __name__ == "__main__":
    main()
