"""Studies with their one worker inside this process. workers/test_processes.py has the real ones."""

import gc
import json
import math
import tomllib
from html.parser import HTMLParser
from statistics import fmean

import optuna
import pytest
import sqlalchemy
import tomli_w
from studies import QUICK, TOY, X, trial_records
from toy_agent import quality

import tandemrl
from tandemrl._errors import InputError, RunError
from tandemrl.bridge.interop import programs
from tandemrl.experiments.cli import dispatch as cli
from tandemrl.experiments.storage import atomic

pytestmark = pytest.mark.usefixtures("inline_workers")


@pytest.fixture
def no_page(monkeypatch):
    monkeypatch.setattr("tandemrl.experiments.tuning.study_page.write_study_page", lambda *_: None)


def tune(**options):
    return tandemrl.tune(TOY, "probes:Payer", **QUICK | {"track": False, "space": X, "study_dir": "s"} | options)


def summary_of(study):
    return json.loads((study.study_dir / "study.json").read_text())


@pytest.mark.slow
def test_the_default_search_prunes_and_finds_the_optimum(no_page):
    study = tune(trials=30)
    records, summary = trial_records(study.study_dir), summary_of(study)
    assert isinstance(study.optuna.sampler, optuna.samplers.TPESampler)
    assert isinstance(study.optuna.pruner, optuna.pruners.HyperbandPruner)
    assert study.best_config["x"] == pytest.approx(0.3, abs=0.15)
    assert study.score == pytest.approx(quality(study.best_config["x"]), abs=1e-5)
    assert [record["state"] for record in records] == [trial.state.name for trial in study.optuna.trials]
    for record in records:
        [folder] = (study.study_dir / "trials" / f"{record['number']:04}").glob("seed-*")
        assert tomllib.loads((folder / "config.toml").read_text())["x"] == record["params"]["x"]
        assert (folder / "result.json").exists() == (record["state"] == "COMPLETE")
        for step, value in record["curve"]:
            assert value == pytest.approx(quality(record["params"]["x"]) * step / 90, abs=1e-5)
    assert summary["steps"] == sum(record["curve"][-1][0] for record in records) == 30 * 90 - summary["steps_saved"]
    assert summary["states"]["pruned"] > 3
    with pytest.raises(InputError, match="saves only the policy"):
        tandemrl.resume(folder, trust_code=True, total_timesteps=200)


def test_a_lucky_trial_neither_wins_nor_sets_the_score(no_page):
    """With a luck of 2, the search's ranking is mostly noise. Finalists share their seeds, so theirs is not."""
    options = {"sampler": "random", "pruner": "none", "evaluations": 1, "luck": 2, "seeds_per_trial": 2}
    study = tune(trials=8, finalists=8, finalist_seeds=1, test_seeds=3, **options)
    records, summary = trial_records(study.study_dir), summary_of(study)
    for record in records:
        assert record["value"] == pytest.approx(
            fmean(quality(record["params"]["x"], 2, s) for s in record["seeds"]), abs=1e-5
        )
    truly_best = min(records, key=lambda record: abs(record["params"]["x"] - 0.3))
    assert summary["winner"] == truly_best["number"] != study.optuna.best_trial.number
    held_out = [run["seed"] for run in summary["held_out"]]
    seeds = [seed for record in records for seed in record["seeds"]] + summary["finalist_seeds"] + held_out
    assert len(set(seeds)) == 16 + 1 + 3
    assert study.score == pytest.approx(fmean(quality(study.best_config["x"], 2, s) for s in held_out), abs=1e-5)
    assert study.search_score == truly_best["value"]


@pytest.mark.parametrize(("metric", "score"), [("return", 2.0), ("reward_per_step", 1.0), ("auc", 4 / 3)])
def test_each_metric_is_taken_on_the_untuned_env(metric, score, no_page):
    space = {"env_kwargs": {"bonus": [5.0], "length": [7]}}
    study = tune(trials=1, x=0.3, space=space, metric=metric, evaluations=3)
    assert (study.search_score, study.score) == pytest.approx((score, score))
    assert study.best_config["env_kwargs"] == {"bonus": 5.0, "length": 7}


