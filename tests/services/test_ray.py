"""Ray looks for cloud metadata services when it starts, so it only ever starts in a network namespace."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import pytest
from isolation import isolated
from studies import QUICK, SUPPORT, TOY, command, flags, logged, trial_records
from toy_agent import quality

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")


@pytest.fixture
def run(tmp_path):
    """Runs a command beside the user's own agent and env, and returns that folder."""
    work = tmp_path / "work"
    work.mkdir()
    shutil.copy(TOY, work / "mine.py")
    shutil.copy(SUPPORT / "probes.py", work)
    (work / "space.toml").write_text("x = { low = -1, high = 0.2 }\ncount = [1, 2]")
    environment = os.environ | {"HOME": str(tmp_path)}

    def run_isolated(*words, **variables):
        subprocess.run(isolated(*words), cwd=work, env=environment | variables, check=True, timeout=900)
        return work

    return run_isolated


def test_a_study_outlives_one_of_two_nodes_and_needs_no_shared_disk(run):
    study = run(sys.executable, Path(__file__).with_name("two_nodes.py"), RAY_AUTH_MODE="disabled") / "s"
    records = trial_records(study)
    lost, done = ([record for record in records if record["state"] == state] for state in ("LOST", "COMPLETE"))
    assert (len(lost), len(done)) == (1, 10) and lost[0]["params"] in [record["params"] for record in done]
    assert logged(study, "process/node") == {1, 2}
    for record in done:
        [folder] = (study / "trials" / f"{record['number']:04}").glob("seed-*")
        assert {"config.toml", "checkpoint.pt", "result.json", "agent.py"} < {path.name for path in folder.iterdir()}
        assert tomllib.loads((folder / "config.toml").read_text())["agent"] == str(study.parent / "mine.py")
        assert record["value"] == pytest.approx(quality(record["params"]["x"]), abs=1e-5)
    assert (study / "report.html").exists() and (study / "best.toml").exists()


def test_seeds_on_a_local_cluster_give_what_they_give_here(run):
    train = "train dqn --env-id CartPole-v1 --total-timesteps 2000 --learning-starts 500 --num-envs 4 --num-steps 8"
    train += " --eval-episodes 5 --no-cuda --no-track"
    run(*command(*train.split(), "--seeds", 1, 2, "--ray=local", "--jobs=1", "--run-dir=there"))
    work = run(*command(*train.split(), "--seed=2", "--run-dir=here"))
    here, there = (json.loads((work / name / "result.json").read_text()) for name in ("here", "there/seed-2"))
    assert here["eval"] == there["eval"] and (work / "there" / "seed-1" / "policy.gif").exists()


def evolved(run, name, generations):
    """The study's folder, and each member's generations."""
    options = QUICK | {"trials": 4, "evaluations": generations, "space": "space.toml", "scheduler": "pbt", "jobs": 1}
    options["total_timesteps"] = 10 * generations  # one step of the toy agent each
    study = run(*command("tune", "mine.py", "--env-id=probes:Payer", "--no-track", *flags(**options, study_dir=name)))
    schedules = sorted((study / name).glob("trials/*/*/schedule.json"))
    return study / name, [json.loads(path.read_text())["generations"] for path in schedules]


def test_a_seed_repeats_a_population_and_each_line_printed_has_the_options_that_were_trained(run, capfd):
    _, first = evolved(run, "first", 5)
    printed = set(re.findall(r"Generation (\d), member (\d): (\S+)  x=(\S+)", capfd.readouterr().out))
    _, second = evolved(run, "second", 5)
    assert first == second and any(a["values"] != b["values"] for line in first for a, b in pairwise(line))
    founders = [(float(score), float(x)) for generation, _, score, x in printed if generation == "1"]
    assert len(printed) == 20 and len(founders) == 4
    assert [score for score, _ in founders] == pytest.approx([quality(x) / 5 for _, x in founders], abs=1e-3)


def test_population_based_training_copies_the_better_and_mutates_in_range(run):
    generations = 18  # Mutation is luck: a correct population passes 0.8 by then on 99% of seeds, and by 9 on 71%.
    study, lines = evolved(run, "s", generations)
    records = trial_records(study)
    assert len(records) == len(lines) == 4
    for record, line in zip(records, lines, strict=True):
        schedule = [generation["values"]["x"] for generation in line]
        assert len(schedule) == generations and all(-1 <= x <= 0.2 for x in schedule)
        assert record["params"]["x"] == schedule[-1]
        assert record["value"] == pytest.approx(fmean(map(quality, schedule)), abs=1e-5)  # weights follow the line
        assert len({generation["values"]["count"] for generation in line}) == 1
    assert any(a["values"] != b["values"] for line in lines for a, b in pairwise(line))
    assert len({line[0]["values"]["x"] for line in lines}) < 4
    assert json.loads((study / "study.json").read_text())["score"] > 0.8
