"""A report as one HTML file that needs no network."""

import html
from collections.abc import Sequence
from pathlib import Path

from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from tandemrl.experiments.storage import atomic

COLOURS = "#1f6fb2", "#d9730d", "#2a9153", "#c23b3b", "#7d55b3", "#8a5a44", "#c2529c", "#148f9c"
_POLICY = "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; img-src data: blob:"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff }
body { max-width: 1100px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; margin: 1em 0; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .25em .8em; border-bottom: 1px solid #ddd }
h2 { margin: 1.4em 0 .3em }
.wide { overflow-x: auto }
.row { display: flex; flex-wrap: wrap }
.row > div { flex: 1 1 340px; min-width: 0 }
"""


def label(text: object) -> str:
    """`text` escaped for use in a figure, since Plotly would obey HTML tags in it, links among them."""
    return html.escape(str(text), quote=False)


class Page:
    """An HTML page, built from top to bottom. Whatever it is given is shown as text, never read as markup."""

    def __init__(self, title: str) -> None:
        self._title = html.escape(title)
        self._parts = [f"<h1>{self._title}</h1>"]

    def heading(self, text: str) -> None:
        """Starts a section."""
        self._parts.append(f"<h2>{html.escape(text)}</h2>")

    def text(self, text: str) -> None:
        """Adds a paragraph."""
        self._parts.append(f"<p>{html.escape(text)}</p>")

    def table(self, rows: Sequence[Sequence[object]]) -> None:
        """Adds a table, whose first row is the header."""
        lines = (
            "".join(f"<{tag}>{html.escape(str(cell))}</{tag}>" for cell in row)
            for row, tag in zip(rows, ["th", *["td"] * (len(rows) - 1)], strict=True)
        )
        self._parts.append(f"<div class=wide><table><tr>{'</tr><tr>'.join(lines)}</tr></table></div>")

    def figures(self, *figures: Figure) -> None:
        """Adds figures side by side. Any user's text in them must have gone through `label`."""
        for figure in figures:
            figure.update_layout(template="plotly_white", height=360, margin={"l": 60, "r": 20, "t": 40, "b": 50})
        options = {"full_html": False, "include_plotlyjs": False, "config": {"displaylogo": False}}
        self._parts.append(f"<div class=row>{''.join(f'<div>{f.to_html(**options)}</div>' for f in figures)}</div>")

    def write(self, path: Path) -> None:
        """Saves the page, with Plotly's script inside it."""
        head = (
            f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
            f'<meta name="viewport" content="width=device-width"><title>{self._title}</title>'
            f"<style>{_STYLE}</style><script>{get_plotlyjs()}</script>"
        )
        # A chart takes its width when it is drawn, which may be before its neighbour exists.
        refit = "<script>addEventListener('load', () => dispatchEvent(new Event('resize')))</script>"
        body = "\n".join([*self._parts, refit])
        atomic.write_text(path, f'<!doctype html><html lang="en"><head>{head}</head><body>{body}</body></html>\n')
