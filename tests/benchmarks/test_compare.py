"""Measuring some rows of the comparison again leaves the others as they were. A stand-in makes the runs."""

import re

import cases
import compare
import gpu
import measure
import process
import pytest
import tables
from cases import CARTPOLE, JIT, PENDULUM
from records import Records

OUR_SECONDS = 10.0
PEERS_SECONDS = {"sb3": 70.0, "sbx": 50.0, "rejax": 30.0, "rltools": 40.0}


def made_up_run(case, seed, store):
    """What `measure.measure` returns. Seed 102 is the median of the first three."""
    common = {"wall": PEERS_SECONDS.get(case.library, OUR_SECONDS) + (seed - 102), "lingered": 0, "peak_mb": 100}
    common |= {"versions": f"{case.library} 9.9", "date": "2030-01-01"}
    if case.job == "envs":
        stepped = {"rate": 8e6 if case.ours else 2e6, "compile": 1.0}
        return common | {"envs": dict.fromkeys(case.settings["env_ids"], stepped)}
    if case.job == "throughput":
        point = {"env_id": CARTPOLE, "num_envs": 4, "side": "fused", "rate": 5e3, "compile_seconds": 1.0}
        return common | {"bench": {"points": [point | {"policy": True}, point | {"policy": False}]}}
    return common | {"steps": 64, "updates": 8, "return": 500, "train": 5.0, "num_envs": 2, "num_steps": 4}


@pytest.fixture
def run(checkout, monkeypatch):
    """Runs the comparison with some flags. Returns its exit status and the keys of the entries that it changed."""
    monkeypatch.setattr(measure, "measure", made_up_run)
    monkeypatch.setattr(compare, "prepare", lambda chosen: None)
    monkeypatch.setattr(tables, "draw_plots", lambda records, folder: None)

    def lines():
        records = Records(checkout / "results")
        return {
            entry.key: line
            for path in records.folder.glob("*.jsonl")
            for entry, line in zip(records.find(path.stem), path.read_text().splitlines(), strict=True)
        }

    def run_flags(flags, machine="a laptop", stages=cases.STAGES):
        monkeypatch.setattr(measure, "machine", lambda device: machine)
        before = lines()
        args = compare.make_parser("", stages).parse_args(flags.split())
        status = compare.compare(stages, args, checkout / "store", Records(checkout / "results"), checkout)
        after = lines()
        assert before.keys() <= after.keys()
        return status, {key for key in after if after[key] != before.get(key)}

    return run_flags


def region(checkout, name, page="docs/benchmarks.md"):
    return (checkout / page).read_text().partition(f"<!-- {name} -->")[2].partition(f"<!-- /{name} -->")[0]


def table_rows(text):
    """A region's rows, without the marks of their machines."""
    return [re.sub(" <sup>[A-Z]</sup>", "", line) for line in text.splitlines() if "|" in line]


@pytest.mark.parametrize(
    ("case", "table", "key"),
    [
        ("dqn-jit", "dqn", f"dqn / {CARTPOLE} / {JIT}"),
        ("pendulum-tandemrl", "solved", f"solved / {PENDULUM} / {JIT}"),
        ("cartpole-sbx", "solved", f"solved / {CARTPOLE} / SBX"),
    ],
)
def test_one_row_replaces_only_its_own_entry(run, checkout, case, table, key):
    before = table_rows(region(checkout, table))
    assert run(f"--cases {case}") == (0, {key})
    after = table_rows(region(checkout, table))
    assert sum(old != new for old, new in zip(before, after, strict=True)) == 1
    assert "a laptop (2030-01-01)" in region(checkout, table)


def test_a_table_that_shares_its_peers_runs_leaves_the_solved_table_whole(run, checkout):
    before = region(checkout, "solved")
    _, changed = run("--only sac")
    assert {key.removeprefix("ratios / ").split(" / ")[0] for key in changed} == {"sac"}
    assert region(checkout, "solved") == before
    assert "| SAC with a 256-256 network <sup>B</sup> | SBX | 5.00× |" in region(checkout, "summary")


def test_a_ratio_never_spans_two_machines(run, checkout):
    def ratio():
        return next(row for row in table_rows(region(checkout, "summary")) if "work | SB3 |" in row).split(" | ")[-1]

    published = ratio().strip(" |†")
    run("--cases dqn-jit", machine="a laptop")
    assert ratio() == f"{published} † |"
    assert "<sup>" in region(checkout, "speed", "README.md")

    run("--cases dqn-sb3", machine="a server")
    assert ratio() == f"{published} † |"

    run("--cases dqn-jit", machine="a server")
    assert ratio() == "7.00× |"


def test_a_failed_run_leaves_its_row_until_it_is_resumed(run, monkeypatch):
    def fail_once(case, seed, store):
        if (case.name, seed) == ("pendulum-sbx", 103):
            raise process.Failed("killed")
        return made_up_run(case, seed, store)

    monkeypatch.setattr(measure, "measure", fail_once)
    status, changed = run("--only sac")
    assert status == 1
    assert changed
    assert not any("SBX" in key for key in changed)

    monkeypatch.setattr(measure, "measure", made_up_run)
    row = f"sac / {PENDULUM} / SBX"
    assert run("--only sac --resume") == (0, {row, f"ratios / sac / {PENDULUM} / {JIT} / SBX / wall"})


def test_a_whole_comparison_gives_the_ratios_of_its_medians(run, checkout):
    assert run("")[0] == 0
    summary = table_rows(region(checkout, "summary"))
    assert "| Launch to 475 on CartPole-v1 | rejax, the fastest peer | 2.82× |" in summary  # 31 s over 11 s
    assert "| RLtools' SAC settings, whole process | RLtools | 4.00× |" in summary
    assert "| Env steps, Acrobot-v1 | gymnax | 4.00× |" in summary
    assert "†" not in region(checkout, "summary")
    solved = Records(checkout / "results").find("solved", env=CARTPOLE)
    assert [entry.summary_only for entry in solved] == [False] * 5
    assert {entry.row["side"] for entry in solved if entry.figures["skipped"]} == {"SB3", "SBX"}


def test_a_run_that_never_solves_is_recorded_as_such(run, checkout, monkeypatch):
    monkeypatch.setattr(measure, "measure", lambda *args: made_up_run(*args) | {"return": -1000})
    run("--only solved")
    assert f"| {PENDULUM} | {JIT} | never | 0 of 5 |" in region(checkout, "solved")
    assert "no peer solved it" in region(checkout, "summary")


def test_the_gpu_page_gains_the_tables_that_were_measured(run, checkout):
    cpu_page = (checkout / "docs" / "benchmarks.md").read_text()
    run("", machine="a GPU", stages=gpu.STAGES)
    text = region(checkout, "comparison", "docs/benchmarks-gpu.md")
    assert "not been measured" not in text
    assert "| rejax's settings on CartPole-v1, compiling left out | rejax | 1.00× |" in text
    assert "| DQN on CartPole, whole process | SB3 | 7.00× |" in text
    assert text.count("### ") == 8
    assert (checkout / "docs" / "benchmarks.md").read_text() == cpu_page


def test_two_hosts_of_one_description_are_different_machines(monkeypatch):
    here = measure.machine()
    monkeypatch.setattr("platform.node", lambda: "another host")
    assert measure.machine() != here
    assert "another host" not in measure.machine()
