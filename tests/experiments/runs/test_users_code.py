"""Runs of the user's own agent file and env: which code runs, and what a mistake in it leads to."""

import warnings
from pathlib import Path

import pytest
from probes import Payer
from studies import TOY

import tandemrl

pytestmark = pytest.mark.usefixtures("inline_workers", "no_pictures")

PLAIN = {"eval_episodes": 1, "device": "cpu", "track": False}
SOURCE = Path(TOY).read_text()
DOUBLED = SOURCE.replace("return 1 - (x", "return 2 - (x")


def test_an_edited_agent_file_is_warned_of_and_the_runs_copy_repeats_it():
    Path("mine.py").write_text(SOURCE)
    first = tandemrl.train("mine.py", "probes:Payer", run_dir="run", **PLAIN)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*differs from")
        tandemrl.train("mine.py", config="run/config.toml")
        Path("mine.py").write_text(DOUBLED)
        assert tandemrl.train("run/agent.py", config="run/config.toml").policy.value == first.policy.value
    with pytest.warns(UserWarning, match=r"mine\.py as it is now.* name run/agent\.py as the agent"):
        edited = tandemrl.train("mine.py", config="run")
    assert float(edited.policy.value) == pytest.approx(1.91)
    with pytest.warns(UserWarning, match=r"own copy, .*run/agent\.py, which differs from .*mine\.py"):
        tandemrl.resume("run", total_timesteps=100, trust_code=True)


def test_a_runs_copy_is_the_code_that_ran_even_if_the_file_changes_meanwhile():
    source = f"{SOURCE}\nPath(__file__).write_text('edited')\n"
    Path("mine.py").write_text(source)
    results = tandemrl.train("mine.py", "probes:Payer", seeds=[1, 2], **PLAIN)
    assert [(result.run_dir / "agent.py").read_text() for result in results] == [source] * 2


@pytest.mark.parametrize("options", [{}, {"seeds": [1, 2]}])
@pytest.mark.parametrize("line", ["time.sleep(config.pause)", "pass"], ids=["in training", "in evaluation"])
def test_an_invalid_action_is_a_fault_of_the_run_since_files_were_written(line, options):
    stepping = "envs.reset(seed=0); envs.step(torch.tensor([7])); envs.check_actions()"
    Path("mine.py").write_text(SOURCE if line == "pass" else SOURCE.replace(line, stepping))
    with pytest.raises(tandemrl.RunError, match="action") as caught:
        tandemrl.train("mine.py", "CartPole-v1", run_dir="run", **PLAIN | options)
    assert list(Path("run").rglob("config.toml"))
    assert options or isinstance(caught.value, ValueError)  # as in release 0.1


@pytest.mark.parametrize("call", [tandemrl.train, tandemrl.tune])
@pytest.mark.parametrize("env", [Payer, Payer()])
def test_an_env_object_gets_advice_on_naming_it(call, env):
    with pytest.raises(ValueError, match=r"'module:name'.*tandemrl\.register"):
        call("dqn", env)
