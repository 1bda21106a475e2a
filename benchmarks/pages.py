"""Markdown for measured figures, and the marked regions of a page that hold it."""

import re
from collections.abc import Iterable, Sequence
from string import ascii_uppercase

from records import Entry, Spread

NOTHING = "–"
NOT_MEASURED = "This has not been measured."


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table."""
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def paragraphs(*blocks: str) -> str:
    """The blocks that are not empty, with a blank line between each two."""
    return "\n\n".join(block for block in blocks if block)


def number(value: float | None, digits: int = 1) -> str:
    """A figure with its thousands marked. None is the time of a run that never solved its env."""
    return "never" if value is None else f"{value:,.{digits}f}"


def numbers(values: Iterable[float], digits: int = 1) -> str:
    """One figure for each seed. Commas part them, so their thousands are not marked."""
    return ", ".join(f"{value:.{digits}f}" for value in values)


def with_range(figure: Spread | None, digits: int = 1) -> str:
    """A median, followed by the least and the most unless those read the same."""
    if figure is None:
        return NOTHING
    middle = number(figure["median"], digits)
    if "min" not in figure:
        return middle
    least = number(figure["min"], digits)
    most = number(figure["max"], digits)
    return middle if least == most else f"{middle} ({least} to {most})"


class Origins:
    """The machines and days on which a table's entries were measured.

    If there is more than one, each row gets a letter. A shared machine's speed drifts, so another day counts as
    another origin.
    """

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._origins = list(dict.fromkeys(map(_origin, entries)))

    def mark(self, entry: Entry) -> str:
        """What to append to the entry's cell."""
        if len(self._origins) == 1:
            return ""
        return f" <sup>{ascii_uppercase[self._origins.index(_origin(entry))]}</sup>"

    def note(self) -> str:
        """The text that goes under the table."""
        if len(self._origins) == 1:
            return f"Measured on {self._origins[0]}."
        listed = [f"- {ascii_uppercase[index]}: {origin}" for index, origin in enumerate(self._origins)]
        return paragraphs(
            "These were not all measured together. Compare only times that share a letter.", "\n".join(listed)
        )


def _origin(entry: Entry) -> str:
    machine = entry.machine or "a CPU whose model was not noted"
    return f"{machine} ({entry.date})" if entry.date else machine


def measured_table(header: Sequence[str], rows: Sequence[tuple[Entry, Sequence[str]]]) -> str:
    """A table with one row for each entry, and under it the machines that they were measured on."""
    if not rows:
        return NOT_MEASURED
    origins = Origins(entry for entry, _ in rows)
    marked = [[cells[0] + origins.mark(entry), *cells[1:]] for entry, cells in rows]
    return paragraphs(table(header, marked), origins.note())


def versions_sentence(entries: Iterable[Entry]) -> str:
    """The packages that these entries were measured with."""
    return f"The versions were {'; '.join(dict.fromkeys(entry.versions for entry in entries if entry.versions))}."


def fill(page: str, region: str, text: str) -> str:
    """The page with `text` in place of whatever stands between `<!-- region -->` and `<!-- /region -->`."""
    opening = f"<!-- {region} -->"
    closing = f"<!-- /{region} -->"
    pattern = re.compile(f"{re.escape(opening)}.*?{re.escape(closing)}", re.DOTALL)
    filled, count = pattern.subn(lambda _: paragraphs(opening, text, closing), page)
    if count != 1:
        raise LookupError(f"The page has {count} regions from {opening} to {closing}, not one.")
    return filled
