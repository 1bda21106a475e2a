"""Population-based training, without Ray. tests/services/test_ray.py runs it on a cluster."""

import json
import math
import os
import random
import re
import shutil
import subprocess
from itertools import count, pairwise
from pathlib import Path
from statistics import fmean

import pytest
from studies import QUICK, TOY, command, flags, in_folder, schedules, started, trial_records, two_cores, wait_for
from toy_agent import quality

import tandemrl
from tandemrl._errors import InputError, RunError
from tandemrl.experiments.storage.checkpoints import read_checkpoint
from tandemrl.experiments.tuning.population import exploit, explore
from tandemrl.experiments.tuning.population_folder import PopulationFolder
from tandemrl.experiments.tuning.space import Choice, Range, Space
from tandemrl.experiments.tuning.trials import Trials

pytestmark = pytest.mark.usefixtures("inline_workers")

SPACE = {"x": {"low": -1, "high": 0.2}, "count": [1, 2]}


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    monkeypatch.setattr("tandemrl.experiments.tuning.study_page.write_study_page", lambda *_: None)


def population(generations, members=4):
    """The options of a population whose generations are each one step of the toy agent."""
    return QUICK | {
        "scheduler": "pbt",
        "trials": members,
        "evaluations": generations,
        "total_timesteps": 10 * generations,
    }


def evolve(folder, generations, members=4, **options):
    options = population(generations, members) | {"space": SPACE, "track": False} | options
    return tandemrl.tune(TOY, "probes:Payer", study_dir=folder, **options)


def assert_weights_follow_the_schedules(folder, generations):
    records = [record for record in trial_records(folder) if record["state"] != "LOST"]
    for record, schedule in zip(records, schedules(folder), strict=True):
        xs = [generation["values"]["x"] for generation in schedule]
        assert len(xs) == generations and all(-1 <= x <= 0.2 for x in xs)
        assert record["params"]["x"] == xs[-1]
        assert record["value"] == pytest.approx(fmean(map(quality, xs)), abs=1e-5)
        assert len({generation["values"]["count"] for generation in schedule}) == 1
        [run] = Path(folder, "trials", f"{record['number']:04}").glob("seed-*")
        assert json.loads((run / "schedule.json").read_text())["generations"] == schedule
        assert (run / "result.json").exists()


def test_the_worst_quarter_and_the_failed_copy_the_best_quarter():
    scores = dict(enumerate([5.0, 0.0, 7.0, 3.0, 1.0, 6.0, 2.0, 4.0]))
    choices = [exploit(scores, random.Random(seed)) for seed in range(20)]
    assert all(choice.keys() == {1, 4} for choice in choices)
    assert {parent for choice in choices for parent in choice.values()} == {2, 5}
    assert exploit({0: -math.inf, 1: -9.0, 2: -math.inf, 3: -math.inf}, random.Random(0)) == {0: 1, 2: 1, 3: 1}
    assert exploit({0: -math.inf, 1: -math.inf}, random.Random(0)) == {}


def test_floats_are_perturbed_or_drawn_again_within_their_ends():
    dimensions = {"rate": Range(1e-4, 1.0, log=True), "x": Range(0.0, 1.0), "n": Range(1, 9), "kind": Choice((1, 2))}
    values, rng = {"rate": 0.5, "x": 0.9, "n": 5, "kind": 2}, random.Random(0)
    mutants = [explore(values, Space(None, dimensions), rng) for _ in range(4000)]
    assert all((mutant["n"], mutant["kind"]) == (5, 2) for mutant in mutants)
    for name, perturbed in [("rate", (0.4, 0.6)), ("x", (0.72, 1.0))]:
        for value in perturbed:
            assert fmean(math.isclose(mutant[name], value) for mutant in mutants) == pytest.approx(0.375, abs=0.03)
        assert all(dimensions[name].low <= mutant[name] <= 1 for mutant in mutants)
    assert fmean(mutant["rate"] < 0.01 for mutant in mutants) == pytest.approx(0.25 / 2, abs=0.02)


def test_a_population_copies_the_better_and_mutates_in_range(capsys):
    generations = 18  # Mutation is luck: a correct population passes 0.8 by then on 99% of seeds.
    study = evolve("s", generations)
    assert_weights_follow_the_schedules("s", generations)
    members = schedules("s")
    assert len(members) == 4 and any(a["values"] != b["values"] for schedule in members for a, b in pairwise(schedule))
    assert len({schedule[0]["values"]["x"] for schedule in members}) < 4
    assert study.score > 0.8

    printed = set(re.findall(r"Generation (\d+), member (\d): (\S+)  count=\d x=(\S+)", capsys.readouterr().out))
    first = [(float(score), float(x)) for generation, _, score, x in printed if generation == "1"]
    assert len(printed) == 4 * generations and len(first) == 4
    assert [score for score, _ in first] == pytest.approx([quality(x) / generations for _, x in first], abs=1e-3)


