"""`tandemrl report`."""

import json
from pathlib import Path

from tandemrl._errors import InputError
from tandemrl.experiments.cli.parser import Parser
from tandemrl.experiments.reports.compare import METRICS, compare, describe
from tandemrl.experiments.reports.comparison_page import write_comparison_page
from tandemrl.experiments.reports.groups import find_groups
from tandemrl.experiments.storage import study_folder


def run(parser: Parser, arguments: list[str]) -> None:
    """Compare groups of runs: their scores with intervals, and their curves."""
    add = parser.add_argument
    add("folders", metavar="DIR", type=Path, nargs="+", help="Runs, studies, or folders that hold them.")
    add("--metric", choices=METRICS, default="return", help="The final score to compare (default: return).")
    add("--out", metavar="FILE", type=Path, help="Where to write the page with the curves (default: report.html).")
    add("--json", action="store_true", help="Print the figures as one JSON object.")
    args = parser.read(arguments)
    out = args.out or Path(study_folder.REPORT)
    if out.is_dir() or not out.parent.is_dir():
        raise InputError(f"--out needs the name of a file in an existing folder, not {out}.")
    if out.suffix.lower() not in (".html", ".htm", ""):
        raise InputError(f"The report is a web page, so --out needs a name that ends in .html, not {out.name}.")
    if out.name == study_folder.REPORT and (out.parent / study_folder.DEFINITION).exists():
        raise InputError(f"{out} is this study's own report. Choose another file with --out.")

    groups = find_groups(args.folders)
    comparisons = {env: compare(rivals, args.metric) for env, rivals in groups.items()}
    write_comparison_page(out, groups, comparisons, args.metric)
    if args.json:
        print(json.dumps(comparisons))
    else:
        parts = [describe(env, comparison, args.metric) for env, comparison in comparisons.items()]
        print("\n\n".join([*parts, f"Curves: {out}"]))
