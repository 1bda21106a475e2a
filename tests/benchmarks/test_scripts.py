"""The other benchmark scripts record the rows that they measure, and no others. Stand-ins make the runs."""

import subprocess
import sys

import brax_speed
import minatar_scores
import pool
import porting
import pytest
import scores
import tables
import tuning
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
    assert run(scores, "--only", "dqn:CartPole-v1", "--modes", "jit") == expected
    shown = f"| `--jit` | {score}.0 |" in (checkout / "docs" / "algorithms" / "dqn.md").read_text()
    assert shown == (failing_seed is None)


def test_one_minatar_game_is_scored(run, checkout, monkeypatch):
    result = {"return": 70, "exploring": 20, "steps": 100, "updates": 8, "seconds": 90, "capped": 1}
    train_with(monkeypatch, minatar_scores, result | {"curve": [(50, 1.0), (95, 3.0), (100, 5.0)]})
    monkeypatch.setattr(minatar_scores, "save_film", lambda run, path: None)
    assert run(minatar_scores, "--only", "pqn:Breakout") == (0, 1)
    assert "scores 70 on" in (checkout / "README.md").read_text()

    assert run(minatar_scores, "--only", "replication") == (0, 2)  # the row, and its count of cut-off episodes
    page = (checkout / "docs" / "minatar.md").read_text()
    assert "| Breakout | **4.0** (4.0, 4.0) |" in page
    assert "2 of the greedy episodes were cut off" in page
    tables.draw_plots(Records(checkout / "results"), checkout)
    assert (checkout / "minatar-replication.png").exists()


def test_one_ported_script_is_timed(run, checkout, monkeypatch):
    (checkout / "cleanrl").mkdir()
    for name in ("dqn.py", "ppo.py"):
        (checkout / "cleanrl" / name).write_text("envs = gym.vector.SyncVectorEnv([])\n")
    monkeypatch.setattr(porting, "overlay", lambda name: name)
    monkeypatch.setattr(porting, "origin", lambda: ORIGIN)
    monkeypatch.setattr(
        porting, "run", lambda source, *_: {"whole": 4.0 if "make_cleanrl_vec" in source else 8.0, "loop": 3.0}
    )
    assert run(porting, str(checkout), "--only", "dqn") == (None, 2)
    assert "`make_cleanrl_vec` | 4.0 | 2.00× | 3.0 | 1.00× |" in (checkout / "docs" / "porting.md").read_text()


def test_the_ported_sac_is_timed_beside_cleanrls(checkout, monkeypatch):
    (checkout / "cleanrl").mkdir()
    (checkout / "cleanrl" / "sac_continuous_action.py").write_text("theirs")
    monkeypatch.setattr(porting, "overlay", lambda name: name)
    monkeypatch.setattr(porting, "origin", lambda: ORIGIN)

    def run_script(command, cwd, env, log):
        assert command[2:] == ["--env-id", "Pendulum-v1", "--total-timesteps", "10000", "--seed", "101"]
        theirs = (cwd / "script.py").read_text() == "theirs"
        episodes = "global_step=1, episodic_return=[-900.5]\n" + 10 * "global_step=2, episodic_return=[-150.]\n"
        log.write_text(f"{episodes}SPS: 100\n" if theirs else "episodic_return=-160.0\nSPS: 500\nCompiling: 7.5\n")
        return porting.process.Usage(wall=90.0 if theirs else 30.0, lingered=0, peak_mb=1)

    monkeypatch.setattr(porting.process, "run", run_script)
    records = Records(checkout / "results")
    records.put(porting.compare(porting.WORKS["ported-sac"], checkout, rounds=1))
    tables.write_pages(records, checkout)
    page = (checkout / "docs" / "porting.md").read_text()
    assert "| CleanRL on Gymnasium | 90.0 | – | 1.00× | 1 | -150 |" in page
    assert "| `sac3_jit.py` | 30.0 | 7.5 | 3.00× | 1 | -160 |" in page


@pytest.mark.slow
def test_a_ported_script_reports_its_compiling():
    source = (porting.EXAMPLES / "dqn3_jit.py").read_text() + porting.PRINT_COMPILE_TIME
    figures = porting.run(source, [porting.EXAMPLES], porting.WORKS["ported-dqn"].tiny(), seed=1)
    assert 0 < figures["compile"] < figures["whole"]
    assert figures["return"] >= 8  # CartPole's shortest episode


@pytest.mark.parametrize(
    ("part", "replaced", "text"), [("workers", 1, "| 60 | 30 | 2.00× |"), ("searches", 2, "Pruning saved 25%")]
)
def test_one_tuning_table_is_measured(run, checkout, monkeypatch, part, replaced, text):
    result = {
        "trials": 4,
        "states": {},
        "steps": 3e6,
        "steps_saved": 1e6,
        "search_score": 1,
        "score": 1,
        "held_out": [1],
    }
    monkeypatch.setattr(tuning, "study", lambda name, flags, cores=2: result | ORIGIN | {"seconds": 60 / cores})
    assert run(tuning, "--only", part) == (None, replaced)
    assert text in (checkout / "docs" / "tuning.md").read_text()


def test_brax_is_compared_with_torchrl(checkout, monkeypatch):
    monkeypatch.setattr(brax_speed, "seconds", lambda collect: collect())
    records = Records(checkout / "results")
    records.put(brax_speed.compare({"tandemrl": lambda: 1.0, "TorchRL": lambda: 4.0}, ORIGIN))
    tables.write_pages(records, checkout)
    assert "| tandemrl | 2,048 | 4.00× | 1.0 |" in (checkout / "docs" / "other-environments.md").read_text()


def test_the_journal_keeps_a_runs_latest_result(tmp_path):
    line = '{"run": {"agent": "dqn", "env_id": "E", "mode": "jit", "seed": 1, "digest": "d"}, "versions": "%s"}\n'
    (tmp_path / "journal").write_text(line % "old" + line % "new")
    assert pool.finished(tmp_path / "journal") == {pool.Run("dqn", "E", "jit", 1, "d"): {"seed": 1, "versions": "new"}}


def test_no_script_imports_torch_or_jax_before_its_workers_are_held_to_their_cores():
    scripts = "brax_speed, gpu, gpu_check, minatar_scores, porting, scores, tuning"
    code = f"import sys, {scripts}; print({{'torch', 'jax'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=HERE, text=True) == "set()\n"