def test_members_that_fail_are_replaced(capsys):
    evolve("s", 2, diverges_above=-0.7)  # Of the first four, only two are below that.
    assert len(re.findall(r"Generation 1, member \d: failed: The run diverged", capsys.readouterr().out)) == 2
    assert all("eval" in schedule[0] and schedule[0]["values"]["x"] < -0.7 for schedule in schedules("s"))
    with pytest.raises(RunError, match=r"No trial ran to its end.*diverged"):
        evolve("hopeless", 2, diverges_above=-2)
    assert [record["state"] for record in trial_records("hopeless")] == ["FAIL"] * 4


def test_a_population_keeps_its_size_and_says_how_far_it_is(monkeypatch, capsys):
    commit = PopulationFolder.commit

    def commit_and_die(folder):
        commit(folder)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(PopulationFolder, "commit", commit_and_die)
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                evolve("s", 3, members=3)
    for done in (2, 3):
        before = schedules("s"), Path("s", "study.json").exists()
        for members in (2, 4):
            with pytest.raises(InputError, match=r"has 3 members.*Give --trials 3"):
                evolve("s", 3, members=members)
        assert (schedules("s"), Path("s", "study.json").exists()) == before
        evolve("s", 3, members=3)
        out = capsys.readouterr().out
        assert f"3 members, {done} of 3 generations done" in out and "pruning" not in out


def test_a_space_without_floats_is_refused(tmp_path):
    with pytest.raises(InputError, match="mutates ranges of floats"):
        evolve("s", 2, space={"count": [1, 2]})
    assert not list(tmp_path.iterdir())


def test_a_population_that_is_stopped_at_every_step_of_its_bookkeeping_ends_the_same(monkeypatch):
    """Each command dies just after its first rename of a folder, or else its first report to Optuna for a member."""
    evolve("whole", 3, members=2)
    rename, report, reported = os.rename, Trials.report, set()

    def rename_and_die(*arguments):
        rename(*arguments)
        raise KeyboardInterrupt

    def report_and_die(trials, trial, *arguments):
        report(trials, trial, *arguments)
        if trial.user_attrs["member"] not in reported:
            reported.add(trial.user_attrs["member"])
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", rename_and_die)
    monkeypatch.setattr(Trials, "report", report_and_die)
    for deaths in count():
        assert deaths < 50
        try:
            evolve("cut", 3, members=2)
            break
        except KeyboardInterrupt:
            pass
    assert deaths == 3 * 5 + 2 and schedules("cut") == schedules("whole")
    assert_weights_follow_the_schedules("cut", 3)


def test_a_population_that_ray_tune_left_half_done_goes_on(monkeypatch):
    """Release 0.1 replaced each member as soon as it had trained, by way of two hidden folders."""
    root, rename = Path("s", "population"), os.rename

    def rename_and_die_in_generation_two(source, target):
        rename(source, target)
        if target == root.absolute() / ".next" / "0001" and (root / "0001").exists():
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", rename_and_die_in_generation_two)
        evolve("s", 3)
    shutil.rmtree(root / "0000")
    (root / ".next" / "0000").rename(root / "0000")
    ahead = schedules("s")[0]
    (root / "0001").rename(root / ".0001.old")
    (root / ".next" / "0001").rename(root / ".0001.new")
    (root / ".next").rmdir()
    Path("s", ".tune-abc").mkdir()

    evolve("s", 3)
    assert_weights_follow_the_schedules("s", 3)
    assert len(ahead) == 2 and schedules("s")[0][:2] == ahead
    assert not [*root.glob(".*"), *Path("s").glob(".tune-*")]


@pytest.mark.slow
def test_a_real_agent_trains_on_with_its_mutated_learning_rate():
    run = {"preset": "none", "hidden_sizes": 8, "num_envs": 4, "num_steps": 8, "learning_starts": 32, "batch_size": 8}
    options = population(3, members=2) | {"total_timesteps": 384, "anneal_lr": False, "track": False}
    space = {"learning_rate": {"low": 1e-4, "high": 1e-2, "log": True}}
    tandemrl.tune("dqn", "CartPole-v1", study_dir="s", space=space, **run | options)
    members = schedules("s")
    assert any(a["values"] != b["values"] for schedule in members for a, b in pairwise(schedule))
    for member, schedule in enumerate(members):
        assert [generation["step"] for generation in schedule] == [128, 256, 384]
        [group] = read_checkpoint(Path("s", "population", f"{member:04}"))["state"]["optimizer"]["param_groups"]
        assert float(group["lr"]) == pytest.approx(schedule[-1]["values"]["learning_rate"])


@two_cores
@pytest.mark.slow
def test_two_workers_a_dead_one_and_a_killed_driver_change_nothing(tmp_path):
    evolve("inline", 6)
    Path("space.toml").write_text("x = { low = -1, high = 0.2 }\ncount = [1, 2]")
    Path("marker").touch()
    options = population(6) | {"space": "space.toml", "study_dir": "real", "jobs": 2, "dies_once": "marker"}
    words = command("tune", TOY, "--env-id=probes:Payer", "--no-track", *flags(**options))
    with started(words, **in_folder(tmp_path)) as driver:
        wait_for(lambda: not Path("marker").exists() and list(Path("real").glob("population/.next/0*")), driver)
    subprocess.run(words, check=True, **in_folder(tmp_path))
    assert schedules("real") == schedules("inline")
