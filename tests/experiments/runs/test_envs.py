"""The options that wrap a run's env, and runs and studies that were stored without them."""

import json
import os
import re
import shutil
import tomllib
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import tomli_w
import torch
from short_runs import short
from studies import QUICK, TOY

import tandemrl
from tandemrl.agents.action_ranges import rescaling
from tandemrl.agents.encoders import describe_encoder, encoder
from tandemrl.agents.legacy import legacy_spaces
from tandemrl.experiments.cli.dispatch import dispatch
from tandemrl.experiments.config.agent_files import find_agent
from tandemrl.experiments.config.env_recipe import EnvRecipe
from tandemrl.experiments.config.settings import resolve
from tandemrl.experiments.reports.groups import find_groups
from tandemrl.experiments.runs.envs import build_env
from tandemrl.jaxenvs import registry

pytestmark = pytest.mark.usefixtures("inline_workers", "no_pictures")
RELEASED = Path(__file__).parents[2] / "fixtures" / "format-1"
PAYER = {"env_id": "probes:Payer", "track": False, "total_timesteps": 10, "x": 0.3}
"""The toy agent then acts 1, so a step pays 1 + bonus."""


def run_options(**given):
    return resolve(find_agent("dqn"), {"env_id": "CartPole-v1", **given}).run


@pytest.mark.parametrize("ends", ["-1:2.5", " -1 : 25e-1", [-1, 2.5], (-1, 2.5), {"low": -1, "high": 2.5}])
def test_a_range_may_be_written_in_several_ways(ends):
    assert run_options(randomize={"force-mag": ends}).randomize == {"force_mag": (-1, 2.5)}


def test_flags_merge_with_a_config_files_ranges():
    Path("mine.toml").write_text("frame-stack = 2\n[randomize]\nlength = [0.4, 0.6]\ntau = '0.01:0.02'\n")
    options = run_options(config="mine.toml", randomize={"gravity": "8:12", "tau": "none"})
    assert (options.frame_stack, options.randomize) == (2, {"gravity": (8, 12), "length": (0.4, 0.6)})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--frame-stack 0", "frame_stack must be at least 1"),
        ("--action-repeat 1.5", "action_repeat must be a whole number"),
        ("--randomize gravity=9", "Write gravity=LOW:HIGH"),
        ("--randomize gravity=8-12", "Write gravity=LOW:HIGH"),
        ("--randomize gravity=a:b", "must be a finite number"),
        ("--randomize gravity=12:8", "reversed"),
        ("--randomize lenght=1:2", "Did you mean 'length'"),
        ("--randomize gravity=8:12 --env-id gymnasium:CartPole-v1", "written in JAX"),
    ],
)
def test_a_bad_wrapper_is_refused_before_anything_is_written(flags, message):
    with pytest.raises(ValueError, match=message):
        dispatch(f"train dqn --env-id CartPole-v1 --no-track {flags}".split())
    assert not os.listdir()


@pytest.mark.slow
def test_evaluations_and_reports_follow_the_wrappers(capsys):
    def score(*flags):
        capsys.readouterr()
        dispatch(["eval", *flags, "--json", "--trust-code"])
        return json.loads(capsys.readouterr().out)["mean"]

    options = PAYER | {"env_kwargs": {"length": 5}, "randomize": {"bonus": (1, 3)}, "action_repeat": 2}
    drawn = tandemrl.train(TOY, **options, run_dir="runs/drawn").eval
    assert set(drawn.lengths) == {3} and 10 <= drawn.returns.min() < 11 and 19 < drawn.returns.max() <= 20
    assert score("runs/drawn") == drawn.mean
    assert score("runs/drawn", "--randomize", "bonus=7:7") == pytest.approx(40)
    assert score("runs/drawn", "--randomize", "bonus=none") == pytest.approx(5)

    held = tandemrl.train(TOY, **options, eval_env_kwargs={"length": 5, "bonus": 0.5}, run_dir="runs/held").eval
    assert held.returns == pytest.approx(7.5)
    assert set(find_groups([Path("runs")])) == {"probes:Payer bonus=1:3 length=5", "probes:Payer bonus=0.5 length=5"}


