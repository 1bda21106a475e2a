"""The committed pages are what the committed records generate."""

import re

import cases
import pages
import pytest
import tables
from PIL import Image
from records import Records
from venvs import ROOT

REGION = re.compile(r"<!-- ([\w-]+) -->.*?<!-- /\1 -->", re.DOTALL)
PAGES = ["README.md", *(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))]


def test_the_records_alone_give_back_every_page(checkout):
    for name in PAGES:
        emptied = REGION.sub(r"<!-- \1 --><!-- /\1 -->", (checkout / name).read_text())
        (checkout / name).write_text(emptied)
    tables.write_pages(Records(), checkout)
    for name in PAGES:
        assert (checkout / name).read_text() == (ROOT / name).read_text(), f"{name} differs: run `make tables`"


def test_the_plots_are_drawn_from_the_records(tmp_path):
    tables.draw_plots(Records(), tmp_path)
    assert {"peers.png", "population.png"} <= {path.name for path in tmp_path.iterdir()}
    for path in tmp_path.iterdir():
        with Image.open(path) as drawn, Image.open(ROOT / "docs" / "img" / path.name) as committed:
            assert drawn.size == pytest.approx(committed.size, abs=1)  # matplotlib's releases round differently


@pytest.mark.parametrize("name", [*cases.ON_A_CPU, "porting", "physics-speed", "calls"])
def test_all_sides_of_a_comparison_ran_on_one_machine(name):
    pairs = {(entry.row.get("work"), entry.machine) for entry in Records().find(name)}  # Each work is a comparison.
    assert len(pairs) == len(dict(pairs)) > 0


def test_a_page_without_the_region_is_an_error():
    with pytest.raises(LookupError, match="<!-- speed -->"):
        pages.fill("<!-- speed -->\n", "speed", "text")
