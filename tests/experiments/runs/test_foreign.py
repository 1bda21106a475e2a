"""Folders that someone else made. Each one tries to create the file `ran`."""

import shutil
import sys
import tomllib
from pathlib import Path

import pytest
import tomli_w
import torch

import tandemrl
from tandemrl._errors import InputError
from tandemrl.experiments.cli import dispatch as cli

RUN = Path(__file__).parents[2] / "fixtures" / "format-1" / "run"
PAYLOAD = "open('ran', 'w').close()\nraise SystemExit"
OPENERS = {
    "load": lambda folder, **trust: tandemrl.load(folder, **trust),
    "resume": lambda folder, **trust: tandemrl.resume(folder, total_timesteps=1000, **trust),
    "eval": lambda folder, **trust: cli.dispatch(["eval", str(folder), *["--trust-code"] * len(trust)]),
}
NAMED = {
    "network": {"network": "theirs:Net"},
    "agent": {"agent": "theirs.py"},
    "env": {"env_id": "theirs:Env"},
    "scored env": {"eval_env_id": "theirs:Env"},
    "gymnasium env": {"env_id": "gymnasium:theirs:Env-v0"},
    "env argument": {"env_id": "gymnasium:tandemrl/CartPole-v1", "env_kwargs": {"env_id": "theirs:Env"}},
    "scored env's argument": {"env_id": "gymnasium:tandemrl/CartPole-v1", "eval-env-kwargs": {"env_id": "theirs:Env"}},
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    copy = shutil.copytree(RUN, tmp_path / "run")
    for path in (tmp_path / "theirs.py", copy / "agent.py"):
        path.write_text(PAYLOAD)
    return copy


@pytest.mark.parametrize("opener", OPENERS)
@pytest.mark.parametrize("kind", NAMED)
def test_code_that_the_config_names_runs_only_when_trusted(kind, opener, folder):
    config = folder / "config.toml"
    config.write_text(tomli_w.dumps(tomllib.loads(config.read_text()) | NAMED[kind]))
    with pytest.raises(InputError, match=r"theirs.*--trust-code"):
        OPENERS[opener](folder)
    assert not Path("ran").exists()
    if opener == ("eval" if "scored" in kind else "load"):
        with pytest.raises(SystemExit):
            OPENERS[opener](folder, trust_code=True)
        assert Path("ran").exists()


class TouchesOnLoad:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("opener", OPENERS)
def test_a_pickle_is_never_run_and_a_later_format_is_named(opener, folder):
    torch.save({"format_version": 1, "policy": TouchesOnLoad()}, folder / "checkpoint.pt")
    with pytest.raises(InputError, match=r"checkpoint\.pt is damaged: it holds more than tensors"):
        OPENERS[opener](folder, trust_code=True)
    assert not Path("ran").exists()
    torch.save({"format_version": 2}, folder / "checkpoint.pt")
    with pytest.raises(InputError, match="format 2"):
        OPENERS[opener](folder)


def test_resuming_writes_through_no_link(folder):
    Path("mine.txt").write_text("precious")
    (folder / "metrics.jsonl").unlink()
    (folder / "metrics.jsonl").symlink_to(Path("mine.txt").absolute())
    with pytest.raises(InputError, match="is a link"):
        OPENERS["resume"](folder)
    assert Path("mine.txt").read_text() == "precious"