@pytest.mark.parametrize(
    ("sampler", "pruner", "kinds"),
    [
        ("gp", "none", "GPSampler NopPruner"),
        ("CMA-ES", "median", "CmaEsSampler MedianPruner"),
        ("genetic", "halving", "NSGAIISampler SuccessiveHalvingPruner"),
        ("optuna.samplers:QMCSampler", "none", "QMCSampler NopPruner"),
    ],
)
@pytest.mark.slow
def test_samplers_and_pruners(sampler, pruner, kinds, no_page):
    space = X | {"count": {"low": 1, "high": 9}}
    study = tune(trials=11, sampler=sampler, pruner=pruner, evaluations=2, space=space).optuna
    assert f"{type(study.sampler).__name__} {type(study.pruner).__name__}" == kinds
    assert {trial.state.name for trial in study.trials} <= {"COMPLETE", "PRUNED"} and len(study.trials) == 11


def test_a_grid_is_covered_once_over_two_commands(no_page):
    options = {"sampler": "grid", "evaluations": 1, "space": {"sizes": [[1], [2, 3]], "x": {"low": 0, "high": 1}}}
    tune(trials=2, **options)
    points = [(trial.params["sizes"], trial.params["x"]) for trial in tune(trials=99, **options).optuna.trials]
    assert sorted(points) == [(sizes, x) for sizes in ("[1]", "[2, 3]") for x in (0, 0.5, 1)]


def test_the_same_command_resumes_without_repeating_parameters(no_page, tmp_path):
    options = {"study_dir": None, "sampler": "random", "evaluations": 1}
    first = tune(trials=2, **options)
    before = [trial.params for trial in first.optuna.trials]
    for _ in range(2):
        after = [trial.params for trial in tune(trials=4, **options).optuna.trials]
        assert after[:2] == before and len({params["x"] for params in after}) == len(after) == 4
    assert list((tmp_path / "studies").iterdir()) == [first.study_dir]
    with pytest.raises(InputError, match=r"had no --luck, and this one has --luck 1\.0\. Its search space is a diff"):
        tune(**options | {"study_dir": first.study_dir, "luck": 1, "space": {"x": [0]}})
    with atomic.locked(first.study_dir), pytest.raises(InputError, match="in use by another process"):
        tune(**options)


def test_the_smallest_study_counts_in_the_singular_and_is_no_run(no_page, capsys):
    tune(trials=1, evaluations=1)
    out = capsys.readouterr().out
    assert "0 of 1 trial done" in out and "on 1 held-out seed (" in out and "1 trial (1 complete), 90 steps\n" in out
    with pytest.raises(InputError, match=r"s is a study.* such as s/held-out/0000/seed-102000\."):
        tandemrl.load("s")


def test_a_study_closes_its_database_once_it_is_dropped(no_page):
    connections = set()
    listeners = {"connect": lambda new, _: connections.add(new), "close": lambda old, _: connections.discard(old)}
    for event, listener in listeners.items():
        sqlalchemy.event.listen(sqlalchemy.Pool, event, listener)
    try:
        study = tune(trials=1)
        assert len(study.optuna.trials) == 1 and connections
        del study
        gc.collect()
        assert not connections
    finally:
        for event, listener in listeners.items():
            sqlalchemy.event.remove(sqlalchemy.Pool, event, listener)


def test_every_option_in_a_config_file_reaches_the_trials(no_page, tmp_path):
    """The first two would otherwise be in the default space."""
    given = {"learning_rate": 0.01, "ent_coef": 0.5, "whole_rounds": True, "frame_stack": 2, "eval_episodes": 2}
    sizes = {"total_timesteps": 32, "num_envs": 2, "num_steps": 8, "num_minibatches": 1, "update_epochs": 1}
    (tmp_path / "base.toml").write_text(tomli_w.dumps(given | sizes | {"env_id": "probes:Payer"}))
    options = {"trials": 1, "evaluations": 1, "finalists": 1, "test_seeds": 1, "track": False, "device": "cpu"}
    with pytest.warns(UserWarning, match="too few"):
        study = tandemrl.tune("ppo", config="base.toml", **options)
    for path in [study.study_dir / "best.toml", *study.study_dir.glob("*/*/*/config.toml")]:
        assert tomllib.loads(path.read_text()).items() >= (given | sizes).items()


def test_a_trial_that_diverges_fails_alone(no_page):
    study = tune(trials=3, sampler="grid", evaluations=1, diverges_above=0.5)
    outcomes = {record["params"]["x"]: (record["state"], record["note"]) for record in trial_records(study.study_dir)}
    assert outcomes[1.0] == ("FAIL", "The run diverged at step 10: losses/loss is nan.")
    assert outcomes[-1.0] == outcomes[0.0] == ("COMPLETE", None) and math.isfinite(study.score)
    with pytest.raises(RunError, match=r"8 trials have failed.*losses/loss is nan"):
        tune(trials=99, diverges_above=-2, study_dir="hopeless")


