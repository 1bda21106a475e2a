"""Run the checks that no CPU can make, then the other GPU tests and benchmarks, until the time is up.

Each result is recorded as it comes, and docs/benchmarks.md is rewritten at the end.
"""

import argparse
import os
import re
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cases
import compare
import measure
import physics_speed
import process
from records import RESULTS, Records
from tables import publish
from venvs import HERE, PEERS, ROOT

MINUTES = 9
SECONDS_TO_FINISH = 20
"""Kept back for starting up, stopping the last step, and writing the pages."""
TESTS_SHARE = 0.45
"""The most of the remaining time that a step of tests gets, so that some is always left for the next benchmarks."""
GPU_ONLY = ["tests/bridge/test_gpu.py", "tests/bridge/lowering/emit/test_merging.py"]
"""The order of CUDA's streams, the two allocators, and the kernels that XLA makes of merged programs."""
LONGEST_BENCHMARK = 240
"""In seconds. One that hangs then leaves time for the others."""
SHORTEST_STEP = 15
"""In seconds. With less time left, a step would get no further than its imports."""
SECONDS_TO_REPORT = 10
"""What an interrupted pytest gets to print its failures."""

Step = Callable[[float], str]
"""Takes the seconds that it may use, and returns its result in words. It raises `process.Failed` if it has none."""


class Steps:
    """The tests and the benchmarks, each of which runs in a process of its own.

    Args:
        folder: Where the logs go.
        results: The folder of the records.
        tiny: Whether to run on the CPU, at a size that only shows that the steps work.
    """

    def __init__(self, folder: Path, results: Path, tiny: bool) -> None:
        self._folder = folder
        self._results = results
        self._tiny = tiny
        self._device = "cpu" if tiny else "cuda"

    def in_order(self, peers: bool) -> dict[str, Step]:
        """Every step by its name, the most important first."""
        runs = {name.removeprefix("gpu-"): partial(self._comparison, name, peers) for name in cases.ON_A_GPU}
        first = {name: runs[name] for name in ("dqn-rejax", "seeds")}
        calls = partial(self._calls, ["collect", "rollout", "step"])
        on_a_gpu_only = partial(self._tests, "gpu-only", GPU_ONLY)
        updates = {work: partial(self._calls, [work]) for work in ("update", "graphs")}
        ppo, sac = (partial(self._options, work) for work in ("ppo", "sac"))
        physics = {f"brax-{task}": partial(self._physics, task) for task in physics_speed.TASKS if peers}
        early = {"gpu-only": on_a_gpu_only, **updates, "options-ppo": ppo, **first}
        return {
            **early,
            "tests": partial(self._tests, "tests", []),
            "options-sac": sac,
            **physics,
            "calls": calls,
            **runs,
        }

    def _log(self, name: str) -> Path:
        return self._folder / "logs" / f"{name}.log"

    def _run(self, name: str, command: list[str], seconds: float) -> str:
        log = self._log(name)
        log.parent.mkdir(exist_ok=True)
        process.run(command, cwd=ROOT, env=os.environ | {"PYTHONUNBUFFERED": "1"}, log=log, limit=seconds)
        return log.read_text(errors="replace")

    def _tests(self, name: str, files: list[str], seconds: float) -> str:
        on_gpu = ["-m", "gpu", "-n", "auto", "--maxprocesses", "12", "--dist", "worksteal", *files]
        chosen = ["tests/bridge/interop/test_dlpack.py"] if self._tiny else on_gpu
        interrupting = ["timeout", "--signal=INT", f"{max(seconds - SECONDS_TO_REPORT, 1):.1f}"]
        try:
            self._run(name, [*interrupting, sys.executable, "-m", "pytest", "-v", "-rN", *chosen], seconds)
        except process.Failed as error:
            raise process.Failed(f"{self._test_counts(name)}. They failed or ran out of time: {error}") from error
        counts = self._test_counts(name)
        if "passed" not in counts:
            raise process.Failed(f"{counts}. `tandemrl doctor` shows whether torch and JAX see the GPU.")
        return counts

    def _test_counts(self, name: str) -> str:
        """The outcomes so far, from pytest's line for each test."""
        lines = [line for line in self._log(name).read_text(errors="replace").splitlines() if "::" in line]
        counts = Counter(re.findall(r" (PASSED|FAILED|ERROR|SKIPPED)\b", "\n".join(lines)))
        return ", ".join(f"{count} {outcome.lower()}" for outcome, count in counts.items()) or "no test ended"

    def _calls(self, works: list[str], seconds: float) -> str:
        size = ["--rounds", "1", "--seconds", "0"] if self._tiny else []
        flags = ["--only", *works, "--device", self._device, "--out", str(self._results), *size]
        output = self._run(f"calls-{works[0]}", [sys.executable, str(HERE / "calls.py"), *flags], seconds)
        return "".join(f"\n  {line}" for line in output.splitlines() if line.startswith(tuple(works)))

    def _options(self, work: str, seconds: float) -> str:
        command = [sys.executable, str(HERE / "xla_options.py"), work, "--device", self._device]
        output = self._run(f"options-{work}", [*command, "--out", str(self._results)], seconds)
        return "".join(f"\n  {line}" for line in output.splitlines() if line.startswith(f"{work}:"))

    def _physics(self, task: str, seconds: float) -> str:
        end = time.monotonic() + seconds
        self._run("install-playground", [sys.executable, str(HERE / "overlays.py"), "playground"], seconds)
        records, left = Records(self._results), end - time.monotonic()
        return physics_speed.compare(task, self._device, records, self._folder / "logs", left, self._tiny)

    def _comparison(self, name: str, peers: bool, seconds: float) -> str:
        end = time.monotonic() + seconds
        chosen = {label: case for label, case in cases.ON_A_GPU[name].items() if peers or case.ours}
        sides = {label: cases.tiny(case) if self._tiny else case for label, case in chosen.items()}
        for overlay in filter(None, map(measure.overlay_name, sides.values())):  # Installing takes time too.
            self._run(f"install-{overlay}", [sys.executable, str(HERE / "overlays.py"), overlay], seconds)
        entries = compare.in_turns(name, sides, 1, self._folder / "logs", end - time.monotonic())
        Records(self._results).replace(entries)
        return "".join(f"\n  {', '.join(entry.row.values())}: {compare.describe(entry.runs[0])}" for entry in entries)


