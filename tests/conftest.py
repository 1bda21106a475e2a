import os
import signal
import sys

import hypothesis
import pytest

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers already share the cores
os.environ.pop("MLFLOW_TRACKING_URI", None)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with Ctrl-C ignored

# The GPU's path changes only how data is handed over, so repeating these on it costs much and tells little.
LONG_ON_THE_GPUS_PATH = {
    f"test_{name}.py"
    for name in ("learning", "rules", "rl_idioms", "masks", "ppo", "ppo_rnn", "pqn", "loops", "optimizers", "fast_td3")
}

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        is_a_further_agent = "is_the_same_alone" in item.name and "dqn" not in item.name
        if (item.path.name in LONG_ON_THE_GPUS_PATH or is_a_further_agent) and "as-on-a-gpu" in item.name:
            item.add_marker(pytest.mark.long)
        for marker in item.iter_markers("long_for"):
            if any(isinstance(value, str) and value in marker.args for value in item.callspec.params.values()):
                item.add_marker(pytest.mark.long)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The bridge takes the path that it takes on a GPU, though its tensors stay on the CPU."""
    monkeypatch.setattr("tandemrl.bridge.interop.devices.is_asynchronous", lambda device: True)


@pytest.fixture(
    params=["cpu", pytest.param("as-on-a-gpu", marks=pytest.mark.slow), pytest.param("cuda:0", marks=pytest.mark.gpu)]
)
def device(request):
    """Runs the test's body on the CPU, there again by the GPU's path, and on a GPU where there is one."""
    if request.param == "as-on-a-gpu":
        request.getfixturevalue("as_on_a_gpu")
        return "cpu"
    return request.param


@pytest.fixture
def inline_workers(tmp_path, monkeypatch):
    """Works in an empty folder, with one inline worker in place of any worker processes. It draws no curves."""
    from tandemrl.bridge.interop import programs
    from tandemrl.experiments.workers.worker import InlineWorker

    def start(code, *_):
        programs.keep_programs()  # as a worker process does
        return [InlineWorker(code.agent)]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("tandemrl.experiments.workers.processes.start", start)
    monkeypatch.setattr(programs, "_kept", None)
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr("os.fsync", lambda file: None)
    monkeypatch.setattr("tandemrl.experiments.storage.curve.save_curve", lambda folder: None)


@pytest.fixture
def no_pictures(monkeypatch):
    """Runs draw no curve and no GIF, so an untracked one starts no second process."""
    from tandemrl.experiments.tracking.sidecar import Sidecar

    monkeypatch.setitem(Sidecar.__init__.__kwdefaults__, "draw", False)
    monkeypatch.setattr("tandemrl.experiments.runs.run.Run._save_gif", lambda run: None)
