"""`init_from`."""

import tomllib
from pathlib import Path
from statistics import fmean

import pytest
import torch
from gymnasium import spaces
from short_runs import lines, same_weights, short, state, stored

import tandemrl
from tandemrl._errors import InputError
from tandemrl.agents import ddpg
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
@pytest.mark.long_for("td3", "ddpg", "ppo_rnn")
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


class Bounded(Pendulum):
    def __init__(self, low, high):
        super().__init__()
        self.action_space = spaces.Box(low, high, (1,))


def on_bounds(agent, low, high, train=at_the_start, **options):
    return train(agent, f"{__name__}:Bounded", env_kwargs={"low": low, "high": high}, **options)


@pytest.mark.parametrize("agent", ["ppo", "ddpg"])
@pytest.mark.parametrize("first", [(-2.0, 2.0), (10.0, 30.0)])
def test_an_action_keeps_its_share_of_a_changed_range(agent, first):
    source = on_bounds(agent, *first, train=short)
    obs = torch.randn(5, 3)
    share = (source.policy(obs) - first[0]) / (first[1] - first[0])
    for low, high in [(-1.0, 1.0), (-6.0, 6.0), (0.0, 1.0)]:
        warm = on_bounds(agent, low, high, init_from=source.run_dir)
        for policy in (warm.policy, tandemrl.load(warm.run_dir, trust_code=True)):
            torch.testing.assert_close(policy(obs), low + share * (high - low))


def test_a_critic_values_the_same_share_alike():
    source = on_bounds("ddpg", -2.0, 2.0, train=short).run_dir
    warm = on_bounds("ddpg", 0.0, 1.0, init_from=source).run_dir
    obs, share = torch.randn(5, 3), torch.rand(5, 1)
    values = []
    for folder, low, high in [(source, -2.0, 2.0), (warm, 0.0, 1.0)]:
        envs = tandemrl.make_vec(Bounded(low, high), 1, device="cpu")
        critic = ddpg.build(ddpg.Config(hidden_sizes=(8,)), envs).parts["critic"]
        critic.load_state_dict(state(folder)["critic"])
        values.append(critic(obs, low + share * (high - low)))
    torch.testing.assert_close(*values)


@pytest.mark.parametrize("agent", ["td3", *(pytest.param(name, marks=pytest.mark.slow) for name in ("ddpg", "sac"))])
@pytest.mark.long_for("ddpg")
def test_the_loaded_policy_fills_the_replay_memory(agent):
    """On this env the reward is the action, so an episode earns up to 200."""
    rates = {"policy_lr": 0.05, "q_lr": 0.05, "autotune": False, "alpha": 0.01} if agent == "sac" else {}
    options = {"train_frequency": 1, "gamma": 0.0} | (rates or {"learning_rate": 0.02})
    source = short(agent, "probes:Payer", **options).run_dir

    def early_return(**more):
        folder = short(agent, "probes:Payer", init_from=source, learning_starts=128, **more).run_dir
        return fmean(line["charts/episodic_return"] for line in lines(folder, "charts/episodes") if line["step"] <= 128)

    assert early_return() > 150 and abs(early_return(random_warmup=True)) < 50


def test_dqn_explores_as_at_the_end_unless_it_is_told_otherwise():
    source = short().run_dir
    for options, epsilon in [({}, 0.05), ({"start_e": 0.5}, 0.5), ({"config": source}, 0.05)]:
        folder = at_the_start(init_from=source, **options).run_dir
        assert tomllib.loads((folder / "config.toml").read_text())["start_e"] == epsilon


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