def test_a_function_of_the_trial_and_all_that_it_suggests_are_applied(no_page):
    def space(trial):
        trial.suggest_float("x", 0, 1)
        return {"sizes": [trial.suggest_int("width", 4, 4)] * 2, "env_kwargs": {"bonus": 1.0}}

    study = tune(trials=1, space=space, evaluations=1)
    assert study.best_config["sizes"] == (4, 4) and study.best_config["env_kwargs"] == {"bonus": 1.0}
    assert study.best_config["x"] == study.optuna.best_params["x"]
    assert tandemrl.train(TOY, **study.best_config, track=False).eval.mean == pytest.approx(2 * study.score)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {"count": {"low": 0, "high": 3}}}, "count = 0: count must be 1 or more"),
        ({"space": {"env_kwargs": {"bonsu": [1]}}}, "Did you mean 'bonus'"),
        ({"space": {"env_kwargs": {"width": [1, 2]}}}, "width = 2: .* another observation space"),
        ({"space": "missing.toml"}, "missing.toml"),
        ({"x": 0.5}, "both given as a flag and in the search space"),
        ({"sampler": "tep"}, "Did you mean 'tpe'"),
        ({"sampler": "optuna.pruners:NopPruner"}, "not an Optuna sampler"),
        ({"sampler": "grid", "space": lambda trial: {}}, "not a function"),
        ({"scheduler": "pbt", "sampler": "gp"}, "takes the place of"),
        ({"storage": "study.db"}, "takes a URL"),
        ({"trials": 0}, "trials must be at least 1"),
        ({"run_dir": "here"}, "--study-dir"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        tune(**options)
    assert not list(tmp_path.iterdir())


class Markup(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.scripts, self.text = set(), [], "", ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        if self.lasttag != "script":
            self.text += data
        elif "Plotly.newPlot(" in data[:2000]:
            self.scripts += data


def test_the_report_is_one_file_in_which_names_stay_text():
    names = ['</script><img src="x">', "<a href='http://example.com'>link</a>"]
    space = X | {"label": names, "count": [1, 2]}
    study = tune(trials=8, sampler="random", pruner="none", evaluations=2, space=space, study_name="<b>mine</b>")
    page = Markup((study.study_dir / "report.html").read_text())
    assert not page.links and not page.tags & {"img", "a", "b"}
    assert all(name in page.text for name in [*names, "<b>mine</b>", f"{study.score:.4g}"])
    assert page.scripts.count("Plotly.newPlot(") == 6 and "&lt;a href" in page.scripts
    assert "\\u003ca href" not in page.scripts and "\\u003cimg" not in page.scripts


@pytest.mark.slow
def test_real_trials_share_programs_and_repeat_alone(tmp_path, monkeypatch, no_page):
    """Two seeds take turns in each trial, and are evaluated on the way. Neither changes a weight."""
    (tmp_path / "space.toml").write_text("learning_rate = [0.001, 0.01]\n[env_kwargs]\nmax_episode_steps = [50]")
    compiled, compile_ = [], programs._compile
    monkeypatch.setattr(programs, "_compile", lambda *arguments: compiled.append(1) or compile_(*arguments))
    run = "dqn --env-id CartPole-v1 --preset none --total-timesteps 1280 --learning-starts 200 --num-envs 4 --jit"
    study = "--space space.toml --sampler grid --pruner none --seeds-per-trial 2 --evaluations 2 --study-dir s"
    cli.dispatch(f"tune {run} {study} --finalists 1 --test-seeds 1 --eval-episodes 5 --no-track --no-cuda".split())
    # The rollout and its check, the update, the tuned and the untuned env's resets, the evaluator's reset and step.
    assert len(compiled) == 7

    for name, config in [("trial", "s/trials/0001/seed-110003/config.toml"), ("best", "s/best.toml")]:
        again = tandemrl.train("dqn", config=config, run_dir=name, track=False, device="cpu")
        [original] = [tmp_path / config] if name == "trial" else tmp_path.glob("s/held-out/*/*/config.toml")
        weights = tandemrl.load(original.parent, device="cpu").state_dict()
        assert all((weights[key] == value).all() for key, value in again.policy.state_dict().items())
    assert again.eval.mean == json.loads((tmp_path / "s" / "study.json").read_text())["score"]
