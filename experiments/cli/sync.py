"""`tandemrl sync`."""

import os
from pathlib import Path

from tandemrl.experiments.cli.parser import Parser
from tandemrl.experiments.tracking import store


def run(parser: Parser, arguments: list[str]) -> None:
    """Send MLflow whatever it is missing of these runs or studies."""
    parser.add_argument("folders", metavar="DIR", type=Path, nargs="+", help="The folder of a run or of a study.")
    folders = parser.read(arguments).folders
    os.environ.update(store.client_environment())  # MLflow reads these when it is imported.

    from tandemrl.experiments.tracking.sync import sync

    for folder in folders:
        print(f"{folder}: MLflow run {sync(folder)} is up to date", flush=True)