def test_a_run_stored_without_the_options_is_grouped_with_its_repeats():
    tandemrl.train(TOY, **PAYER, run_dir="runs/old")
    config = Path("runs/old/config.toml")
    config.write_text(re.sub(r"(?m)^(frame_stack|action_repeat|legacy_spaces|\[randomize\]).*", "", config.read_text()))
    tandemrl.train(TOY, config=config, seed=2, run_dir="runs/new")
    tandemrl.train(TOY, config=config, frame_stack=2, run_dir="runs/stacked")
    [groups] = find_groups([Path("runs")]).values()
    assert {group.name: len(group.runs) for group in groups} == {"toy_agent": 2, "toy_agent frame_stack=2": 1}


@pytest.mark.parametrize(
    ("env_id", "sizes"),
    [("CartPole-v1", {"dqn": 2}), ("probes:Awkward", {"dqn legacy_spaces=True": 1, "dqn legacy_spaces=False": 1})],
)
def test_a_released_run_is_grouped_with_a_new_one_if_their_spaces_are_known_to_be_read_alike(env_id, sizes):
    old, new = (Path(shutil.copytree(RELEASED / "run", f"runs/{name}")) for name in ("old", "new"))
    stored = tomllib.loads((old / "config.toml").read_text()) | {"env_id": env_id}
    (old / "config.toml").write_text(tomli_w.dumps(stored))
    (new / "config.toml").write_text(resolve(find_agent(stored.pop("agent")), stored | {"seed": 2}).to_toml())
    (new / "result.json").write_text((old / "result.json").read_text().replace('"seed": 1,', '"seed": 2,'))
    [groups] = find_groups([Path("runs")]).values()
    assert {group.name: len(group.runs) for group in groups} == sizes


@pytest.mark.parametrize("env_id", [env_id for env_id in registry.env_ids() if registry.is_builtin(env_id)])
def test_legacy_spaces_changes_nothing_on_a_built_in_env(env_id):
    env = tandemrl.make(env_id)

    def built(legacy):
        with legacy_spaces(legacy):
            module, _ = encoder(env.observation_space, scale=True, for_policy=True)
            gain = repr(getattr(module, "gain", None))
            is_box = isinstance(env.action_space, gymnasium.spaces.Box)
            return repr(module), gain, describe_encoder(module), is_box and rescaling(env.action_space)

    assert built(legacy=True) == built(legacy=False)


@pytest.mark.slow
@pytest.mark.parametrize("from_file", [pytest.param(False, marks=pytest.mark.long), True], ids=["flags", "config"])
def test_a_released_study_goes_on_with_its_old_spaces_and_no_wrappers(from_file):
    folder = Path(shutil.copytree(RELEASED / "study", "study"))
    definition = tomllib.loads((folder / "study.toml").read_text())
    given = definition["command"]
    if from_file:  # The command of a study that was given a config file lists every option of its release.
        Path("mine.toml").write_text("num_envs = 4")
        definition["command"] = definition["options"] | given
        (folder / "study.toml").write_text(tomli_w.dumps(definition))
        given = given | {"config": "mine.toml"}
    study = tandemrl.tune(**given, study_dir=folder, trials=4, finalists=1, test_seeds=1, track=False, device="cpu")
    [added] = folder.glob("trials/0003/*/config.toml")
    for config in ({"config": added}, {"config": folder / "best.toml"}, study.best_config):
        settings = resolve(find_agent("dqn"), config)
        assert settings.run.training_env == EnvRecipe("CartPole-v1", {}, shapes_only=True)
        assert settings.run.legacy_spaces and not settings.values["normalize_obs"]


