import contextlib
import socket
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from tandemrl.experiments.metrics import MetricsLog
from tandemrl.experiments.sidecar import Sidecar

PARAMS = {"agent": "dqn", "env_id": "CartPole-v1", "seed": 1, "env_kwargs": {}}


def start(sidecar, folder):
    folder.mkdir()
    sidecar.start(folder, PARAMS)
    MetricsLog(folder / "metrics.jsonl", 10).add(1, {"odd (name)": 2.0})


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


def test_a_server_that_hangs_delays_nothing_but_the_exit_and_that_briefly(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(100)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with pytest.warns(UserWarning, match="not answering.*in the run folder"), Sidecar(track=True) as sidecar:
            began = time.perf_counter()
            start(sidecar, tmp_path / "run")
            assert time.perf_counter() - began < 0.5
            connection, _ = server.accept()
            began = time.perf_counter()
        connection.close()
    assert time.perf_counter() - began < 15
    assert sidecar.run_id is None and sidecar._process.poll() is not None
    assert (tmp_path / "run" / "curve.png").exists()


def test_metrics_held_back_by_a_failure_are_delivered_once(tmp_path, monkeypatch):
    from tandemrl.experiments import tracking

    client = Mock()
    monkeypatch.setattr(tracking, "connect", lambda uri: client)
    log, mirror = MetricsLog(tmp_path / "metrics.jsonl", 10), tracking.Mirror(tmp_path, PARAMS)
    mirror.update()
    log.add(1, {"loss": 1.0})
    client.log_batch = Mock(side_effect=ConnectionError)
    with pytest.raises(ConnectionError):
        mirror.update()
    log.add(2, {"loss": 2.0})
    client.log_batch = Mock()
    mirror.update()
    mirror.update()
    sent = [metric for call in client.log_batch.call_args_list for metric in call.kwargs["metrics"]]
    assert [(metric.step, metric.value) for metric in sent if metric.key == "loss"] == [(1, 1.0), (2, 2.0)]
    client.create_run.assert_called_once()
