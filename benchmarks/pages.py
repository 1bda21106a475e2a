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


def fill(page: Path, region: str, text: str) -> None:
    """Replace what stands between `<!-- region -->` and `<!-- /region -->`."""
    opening, closing = f"<!-- {region} -->", f"<!-- /{region} -->"
    before, _, rest = (page.read_text() if page.exists() else "").partition(opening)
    _, closed, after = rest.partition(closing)
    if not closed:
        raise LookupError(f"{page} has no region from {opening} to {closing}")
    page.write_text(f"{before}{opening}\n\n{text}\n\n{closing}{after}")
