"""`--seeds`, inside this process and in real workers."""

import gc
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch
from probes import Payer
from short_runs import RUN, edited
from studies import TOY, command, flags, in_folder, started, two_cores, wait_for
from toy_agent import quality

import tandemrl
from tandemrl.bridge.interop import programs
from tandemrl.experiments.cli import dispatch as cli
from tandemrl.experiments.storage.checkpoints import read_checkpoint

pytestmark = pytest.mark.usefixtures("inline_workers")

PLAIN = {"eval_episodes": 1, "device": "cpu", "run_dir": "runs"}
TRAIN = ["train", TOY, "--env-id=probes:Payer", "--no-track", *flags(**PLAIN)]
DQN = {"preset": "none", "hidden_sizes": 8, "num_envs": 4, "num_steps": 8, "total_timesteps": 640, "batch_size": 8}
DQN |= {"learning_starts": 64, "eval_episodes": 2, "device": "cpu"}
DRIVER = """
import sys, warnings
from tandemrl.experiments.cli.dispatch import main
warnings.showwarning = lambda message, category, *_: print(f"{category.__name__}: {message}", flush=True)
try:
    main(sys.argv[1:])
finally:
    print("heavy imports:", sorted({"torch", "jax", "matplotlib"} & set(sys.modules)))
"""


def train(env_id="probes:Payer", **options):
    return tandemrl.train(TOY, env_id, **PLAIN | {"track": False} | options)


def finished(folder):
    return sorted(path.parent.name for path in folder.glob("runs/*/result.json"))


def exit_status(monkeypatch, *words):
    monkeypatch.setattr("warnings.formatwarning", warnings.formatwarning)
    with pytest.raises(SystemExit) as stop:
        cli.main([*TRAIN, *words])
    return stop.value.code


@pytest.mark.parametrize("bad_step", [0, 30])
def test_a_seed_whose_agent_raises_fails_alone_and_shows_its_traceback(bad_step, tmp_path, monkeypatch, capsys):
    assert exit_status(monkeypatch, "--seeds", "1", "2", "3", *flags(bad_seed=1, bad_step=bad_step)) == 1
    assert finished(tmp_path) == ["seed-2", "seed-3"]
    output = capsys.readouterr()
    assert "over 2 of 3 seeds" in output.out
    assert 'toy_agent.py", line' in output.err and "1 of 3 seeds failed. seed-1: KeyError" in output.err
    assert "trainer.py" not in output.err and "--seeds 1 --run-dir runs" in output.err
    assert ("resume runs/seed-1 --trust-code\nResuming runs the folder's own copy" in output.err) == (bad_step > 0)


@pytest.mark.filterwarnings("ignore:This resumes with the run's own copy")
def test_both_kinds_of_advice_for_a_failed_seed_work_when_followed(tmp_path, capsys, no_pictures):
    source = Path(TOY).read_text()
    mended = source.replace('raise KeyError("a bug in the toy")', "pass").replace("signal.raise_signal", "int")
    Path("mine.py").write_text(source)
    with pytest.raises(SystemExit, match="1"):
        cli.main(["train", "mine.py", *TRAIN[2:], "--seeds", "1", "2", "--bad-seed=1"])
    advice = capsys.readouterr().err

    Path("runs/seed-1/agent.py").write_text(mended)
    cli.main(shlex.split(re.search("Or, to go on: tandemrl (.*)", advice)[1]))
    assert finished(tmp_path) == ["seed-1", "seed-2"]

    Path("mine.py").write_text(mended)
    folder, restart = re.search("delete (.*), and then run: tandemrl (.*)", advice).groups()
    shutil.rmtree(folder)
    assert finished(tmp_path) == ["seed-2"]
    cli.main(shlex.split(restart))
    assert finished(tmp_path) == ["seed-1", "seed-2"]


