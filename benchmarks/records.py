"""The committed records in benchmarks/results/, from which every measured table of the manual is generated.

Each table is one file, and each measured row is one line of it. results/README.md describes the format.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from venvs import HERE

RESULTS = HERE / "results"

Spread = dict[str, float]
"""The "median", "min" and "max" of some runs."""


def spread(values: Sequence[float]) -> Spread:
    """The median, the least and the most of `values`."""
    return {"median": median(values), "min": min(values), "max": max(values)}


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
        runs: What each run reported, where that was kept.
    """

    table: str
    row: dict[str, str]
    figures: dict[str, Any]
    machine: str | None
    versions: str | None
    date: str | None
    runs: list[dict[str, Any]] = field(default_factory=list)

    @property
    def key(self) -> str:
        """What a new measurement of the same row has in common with this one."""
        return " / ".join([self.table, *self.row.values()])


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

    def replace(self, entries: Sequence[Entry]) -> None:
        """Write these entries as the whole of their table."""
        self._entries = {key: entry for key, entry in self._entries.items() if entry.table != entries[0].table}
        self.put(entries)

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