def run_until(deadline: float, steps: dict[str, Step], summary: Path) -> bool:
    """Runs the steps that fit before this reading of `time.monotonic`, and returns whether none failed.

    Each outcome is printed and added to `summary` at once. A benchmark that the deadline stops has not failed.
    """
    summary.write_text("")
    succeeded = True
    for name, step in steps.items():
        start = time.monotonic()
        left = deadline - start
        most = TESTS_SHARE * left if name in ("gpu-only", "tests") else LONGEST_BENCHMARK
        seconds = min(left, most) if len(steps) > 1 else left
        if left < SHORTEST_STEP:
            outcome = "not started, for lack of time"
        else:
            try:
                outcome = step(seconds)
            except process.Failed as error:
                stopped = isinstance(error, process.OutOfTime) and seconds == left
                outcome = "stopped at the deadline" if stopped else f"FAILED, {error}"
                succeeded &= stopped
        line = f"{name} ({time.monotonic() - start:.0f} s): {outcome}"
        print(line, flush=True)
        with summary.open("a", encoding="utf-8") as file:
            print(line, file=file)
    return succeeded


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--minutes", type=float, default=MINUTES, help="the time within which it ends (default: %(default)s)")
    add("--only", nargs="+", metavar="STEP", help="run only these steps, named as in the output")
    add("--no-peers", action="store_true", help="leave out the peers, which have to be installed")
    add("--tiny", action="store_true", help="run on the CPU at a tiny size, and write to a copy of the manual")
    add("--out", type=Path, metavar="DIR", help="put the logs here, and write to a copy of the records and the manual")
    args = parser.parse_args()
    if not args.tiny and not shutil.which("nvidia-smi"):
        parser.error("this needs an NVIDIA GPU; --tiny tries its steps on the CPU")
    if not 1 <= args.minutes < float("inf"):
        parser.error("--minutes must be at least 1")

    folder = (args.out or PEERS / ("gpu-check-tiny" if args.tiny else "gpu-check")).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    root, results = (folder, compare.copy_manual(folder)) if args.tiny or args.out else (ROOT, RESULTS)
    steps = Steps(folder, results, args.tiny).in_order(peers=not args.no_peers)
    if args.only:
        if unknown := set(args.only) - set(steps):
            parser.error(f"there is no step {min(unknown)}; choose from {', '.join(steps)}")
        steps = {name: step for name, step in steps.items() if name in args.only}

    print(f"The logs and summary.txt are in {folder}", flush=True)
    try:
        return 0 if run_until(start + 60 * args.minutes - SECONDS_TO_FINISH, steps, folder / "summary.txt") else 1
    except KeyboardInterrupt:
        return 130
    finally:
        publish(Records(results), root)


if __name__ == "__main__":
    sys.exit(main())
