"""The samplers in short, pruned studies, and the storage that several programs share."""

import sqlite3
import statistics
from contextlib import closing

import optuna
import pytest
from studies import QUICK, TOY, X

import tandemrl
from tandemrl._errors import InputError
from tandemrl.experiments.tuning import algorithms, optuna_storage, trials
from tandemrl.experiments.tuning.options import TuneOptions
from tandemrl.experiments.tuning.standings import as_complete

pytestmark = [pytest.mark.usefixtures("inline_workers"), pytest.mark.filterwarnings("ignore:.*experimental")]


def late_distances(sampler, seed):
    """How far the last eight of 20 trials under Hyperband are from the top of a hill in the unit square."""
    options = TuneOptions(sampler=sampler)
    chosen = algorithms.make_sampler(options, None, seed, 0)
    study = optuna.create_study(
        direction="maximize", sampler=chosen, pruner=algorithms.make_pruner(options), study_name=f"hill {seed}"
    )
    distances = []
    for _ in range(options.trials):
        trial = study.ask()
        distances.append(abs(trial.suggest_float("x", 0, 1) - 0.7) + abs(trial.suggest_float("y", 0, 1) - 0.2))
        for evaluation in range(1, 10):
            trial.report((2 - distances[-1]) * evaluation / 9, evaluation)
            if evaluation < 9 and trial.should_prune():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(trial, 2 - distances[-1])
    return distances[-8:]


@pytest.mark.parametrize(("sampler", "seeds"), [pytest.param("gp", 3, marks=pytest.mark.slow), ("nsga2", 10)])
def test_a_default_study_closes_in(sampler, seeds):
    """A random point is 0.63 away on average."""
    assert statistics.median(x for seed in range(seeds) for x in late_distances(sampler, seed)) < 0.4


def played(sampler, seed, objective, trials, batch):
    """The points of a study that asks for `batch` trials at a time. A trial whose objective is None diverges."""
    options = TuneOptions(sampler=sampler, trials=trials, vmap=batch if batch > 1 else None)
    study = optuna.create_study(direction="maximize", sampler=algorithms.make_sampler(options, None, seed, 0))
    for _ in range(trials // batch):
        asked = [study.ask() for _ in range(batch)]
        for trial, value in [(t, objective(t.suggest_float("x", 0, 1), t.suggest_float("y", 0, 1))) for t in asked]:
            study.tell(trial, value, state=optuna.trial.TrialState.FAIL if value is None else None)
    return [trial.params for trial in study.trials]


LEARNERS = [("tpe", 4), ("cmaes", 4), ("nsga2", 4), pytest.param("gp", 1, marks=pytest.mark.slow)]


@pytest.mark.parametrize(("sampler", "seeds"), LEARNERS)
def test_a_sampler_leaves_the_region_where_trials_diverge(sampler, seeds):
    """Random search sends 40% there."""

    def cliff(x, y):
        return None if x > 0.6 else -((x - 0.4) ** 2) - (y - 0.5) ** 2

    late = [point["x"] > 0.6 for seed in range(seeds) for point in played(sampler, seed, cliff, 36, 1)[18:]]
    assert statistics.fmean(late) < 0.3


@pytest.mark.parametrize(("sampler", "seeds"), LEARNERS)
def test_a_second_batch_learns_from_the_first_and_is_varied(sampler, seeds):
    def second_batches(sign):
        studies = [played(sampler, seed, lambda x, y: sign * (x + y), 24, 12)[12:] for seed in range(seeds)]
        assert all(len({(point["x"], point["y"]) for point in points}) > 6 for points in studies)
        return statistics.fmean(point["x"] + point["y"] for points in studies for point in points)

    assert second_batches(1) > second_batches(-1) + 0.15


def test_a_sampler_that_cannot_learn_from_a_batch_is_refused():
    with pytest.raises(InputError, match="use cmaes"):
        algorithms.make_sampler(TuneOptions(sampler="optuna.samplers:CmaEsSampler", vmap=8), None, 1, 0)


def test_a_pruned_trial_is_ranked_by_how_it_stood_when_it_stopped():
    study = optuna.create_study(direction="maximize")
    for early, final in [(1.0, 10.0), (3.0, 30.0), (2.0, None), (0.0, None)]:
        state = optuna.trial.TrialState.PRUNED if final is None else optuna.trial.TrialState.COMPLETE
        study.add_trial(optuna.trial.create_trial(state=state, value=final, intermediate_values={1: early}))
    assert [trial.value for trial in as_complete(study.trials)] == [1, 3, 2, 0]


def tune(**options):
    return tandemrl.tune(TOY, "probes:Payer", **QUICK | {"track": False, "space": X, "pruner": "none"} | options)


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_two_drivers_that_start_together_draw_different_parameters(monkeypatch, sampler):
    """The second starts and runs two trials after the first has made its sampler."""
    shared = {"storage": "sqlite:///shared.db", "study_name": "one", "sampler": sampler}
    recover = trials.Trials.recover

    def let_the_other_go_first(self):
        monkeypatch.setattr(trials.Trials, "recover", recover)
        tune(study_dir="b", trials=2, **shared)

    monkeypatch.setattr(trials.Trials, "recover", let_the_other_go_first)
    study = tune(study_dir="a", trials=4, **shared)
    assert len({trial.params["x"] for trial in study.optuna.trials}) == 4


def test_one_database_for_both_is_refused_and_left_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/both.db")
    with pytest.raises(InputError, match="cannot share a database"):
        tune(storage="sqlite:///both.db", track=True)
    assert not list(tmp_path.iterdir())
    with closing(sqlite3.connect("old.db")) as database:
        database.executescript("CREATE TABLE experiments (id); CREATE TABLE runs (id)")
        with pytest.raises(InputError, match="is MLflow's database"):
            optuna_storage.open_storage("sqlite:///old.db")
        assert database.execute("SELECT count(*) FROM sqlite_master").fetchone() == (2,)


def test_a_quiet_study_prints_nothing(capfd):
    assert tune(trials=2, quiet=True, eval_every=30).score > -1
    assert capfd.readouterr() == ("", "")
