import subprocess
import sys

import pytest

from tandemrl import Env, make, register
from tandemrl._errors import InputError
from tandemrl.jaxenvs import registry


class Mine(Env):
    def __init__(self, width=3):
        self.width = width


@pytest.fixture(autouse=True)
def fresh_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


def test_ids_match_in_any_case_and_a_registration_replaces_the_last():
    assert registry.canonical_id("cartpole-V1") == "CartPole-v1"
    register("mine-v0", lambda: Mine(1))
    register("Mine-v0", Mine)
    assert make("MINE-v0", width=5).width == 5
    assert [env_id for env_id in registry.env_ids() if not registry.is_builtin(env_id)] == ["Mine-v0"]
    assert registry.is_builtin("doors-v0") and not registry.is_builtin("Mine-v0")


@pytest.mark.parametrize(
    ("env_id", "kwargs", "message"),
    [
        ("CartPole-v2", {}, "Did you mean 'CartPole-v1'"),
        ("Doors-v0", {"sise": 9}, "Unknown Doors-v0 parameter 'sise'. Did you mean 'size'"),
        ("Doors-v0", {"size": 2}, "size must be an integer of at least 3, not 2"),
        ("Doors-v0", {"size": 9.5}, "size must be an integer"),
        ("Doors-v0", {"doors": 16}, "from 1 to 15, not 16"),
        ("Doors-v0", {"doors": "0,5"}, "list of columns"),
        ("Doors-v0", {"doors": []}, "at least one column"),
        ("Doors-v0", {"doors": [15]}, "from 0 to 14, not 15"),
        ("Pendulum-v1", {"g": float("nan")}, "g must be a finite number"),
        ("MountainCar-v0", {"goal_velocity": "fast"}, "goal_velocity must be a finite number"),
        ("CartPole-v1", {"sutton_barto_reward": "no"}, "must be true or false"),
        ("Acrobot-v1", {"max_episode_steps": 0}, "max_episode_steps must be an integer"),
    ],
)
def test_bad_ids_and_parameters(env_id, kwargs, message):
    with pytest.raises(InputError, match=message):
        make(env_id, **kwargs)


def test_bad_registrations():
    with pytest.raises(InputError, match="is built in"):
        register("cartpole-v1", Mine)
    with pytest.raises(InputError, match="not an instance of Mine"):
        register("Mine-v0", Mine())
    register("Odd-v0", lambda size: size)
    with pytest.raises(InputError, match="missing a required argument: 'size'"):
        make("Odd-v0")
    with pytest.raises(InputError, match="returned int"):
        make("Odd-v0", size=1)


def test_the_registry_needs_no_jax_and_the_envs_start_no_backend():
    script = """
import sys
from tandemrl.jaxenvs import registry
registry.canonical_id("doors-v0")
assert "jax" not in sys.modules

import tandemrl.jaxenvs.checker
from jax._src import xla_bridge
for env_id in registry.env_ids():
    registry.make(env_id)
assert not xla_bridge.backends_are_initialized() and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("typed", "meant"), [("pgz:2048", "pgx:2048"), (f"{__name__}:Minee", f"{__name__}:Mine")])
def test_a_mistyped_prefix_or_class_is_suggested(typed, meant):
    with pytest.raises(InputError, match=f"Did you mean {meant}"):
        make(typed)