@two_cores
def test_two_real_workers_share_the_seeds_and_one_that_raises_fails_alone(tmp_path):
    (tmp_path / "meeting").mkdir()
    words = [*TRAIN, "--seeds", "1", "2", "3", "--warns", *flags(jobs=2, bad_seed=1, luck=1, meets="meeting")]
    done = subprocess.run([sys.executable, "-c", DRIVER, *words], capture_output=True, text=True, **in_folder(tmp_path))
    assert done.returncode == 1 and finished(tmp_path) == ["seed-2", "seed-3"], done.stderr
    assert 'toy_agent.py", line' in done.stderr and "1 of 3 seeds failed. seed-1: KeyError" in done.stderr
    assert len(list((tmp_path / "meeting").iterdir())) == 2
    for seed in (2, 3):
        folder = tmp_path / "runs" / f"seed-{seed}"
        mean = json.loads((folder / "result.json").read_text())["eval"]["mean"]
        assert mean == pytest.approx(2 * quality(0, 1, seed), abs=1e-5) and (folder / "curve.png").exists()
    assert "heavy imports: []" in done.stdout
    assert "FutureWarning: The toy is old." in done.stdout
    assert "Warning: The toy is traced." in done.stdout


def test_without_jobs_nothing_is_pickled_and_the_process_stays_as_it_was(tmp_path, monkeypatch, capsys):
    lock = threading.Lock()
    tandemrl.register("Locked-v0", lambda: lock and Payer())
    agent = tmp_path / "locked.py"
    constructor = "super().__init__()"
    agent.write_text(Path(TOY).read_text().replace(constructor, f"{constructor}; self.unpicklable = (n for n in ())"))
    monkeypatch.setattr("gc.freeze", lambda: pytest.fail("The caller's objects were frozen."))

    def process_state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return gc.isenabled(), programs._kept, torch.get_num_threads(), dict(os.environ), handlers

    train(seed=9, run_dir="warm")  # Importing the libraries may set variables of their own.
    before = process_state()
    results = tandemrl.train(agent, "Locked-v0", seeds=[5, 3], luck=1, threads=2, track=False, **PLAIN)
    assert process_state() == before
    assert [result.run_dir for result in results] == [tmp_path / "runs" / "seed-5", tmp_path / "runs" / "seed-3"]
    for result, seed in zip(results, (5, 3), strict=True):
        assert (result.eval.mean / 2, float(result.policy.value)) == pytest.approx([quality(0, 1, seed)] * 2, abs=1e-5)
        assert list(result.policy.unpicklable) == []
    assert capsys.readouterr().out.count("100%  step 90") == 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_seeds_at_a_checkpoint(number, tmp_path, monkeypatch, capsys):
    status = exit_status(monkeypatch, "--seeds", "1", "2", "3", *flags(bad_seed=2, bad_signal=int(number)))
    assert status == 128 + number and finished(tmp_path) == ["seed-1"]
    advice = capsys.readouterr().err
    assert "step 30 is kept. To go on: tandemrl resume runs/seed-2 --trust-code" in advice
    assert read_checkpoint(tmp_path / "runs" / "seed-2")["step"] == 30 and not (tmp_path / "runs" / "seed-3").exists()
    cli.main(shlex.split(advice.partition("no folder yet: tandemrl ")[2]))
    assert finished(tmp_path) == ["seed-1", "seed-3"]
    first, third = ((tmp_path / "runs" / name / "config.toml").read_text() for name in finished(tmp_path))
    assert third == first.replace("\nseed = 1\n", "\nseed = 3\n")


def test_advice_for_a_registered_env_is_in_python():
    tandemrl.register("Paying-v0", Payer)
    advice = r"tandemrl.resume\('runs/seed-1', trust_code=True\)\n.*seeds=\[2, 3\] and run_dir='runs'"
    with pytest.raises(KeyboardInterrupt, match=advice):
        train("Paying-v0", seeds=[1, 2, 3], bad_seed=1, bad_signal=int(signal.SIGINT))


