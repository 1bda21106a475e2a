import json
import re

import numpy as np
import pytest
import tomli_w
from scipy import stats

from tandemrl.experiments.cli import dispatch as cli
from tandemrl.experiments.reports import statistics
from tandemrl.experiments.reports.comparison_page import _figures, band
from tandemrl.experiments.reports.groups import find_groups


def write_run(folder, seed, score, env_id="CartPole-v1", speed=5, **options):
    folder.mkdir(parents=True)
    (folder / "config.toml").write_text(tomli_w.dumps({"agent": "dqn", "env_id": env_id, "seed": seed, **options}))
    rows = ({"step": step, "charts/episodic_return": step, "charts/SPS": speed} for step in (10, 20))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if score is not None:
        (folder / "result.json").write_text(json.dumps({"format_version": 1, "seed": seed, "eval": {"mean": score}}))


@pytest.mark.parametrize("count", [1, 3, 4, 5, 11])
def test_the_statistics_are_scipys(count):
    ours, theirs = (np.random.default_rng(size).integers(6, size=size).astype(float) for size in (count, 7))
    assert statistics.interquartile_mean(ours) == pytest.approx(stats.trim_mean(ours, 0.25))
    wins = stats.mannwhitneyu(ours, theirs).statistic
    assert statistics.chance_of_beating(ours, theirs) == pytest.approx(wins / (7 * count))


def test_intervals_cover_the_truth_about_as_often_as_they_claim():
    samples = np.random.default_rng(0).normal(size=(100, 2, 15))
    iqm = [statistics.interval(statistics.interquartile_mean, ours) for ours, _ in samples]
    chance = [statistics.interval(statistics.chance_of_beating, ours + 1, theirs) for ours, theirs in samples]
    for intervals, truth in ((iqm, 0), (chance, stats.norm.cdf(0.5**0.5))):
        assert 86 <= sum(low <= truth <= high for low, high in intervals) <= 99


def test_a_band_spans_only_what_every_run_covers():
    x, mean, deviation = band([np.array([[0, 0], [4, 4.0]]), np.array([[1, 3], [5, 15.0]])])
    assert (x[0], x[-1]) == (1, 4)
    np.testing.assert_allclose([mean, deviation], [2 * x, 2**0.5 * x])


def test_a_group_whose_first_seed_compiled_keeps_its_curve_against_seconds(tmp_path, capsys):
    """The first seed's first line comes after the others' last ones."""
    for seed, speed in enumerate([1, 10, 10]):
        write_run(tmp_path / f"seed-{seed}", seed, 1, speed=speed, total_timesteps=2000, eval_every=10 * seed or "none")
    _, by_seconds = _figures(find_groups([tmp_path])["CartPole-v1"])
    line = by_seconds.data[-1]
    assert (line.x[0], line.x[-1], line.y[0], line.y[-1]) == (1, 2, 10, 20)
    cli.dispatch(["report", str(tmp_path), "--out", str(tmp_path / "report.html")])
    assert re.search(r"Step budget.*\ndqn +3 +2,000 ", capsys.readouterr().out)


def test_runs_are_grouped_compared_and_accounted_for(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for seed in range(5):
        write_run(tmp_path / "runs" / "slow" / f"seed-{seed}", seed, seed, gamma=0.9, threads=seed)
        write_run(tmp_path / "runs" / f"fast{seed}", seed, [2, 3, 4, 5, 100][seed], gamma=0.5)
    write_run(tmp_path / "runs" / "slow" / "twice", 0, 0, gamma=0.9)
    write_run(tmp_path / "runs" / "slow" / "stopped", 9, None, gamma=0.9)
    write_run(tmp_path / "runs" / "lone", 1, 7, gamma=0.5, exp_name="<i>lone</i>")
    write_run(tmp_path / "runs" / "other", 1, 7, env_id="Doors-v0")

    cli.dispatch(["report", "runs", "runs/fast0", "--json"])
    report = json.loads(capsys.readouterr().out)
    lone, fast, slow = report["CartPole-v1"]["groups"]
    assert (fast["name"], fast["mean"], fast["iqm"]) == ("dqn gamma=0.5", 22.8, 4)
    assert slow["scores"] == [0, 1, 2, 3, 4] and slow["std"] == pytest.approx(2.5**0.5)
    assert slow["iqm_interval"][0] < 2 < slow["iqm_interval"][1] and lone["iqm_interval"] is lone["std"] is None
    assert report["CartPole-v1"]["comparisons"][-1]["probability"] == pytest.approx(20.5 / 25)
    assert not report["Doors-v0"]["comparisons"]

    cli.dispatch(["report", "runs", "--out", "mine.html"])
    out, page = capsys.readouterr().out, (tmp_path / "mine.html").read_text()
    assert all(text in out for text in ("<i>lone</i>: too few seeds (1)", "runs/slow/stopped", "runs/slow/twice"))
    assert "<i>lone" not in page and "&lt;i&gt;lone" in page and page.count('class="plotly-graph-div"') == 4


def test_runs_of_an_edited_agent_file_are_another_group(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for seed, code in enumerate([b"x = 1\n", b"x = 1\r\n", b"x = 2\n"]):
        write_run(tmp_path / f"run{seed}", seed, seed, agent="mine.py")
        (tmp_path / f"run{seed}" / "agent.py").write_bytes(code)
    cli.dispatch(["report", ".", "--json"])
    report = json.loads(capsys.readouterr().out)["CartPole-v1"]
    edited, original = report["groups"]
    assert (edited["scores"], original["scores"]) == ([2], [0, 1])
    for group, folder in ((edited, "run2"), (original, "run0")):
        assert group["name"].startswith("mine agent.py=") and "#" not in group["name"]
        assert any(note.startswith(group["name"]) and f"{folder}/agent.py" in note for note in report["notes"])
    cli.dispatch(["report", "run0", "run1", "--json"])
    assert json.loads(capsys.readouterr().out)["CartPole-v1"]["groups"][0]["name"] == "mine"
