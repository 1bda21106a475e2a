"""Ray looks for cloud metadata services when it starts, so it only ever starts in a network namespace."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

import pytest
from isolation import isolated
from studies import QUICK, SUPPORT, TOY, command, flags, logged, schedules, trial_records
from toy_agent import quality

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")

TUNE = ["tune", "mine.py", "--env-id=probes:Payer", "--no-track", "--space=space.toml", *flags(**QUICK)]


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


def on_two_nodes(run, **options):
    """Runs a study on a cluster that loses a node, and returns the study's folder."""
    script = Path(__file__).with_name("two_nodes.py")
    return run(sys.executable, script, *TUNE, *flags(**options), RAY_AUTH_MODE="disabled") / "s"


def test_a_study_outlives_one_of_two_nodes_and_needs_no_shared_disk(run):
    study = on_two_nodes(run, trials=10, pruner="none", evaluations=3)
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


@pytest.mark.parametrize(
    ("there", "here"), [("", "--seed=2"), ("--vmap=2", "--seeds=2 --vmap=2")], ids=["alone", "vmap"]
)
def test_seeds_on_a_local_cluster_give_what_they_give_here(run, there, here):
    train = "train dqn --env-id CartPole-v1 --total-timesteps 2000 --learning-starts 500 --num-envs 4 --num-steps 8"
    train += " --eval-episodes 5 --no-cuda --no-track"
    run(*command(*f"{train} {there} --seeds 1 2 --ray=local --jobs=1 --run-dir=there".split()))
    work = run(*command(*f"{train} {here} --run-dir=here".split()))
    [ours], [theirs] = (work / "here").rglob("result.json"), (work / "there" / "seed-2").rglob("result.json")
    assert json.loads(ours.read_text())["eval"] == json.loads(theirs.read_text())["eval"]
    assert (work / "there" / "seed-1" / "policy.gif").exists()


def test_a_population_on_two_nodes_of_which_one_dies_evolves_as_it_does_without_ray(run):
    generations = 18  # the bar of tests/experiments/tuning/test_population.py
    options = {"scheduler": "pbt", "trials": 4, "evaluations": generations, "total_timesteps": 10 * generations}
    run(*command(*TUNE, *flags(**options, study_dir="here")))
    study = on_two_nodes(run, **options)
    assert schedules(study) == schedules(study.with_name("here")) and logged(study, "process/node") == {1, 2}
    for record, schedule in zip(trial_records(study), schedules(study), strict=True):
        xs = [generation["values"]["x"] for generation in schedule]
        assert len(xs) == generations and record["params"]["x"] == xs[-1]
        assert record["value"] == pytest.approx(fmean(map(quality, xs)), abs=1e-5)  # The weights follow the schedule.
    assert json.loads((study / "study.json").read_text())["score"] > 0.8
