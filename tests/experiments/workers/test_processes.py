"""Worker processes, their deaths and the driver's, and what MLflow gets of it all."""

import json
import os
import subprocess

import pytest
from studies import QUICK, TOY, command, flags, in_folder, logged, started, trial_records, two_cores, wait_for

from tandemrl.experiments.workers.processes import share_out


def test_workers_get_cores_of_their_own_and_take_turns_at_the_gpus():
    assert share_out(3, [0, 1, 4, 5, 6, 7, 9], ["a", "b"]) == [([0, 1], "a"), ([4, 5], "b"), ([6, 7, 9], "a")]
    assert share_out(5, [2, 3], []) == [([2], None), ([3], None)]


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """A study that lost a worker, then its driver to SIGKILL, and was resumed. Also its trials at that kill."""
    folder = tmp_path_factory.mktemp("killed")
    (folder / "space.toml").write_text("x = { low = -1, high = 1 }")
    (folder / "marker").touch()
    options = {"space": "space.toml", "study_dir": "s", "trials": 14, "pruner": "halving", "evaluations": 3}
    words = command("tune", TOY, "--env-id=probes:Payer", *flags(**QUICK, **options, dies_once="marker", pause=0.03))
    place = in_folder(folder)

    def ended():
        return [record for record in trial_records(folder / "s") if record["state"] in ("COMPLETE", "PRUNED")]

    with started([*words, "--no-track"], **place) as driver:
        wait_for(lambda: len(ended()) >= 3 and trial_records(folder / "s")[-1]["state"] == "RUNNING", driver)
        wait_for(lambda: (last := trial_records(folder / "s")[-1])["state"] == "RUNNING" and not last["curve"], driver)
    before = trial_records(folder / "s")
    subprocess.run([*words, "--jobs=2"], check=True, **place)
    return folder, before


@pytest.mark.slow
def test_no_finished_trial_is_lost_and_each_killed_one_is_retried(killed):
    folder, before = killed
    after = trial_records(folder / "s")
    assert all(after[record["number"]] == record for record in before if record["state"] != "RUNNING")
    lost = [record for record in after if record["state"] == "LOST"]
    done = [record for record in after if record["state"] in ("COMPLETE", "PRUNED")]
    assert [record["note"] for record in lost] == ["Its worker died.", "The study was stopped."]
    assert len(after) == 16 and len({record["params"]["x"] for record in done}) == 14
    assert all(any((r["params"], r["seeds"]) == (one["params"], one["seeds"]) for r in done) for one in lost)


@two_cores
@pytest.mark.slow
def test_workers_last_from_trial_to_trial_and_end_with_their_driver(killed):
    workers, cores = logged(killed[0] / "s", "process/id"), len(os.sched_getaffinity(0))
    assert 2 <= len(workers) <= 4
    assert logged(killed[0] / "s", "process/cores") <= {cores, cores // 2, cores - cores // 2}
    assert min(logged(killed[0] / "s", "process/cores")) < cores
    for worker in workers:
        status = subprocess.run(["cat", f"/proc/{int(worker)}/stat"], capture_output=True, text=True).stdout
        assert not status or ") Z " in status


@pytest.mark.slow
def test_mlflow_has_a_parent_and_one_child_for_each_trial(killed):
    import mlflow
    import torch

    folder, uri = killed[0], f"sqlite:///{killed[0]}/mlflow.db"
    client, summary = mlflow.MlflowClient(uri), json.loads((folder / "s" / "study.json").read_text())
    parent = client.get_run(summary["mlflow_run_id"])
    children = [run for run in client.search_runs([parent.info.experiment_id]) if run.info.run_id != parent.info.run_id]
    children.sort(key=lambda run: int(run.data.tags["optuna.number"]))
    statuses = {"COMPLETE": "FINISHED", "PRUNED": "FINISHED", "LOST": "KILLED"}
    for child, record in zip(children, trial_records(folder / "s"), strict=True):
        assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert (child.data.tags["state"], child.info.status) == (record["state"], statuses[record["state"]])
        assert float(child.data.params["x"]) == record["params"]["x"]
        history = client.get_metric_history(child.info.run_id, "objective")
        assert sorted([metric.step, metric.value] for metric in history) == record["curve"]
    assert {child.data.tags["state"] for child in children} == set(statuses)
    assert parent.info.status == "FINISHED" and parent.data.metrics["score/held_out/mean"] == summary["score"]
    assert float(parent.data.tags["best.x"]) == summary["best"]["x"]
    assert {file.path for file in client.list_artifacts(parent.info.run_id)} >= {"report.html", "best.toml"}
    mlflow.set_tracking_uri(uri)
    try:
        model = mlflow.pytorch.load_model(f"runs:/{parent.info.run_id}/model")
    finally:
        mlflow.set_tracking_uri(None)
    assert float(model(torch.zeros(1, 1))) == pytest.approx(summary["score"])
