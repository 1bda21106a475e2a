"""The committed pages are what the committed records generate."""

import re
from dataclasses import replace

import comparison_tables
import pages
import pytest
import tables
from PIL import Image
from records import RESULTS, Records, derived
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
    assert {"peers.png", "throughput.png"} <= {path.name for path in tmp_path.iterdir()}
    for path in tmp_path.iterdir():
        with Image.open(path) as drawn, Image.open(ROOT / "docs" / "img" / path.name) as committed:
            assert drawn.size == pytest.approx(committed.size, abs=1)  # matplotlib's releases round differently


def test_an_entry_has_its_runs_or_says_that_it_is_a_summary():
    records = Records()
    for path in RESULTS.glob("*.jsonl"):
        entries = records.find(path.stem)
        assert len(entries) == len(path.read_text().splitlines()), f"{path.name} has a row twice"
        for entry in entries:
            assert entry.based_on or entry.summary_only != bool(entry.runs)


def test_a_figure_cannot_be_worked_out_from_two_machines():
    ours, theirs, *_ = Records().find("sac")
    with pytest.raises(ValueError, match="different machines"):
        derived("ratios", {}, {"times": 2}, [ours, replace(theirs, machine="a laptop")])


def test_a_page_without_the_region_is_an_error():
    with pytest.raises(LookupError, match="<!-- speed -->"):
        pages.fill("<!-- speed -->\n", "speed", "text")


def test_the_rates_shown_give_back_the_ratios_shown():
    records = Records()
    for ratio in records.find("ratios", figure="rate"):
        row = ratio.row
        sides = (records.one(row["table"], env=row["env"], side=row[key]) for key in ("side", "against"))
        ours, theirs = (float(comparison_tables.rate_cell(records, side, 2).split()[0]) for side in sides)
        assert not records.is_current(ratio) or ours / theirs == pytest.approx(ratio.figures["times"], rel=0.05)


def test_each_side_has_one_line_of_versions():
    lines = tables.regions(Records())["docs/benchmarks.md"]["versions"].splitlines()
    assert len([line for line in lines if line.startswith("- tandemrl")]) == 1
