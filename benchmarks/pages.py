"""Write Markdown tables and pictures into the marked regions of a page."""

from collections.abc import Callable, Sequence
from pathlib import Path

EMPTY = "Not measured yet."


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return EMPTY
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def image(page: Path, name: str, caption: str, draw: Callable[[Path], None]) -> str:
    (page.parent / "img").mkdir(exist_ok=True)
    draw(page.parent / "img" / name)
    return f"![{caption}](img/{name})"


def _split(page: Path, region: str) -> tuple[str, str, str]:
    """The page up to and with `<!-- region -->`, what follows that, and the page from `<!-- /region -->` on."""
    opening, closing = f"<!-- {region} -->", f"<!-- /{region} -->"
    before, _, rest = (page.read_text() if page.exists() else "").partition(opening)
    inside, closed, after = rest.partition(closing)
    if not closed:
        raise LookupError(f"{page} has no region from {opening} to {closing}")
    return before + opening, inside, closing + after


def published(page: Path, region: str) -> list[str]:
    """The lines that the region has now."""
    return _split(page, region)[1].strip().splitlines()


def published_rows(page: Path, region: str) -> list[list[str]]:
    """The cells of the region's table, without its header."""
    return [line[2:-2].split(" | ") for line in published(page, region) if line.startswith("| ")][2:]


def fill(page: Path, region: str, text: str) -> None:
    """Replace the region's text. With nothing measured here, what was published stays."""
    before, inside, after = _split(page, region)
    if text != EMPTY or not inside.strip():
        page.write_text(f"{before}\n\n{text}\n\n{after}")
