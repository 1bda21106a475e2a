import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest
import tomli_w
from scipy import stats

from tandemrl.experiments.cli import dispatch as cli
from tandemrl.experiments.reports import statistics
from tandemrl.experiments.reports.curves import band


def write_run(folder, seed, score, env_id="CartPole-v1", speed=5, evaluations=(), **options):
    folder.mkdir(parents=True)
    (folder / "config.toml").write_text(tomli_w.dumps({"agent": "dqn", "env_id": env_id, "seed": seed, **options}))
    rows = [{"step": step, "charts/episodic_return": step, "charts/SPS": speed} for step in (10, 20)]
    rows += [{"step": step, "eval/mean": mean} for step, mean in (*evaluations, (20, score))]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if score is not None:
        (folder / "result.json").write_text(json.dumps({"format_version": 1, "seed": seed, "eval": {"mean": score}}))


def reported(folder, capsys, out="report.html"):
    cli.dispatch(["report", str(folder), "--json", "--out", str(folder / out)])
    return json.loads(capsys.readouterr().out)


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
    curve = reported(tmp_path, capsys)["CartPole-v1"]["groups"][0]["curves"]["training"]
    assert (curve["seconds"], curve["mean"]) == ([1, 2], [10, 20])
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


def test_envs_count_alike_and_are_resampled_apart():
    few, many = np.array([0.0, 1, 5]), np.array([2.0, 2, 3, 3, 9, 9])
    assert statistics.interquartile_mean(few, few + 1) == pytest.approx(stats.trim_mean([*few, *(few + 1)], 0.25))
    assert statistics.interquartile_mean(few.repeat(2), many) == stats.trim_mean([*few.repeat(2), *many], 0.25)
    assert statistics.interquartile_mean(np.zeros(3), np.ones(9)) == pytest.approx(0.5)
    assert statistics.interval(statistics.interquartile_mean, np.zeros(4), np.ones(4)) == (0.5, 0.5)


def write_two_agents(folder):
    """On the second env the scores are a thousand times as large, and the other agent leads by a little."""
    scores = {("a $x^$ <b>", "A"): [8, 9, 10], ("_b", "A"): [0, 1, 2], ("_b", "C"): [5]}
    scores |= {("a $x^$ <b>", "B"): [-9000, -3000, -2000], ("_b", "B"): [-2500, -1000, 1000]}
    for number, ((name, env_id), own) in enumerate(scores.items()):
        for seed, score in enumerate(own):
            evaluations = [(5, score - 1)] * (env_id == "A")
            options = {"exp_name": name, "gamma": number, "evaluations": evaluations}
            write_run(folder / f"{number}-{seed}", seed, score, env_id, **options)


def test_agents_are_compared_across_envs_by_normalised_scores(tmp_path, capsys):
    write_two_agents(tmp_path)
    report = reported(tmp_path, capsys)
    first, second = report["All envs"]["groups"]
    assert first["scores"] == pytest.approx([0.8, 0.9, 1, 0, 0.6, 0.7])
    assert (first["iqm"], second["iqm"]) == pytest.approx((0.75, (0.1 + 0.2 + 0.65 + 0.8) / 4))
    assert first["iqm_interval"][0] < 0.75 < first["iqm_interval"][1]
    assert report["All envs"]["comparisons"][0]["probability"] == pytest.approx((1 + 1 / 9) / 2)
    assert any(note.startswith("C is left out") for note in report["All envs"]["notes"])
    curve = report["A"]["groups"][0]["curves"]["evaluation"]
    assert (curve["steps"], curve["mean"], curve["std"]) == ([5, 20], [8, 9], [1, 1])
    assert list(report["B"]["groups"][0]["curves"]) == ["training"]


def test_a_figure_has_its_suffixs_format_and_keeps_names_as_text(tmp_path, capsys):
    write_two_agents(tmp_path)
    for name, start in (("a.pdf", b"%PDF"), ("a.PNG", b"\x89PNG"), ("a.svg", b"<?xml")):
        reported(tmp_path, capsys, name)
        assert (tmp_path / name).read_bytes().startswith(start)
    texts = set(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    assert texts >= {"a $x^$ <b>", "_b", "All envs", "evaluation return ± 1 SD", "training return ± 1 SD"}


def test_runs_are_compared_on_the_env_that_they_were_scored_on(tmp_path, capsys):
    write_run(tmp_path / "there", 1, 3, "B")
    write_run(tmp_path / "moved", 1, 2, "A", eval_env_id="B", env_kwargs={"size": 3})
    [(env, comparison)] = reported(tmp_path, capsys).items()
    assert env == "B" and "env_id=A" in comparison["groups"][1]["name"]
