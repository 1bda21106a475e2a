"""A comparison's table holds one sitting, and its ratios are those of its medians. A stand-in makes the runs."""

import sys

import compare
import measure
import process
import pytest
import tables
from records import Records

SECONDS = {"tandemrl": 10.0, "sb3": 70.0, "sbx": 50.0, "rejax": 30.0, "rltools": 40.0}


def made_up_run(case, seed, log, limit):
    """What `measure.measure` returns. Seed 102 gives the median."""
    run = {"wall": SECONDS.get(case.library, 1) + (seed - 102), "peak_mb": 100, "date": "2030-01-01"}
    run |= {"machine": "a laptop", "versions": f"{case.library} 9.9"}
    if case.job == "envs":
        stepped = {"rate": 8e6 if case.ours else 2e6, "compile": 1.0}
        return run | {"envs": dict.fromkeys(case.settings["env_ids"], stepped)}
    return run | {"steps": 64, "updates": 8, "return": 500, "train": 5.0}


@pytest.fixture
def run(checkout, monkeypatch):
    """Measures some tables. Returns the exit status and the names of the tables whose records changed."""
    monkeypatch.setattr(measure, "measure", made_up_run)
    monkeypatch.setattr(compare, "prepare", lambda sides: None)
    monkeypatch.setattr(compare, "Records", lambda: Records(checkout / "results"))
    monkeypatch.setattr(compare, "publish", lambda records, root: tables.write_pages(records, checkout))

    def stored():
        return {path.stem: path.read_text() for path in (checkout / "results").glob("*.jsonl")}

    def run_tables(*names):
        before = stored()
        monkeypatch.setattr(sys, "argv", ["compare", "--only", *names])
        return compare.main(), {name for name, text in stored().items() if text != before.get(name)}

    return run_tables


def region(checkout, name):
    return (checkout / "docs" / "benchmarks.md").read_text().split(f"<!-- {name} -->")[1].split("<!--")[0]


def test_a_table_shows_the_ratios_of_its_medians(run, checkout):
    assert run("sac-sb3", "envs") == (0, {"sac-sb3", "envs"})
    assert "| SB3 | 70.0 (69.0 to 71.0) | **7.00** | 5.0 | 1.00 |" in region(checkout, "sac-sb3")
    assert "| Acrobot-v1 | 8 | 2 (**4.0×**) |" in region(checkout, "envs")
    assert "a laptop" in region(checkout, "setting")


def test_one_failed_run_leaves_its_whole_table_as_it_was(run, monkeypatch):
    def fail_once(case, seed, log, limit):
        if (case.library, seed) == ("sbx", 103):
            raise process.Failed("killed")
        return made_up_run(case, seed, log, limit)

    monkeypatch.setattr(measure, "measure", fail_once)
    assert run("sac-sb3", "sac-rejax") == (1, {"sac-rejax"})
