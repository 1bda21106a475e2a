"""Build the manual as a site in site/, with Zensical and mkdocstrings. Any warning fails the build.

The pages are written for a code host, so they are adapted on the way: the README becomes the home page, each source
file that a page links to gets a page of its own, and equations become MathML, which browsers draw without fetching a
script.
"""

import html
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from latex2mathml.converter import convert

ROOT = Path(__file__).resolve().parents[1]
README = ROOT / "README.md"
DOCS = ROOT / "docs"
STAGE = ROOT / "build" / "docs"  # `docs_dir` in mkdocs.yml
SITE = ROOT / "site"

LINK_TARGET = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")
EQUATION = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)
# Such as an argument that the function does not have. Zensical prints these, but --strict lets them pass.
DOCSTRING_WARNING = re.compile(r"^(griffe|mkdocs\w+): ", re.MULTILINE)


def staged_path(path: Path) -> Path:
    """Where a file of the repository goes among the site's sources."""
    if path == README:
        return STAGE / "index.md"
    if path.is_relative_to(DOCS):
        return STAGE / path.relative_to(DOCS)
    return STAGE / "source" / f"{path.relative_to(ROOT).as_posix().removeprefix('.')}.md"


def write_staged(path: Path, text: str) -> None:
    """Write the page that stands for `path` in the site."""
    target = staged_path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(text, encoding="utf-8")


def listing(path: Path) -> str:
    """A page that shows a source file, or the names in a folder."""
    if path.is_dir():
        text = "\n".join(sorted(child.name for child in path.iterdir() if child.name != "__pycache__"))
    else:
        text = path.read_text(encoding="utf-8")
    language = path.suffix.removeprefix(".") or "text"
    return f"---\nsearch:\n  exclude: true\n---\n\n# `{path.relative_to(ROOT)}`\n\n`````{language}\n{text}\n`````\n"


def stage_page(page: Path) -> None:
    """Copy a page with its links pointing into the site, and list the source files that it links to."""

    def relink(match: re.Match[str]) -> str:
        target = (page.parent / match[0]).resolve()
        if not target.exists():
            return match[0]  # If it is a link and not code, the build reports it.
        if target != README and not target.is_relative_to(DOCS):
            write_staged(target, listing(target))
        return Path(os.path.relpath(staged_path(target), staged_path(page).parent)).as_posix()

    write_staged(page, LINK_TARGET.sub(relink, page.read_text(encoding="utf-8")))


def mathml(match: re.Match[str]) -> str:
    """The MathML of an equation that the arithmatex extension has marked."""
    tag, tex = match.groups()
    return convert(html.unescape(tex), display="block" if tag == "div" else "inline")


def main() -> int:
    shutil.rmtree(STAGE, ignore_errors=True)
    shutil.copytree(DOCS / "img", STAGE / "img")
    for page in [README, *DOCS.rglob("*.md")]:
        stage_page(page)

    command = [sys.executable, "-m", "zensical", "build", "--strict", "--clean"]
    build = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    print(build.stdout, end="")
    if build.returncode or DOCSTRING_WARNING.search(build.stdout):
        print("The build failed: see the messages above.", file=sys.stderr)
        return 1

    for page in SITE.rglob("*.html"):
        page.write_text(EQUATION.sub(mathml, page.read_text(encoding="utf-8")), encoding="utf-8")
    print(f"The manual starts at {SITE / 'index.html'}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
