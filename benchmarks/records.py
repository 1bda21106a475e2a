"""The committed records in benchmarks/results/, from which every measured table of the manual is generated.

Each table is one file, and each measured row is one line of it. results/README.md describes the format.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from venvs import HERE

RESULTS = HERE / "results"

Spread = dict[str, float | None]
"""The "median" of some runs, and their "min" and "max" where those are known. None stands for infinity."""


def spread(values: Sequence[float]) -> Spread:
    """The median, the least and the most of `values`, in a form that JSON can hold."""
    picked = {"median": median(values), "min": min(values), "max": max(values)}
    return {name: value if math.isfinite(value) else None for name, value in picked.items()}


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One measured row of a table.

    Attributes:
        table: The table's name, which is also its file's.
        row: The labels that tell this row from the table's others, such as its env and side.
        figures: The numbers that the pages show.
        machine: What it was measured on. This and the next two are None where they were not noted.
        versions: The packages that did the work.
        date: The day on which its last run ended.
        summary_only: Whether the runs are lost, so that `figures` has only the digits that the manual once printed.
        runs: What each run reported.
        based_on: For figures worked out from other entries, the fingerprint of each of those, by its key.
    """

    table: str
    row: dict[str, str]
    figures: dict[str, Any]
    machine: str | None
    versions: str | None
    date: str | None
    summary_only: bool = False
    runs: list[dict[str, Any]] = field(default_factory=list)
    based_on: dict[str, str] = field(default_factory=dict)

    @property
    def key(self) -> str:
        """What a new measurement of the same row has in common with this one."""
        return " / ".join([self.table, *self.row.values()])

    @property
    def fingerprint(self) -> str:
        """A digest that changes when the row is measured again."""
        measured = json.dumps([self.figures, self.machine, self.versions, self.date], sort_keys=True)
        return hashlib.sha256(measured.encode()).hexdigest()[:12]


def from_runs(table: str, row: dict[str, str], figures: dict[str, Any], runs: Sequence[dict[str, Any]]) -> Entry:
    """The entry of a row that was measured in `runs`, each of which names its "machine", "versions" and "date"."""
    origin = ("machine", "versions", "date")
    return Entry(
        table=table,
        row=row,
        figures=figures,
        machine="; ".join(sorted({run["machine"] for run in runs})),
        versions="; ".join(sorted({run["versions"] for run in runs})),
        date=max(run["date"] for run in runs),
        runs=[{name: value for name, value in run.items() if name not in origin} for run in runs],
    )


def derived(table: str, row: dict[str, str], figures: dict[str, Any], sources: Sequence[Entry]) -> Entry:
    """The entry of figures that were worked out from `sources`, such as the ratio of two sides' times."""
    machines = {source.machine for source in sources}
    if len(machines) > 1:
        raise ValueError(f"{row} would combine figures from different machines: {sorted(map(str, machines))}")
    return Entry(
        table=table,
        row=row,
        figures=figures,
        machine=sources[0].machine,
        versions=None,
        date=max((source.date for source in sources if source.date), default=None),
        summary_only=any(source.summary_only for source in sources),
        based_on={source.key: source.fingerprint for source in sources},
    )


class Records:
    """The entries in a folder of results."""

    def __init__(self, folder: Path = RESULTS) -> None:
        self.folder = folder
        self._entries: dict[str, Entry] = {}
        for path in sorted(folder.glob("*.jsonl")):
            for line in path.read_text(encoding="utf-8").splitlines():
                entry = Entry(table=path.stem, **json.loads(line))
                self._entries[entry.key] = entry

    def find(self, table: str, /, **labels: str) -> list[Entry]:
        """The table's entries that have these labels, in the order of its file."""
        return [
            entry for entry in self._entries.values() if entry.table == table and labels.items() <= entry.row.items()
        ]

    def one(self, table: str, **labels: str) -> Entry:
        """The only entry of the table that has these labels."""
        found = self.find(table, **labels)
        if len(found) != 1:
            raise LookupError(f"{self.folder / table}.jsonl has {len(found)} entries with {labels}, not one")
        return found[0]

    def is_current(self, entry: Entry) -> bool:
        """Whether the entries that `entry` was worked out from are still the recorded ones."""
        return all(
            key in self._entries and self._entries[key].fingerprint == fingerprint
            for key, fingerprint in entry.based_on.items()
        )

    def put(self, entries: Iterable[Entry]) -> None:
        """Write each entry in place of the one for its row, or at the end of its table if the row is new."""
        for entry in entries:
            self._entries[entry.key] = entry
            text = "".join(map(_line, self.find(entry.table)))
            scratch = self.folder / f".{entry.table}.part"  # A benchmark may be killed at its deadline.
            scratch.write_text(text, encoding="utf-8")
            scratch.replace(self.folder / f"{entry.table}.jsonl")


def _line(entry: Entry) -> str:
    fields = {name: value for name, value in asdict(entry).items() if name != "table" and value not in ([], {})}
    return json.dumps(fields, ensure_ascii=False, allow_nan=False) + "\n"
