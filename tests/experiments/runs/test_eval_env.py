"""A policy that is scored on another env than it has trained on."""

import json
import tomllib
from pathlib import Path

import pytest
from gymnasium import spaces
from probes import Counter
from short_runs import lines, short, stored

import tandemrl
from tandemrl.experiments.cli.dispatch import dispatch

pytestmark = pytest.mark.usefixtures("inline_workers", "no_pictures")


@pytest.fixture(autouse=True)
def counters(no_pictures):
    for name, length, bound in (("Short", 3, 1), ("Long", 7, 2)):
        actions = spaces.Box(-bound, bound, (1,))
        tandemrl.register(f"{name}Count-v0", lambda length=length, actions=actions: Counter(length, False, actions))


def test_every_score_is_of_the_evaluations_env_and_eval_takes_any_that_fits(capsys):
    def length(*flags):
        capsys.readouterr()
        dispatch(["eval", "run", "--json", *flags])
        return json.loads(capsys.readouterr().out)["mean_length"]

    options = {"env_kwargs": {"length": 4}, "eval_env_id": "LongCount-v0", "eval_every": 64}
    folder = short("ppo", "ShortCount-v0", run_dir="run", **options).run_dir
    assert {row["eval/mean_length"] for row in lines(folder, "eval/mean")} == {7}
    assert {row["charts/episodic_length"] for row in lines(folder, "charts/episodic_length")} == {4}
    assert stored(folder)["best"]["eval"]["mean_length"] == 7
    assert [length(), length("--env-id", "ShortCount-v0"), length("--env-kwargs", "length=9")] == [7, 4, 9]
    assert tandemrl.resume(folder, total_timesteps=192).eval.lengths.tolist() == [7] * 4
    with pytest.raises(ValueError, match="another observation space"):
        length("--env-id", "Pendulum-v1")


@pytest.mark.parametrize(
    ("env_id", "scored", "problem"),
    [
        ("CartPole-v1", "Acrobot-v1", "another observation space.*Acrobot-v1 is Box"),
        ("MountainCar-v0", "MountainCarContinuous-v0", "another action space"),
        ("LongCount-v0", "ShortCount-v0", "another action space"),
        ("CartPole-v1", "CartPol-v1", "Did you mean"),
    ],
)
def test_an_env_that_does_not_fit_is_refused_before_anything_is_written(env_id, scored, problem):
    with pytest.raises(ValueError, match=problem):
        short("ppo", env_id, eval_env_id=scored)
    with pytest.raises(ValueError, match=problem):
        tandemrl.tune("ppo", env_id, eval_env_id=scored, trials=2, track=False)
    assert not Path("runs").exists() and not Path("studies").exists()


@pytest.mark.slow
def test_a_study_scores_its_trials_there():
    options = {"total_timesteps": 64, "num_envs": 2, "num_steps": 8, "eval_episodes": 2, "track": False}
    options |= {"trials": 2, "evaluations": 1, "finalists": 1, "test_seeds": 1, "jobs": 2, "study_dir": "study"}
    tandemrl.tune("ppo", "ShortCount-v0", eval_env_id="LongCount-v0", **options)
    assert {stored(path.parent)["eval"]["mean_length"] for path in Path("study").rglob("result.json")} == {7}
    assert tomllib.loads(Path("study/best.toml").read_text())["eval_env_id"] == "LongCount-v0"
