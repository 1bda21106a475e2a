import copy
import warnings

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from probes import Counter, Sampled
from torch import nn
from torch.distributions import Categorical, Normal

import tandemrl
from tandemrl import Collector, LoweringError, make_vec
from tandemrl.bridge.lowering.running import runner

CONTRACT = {"obs", "action", "reward", "next_obs", "terminated", "truncated", "episode_return", "episode_length"}
ANY_REAL = spaces.Box(-np.inf, np.inf, (1,), np.float32)


@pytest.fixture(params=["fused", "stepwise"])
def mode(request):
    return request.param


@pytest.fixture
def compilations(monkeypatch):
    calls, real = [], runner.compile_for
    monkeypatch.setattr(runner, "compile_for", lambda *args, **kwargs: calls.append(1) or real(*args, **kwargs))
    return calls


def zeros(obs):
    return torch.zeros(len(obs), dtype=torch.int64, device=obs.device)


def assert_modes_agree(env, policy, device, steps=12, **options):
    """Two collections in each mode, each mode on its own copy of the policy."""
    results = []
    for mode in ("fused", "stepwise"):
        own = copy.deepcopy(policy).to(device)
        collector = Collector(make_vec(env, 5, device=device), own, steps, seed=3, mode=mode, **options)
        batch = torch.cat([collector.collect(), collector.collect()])
        results.append({"batch": batch.to_dict(), "state": own.state_dict()})
        assert collector.mode == mode
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    return results[0]["batch"]


class Head(nn.Module):
    def __init__(self, inputs, outputs, discrete):
        super().__init__()
        self.discrete = discrete
        self.layers = nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Linear(16, outputs))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, obs):
        self.seen += len(obs)
        scores = self.layers(obs.float())
        return {"action": scores.argmax(-1) if self.discrete else scores, "scores": scores + self.seen}


@pytest.mark.parametrize(
    ("env_id", "sizes"), [("CartPole-v1", (4, 2, True)), ("Pendulum-v1", (3, 1, False)), ("Doors-v0", (225, 5, True))]
)
def test_fused_and_stepwise_give_the_same_trajectory(device, env_id, sizes):
    torch.manual_seed(0)
    env = tandemrl.make(env_id)
    env.max_episode_steps = 10
    batch = assert_modes_agree(env, Head(*sizes), device)
    assert batch.keys() == CONTRACT | {"scores"}
    assert batch["action"].dtype == (torch.int64 if sizes[2] else torch.float32)
    assert batch["obs"].dtype == (torch.uint8 if env_id == "Doors-v0" else torch.float32)
    assert (batch["terminated"] | batch["truncated"]).any()


def test_a_recurrent_policy_on_dict_observations(device):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.embed, self.cell = nn.Conv2d(2, 3, 3), nn.Embedding(4, 2), nn.LSTMCell(14, 6)

        def forward(self, obs, carry):
            features = torch.cat([self.conv(obs["image"].float()).flatten(1), self.embed(obs["token"])], 1)
            hidden, cell = self.cell(features, carry)
            return {"action": hidden.argmax(-1), "carry": (hidden, cell)}

    torch.manual_seed(0)
    space = spaces.Dict(image=spaces.Box(0, 1, (2, 4, 4), bool), token=spaces.Discrete(4))
    start = torch.randn(5, 6, device=device), torch.zeros(5, 6, device=device)
    batch = assert_modes_agree(Sampled(space, spaces.Discrete(6)), Recurrent(), device, steps=6, carry=start)
    assert batch["obs"]["image"].dtype == torch.bool
    fresh = (batch["carry"]["0"] == start[0]).all(-1).all(-1)
    assert fresh.tolist() == [True, False, False, False] * 3


