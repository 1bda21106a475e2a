import contextlib
import os
import socket
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tandemrl._errors import RunError
from tandemrl.experiments.storage.metrics import MetricsLog
from tandemrl.experiments.tracking.sidecar import Sidecar
from tandemrl.experiments.tracking.sync import sync


def write_run(folder):
    folder.mkdir()
    (folder / "config.toml").write_text('agent = "dqn"\nenv_id = "CartPole-v1"\nseed = 1')
    log = MetricsLog(folder / "metrics.jsonl", 10)
    log.add(1, {"odd (name)": 2.0})
    return log


def start(sidecar, folder):
    write_run(folder)
    sidecar.watch(folder)


@pytest.mark.slow
def test_runs_share_a_new_store_and_each_gets_its_true_status(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name, error):
        with contextlib.suppress(error), Sidecar(track=True) as sidecar:
            start(sidecar, tmp_path / name)
            raise error

    orphan = Sidecar(track=True)
    start(orphan, tmp_path / "orphaned")
    with ThreadPoolExecutor() as pool:
        runs = pool.map(run, ["failed", "interrupted"], [RuntimeError, KeyboardInterrupt])
        orphan._process.communicate(timeout=200)  # Closes its input, as the death of its parent would.
        list(runs)
    with contextlib.closing(sqlite3.connect("mlflow.db")) as store:
        statuses = dict(store.execute("select name, status from runs"))
        assert statuses == {"failed": "FAILED", "interrupted": "KILLED", "orphaned": "KILLED"}
        assert list(store.execute("select value from metrics where key = 'odd _name_'")) == [(2.0,)] * 3


@pytest.mark.slow
def test_a_server_that_hangs_delays_nothing_but_the_exit_and_that_briefly(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(100)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with pytest.warns(UserWarning, match="not answering.*tandemrl sync"), Sidecar(track=True) as sidecar:
            began = time.perf_counter()
            start(sidecar, tmp_path / "run")
            assert time.perf_counter() - began < 0.5
            connection, _ = server.accept()
            began = time.perf_counter()
        connection.close()
    assert time.perf_counter() - began < 15
    assert not sidecar.run_ids and sidecar._process.poll() is not None
    assert (tmp_path / "run" / "curve.png").exists()


def test_sync_delivers_everything_once_though_an_answer_gets_lost(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    log = write_run(tmp_path / "run")
    log_batch = mlflow.MlflowClient.log_batch

    def unanswered(client, run_id, **items):
        log_batch(client, run_id, **items)
        if items.get("metrics"):
            raise ConnectionError

    with monkeypatch.context() as patch, pytest.raises(RunError, match="ConnectionError"):
        patch.setattr(mlflow.MlflowClient, "log_batch", unanswered)
        sync(tmp_path / "run")
    log.add(2, {"odd (name)": 3.0})
    assert sync(tmp_path / "run") == sync(tmp_path / "run")
    with contextlib.closing(sqlite3.connect("mlflow.db")) as store:
        assert list(store.execute("select status from runs")) == [("KILLED",)]
        assert sorted(store.execute("select step, value from metrics where key = 'odd _name_'")) == [(1, 2), (2, 3)]
