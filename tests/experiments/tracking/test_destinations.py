"""MLflow as the user has set it up."""

import contextlib
import json
import os
import shutil
import sqlite3
from pathlib import Path

import pytest

from tandemrl._errors import RunError
from tandemrl.experiments.cli import dispatch as cli
from tandemrl.experiments.tracking.sidecar import Sidecar
from tandemrl.experiments.tracking.sync import sync


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    from tandemrl.experiments.tracking.destinations import connect

    path = tmp_path_factory.mktemp("store") / "mlflow.db"
    connect(f"sqlite:///{path}")
    return path


@pytest.fixture
def mlflow(empty_store, tmp_path, monkeypatch):
    import mlflow

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr("mlflow.tracking.fluent._active_experiment_id", None)
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{shutil.copy(empty_store, tmp_path)}"
    return mlflow


def folder(name="run", rows=({"step": 1, "x": 1.0},)):
    path = Path(name).absolute()
    path.mkdir()
    (path / "config.toml").write_text('agent = "dqn"\nenv_id = "CartPole-v1"\nseed = 1')
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_a_run_goes_to_the_chosen_experiment_and_stays_there(mlflow):
    thesis = mlflow.set_experiment("thesis").experiment_id
    run_id = sync(run := folder())
    assert mlflow.get_run(run_id).info.experiment_id == thesis
    mlflow.set_experiment("another")
    assert sync(run) == run_id


@pytest.mark.slow
def test_an_active_run_is_the_parent_and_stays_open(mlflow):
    with mlflow.start_run(experiment_id=mlflow.create_experiment("thesis")) as parent:
        with Sidecar(track=True, draw=False) as sidecar:
            sidecar.watch(run := folder())
        assert mlflow.get_run(parent.info.run_id).info.status == "RUNNING"
    child = mlflow.get_run(sidecar.run_ids[run])
    assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert child.info.experiment_id == parent.info.experiment_id


def test_the_first_run_logs_in_mlflow_run_id_and_the_next_under_it(mlflow):
    given = os.environ["MLFLOW_RUN_ID"] = mlflow.MlflowClient().create_run("0", run_name="mine").info.run_id
    assert sync(first := folder("first")) == given == sync(first)
    assert (mlflow.get_run(given).info.run_name, mlflow.get_run(given).data.metrics) == ("mine", {"x": 1.0})
    assert mlflow.get_run(sync(folder("second"))).data.tags["mlflow.parentRunId"] == given


@pytest.mark.parametrize("chosen", [False, True])
def test_the_advice_on_a_deleted_experiment_works(mlflow, chosen):
    deleted = mlflow.set_experiment("thesis").experiment_id if chosen else mlflow.create_experiment("CartPole-v1")
    mlflow.delete_experiment(deleted)
    with pytest.raises(RunError, match=r"is deleted.*MLFLOW_EXPERIMENT_NAME") as refused:
        sync(run := folder())
    assert "later" not in str(refused.value)
    os.environ["MLFLOW_EXPERIMENT_NAME"] = "second-try"
    run_id = sync(run)
    assert mlflow.get_experiment(mlflow.get_run(run_id).info.experiment_id).name == "second-try"
    if not chosen:
        del os.environ["MLFLOW_EXPERIMENT_NAME"]
        assert sync(run) == run_id


@pytest.mark.parametrize(
    ("uri", "advice"),
    [
        ("./mlruns", "is a file store"),
        ("databricks", "MLFLOW_EXPERIMENT_NAME to one such as /Shared"),
        ("sqlite:///optuna.db", "is Optuna's database"),
        ("nosuch://me:hunter2@127.0.0.1/db", "Set MLFLOW_TRACKING_URI"),
    ],
)
def test_a_store_that_will_never_work_is_named_and_another_does(mlflow, monkeypatch, uri, advice):
    if uri == "./mlruns" and not hasattr(mlflow.environment_variables, "MLFLOW_ALLOW_FILE_STORE"):
        pytest.skip("this MLflow still takes file stores")
    with contextlib.closing(sqlite3.connect("optuna.db")) as database:
        database.executescript(
            "CREATE TABLE alembic_version (version_num); INSERT INTO alembic_version VALUES ('v3.2.0.a')"
        )
    with monkeypatch.context() as patch, pytest.raises(RunError, match=advice) as refused:
        patch.setitem(os.environ, "MLFLOW_TRACKING_URI", uri)
        if uri == "databricks":  # Nothing may try to reach it.
            patch.setattr("tandemrl.experiments.tracking.destinations.connect", pytest.fail)
        sync(run := folder())
    assert "hunter2" not in str(refused.value) + (run / ".tracking.json").read_text()
    assert mlflow.get_run(sync(run)).data.metrics == {"x": 1.0}


def test_ui_hides_the_password(monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "https://me:hunter2@127.0.0.1/")
    cli.dispatch(["ui"])
    assert "https://me:***@127.0.0.1/" in capsys.readouterr().out


def test_no_two_metrics_merge(mlflow):
    rows = [{"step": 1, "a(b": 1.0, "a_b": 2.0, "x" * 260: 5.0}, {"step": 2, "a[b": 3.0, "a(b": 4.0, "x" * 261: 6.0}]
    metrics = mlflow.get_run(sync(folder(rows=rows))).data.metrics
    assert metrics == {"a_b": 2.0, "a_b-2": 4.0, "a_b-3": 3.0, "x" * 250: 5.0, "x" * 240 + "-2": 6.0}
