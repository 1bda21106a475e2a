"""A run's output, its folder and its threads, when the world around it does not keep still."""

import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from short_runs import same_weights, short, stored

import tandemrl
from tandemrl.experiments.runs import progress_bar

pytestmark = pytest.mark.usefixtures("inline_workers", "no_pictures")


def test_quiet_prints_nothing_but_keeps_warnings_and_the_users_prints(capfd):
    with pytest.warns(UserWarning, match="too few to learn from"):
        folder = short(quiet=True, save_model=True, total_timesteps=64, hidden_sizes=(120, 84)).run_dir
    tandemrl.resume(folder, quiet=True)
    tandemrl.resume(folder, quiet=True, total_timesteps=96, callback=lambda progress: print(progress.step))
    short(quiet=True, seeds=[1, 2])
    assert capfd.readouterr() == ("80\n96\n", "")


@pytest.mark.slow
def test_a_closed_pipe_ends_nothing():
    reader, writer = os.pipe()
    os.close(reader)
    flags = "train dqn --env-id CartPole-v1 --total-timesteps 2000 --eval-episodes 2 --no-track --run-dir run"
    assert (
        subprocess.run([sys.executable, "-m", "tandemrl", *flags.split()], stdout=writer, stderr=writer).returncode == 0
    )
    os.close(writer)
    assert stored(Path("run"))["steps"] >= 2000


def test_a_log_gets_whole_lines_whose_speed_leaves_compiling_out(monkeypatch, capsys):
    """100 steps a second, with 40 s of compiling in the second round."""
    now = [0.0]
    for clock in ("time.time", "tqdm.std.time"):
        monkeypatch.setattr(clock, lambda: now[0])
    bar = progress_bar.ProgressBar(5150)
    for now[0], step, compiling in [(3.0, 100, 2.0), (49.0, 700, 42.0), (50.0, 800, 42.0), (94.0, 5200, 42.0)]:
        bar.update(step, 12.0, compiling=compiling)
    bar.close()
    lines = capsys.readouterr().out.split("\n")
    assert lines[1] == " 14%  step 700  return 12.0  100 steps/s  00:49, 00:44 left"
    assert lines[-2].startswith("100%  step 5,200") and "\r" not in "".join(lines)


@pytest.mark.parametrize("options", [{}, {"seeds": [1]}])
def test_a_folder_that_vanishes_gives_one_message(options, recwarn):
    with pytest.raises(tandemrl.RunError, match="was deleted or moved"):
        short(run_dir="run", callback=lambda progress: progress.step == 48 and shutil.rmtree("run"), **options)
    assert not recwarn.list
    assert not os.path.exists("run")


def test_a_folder_that_turns_read_only_gives_one_message(monkeypatch):
    """Root may write anywhere, so the system's refusal is staged."""
    real_open = Path.open

    def refuse(path, mode="r", *args, **kwargs):
        if path.parent.name == "run" and "r" not in mode:
            raise OSError(errno.EROFS, "Read-only file system", str(path))
        return real_open(path, mode, *args, **kwargs)

    def callback(progress):
        if progress.step == 48:
            monkeypatch.setattr(Path, "open", refuse)

    with pytest.raises(
        tandemrl.RunError, match=r"Read-only file system\. The checkpoint of step 32 is kept\. Make it wri"
    ):
        short(run_dir="run", checkpoint_every=32, callback=callback)
    monkeypatch.setattr(Path, "open", real_open)
    same_weights(tandemrl.resume("run").policy, short().policy)


def test_runs_in_threads_repeat_their_seeds():
    def train_and_score(_):
        result = short(seed=3)
        tandemrl.evaluate(tandemrl.load(result.run_dir), "CartPole-v1", episodes=2)
        return result.policy

    alone = train_and_score(None)
    with ThreadPoolExecutor(2) as pool:
        for policy in pool.map(train_and_score, range(2)):
            same_weights(policy, alone)


class Normed(torch.nn.Sequential):
    def __init__(self, space):
        super().__init__(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.5))


def test_a_returned_policy_is_in_eval_mode():
    for result in (short(network=Normed), *short(network=Normed, seeds=[1])):
        assert not any(module.training for module in result.policy.modules())


def test_a_checkpoint_with_changed_bytes_is_named_and_not_scored():
    result = short()
    path = result.run_dir / "checkpoint.pt"
    weights = max(result.policy.state_dict().values(), key=torch.numel).numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weights, bytes(len(weights))))
    with pytest.raises(ValueError, match=r"checkpoint\.pt is damaged: it fails its checksum"):
        tandemrl.load(result.run_dir)
