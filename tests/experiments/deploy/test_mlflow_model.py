"""MLflow's model, in a process that has no tandemrl."""

import json
import os
import pickle
import signal
import socket
import sys
import urllib.request
import zipfile
from pathlib import Path

import mlflow
import pytest
import torch
from deployables import HIDING, OWN_AGENT, Everything, flat, observations, without_tandemrl
from mlflow.protos.databricks_pb2 import ENDPOINT_NOT_FOUND
from short_runs import RUN, short, stored
from studies import started, wait_for
from training import AGENTS, actions_for, configured, greedy

import tandemrl
from tandemrl.agents.spec import EnvSpaces
from tandemrl.experiments.deploy.mlflow_model import stage_model
from tandemrl.experiments.tracking.sync import sync

pytestmark = pytest.mark.usefixtures("inline_workers", "no_pictures")

PREDICT = """
import mlflow, numpy as np, pickle
uri, inputs, expected = pickle.load(open("case.pkl", "rb"))
np.testing.assert_equal(mlflow.pyfunc.load_model(uri).predict(inputs), expected)
"""


def model_of(result):
    return f"runs:/{stored(result.run_dir)['mlflow_run_id']}/model"


@pytest.mark.parametrize("agent", AGENTS)
def test_every_agents_policy_stands_alone_and_is_left_whole(agent, tmp_path):
    module, config = configured(agent, normalize_obs=True)
    space = tandemrl.make("Pendulum-v1").observation_space
    policy = module.build_policy(config, EnvSpaces(space, actions_for(agent))).eval()
    methods = [dict(vars(type(part))) for part in policy.modules()]
    stage_model(policy, space, tmp_path)
    with zipfile.ZipFile(tmp_path / ".model.zip") as archive:
        assert json.loads(archive.read("interface.json"))["requirements"] == ["cloudpickle", "numpy", "torch"]
        alone = pickle.loads(archive.read("policy.pkl"))
    obs = torch.randn(9, 3)
    assert torch.equal(greedy(alone, obs), greedy(policy, obs)) and type(alone) is not type(policy)
    for part, before in zip(policy.modules(), methods, strict=True):
        assert all(vars(type(part))[name] is value for name, value in before.items())


@pytest.mark.slow
def test_the_model_is_served_on_dict_observations():
    import mlflow

    result = short("dqn", "deployables:Everything", normalize_obs=True, track=True)
    obs = observations(Everything())
    expected = result.policy(obs).tolist()
    assert mlflow.pytorch.load_model(model_of(result))(obs).tolist() == expected
    folder = Path(mlflow.artifacts.download_artifacts(model_of(result)))
    assert "tandemrl" not in (folder / "requirements.txt").read_text()
    assert set(mlflow.models.Model.load(folder).signature.inputs.input_names()) == flat(obs).keys()

    Path("hiding").mkdir()
    Path("hiding/sitecustomize.py").write_text(HIDING)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve = f"models serve -m {folder} --env-manager local --host 127.0.0.1 --port {port}".split()
    variables = {
        "PYTHONPATH": str(Path("hiding").absolute()),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    body = json.dumps({"inputs": {name: array.tolist() for name, array in flat(obs).items()}}).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}/invocations", body, {"Content-Type": "application/json"})

    def is_up():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with started(
        [sys.executable, "-m", "mlflow", *serve], env=os.environ | variables, start_new_session=True
    ) as server:
        try:
            wait_for(is_up, server)
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
                assert json.load(answer)["predictions"] == expected
        finally:
            os.killpg(server.pid, signal.SIGKILL)


@pytest.mark.slow
def test_an_agent_files_model_needs_neither_tandemrl_nor_that_file():
    Path("mine.py").write_text(OWN_AGENT)
    result = tandemrl.train("mine.py", "CartPole-v1", **RUN | {"track": True})
    obs, carry = torch.randn(6, 4), (torch.randn(6, 2), torch.randn(6, 2))
    with torch.no_grad():
        output = result.policy(obs, carry=carry)
    inputs = {"obs": obs, "carry.0": carry[0], "carry.1": carry[1]}
    outputs = {"action": output["action"], "next_carry.0": output["carry"][0], "next_carry.1": output["carry"][1]}
    arrays = ({name: tensor.numpy() for name, tensor in part.items()} for part in (inputs, outputs))
    Path("case.pkl").write_bytes(pickle.dumps((model_of(result), *arrays)))
    without_tandemrl(PREDICT)


def test_a_policy_that_acts_with_tandemrl_is_staged_with_a_warning(tmp_path):
    Path("mine.py").write_text(OWN_AGENT)
    policy = tandemrl.train("mine.py", "CartPole-v1", **RUN, fault="scans").policy
    with pytest.warns(UserWarning, match="will need tandemrl"):
        stage_model(policy, tandemrl.make("CartPole-v1").observation_space, tmp_path)
    assert (tmp_path / ".model.pth").exists() and not (tmp_path / ".model.zip").exists()


@pytest.mark.slow
def test_a_server_of_mlflow_2_gets_the_metrics_and_the_model(monkeypatch, tmp_path):
    """Such a server has no endpoints for logged models."""

    def not_found(*_, **__):
        raise mlflow.exceptions.MlflowException("404", error_code=ENDPOINT_NOT_FOUND)

    monkeypatch.setattr(os, "environ", dict(os.environ, MLFLOW_TRACKING_URI=f"sqlite:///{tmp_path}/mlflow.db"))
    monkeypatch.setattr(mlflow.MlflowClient, "create_logged_model", not_found)
    result = short()
    stage_model(result.policy, tandemrl.make("CartPole-v1").observation_space, result.run_dir)
    sync(result.run_dir)
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    run = client.get_run(stored(result.run_dir)["mlflow_run_id"])
    assert (run.info.status, run.data.metrics["eval/mean"]) == ("FINISHED", result.eval.mean)
    obs = torch.randn(9, 4)
    model = mlflow.pyfunc.load_model(client.download_artifacts(run.info.run_id, "model"))
    assert model.predict(obs.numpy()).tolist() == result.policy(obs).tolist()
