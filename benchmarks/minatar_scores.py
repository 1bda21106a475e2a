"""Train on the MinAtar games with held-out seeds, and write the results in docs/minatar.md."""

import argparse
import sys

import minatar_report
from minatar_runs import PARTS, RECORDS, train
from pool import recorded, train_all
from venvs import ROOT


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--jobs", type=int, default=2, help="worker processes, each on one core (default: 2)")
    parser.add_argument("--redo", action="store_true", help="also rerun what is recorded, as after a change of code")
    args = parser.parse_args()
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")

    skipped = {} if args.redo else recorded(RECORDS)
    if pending := [run for part in dict.fromkeys(args.only) for run in PARTS[part].runs() if run not in skipped]:
        train_all(train, pending, args.jobs, RECORDS)
    records = recorded(RECORDS)
    unfinished = [part for part in args.only if not all(run in records for run in PARTS[part].runs())]
    for part in args.only:
        if part not in unfinished:
            minatar_report.write(part, records, ROOT / "docs" / "minatar.md")
    if unfinished:
        print(f"Runs are missing, so these were not written: {', '.join(unfinished)}.", file=sys.stderr)
    return 1 if unfinished else 0


if __name__ == "__main__":
    sys.exit(main())
