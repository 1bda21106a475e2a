"""What a slip in a command is taken for."""

import pytest

import tandemrl
from tandemrl._errors import InputError, unknown
from tandemrl.experiments.cli import train
from tandemrl.experiments.cli.agent_flags import read_with_agent
from tandemrl.experiments.cli.parser import Parser
from tandemrl.experiments.config.agent_files import find_agent
from tandemrl.experiments.config.settings import RUN_OPTIONS, all_options, resolve
from tandemrl.experiments.workers.seeds import SEED_OPTIONS


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *dict.fromkeys(["verbose", "silent", "policy", "render", "log", "entropy", "epochs", "save_path"]).items(),
        ("gama", "gamma"),
        ("jti", "jit"),
        ("timesteps", "total_timesteps"),
        ("env", "env_id"),
        ("learningrate", "learning_rate"),
        ("n_envs", "num_envs"),
    ],
)
def test_a_name_is_suggested_only_if_it_is_near(typed, meant):
    message = str(unknown("option", typed, all_options(find_agent("dqn"))))
    assert f"Did you mean {meant!r}?" in message if meant else "Did you mean" not in message


@pytest.mark.parametrize(
    "words", ["--exp-name ppo dqn", "--jit dqn --exp-name ppo", "--exp_name dqn --no-track dqn", "--run-dir a.py dqn"]
)
def test_a_flags_value_is_not_taken_for_the_agent(words):
    parser = Parser(prog="tandemrl train", description=train.run.__doc__)
    parser.add_options("the run", [*RUN_OPTIONS.values(), *SEED_OPTIONS.values()])
    agent, flags = read_with_agent(parser, words.split())
    assert agent.name == "dqn" and {flags.get("exp_name"), flags.get("run_dir")} & {"ppo", "dqn", "a.py"}


def test_an_env_object_is_told_how_to_name_itself():
    with pytest.raises(InputError, match=r"'module:name'.*tandemrl\.register"):
        tandemrl.train("dqn", tandemrl.make("CartPole-v1"))


@pytest.mark.parametrize("contents", [b"", b"\xef\xbb\xbf\r\n", b"# to do\n"])
def test_an_empty_config_file_is_named(tmp_path, contents):
    (path := tmp_path / "mine.toml").write_bytes(contents)
    with pytest.raises(InputError, match=r"mine\.toml is empty"):
        resolve(find_agent("dqn"), {"config": path})
    with pytest.warns(UserWarning, match=r"mine\.toml is empty"):
        assert resolve(find_agent("dqn"), {"config": path, "env_id": "CartPole-v1"}).run.env_id == "CartPole-v1"