@pytest.mark.slow
def test_a_wrapped_run_resumes_loads_and_repeats():
    wrappers = {"frame_stack": 2, "action_repeat": 3, "randomize": {"length": (0.4, 0.6)}}
    options = {"preset": "none", "num_envs": 2, "num_steps": 8, "anneal_lr": False, "track": False, "eval_episodes": 4}
    part = tandemrl.train("ppo", "CartPoleNoVel-v1", total_timesteps=160, **options, **wrappers)
    whole = tandemrl.train("ppo", config=part.run_dir, total_timesteps=320)
    resumed = tandemrl.resume(part.run_dir, total_timesteps=320)
    torch.testing.assert_close(resumed.policy.state_dict(), whole.policy.state_dict(), rtol=0, atol=0)

    env = tandemrl.Randomize(tandemrl.make("CartPoleNoVel-v1"), length=(0.4, 0.6))
    env = tandemrl.FrameStack(tandemrl.ActionRepeat(env, 3), 2)
    seed = json.loads((whole.run_dir / "result.json").read_text())["eval"]["seed"]
    scores = tandemrl.evaluate(tandemrl.load(whole.run_dir), env, episodes=4, seed=seed)
    np.testing.assert_array_equal(scores.returns, whole.eval.returns)


@pytest.mark.slow
def test_a_study_tunes_the_counts_and_its_best_config_keeps_the_wrappers():
    options = QUICK | PAYER | {"metric": "return", "trials": 2, "sampler": "grid", "evaluations": 1, "frame_stack": 2}
    space = {"action_repeat": [1, 2]}
    study = tandemrl.tune(TOY, **options, space=space, randomize={"bonus": (3, 3)})
    assert study.score == pytest.approx(8)
    lengths = {json.loads(path.read_text())["eval"]["mean_length"] for path in Path().glob("**/trials/*/*/result.json")}
    assert lengths == {1, 2}
    for best in (study.best_config, {"config": study.study_dir / "best.toml"}):
        run = resolve(find_agent(TOY), best).run
        assert (run.frame_stack, run.randomize, run.legacy_spaces) == (2, {"bonus": (3, 3)}, False)
    with pytest.raises(ValueError, match="more repeats would win"):
        tandemrl.tune(TOY, **options | QUICK, space=space)


def test_a_host_env_is_wrapped_as_gymnasium_would():
    env = build_env(EnvRecipe("gymnasium:Pendulum-v1", {"max_episode_steps": 7}, frame_stack=2, action_repeat=3))
    stacked = gymnasium.wrappers.FrameStackObservation(gymnasium.make("Pendulum-v1"), 2)
    assert (env.observation_space, env.max_episode_steps) == (stacked.observation_space, 3)

    ours, plain, action = env.create(), gymnasium.make("Pendulum-v1"), np.ones(1, np.float32)
    ours.reset(seed=0)
    previous, _ = plain.reset(seed=0)
    for repeats in (3, 3, 1):
        steps = [plain.step(action) for _ in range(repeats)]
        obs, reward, _, truncated, _ = ours.step(action)
        np.testing.assert_array_equal(obs, [previous, previous := steps[-1][0]])
        assert (reward, truncated) == (pytest.approx(sum(step[1] for step in steps)), repeats == 1)
    assert tandemrl.evaluate(lambda obs: obs[:, 0, :1], env, episodes=2).lengths.tolist() == [3, 3]


def test_evaluate_wraps_an_id_as_the_policys_run_did():
    result = short("ppo", "Pendulum-v1", action_repeat=4, frame_stack=2)
    env = tandemrl.FrameStack(tandemrl.ActionRepeat(tandemrl.make("Pendulum-v1"), 4), 2)
    expected = tandemrl.evaluate(result.policy, env, episodes=4)
    assert expected.lengths.tolist() == [50] * 4
    for policy in (result.policy, tandemrl.load(result.run_dir)):
        assert tandemrl.evaluate(policy, "Pendulum-v1", episodes=4).returns.tolist() == expected.returns.tolist()
