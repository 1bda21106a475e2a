"""`tandemrl report`."""

import json
from pathlib import Path

from tandemrl._errors import InputError
from tandemrl.experiments.cli.parser import Parser
from tandemrl.experiments.reports.compare import METRICS, compare, describe
from tandemrl.experiments.reports.comparison_page import write_comparison_page
from tandemrl.experiments.reports.groups import find_groups
from tandemrl.experiments.storage import study_folder

_FIGURES = ".pdf", ".svg", ".png"


def run(parser: Parser, arguments: list[str]) -> None:
    """Compare groups of runs: their scores with intervals, on each env and across envs, and their curves."""
    add = parser.add_argument
    add("folders", metavar="DIR", type=Path, nargs="+", help="Runs, studies, or folders that hold them.")
    add("--metric", choices=METRICS, default="return", help="The final score to compare (default: return).")
    add(
        "--out", metavar="FILE", type=Path, help="A web page, or a figure as .pdf, .svg or .png (default: report.html)."
    )
    add("--json", action="store_true", help="Print the scores and the curves as one JSON object.")
    args = parser.read(arguments)
    out = args.out or Path(study_folder.REPORT)
    if out.is_dir() or not out.parent.is_dir():
        raise InputError(f"--out needs the name of a file in an existing folder, not {out}.")
    if out.suffix.lower() not in (".html", ".htm", "", *_FIGURES):
        raise InputError(f"--out needs a name that ends in .html, .pdf, .svg or .png, not {out.name}.")
    if out.name == study_folder.REPORT and (out.parent / study_folder.DEFINITION).exists():
        raise InputError(f"{out} is this study's own report. Choose another file with --out.")

    comparisons = compare(find_groups(args.folders), args.metric)
    if out.suffix.lower() in _FIGURES:
        from tandemrl.experiments.reports.figure import write_figure

        write_figure(out, comparisons, args.metric)
    else:
        write_comparison_page(out, comparisons, args.metric)
    if args.json:
        print(json.dumps(comparisons))
    else:
        parts = [describe(env, comparison, args.metric) for env, comparison in comparisons.items()]
        print("\n\n".join([*parts, f"Curves: {out}"]))
