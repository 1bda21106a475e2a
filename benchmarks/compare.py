"""Measure tandemrl beside its peers on a CPU, record the results, and rewrite the tables of docs/benchmarks.md."""

import argparse
import compileall
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import cases
import measure
import process
import summaries
from cases import SEEDS, Case
from journal import Journal, Run
from records import RESULTS, Records
from tables import publish
from venvs import PEERS, ROOT

Stages = Sequence[Sequence[Case]]


def make_parser(description: str | None, stages: Stages) -> argparse.ArgumentParser:
    """The flags that choose what to run, which gpu.py has too."""
    names = [case.name for stage in stages for case in stage]
    tables = list(dict.fromkeys(table for stage in stages for case in stage for table in case.tables))
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--only", nargs="+", choices=tables, default=tables, metavar="TABLE", help=f"some of {', '.join(tables)}"
    )
    parser.add_argument(
        "--cases", nargs="+", choices=names, default=names, metavar="CASE", help=f"some of {', '.join(names)}"
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--resume", action="store_true", help="skip the runs that have finished on this machine")
    mode.add_argument("--redo-ours", action="store_true", help="run only tandemrl's sides, and keep the peers' rows")
    return parser


def seeds(case: Case, tables: Sequence[str]) -> tuple[int, ...]:
    """The seeds that these tables need of the case."""
    return SEEDS[: max((rounds for table, rounds in case.tables.items() if table in tables), default=0)]


def describe(run: Run) -> str:
    """A run's line in the terminal."""
    shown = [key for key in ("wall", "train", "compile", "peak_mb", "steps", "updates", "return") if key in run]
    return ", ".join(f"{key} {round(run[key], 1):,}" for key in shown)


def run_stage(stage: Sequence[Case], tables: Sequence[str], journal: Journal, store: Path) -> list[str]:
    """Run what the journal lacks, with the cases taking turns. Returns the names of the runs that failed."""
    other_tables = [table for table in tables if table != "solved"]
    failed = []
    for seed in SEEDS:
        for case in stage:
            if seed not in seeds(case, tables) or any(run["seed"] == seed for run in journal.runs(case)):
                continue
            label = f"{case.name}, seed {seed}"
            print(f"{label}: ", end="", flush=True)
            if not case.ours and seed not in seeds(case, other_tables) and journal.is_outrun(case):
                print("skipped, it cannot be the fastest peer")
                continue
            try:
                run = measure.measure(case, seed, store)
            except process.Failed as error:
                print(f"FAILED, {error}")
                failed.append(label)
                continue
            journal.add(case, seed, run)
            print(describe(run), flush=True)
    return failed


def prepare(chosen: Sequence[Case]) -> None:
    """Install the peers and compile our bytecode, so that no timed run pays for either."""
    for case in chosen:
        measure.interpreter(case)
    for folder in ("src/tandemrl", "jaxenvs", "bridge", "agents", "experiments"):
        compileall.compile_dir(ROOT / folder, quiet=1)


def compare(stages: Stages, args: argparse.Namespace, store: Path, records: Records, root: Path = ROOT) -> int:
    """Run the cases that `args` chooses, record their rows, and rewrite the pages. Returns the exit status.

    Args:
        stages: Every case of the comparison.
        args: The flags of `make_parser`.
        store: The folder for the journal, the logs and the compilation caches.
        records: Where finished rows go.
        root: The folder that holds the README and docs/.
    """
    every_case = [case for stage in stages for case in stage]
    chosen = [case for case in every_case if case.name in args.cases and seeds(case, args.only)]
    if args.redo_ours:
        chosen = [case for case in chosen if case.ours]
    if not chosen:
        print("No case matches all of these flags.", file=sys.stderr)
        return 2

    prepare(chosen)
    journal = Journal(store / "results.jsonl", every_case, measure.machine(chosen[0].device))
    if not args.resume:
        for case in chosen:
            journal.retire(case, seeds(case, args.only))
    failed = []
    try:
        for stage in stages:
            failed += run_stage([case for case in stage if case in chosen], args.only, journal, store)
    except KeyboardInterrupt:
        print("\nInterrupted, and the records are as they were. Carry on with --resume.")
        return 130

    summaries.record(journal, records, chosen, args.only)
    publish(records, root)
    if failed:
        print(f"Failed, and left for --resume: {'; '.join(failed)}. Their rows are as they were.", file=sys.stderr)
    return 1 if failed else 0


def copy_manual(folder: Path) -> Path:
    """Copy the records, the README and docs/ into `folder`, and return the folder of the copied records."""
    shutil.copytree(ROOT / "docs", folder / "docs", dirs_exist_ok=True)
    shutil.copy(ROOT / "README.md", folder)
    return shutil.copytree(RESULTS, folder / "results", dirs_exist_ok=True)


def main() -> int:
    parser = make_parser(__doc__, cases.STAGES)
    parser.add_argument("--smoke", action="store_true", help="run each case once at a tiny size, in .peers/smoke")
    args = parser.parse_args()
    if not args.smoke:
        return compare(cases.STAGES, args, PEERS, Records())

    copy = PEERS / "smoke"
    stages = [[cases.tiny(case) for case in stage] for stage in cases.STAGES]
    return compare(stages, args, copy, Records(copy_manual(copy)), copy)


if __name__ == "__main__":
    sys.exit(main())
