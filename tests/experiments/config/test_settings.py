import collections
import tomllib
import types

import numpy as np
import pytest
from omegaconf import OmegaConf

from tandemrl._errors import InputError
from tandemrl.experiments import api
from tandemrl.experiments.cli import dispatch as cli
from tandemrl.experiments.config.agent_files import find_agent
from tandemrl.experiments.config.options import options_in_class, options_in_source
from tandemrl.experiments.config.settings import resolve
from tandemrl.experiments.config.user_modules import BUILTIN_AGENTS

AGENT = '''
from dataclasses import dataclass
from typing import Literal

@dataclass(frozen=True, kw_only=True)
class Config:
    seed: int = 1
    total_timesteps: int = 10
    """Steps, 100% of them."""
    num_envs: int = 1
    rate: float = 0.5
    double: bool = True
    loss: Literal["mse", "huber"] = "mse"
    sizes: tuple[int, ...] = (8, 8)
    network: str | None = None

def train(config, envs, state=None): ...
'''
PRESETS = '[CartPole-v1]\nseed = 2\nnum_envs = 2\nrate = 2\nnetwork = "a:B"\n[other]\nnum_envs = 9\n'


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """Gives the settings that a command line resolves to."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(AGENT)
    (tmp_path / "presets").mkdir()
    (tmp_path / "presets" / "mine.toml").write_text(PRESETS)
    runs = []
    monkeypatch.setattr(api, "run_command", runs.append)

    def parse(flags):
        cli.dispatch(["train", "mine.py", *flags.split()])
        return runs.pop()

    return parse


def test_flags_beat_the_file_which_beats_the_preset_which_beats_the_defaults(settings, tmp_path):
    (tmp_path / "c.toml").write_text("num_envs = 3\nrate = 3\n[env_kwargs]\na = 1\nb = 1\n")
    got = settings("--env-id cartpole-v1 --config c.toml --rate 4 --env-kwargs b=0,5 c=true d=text")
    assert [got.values[name] for name in ("total_timesteps", "seed", "num_envs", "rate")] == [10, 2, 3, 4.0]
    assert (got.run.env_id, got.run.preset) == ("CartPole-v1", "CartPole-v1")
    assert got.run.env_kwargs == {"a": 1, "b": (0, 5), "c": True, "d": "text"}


def test_the_closest_pattern_names_an_envs_preset(settings, tmp_path):
    (tmp_path / "presets" / "mine.toml").write_text('["MinAtar/Freeway-*"]\n["MinAtar/*"]\n["MinAtar/Freeway-v1"]\n')
    ids = "MinAtar/Asterix-v0", "minatar/freeway-v0", "MinAtar/Freeway-v1", "Doors-v0"
    presets = [settings(f"--env-id {env_id}").run.preset for env_id in ids]
    assert presets == ["MinAtar/*", "MinAtar/Freeway-*", "MinAtar/Freeway-v1", None]


@pytest.mark.parametrize(("flags", "num_envs"), [("--preset Other", 9), ("--preset none", 1), ("", 2)])
def test_a_named_preset_replaces_the_tuned_one(settings, flags, num_envs):
    assert settings(f"--env-id CartPole-v1 {flags}").values["num_envs"] == num_envs


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("--total-timesteps 1e6", "total_timesteps", 1_000_000),
        ("--total_timesteps=1_000_000", "total_timesteps", 1_000_000),
        ("--total-timesteps 500000.0", "total_timesteps", 500_000),
        ("--rate -1e-3", "rate", -0.001),
        ("--no_double", "double", False),
        ("--loss Huber", "loss", "huber"),
        ("--sizes 64 32", "sizes", (64, 32)),
        ("--sizes [64,32]", "sizes", (64, 32)),
        ("--network none", "network", None),
    ],
)
def test_flags_as_people_type_them(settings, flags, name, value):
    got = settings(f"--env-id CartPole-v1 {flags}").values[name]
    assert (got, type(got)) == (value, type(value))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_config_files_as_editors_save_them(settings, tmp_path, encoding, end):
    (tmp_path / "é.toml").write_bytes(f'env-id = "Doors-v0"{end}total-timesteps = 1e3{end}'.encode(encoding))
    assert settings("--config é.toml").values["total_timesteps"] == 1000


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "cp1252"])
def test_a_config_file_in_another_encoding_is_refused_with_the_remedy(settings, tmp_path, encoding):
    (tmp_path / "c.toml").write_text('env-id = "Doors-v0"  # café', encoding=encoding)
    with pytest.raises(ValueError, match=r"c\.toml is not UTF-8 text\. Save it as UTF-8"):
        settings("--config c.toml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("raet = 1", "c.toml: Unknown option 'raet'. Did you mean 'rate'"),
        ("seed = 1.5", "c.toml: seed must be a whole number"),
        ("seed = true", "c.toml: seed must be a whole number"),
        ("rate = nan", "c.toml: rate must be a number"),
        ("num_envs = 1\nnum-envs = 2", "c.toml: num_envs is given twice"),
        ("seed = ", "c.toml is not valid TOML"),
    ],
)
def test_a_bad_config_file_is_named_with_its_key(settings, tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        settings("--env-id CartPole-v1 --config c.toml")


def test_saved_settings_outlive_changes_to_the_presets(settings, tmp_path):
    original = settings("--env-id CartPole-v1 --network none --env-kwargs doors=[1,2] --run-dir here")
    (tmp_path / "saved.toml").write_text(original.to_toml())
    assert "run_dir" not in tomllib.loads(original.to_toml())
    assert settings("--config saved.toml").record() == original.record()
    (tmp_path / "presets" / "mine.toml").unlink()
    assert settings("--config saved.toml").values == original.values


def test_an_inherited_config_has_its_parents_flags(tmp_path):
    (tmp_path / "parent_agent.py").write_text(AGENT)
    child = "from parent_agent import *\n@dataclass(frozen=True)\nclass Config(Config):\n    extra: int = 2 * 3\n"
    (tmp_path / "child.py").write_text(child)
    options = find_agent(tmp_path / "child.py").options
    assert options.pop("extra").default == 6
    assert options == options_in_source(AGENT.encode())


@pytest.mark.parametrize("name", BUILTIN_AGENTS)
def test_built_in_options_read_from_source_are_the_real_ones_and_presets_fit_them(name):
    agent = find_agent(name)
    assert options_in_source(agent.path.read_bytes()) == options_in_class(agent.module.Config)
    assert ("cleanrl" in agent.presets) == (name not in ("ppo_rnn", "fast_td3"))  # CleanRL's LSTM is for Atari alone.
    for preset in agent.presets:
        for device in ("cpu", "cuda"):
            agent.module.Config(**resolve(agent, {"env_id": "CartPole-v1", "preset": preset, "device": device}).values)


@pytest.mark.parametrize("name", ["ppo", "sac", "fast_td3"])
def test_no_setting_for_a_cpu_gets_into_the_recipe_for_a_gpu(name):
    agent = find_agent(name)
    recipes = [
        resolve(agent, {"env_id": "CartPole-v1", "preset": preset, "device": "cuda"}).values
        for preset in agent.presets
        if preset.startswith("playground:")
    ]
    assert recipes == recipes[:1] * len(recipes) and recipes[0]["total_timesteps"] >= 10_000_000


LAYERED = """
[base]
gamma = 0.5
num_envs = 2
cuda = { num_envs = 20, num_steps = 30 }
[own]
extends = "base"
num_envs = 3
num_steps = 4
cuda = { num_steps = 40 }
[lost]
extends = "bass"
[circle]
extends = "circle"
[flag]
cuda = true
[typo]
cuda = { num_envz = 2 }
"""


def with_presets(folder, **given):
    (folder / "presets").mkdir(exist_ok=True)
    (folder / "presets" / "mine.toml").write_text(LAYERED)
    (folder / "mine.py").write_bytes(find_agent("ppo").source)
    return resolve(find_agent(folder / "mine.py"), {"env_id": "CartPole-v1", **given})


@pytest.mark.parametrize(
    ("given", "has_gpu", "expected"),
    [
        ({}, False, (3, 4)),
        ({}, True, (20, 40)),
        ({"device": "cuda:1"}, False, (20, 40)),
        ({"device": "cpu"}, True, (3, 4)),
        ({"cuda": False}, True, (3, 4)),
        ({"num_envs": 7}, True, (7, 40)),
    ],
)
def test_a_presets_cuda_table_applies_on_a_gpu(given, has_gpu, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("tandemrl.experiments.config.gpus.can_use_one", lambda: has_gpu)
    values = with_presets(tmp_path, preset="own", **given).values
    assert (values["num_envs"], values["num_steps"]) == expected and values["gamma"] == 0.5


@pytest.mark.parametrize(
    ("preset", "message"),
    [("lost", "not 'bass'"), ("circle", "no circle"), ("flag", "a table"), ("typo", "cuda of preset typo.*num_envz")],
)
def test_a_preset_of_the_wrong_form_is_refused(preset, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        with_presets(tmp_path, preset=preset)


def test_an_option_takes_any_sequence_or_mapping():
    plain = {"hidden_sizes": [8, 4], "env_kwargs": {"doors": [0, 4]}, "randomize": {"g": [8.0, 12.0]}}
    others = {
        "hidden_sizes": np.array([8, 4]),
        "env_kwargs": types.MappingProxyType({"doors": range(0, 5, 4)}),
        "randomize": collections.UserDict(g=collections.deque([8.0, 12.0])),
    }
    expected, *found = (
        resolve(find_agent("ppo"), {"env_id": "Doors-v0", **given}).to_toml()
        for given in (plain, others, OmegaConf.create(plain))
    )
    assert found == [expected] * 2
