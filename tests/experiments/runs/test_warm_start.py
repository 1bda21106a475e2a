"""`init_from`."""

from pathlib import Path

import pytest
import torch
from gymnasium import spaces
from short_runs import same_weights, short, state, stored

import tandemrl
from tandemrl._errors import InputError
from tandemrl.jaxenvs.classic.pendulum import Pendulum

pytestmark = pytest.mark.usefixtures("inline_workers", "no_pictures")

FIXTURES = Path(__file__).parents[2] / "fixtures"


def at_the_start(*args, **options):
    """A run that stops before its first rollout."""
    return short(*args, seed=9, callback=lambda progress: True, **options)


def networks(folder):
    parts = {name: part for name, part in state(folder).items() if hasattr(part, "_metadata")}
    return {f"{name}.{key}": x for name, part in parts.items() for key, x in part.items() if key != "discounted"}


@pytest.mark.parametrize(
    ("agent", "env_id"),
    [
        ("dqn", "CartPole-v1"),
        ("ppo", "Pendulum-v1"),
        *(pytest.param(agent, "Pendulum-v1", marks=pytest.mark.slow) for agent in ("sac", "td3", "ddpg", "ppo_rnn")),
        pytest.param("pqn", "gymnasium:CartPole-v1", marks=pytest.mark.slow),
    ],
)
def test_every_network_and_normaliser_is_taken_and_nothing_else(agent, env_id):
    source = short(agent, env_id, normalize_obs=True).run_dir
    cold, warm = (at_the_start(agent, env_id, normalize_obs=True, num_envs=4, init_from=x) for x in (None, source))
    torch.testing.assert_close(networks(warm.run_dir), networks(source), rtol=0, atol=0)
    assert any(name.endswith("moments.count") and count > 0 for name, count in networks(warm.run_dir).items())
    for name, part in state(warm.run_dir).items():
        if "optimizer" in name:
            assert not part["state"]
    torch.testing.assert_close(state(warm.run_dir)["collector"], state(cold.run_dir)["collector"], rtol=0, atol=0)
    assert stored(warm.run_dir)["steps"] == 0

    same_weights(tandemrl.resume(warm.run_dir).policy, short(agent, env_id, **options_of(source)).policy)


def options_of(source):
    return {"seed": 9, "normalize_obs": True, "num_envs": 4, "init_from": source}


def test_a_policy_alone_fills_its_target_network_too():
    source = short(eval_every=80).run_dir
    warm = at_the_start(init_from=source / "best.pt")
    best = tandemrl.load(source, best=True)
    same_weights(warm.policy, best)
    assert all(map(torch.equal, state(warm.run_dir)["target"].values(), best.state_dict().values()))


class Stronger(Pendulum):
    def __init__(self):
        super().__init__()
        self.action_space = spaces.Box(-6.0, 6.0, (1,))


def test_a_changed_env_keeps_its_own_action_range():
    source = short("ddpg", "Pendulum-v1")
    warm = at_the_start("ddpg", f"{__name__}:Stronger", init_from=source.run_dir)
    obs = torch.randn(5, 3)
    torch.testing.assert_close(warm.policy(obs), 3 * source.policy(obs))


def test_a_mismatch_is_named_before_anything_is_written(tmp_path):
    source = short(run_dir="source").run_dir
    for options, message in [
        ({"hidden_sizes": (16,)}, r"policy\.q\.head\.0\.weight has shape \[8, 4\] there, and has shape \[16, 4\] here"),
        ({"env_id": "Acrobot-v1"}, r"head\.0\.weight has shape \[8, 4\] there, and has shape \[8, 6\] here"),
        ({"normalize_obs": True}, "is absent there"),
        ({"activation": "tanh"}, "--activation relu, not tanh"),
        ({"init_from": "nowhere"}, "nowhere, which does not exist"),
        ({"init_from": source / "config.toml"}, "takes a run's folder"),
    ]:
        with pytest.raises(InputError, match=message):
            short(**{"init_from": source} | options)
    assert not (tmp_path / "runs").exists()


def test_a_resumed_run_no_longer_needs_its_source():
    source = short(run_dir="source").run_dir
    folder = short(init_from="source", callback=lambda progress: progress.step > 0).run_dir
    source.rename("elsewhere")
    assert stored(tandemrl.resume(folder).run_dir)["steps"] == 160