def test_every_cartpole_row_is_a_real_transition(device, mode):
    envs = make_vec("CartPole-v1", 4, device=device)
    batch = Collector(envs, lambda obs: torch.randint(2, (4,), device=device), 400, seed=0, mode=mode).collect().cpu()
    ended = batch["terminated"] | batch["truncated"]
    assert batch.batch_size == (400, 4)
    assert (batch["reward"] == 1).all()
    assert torch.equal((batch["obs"][1:] == batch["next_obs"][:-1]).all(-1), ~ended[:-1])
    starts = batch["obs"][1:, 0][ended[:-1, 0]]
    assert len(starts.unique(dim=0)) == len(starts) >= 10
    original = gymnasium.make("CartPole-v1").unwrapped
    for row in batch[:100].flatten().unbind(0):
        original.state, original.steps_beyond_terminated = row["obs"].numpy(), None
        next_obs, _, terminated, _, _ = original.step(int(row["action"]))
        np.testing.assert_allclose(row["next_obs"], next_obs, atol=1e-5)
        assert row["terminated"] == terminated


def test_a_time_limit_keeps_the_final_observation(mode):
    batch = Collector(make_vec(Counter(3), 1), lambda obs: zeros(obs) + 2, 7, mode=mode).collect().squeeze(1)
    assert batch["obs"].flatten().tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert batch["next_obs"].flatten().tolist() == [1, 2, 3, 1, 2, 3, 1]
    assert batch["info", "double"].tolist() == [2, 4, 6, 2, 4, 6, 2]
    assert batch["truncated"].nonzero().flatten().tolist() == [2, 5]
    assert not batch["terminated"].any()
    assert batch["episode_length"][batch["truncated"]].tolist() == [3, 3]
    assert batch["episode_return"][batch["truncated"]].tolist() == [6, 6]


def test_random_numbers_have_their_distribution_and_are_independent(device, mode):
    weights = torch.tensor([0.1, 0.2, 0.7], device=device)

    def policy(obs):
        return {
            "action": Categorical(weights.expand(len(obs), 3)).sample(),
            "normal": Normal(obs[:, 0] * 0 + 2, 3.0).sample(),
            "rand": torch.rand(len(obs), device=device),
            "randn": torch.randn_like(obs[:, 0]),
            "randint": torch.randint(2, 7, (len(obs),), device=device),
        }

    collector = Collector(make_vec(Counter(), 200, device=device), policy, 50, seed=0, mode=mode)
    batch = torch.cat([collector.collect(), collector.collect()])
    torch.testing.assert_close(batch["action"].flatten().bincount() / 20_000, weights, atol=0.015, rtol=0)
    moments = {"normal": (2, 3), "rand": (0.5, 12**-0.5), "randn": (0, 1), "randint": (4, 2**0.5)}
    for name, (mean, std) in moments.items():
        z = (batch[name] - mean) / std
        assert abs(z.mean()) < 0.03 and abs(z.std() - 1) < 0.03
        neighbours = (z[1:] * z[:-1], z[:, 1:] * z[:, :-1], z[:50] * z[50:])  # steps, envs and collections
        assert all(abs(products.mean()) < 0.04 for products in neighbours)


def test_keywords_and_new_weights_are_followed_without_compiling(device, compilations):
    layer = nn.Linear(1, 1, device=device)
    envs = make_vec(Counter(1, action_space=ANY_REAL), 2, device=device)
    collector = Collector(envs, lambda obs, shift: layer(obs) + shift, 2, mode="fused")
    for bias, shift in [(1.0, 0.5), (2.0, 0.25), (3.0, 0)]:
        layer.bias.data.copy_(bias)
        assert (collector.collect(shift=shift)["action"] == bias + shift).all()
    assert len(compilations) == 2  # the rollout and its check


def test_a_changed_attribute_is_followed():
    class Shifted(nn.Module):
        shift = 1.0

        def forward(self, obs):
            return obs + self.shift

    policy = Shifted()
    collector = Collector(make_vec(Counter(1, action_space=ANY_REAL), 1), policy, 1, mode="fused")
    assert collector.collect()["action"].item() == 1
    policy.shift = 2.0
    assert collector.collect()["action"].item() == 2


