"""The GPU check keeps to its order and its deadline, and keeps each result that it gets."""

import os
import re
import subprocess
import sys
from dataclasses import replace

import gpu_check
import measure
import process
import psutil
import pytest
import tables
from records import RESULTS, Records
from venvs import HERE

PASSED = "[gw0] [ 50%] PASSED tests/a.py::test_a\n"
RUN = {"wall": 20, "lingered": 0, "peak_mb": 100, "versions": "x 9.9", "date": "2030-01-01", "compile": 3.0}
RUN |= {"steps": 64, "updates": 8, "return": 500, "machine": "Made-up GPU"}


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs the command on a made-up GPU and clock, where each process takes the seconds that `takes` gives for it.

    Returns the exit status, each step's outcome, and the seconds that passed.
    """
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Made-up GPU\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(tables, "draw_plots", lambda records, folder: None)
    clock = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])

    def run_check(takes, flags="", tests=PASSED):
        def spend(name, limit):
            if takes(name) is None:
                raise process.Failed("exit status 1")
            clock[0] += min(takes(name), limit)
            if takes(name) > limit:
                raise process.OutOfTime("killed")

        def run_process(command, *, cwd, env, log, limit):
            log.write_text(tests)
            spend(log.stem, limit)

        def run_case(case, seed, log, limit):
            assert case.device == "cuda"
            spend(log.stem, limit)
            return RUN | {"train": 5.0 if case.ours else 4.0}

        monkeypatch.setattr(process, "run", run_process)
        monkeypatch.setattr(measure, "measure", run_case)
        monkeypatch.setattr(sys, "argv", ["gpu_check", "--out", str(tmp_path), *flags.split()])
        status = gpu_check.main()
        steps = re.findall(r"^(\S+) \(\d+ s\): (.*(?:\n  .*)*)", (tmp_path / "summary.txt").read_text(), re.MULTILINE)
        return status, dict(steps), clock[0]

    return run_check


def test_the_deadline_cuts_off_the_least_important_steps_and_keeps_the_others(check, tmp_path):
    status, outcomes, seconds = check(lambda name: 1 if name.startswith("install") else 70)
    assert list(outcomes)[:5] == ["gpu-only", "update", "graphs", "options-ppo", "dqn-rejax"]
    assert outcomes["gpu-only"] == "1 passed"
    assert outcomes["seeds"] == "stopped at the deadline"
    assert set(list(outcomes.values())[6:]) == {"not started, for lack of time"}
    assert status == 0
    assert seconds < 9 * 60
    page = (tmp_path / "docs" / "benchmarks.md").read_text()
    assert "| rejax | 20.0 | **1.00** | 4.0 | 0.80 |" in page
    assert "Made-up GPU" in page


def test_steps_that_hang_or_fail_leave_time_for_the_others(check):
    takes = {"gpu-only": 9999, "calls-update": 9999, "install-gpu-rejax": None}
    flags = "--minutes 12 --only gpu-only update dqn-rejax sac-sb3"
    status, outcomes, _ = check(lambda name: takes.get(name, 18), flags)
    assert [name for name in outcomes if outcomes[name].startswith("FAILED")] == [
        "gpu-only",
        "update",
        "dqn-rejax",
    ]
    assert "1 passed" in outcomes["gpu-only"]
    assert "SB3: wall 20" in outcomes["sac-sb3"]
    assert status == 1


def test_tests_that_all_skip_have_not_passed(check):
    status, outcomes, _ = check(lambda name: 1, "--only tests", PASSED.replace("PASSED", "SKIPPED"))
    assert status == 1
    assert outcomes["tests"].startswith("FAILED, 1 skipped")


@pytest.mark.parametrize("flags", ["--only updat", "--minutes 0", "--minutes nan", "--no-peers --only brax-CheetahRun"])
def test_bad_flags_are_refused(check, flags):
    with pytest.raises(SystemExit, match="2"):
        check(lambda name: 1, flags)


def test_a_time_limit_ends_the_commands_children_too(tmp_path):
    script = "setsid sleep 600 & echo $!; wait"
    with pytest.raises(process.OutOfTime):
        process.run(["sh", "-c", script], cwd=tmp_path, env=dict(os.environ), log=tmp_path / "log", limit=1)
    child = int((tmp_path / "log").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


@pytest.mark.long
def test_the_first_steps_run_on_a_cpu_and_leave_the_committed_records_alone(tmp_path):
    before = {path: path.read_bytes() for path in RESULTS.iterdir()}
    flags = ["--tiny", "--out", tmp_path, "--only", "gpu-only", "update", "graphs", "options-ppo", "dqn-rejax"]
    done = subprocess.run([sys.executable, HERE / "gpu_check.py", *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "One `jit` call" in (tmp_path / "summary.txt").read_text()
    records = Records(tmp_path / "results")
    assert records.one("gpu-dqn-rejax", side="tandemrl").figures["updates"] == 250
    assert len(records.find("gpu-options")) == 8 and "CUDA graph" in records.find("calls", work="graphs")[0].row["side"]
    assert {path: path.read_bytes() for path in RESULTS.iterdir()} == before

    records.put(replace(entry, table="gpu-calls") for entry in records.find("calls", work="update"))
    assert "| One `jit` call |" in tables.regions(records)["docs/benchmarks.md"]["gpu"]