@pytest.mark.parametrize("jobs", [None, 2])
@pytest.mark.parametrize(("options", "message"), [({"count": 0}, "^count must be"), ({"pause": -1}, "pause must be")])
def test_bad_options_are_refused_before_anything_is_written(options, message, jobs, tmp_path, capsys):
    with pytest.raises(ValueError, match=message):
        train(seeds=[1, 2], jobs=jobs, **options)
    assert not list(tmp_path.iterdir()) and not capsys.readouterr().out


def test_a_folder_that_is_taken_stops_every_seed(tmp_path):
    train(seeds=[3])
    with pytest.raises(ValueError, match="seed-3 exists"):
        train(seeds=[4, 3])
    assert finished(tmp_path) == ["seed-3"]


def test_each_seed_starts_with_the_agent_files_own_globals(no_pictures):
    line = "    agent = build(config, envs)\n"
    agent = edited(
        (line, "    RUNS.append(config.seed)\n    assert RUNS == [config.seed]\n" + line),
        ("\ndef train(", "\nRUNS = []\ndef train("),
    )
    results = tandemrl.train(agent, "CartPole-v1", seeds=[1, 2], callback=lambda _: True, **RUN)
    assert len({type(result.policy.q) for result in results}) == 2


def test_too_few_steps_are_warned_of_once(no_pictures):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tandemrl.train("dqn", "CartPole-v1", seeds=[1, 2], track=False, **DQN | {"total_timesteps": 32})
    assert sum("make no update" in str(warning.message) for warning in caught) == 1


def test_a_seed_has_the_weights_that_it_has_alone(no_pictures):
    _, among_others = tandemrl.train("dqn", "CartPole-v1", seeds=[1, 2], track=False, **DQN)
    alone = tandemrl.train("dqn", "CartPole-v1", seed=2, track=False, **DQN)
    torch.testing.assert_close(among_others.policy.state_dict(), alone.policy.state_dict(), rtol=0, atol=0)
    assert among_others.eval.returns.tolist() == alone.eval.returns.tolist()


@pytest.mark.parametrize("jobs", [None, pytest.param(2, marks=two_cores)])
@pytest.mark.slow
def test_each_seed_returns_its_policy_and_gets_its_pictures_and_mlflow_run(jobs, tmp_path, monkeypatch):
    import mlflow

    monkeypatch.undo()  # Real workers and real curves.
    monkeypatch.chdir(tmp_path)
    tandemrl.register("Mine-v0", lambda: tandemrl.make("CartPole-v1"))
    results = tandemrl.train("dqn", "Mine-v0", seeds=[5, 3], jobs=jobs, run_dir="runs", **DQN)
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    for result, seed in zip(results, (5, 3), strict=True):
        assert result.run_dir == tmp_path / "runs" / f"seed-{seed}"
        stored = json.loads((result.run_dir / "result.json").read_text())
        assert result.eval.mean == stored["eval"]["mean"]
        torch.testing.assert_close(result.policy.state_dict(), read_checkpoint(result.run_dir)["policy"])
        run = client.get_run(stored["mlflow_run_id"])
        assert (run.info.status, run.data.params["seed"], len(run.outputs.model_outputs)) == ("FINISHED", str(seed), 1)
        assert {file.path for file in client.list_artifacts(run.info.run_id)} >= {"curve.png", "policy.gif"}


@two_cores
@pytest.mark.slow
def test_sigterm_to_the_driver_leaves_each_workers_seed_at_a_checkpoint(tmp_path):
    words = command(*TRAIN, "--seeds", 1, 2, *flags(jobs=2, pause=0.1, total_timesteps=20_000))
    folders = [tmp_path / "runs" / f"seed-{seed}" for seed in (1, 2)]
    with started(words, stderr=subprocess.PIPE, **in_folder(tmp_path)) as driver:
        logs = [folder / "metrics.jsonl" for folder in folders]
        wait_for(lambda: all(log.exists() and log.stat().st_size for log in logs), driver)
        driver.terminate()
        advice = driver.communicate(timeout=120)[1]
    assert driver.returncode == 128 + signal.SIGTERM
    for folder in folders:
        assert f"tandemrl resume runs/{folder.name}" in advice and read_checkpoint(folder)["step"] > 0
