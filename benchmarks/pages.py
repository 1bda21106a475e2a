"""Markdown for measured figures, and the marked regions of a page that hold it."""

import re
from collections.abc import Iterable, Sequence

from records import Entry, Spread

NOTHING = "–"
NOT_MEASURED = "This has not been measured."


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table."""
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def paragraphs(*blocks: str) -> str:
    """The blocks that are not empty, with a blank line between each two."""
    return "\n\n".join(block for block in blocks if block)


def number(value: float, digits: int = 1) -> str:
    """A figure with its thousands marked."""
    return f"{value:,.{digits}f}"


def numbers(values: Iterable[float], digits: int = 1) -> str:
    """One figure for each seed. Commas part them, so their thousands are not marked."""
    return ", ".join(f"{value:.{digits}f}" for value in values)


def with_range(figure: Spread | None, digits: int = 1) -> str:
    """A median, followed by the least and the most unless those read the same."""
    if figure is None:
        return NOTHING
    middle = number(figure["median"], digits)
    least = number(figure["min"], digits)
    most = number(figure["max"], digits)
    return middle if least == most else f"{middle} ({least} to {most})"


def measured_table(header: Sequence[str], rows: Sequence[tuple[Entry, Sequence[str]]]) -> str:
    """A table with one row for each entry, and under it the machine that they were measured on."""
    if not rows:
        return NOT_MEASURED
    return paragraphs(table(header, [cells for _, cells in rows]), machine_sentence(entry for entry, _ in rows))


def machine_sentence(entries: Iterable[Entry]) -> str:
    """What these entries were measured on."""
    return f"Measured on {'; '.join(dict.fromkeys(entry.machine for entry in entries if entry.machine))}."


def versions_sentence(entries: Iterable[Entry]) -> str:
    """The packages that these entries were measured with."""
    packages = (package for entry in entries for package in re.split("[,;] ", entry.versions or ""))
    return f"The versions were {', '.join(dict.fromkeys(filter(None, packages)))}."


def fill(page: str, region: str, text: str) -> str:
    """The page with `text` in place of whatever stands between `<!-- region -->` and `<!-- /region -->`."""
    opening = f"<!-- {region} -->"
    closing = f"<!-- /{region} -->"
    pattern = re.compile(f"{re.escape(opening)}.*?{re.escape(closing)}", re.DOTALL)
    filled, count = pattern.subn(lambda _: paragraphs(opening, text, closing), page)
    if count != 1:
        raise LookupError(f"The page has {count} regions from {opening} to {closing}, not one.")
    return filled
