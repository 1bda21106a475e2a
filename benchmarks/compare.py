"""Measure tandemrl beside its peers, and write the tables and plots of docs/benchmarks.md."""

import argparse
import compileall
import shutil
import sys
from pathlib import Path

import cases
import measure
import process
import report
from cases import ROWS, SEEDS, Case
from journal import Records
from venvs import PEERS, ROOT


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS, metavar="ROW", help=f"of {', '.join(ROWS)}")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--resume", action="store_true", help="skip the runs that are already recorded")
    mode.add_argument("--redo-ours", action="store_true", help="rerun our sides only, and keep the peers' records")
    mode.add_argument("--report", action="store_true", help="run nothing; write the tables from the records")
    parser.add_argument("--smoke", action="store_true", help="run each case once at a tiny size, in .peers/smoke")
    return parser.parse_args()


def seeds(case: Case, rows: list[str]) -> tuple[int, ...]:
    return SEEDS[: max((rounds for row, rounds in case.rows.items() if row in rows), default=0)]


def run_stage(stage: list[Case], rows: list[str], records: Records, store: Path) -> list[str]:
    """Run what is not yet recorded, the cases taking turns. Returns the runs that failed."""
    failed = []
    for seed in SEEDS:
        for case in stage:
            if seed not in seeds(case, rows) or any(run["seed"] == seed for run in records.runs(case.name)):
                continue
            label = f"{case.name}, seed {seed}"
            print(f"{label}: ", end="", flush=True)
            only_to_solve = seed not in seeds(case, [row for row in rows if row != "solved"])
            if only_to_solve and not case.ours and records.outrun(case.name):
                print("skipped, it cannot be the fastest peer")
                continue
            try:
                record = measure.measure(case, seed, store)
            except process.Failed as error:
                print(f"FAILED, {error}")
                failed.append(label)
                continue
            records.add(record)
            shown = [key for key in ("wall", "train", "peak_mb", "steps", "updates", "return") if key in record]
            print(", ".join(f"{key} {round(record[key], 1):,}" for key in shown), flush=True)
    return failed


def run_stages(stages: list[list[Case]], rows: list[str], records: Records, store: Path, *, resume: bool) -> list[str]:
    """Install and run what `rows` need. Returns the runs that failed."""
    chosen = [case for stage in stages for case in stage if seeds(case, rows)]
    for case in chosen:
        measure.interpreter(case)
    for folder in ("src/tandemrl", "jaxenvs", "bridge", "agents", "experiments"):
        compileall.compile_dir(ROOT / folder, quiet=1)
    for case in () if resume else chosen:
        records.retire(case.name, seeds(case, rows))
    try:
        failed = [label for stage in stages for label in run_stage(stage, rows, records, store)]
    except KeyboardInterrupt:
        print("\nInterrupted. Carry on with --resume.")
        sys.exit(130)
    if failed:
        print(f"Failed, and left for --resume: {'; '.join(failed)}", file=sys.stderr)
    return failed


def main() -> int:
    args = parse()
    stages, store, page = cases.STAGES, PEERS, ROOT / "docs" / "benchmarks.md"
    if args.smoke:
        stages, store = [[cases.tiny(case) for case in stage] for stage in stages], PEERS / "smoke"
        store.mkdir(parents=True, exist_ok=True)
        page = Path(shutil.copy(page, store))
    records = Records(store / "results.jsonl", (case for stage in stages for case in stage))
    stages = [[case for case in stage if case.ours or not args.redo_ours] for stage in stages]
    failed = [] if args.report else run_stages(stages, args.only, records, store, resume=args.resume)
    report.write(records, page)
    print(f"Wrote {page}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
