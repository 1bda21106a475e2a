"""Whether a run compiles its rounds whole, and what happens to one that cannot be."""

import contextlib
import tomllib
from pathlib import Path

import pytest

import tandemrl
from tandemrl.agents import dqn
from tandemrl.agents.rounds import Round

pytestmark = pytest.mark.usefixtures("inline_workers", "no_pictures")

SMALL = {"env_id": "CartPole-v1", "preset": "none", "hidden_sizes": 8, "num_envs": 4, "num_steps": 8, "device": "cpu"}
SMALL |= {"learning_starts": 16, "batch_size": 8, "track": False, "eval_episodes": 2}


def stored(folder):
    return tomllib.loads((Path(folder) / "config.toml").read_text())["whole_rounds"]


@pytest.mark.parametrize(
    ("steps", "given", "is_whole"),
    [(999_999, None, False), (1_000_000, None, True), (320, True, True), (1_000_000, False, False)],
)
def test_on_a_cpu_only_a_long_run_has_whole_rounds_unless_told(steps, given, is_whole, monkeypatch):
    class PlayedWholeError(Exception):
        pass

    def whole(*_):
        raise PlayedWholeError

    monkeypatch.setattr(Round, "_play_whole", whole)
    monkeypatch.setattr(dqn, "play_round", lambda *_: {})
    options = SMALL | {"total_timesteps": steps, "whole_rounds": given, "jit": True, "run_dir": "run"}
    with pytest.raises(PlayedWholeError) if is_whole else contextlib.nullcontext():
        tandemrl.train("dqn", callback=lambda progress: progress.step > 0, **options)
    assert stored("run") is is_whole


@pytest.mark.slow
def test_a_round_that_cannot_be_compiled_whole_trains_in_parts_and_names_its_line():
    source = Path(dqn.__file__).read_text()
    line = "    metrics = episodes(rollout)\n"
    Path("mine.py").write_text(source.replace(line, line + '    metrics["paid"] = rollout["reward"].sum().item()\n'))
    seen = []
    with pytest.warns(RuntimeWarning, match=r"(?s)compiled in parts.*mine\.py"):
        options = SMALL | {"total_timesteps": 320, "jit": True, "whole_rounds": True}
        tandemrl.train("mine.py", callback=lambda progress: seen.append(progress.metrics.get("paid")), **options)
    assert seen == [None] + [32] * 10
