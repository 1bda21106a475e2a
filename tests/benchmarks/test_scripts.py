"""The other benchmark scripts record the rows that they measure, and no others. Stand-ins make the runs."""

import subprocess
import sys

import minatar_scores
import pool
import porting
import pytest
import scores
import tables
from records import Records
from venvs import HERE

ORIGIN = {"machine": "a laptop", "versions": "tandemrl 9.9", "date": "2030-01-01"}


def lines(checkout):
    return {line for path in (checkout / "results").glob("*.jsonl") for line in path.read_text().splitlines()}


@pytest.fixture
def run(checkout, monkeypatch):
    """Runs a script's `main` on the copied records and pages. Returns its status and how many entries it replaced."""

    def run_script(script, *flags):
        monkeypatch.setattr(sys, "argv", [script.__name__, *flags])
        monkeypatch.setattr(script, "Records", lambda: Records(checkout / "results"))
        monkeypatch.setattr(script, "publish", lambda records: tables.write_pages(records, checkout))
        before = lines(checkout)
        status = script.main()
        after = lines(checkout)
        assert len(after) == len(before)
        return status, len(after - before)

    return run_script


def train_with(monkeypatch, script, result, failing_seed=None):
    """Stands in for the script's workers: each run reports `result`."""
    results = {}

    def train_all(train, pending, jobs, journal):
        results.update({run: {"seed": run.seed, **result, **ORIGIN} for run in pending if run.seed != failing_seed})
        return [run for run in pending if run.seed == failing_seed]

    monkeypatch.setattr(script, "train_all", train_all)
    monkeypatch.setattr(script, "finished", lambda journal: results)


@pytest.mark.parametrize(
    ("score", "failing_seed", "expected"), [(490, None, (0, 1)), (9, None, (1, 1)), (490, 103, (1, 0))]
)
def test_one_preset_is_scored(run, checkout, monkeypatch, score, failing_seed, expected):
    train_with(monkeypatch, scores, {"return": score, "steps": 64, "updates": 8}, failing_seed)
    assert run(scores, "--only", "dqn:CartPole-v1") == expected
    shown = f"| CartPole-v1 | {score}.0 |" in (checkout / "docs" / "algorithms" / "dqn.md").read_text()
    assert shown == (failing_seed is None)


def test_one_minatar_game_is_scored(run, checkout, monkeypatch):
    result = {"return": 70, "exploring": 20, "steps": 100, "updates": 8, "seconds": 90, "capped": 1}
    train_with(monkeypatch, minatar_scores, result | {"curve": [(50, 1.0), (95, 3.0), (100, 5.0)]})
    monkeypatch.setattr(minatar_scores, "save_film", lambda run, path: None)
    assert run(minatar_scores, "--only", "Breakout", "--agent", "pqn") == (0, 1)
    assert f"| Breakout | **70.0** ({', '.join(['70'] * 8)}) |" in (checkout / "docs" / "minatar.md").read_text()


def test_the_rungs_are_timed_beside_cleanrls_script(run, checkout, monkeypatch):
    (checkout / "cleanrl").mkdir()
    (checkout / "cleanrl" / "ppo.py").touch()
    monkeypatch.setattr(porting, "overlay", lambda name: name)
    monkeypatch.setattr(porting, "origin", lambda: ORIGIN)
    monkeypatch.setattr(porting, "run", lambda script, *_: {"wall": 8.0 if script.name == "ppo.py" else 4.0, "loop": 3})
    assert run(porting, str(checkout)) == (None, 4)
    assert "| `rung3_jit.py` | 4.0 | 2.00× | 3.0 | 1.00× |" in (checkout / "docs" / "porting.md").read_text()


def test_the_journal_keeps_a_runs_latest_result(tmp_path):
    line = '{"run": {"agent": "dqn", "env_id": "E", "seed": 1, "digest": "d"}, "versions": "%s"}\n'
    (tmp_path / "journal").write_text(line % "old" + line % "new")
    assert pool.finished(tmp_path / "journal") == {pool.Run("dqn", "E", 1, "d"): {"seed": 1, "versions": "new"}}


def test_no_script_imports_torch_or_jax_before_its_workers_are_held_to_their_cores():
    scripts = "gpu_check, minatar_scores, physics_scores, porting, scores"
    code = f"import sys, {scripts}; print({{'torch', 'jax'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=HERE, text=True) == "set()\n"