def test_steps_may_come_between_collections_and_restart_the_carry(mode):
    def policy(obs, carry):
        return {"action": zeros(obs), "carry": carry + 1}

    envs = make_vec(Counter(5), 1)
    collector = Collector(envs, policy, 2, mode=mode, carry=torch.zeros(1))
    seen = []
    for between in (1, 1, 0):
        batch = collector.collect()
        seen.append((batch["obs"].flatten().tolist(), batch["carry"].flatten().tolist()))
        for _ in range(between):
            envs.step([0])
    assert seen == [([0, 1], [0, 1]), ([3, 4], [2, 3]), ([1, 2], [0, 1])]


def test_a_batch_and_the_envs_cannot_change_each_other(device, mode):
    collector = Collector(make_vec(Counter(100), 3, device=device), lambda obs: zeros(obs.add_(7)), 2, mode=mode)
    kept = collector.collect()
    collector.collect().zero_()
    assert collector.collect()["obs"][:, 0, 0].tolist() == [4, 5]
    assert kept["obs"][:, 0, 0].tolist() == [0, 1]


def test_a_seed_and_a_saved_state_each_repeat_the_batches(device, mode):
    def policy(obs, carry):
        carry = carry + torch.randn_like(carry)
        return {"action": carry, "carry": carry}

    def build(seed):
        envs = make_vec("Pendulum-v1", 3, device=device, max_episode_steps=6)
        return Collector(envs, policy, 4, seed=seed, mode=mode, carry=torch.zeros(3, 1))

    one, same, other = build(1), build(1), build(2)
    first = one.collect()
    assert (first == same.collect()).all()
    assert (first["action"] != other.collect()["action"]).all()
    other.load_state_dict(one.state_dict())
    assert (one.collect() == other.collect()).all()


def test_auto_falls_back_with_one_warning_and_fused_refuses():
    def policy(obs):
        return zeros(obs) + int(obs.max().item())

    with pytest.raises(LoweringError, match=r"test_collector.py:\d+ \(`return zeros\(obs\) \+ int"):
        Collector(make_vec(Counter(), 1), policy, 3, mode="fused").collect()
    collector = Collector(make_vec(Counter(), 1), policy, 3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches = [collector.collect(), collector.collect()]
    assert len(caught) == 1 and ".item()" in str(caught[0].message)
    assert collector.mode == "stepwise"
    assert [batch["action"].flatten().tolist() for batch in batches] == [[0, 1, 2]] * 2


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda obs: zeros(obs) + 8, r"action 8 .*Discrete\(8\)"),
        (lambda obs: obs, r"shape \(2, 1\)"),
        (lambda obs: {"act": zeros(obs)}, 'without "action"'),
        (lambda obs: {"action": zeros(obs), "reward": obs}, "'reward'.*another name"),
        (lambda obs: {"action": zeros(obs), "mean": obs.mean()}, "'mean' must be a tensor with 2 rows"),
        (lambda obs: {"action": zeros(obs), "carry": obs}, "no carry="),
    ],
)
def test_a_faulty_policy_is_told_what_is_wrong(mode, policy, message):
    with pytest.raises(ValueError, match=message):
        Collector(make_vec(Counter(), 2), policy, 2, mode=mode).collect()


def test_boolean_actions_count_as_0_and_1(mode):
    batch = Collector(make_vec(Counter(), 1), lambda obs: obs[:, 0] > 0, 3, mode=mode).collect()
    assert batch["action"].flatten().tolist() == batch["reward"].flatten().tolist() == [0, 1, 1]


@pytest.mark.parametrize("seed", range(4))
def test_sampling_the_action_space_is_never_frozen(seed):
    envs = make_vec("CartPole-v1", 1)
    collector = Collector(envs, lambda obs: torch.as_tensor(envs.action_space.sample()), 32, seed=seed)
    with pytest.warns(RuntimeWarning, match="envs.action_space"):
        assert collector.collect()["action"].unique().tolist() == [0, 1]
