"""`vmap`, against each member run alone and against values that are known in closed form."""

import io
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from learners import Learner, assert_near
from probes import TWO, Constant, Payer
from scipy import stats
from tensordict import TensorDict
from torch import nn
from traffic import watching, without_audits

import tandemrl
from tandemrl import LoweringError, vmap
from tandemrl.bridge.interop.programs import keeping_programs
from tandemrl.bridge.lowering.running import calls, function


class Fit:
    """Least squares, with no random numbers."""

    def __init__(self, seed, lr=0.1, decay=0.5, device="cpu", width=4):
        torch.manual_seed(seed)
        self.net = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 1)).to(device)
        self.optimizer = torch.optim.Adam(self.net.parameters(), lr)
        self.decay = decay
        self.scale = torch.ones((), device=device)

    def __call__(self, x):
        loss = (self.net(x) - self.decay * self.scale * x.sum(1, keepdim=True)).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss.detach()}

    def state(self):
        return self.net.state_dict(), self.optimizer.state_dict()["state"], [x.grad for x in self.net.parameters()]


def test_members_do_what_they_do_in_plain_torch(device):
    plain, ours = ([Fit(seed, 0.1 / seed, 0.3 * seed, device) for seed in (1, 2, 3)] for _ in range(2))
    batches = torch.randn(4, 3, 5, 3, device=device)
    with vmap(ours) as members:
        for x in batches:
            expected = torch.stack([fit(row)["loss"] for fit, row in zip(plain, x, strict=True)])
            assert_near(members(x)["loss"], expected)
            for fit in (*plain, *ours):
                fit.optimizer.param_groups[0]["lr"] *= 0.5
    assert_near([fit.state() for fit in ours], [fit.state() for fit in plain])


def played(seeds, device, rounds=6, **options):
    learners = [Learner(seed, device=device, gamma=1 - 0.1 * seed, **options) for seed in seeds]
    with vmap([learner.round for learner in learners]) as members:
        for _ in range(rounds):
            members(torch.full((len(seeds),), 0.5))
    return learners


@pytest.mark.slow
def test_a_member_depends_on_neither_the_number_of_members_nor_its_neighbours(device):
    [alone], together = played([2], device), played([1, 3, 2], device)
    assert_near(together[2].state(), alone.state())
    assert len(alone.replay) == 50 and alone.replay.state_dict()["added"] == 72
    assert not torch.equal(together[0].state()["replay"]["transitions"]["action"], alone.replay.sample(50)["action"])


def test_members_with_their_own_gamma_reach_their_own_values(device):
    gammas = [0.0, 0.5, 0.75]
    learners = [Learner(1, Constant(TWO, terminates=False), device, gamma=gamma, lr=0.03) for gamma in gammas]
    rounds = [tandemrl.jit(learner.round).scan for learner in learners]
    with vmap(rounds) as members:
        for _ in range(6):
            members(torch.ones(3, 10))
    for learner, gamma in zip(learners, gammas, strict=True):
        assert learner.q(torch.ones(1, device=device)).tolist() == pytest.approx([1 / (1 - gamma)] * 2, abs=0.02)
        assert learner.replay.state_dict()["added"] == 6 * 10 * 12


def test_members_may_differ_in_their_envs_parameters(device):
    envs = [tandemrl.make_vec(Payer(bonus=bonus), 2, device=device) for bonus in (1.0, 5.0, 1.0)]
    collectors = [tandemrl.Collector(own, lambda obs: obs + 0.5, 2, seed=0) for own in envs]
    with vmap([collector.collect for collector in collectors]) as members:
        rollouts = members()
    assert rollouts.batch_size == (3, 2, 2) and rollouts["reward"].mean((1, 2)).tolist() == [1.5, 5.5, 1.5]


def test_one_members_nan_leaves_the_others_unchanged(device):
    def run(spoiled):
        nets = [nn.Linear(1, 1).requires_grad_(False).to(device) for _ in range(3)]
        for seed, net in enumerate(nets):
            net.weight.zero_()
            net.bias.fill_(math.nan if spoiled and seed == 1 else seed)
        collectors = [
            tandemrl.Collector(
                tandemrl.make_vec(env, 2, device=device),
                lambda obs, net=net: net(obs) + torch.randn_like(obs),
                seed=seed,
            )
            for seed, net in enumerate(nets)
        ]
        with vmap([collector.collect for collector in collectors]) as members:
            return members()["reward"], members.errors

    env = Payer()
    with keeping_programs():
        with pytest.warns(RuntimeWarning, match="Member 1 has failed.*action nan"):
            spoiled, errors = run(True)
        sound, _ = run(False)
    assert list(errors) == [1] and spoiled[1].isnan().all() and torch.equal(spoiled[::2], sound[::2])


def test_a_call_takes_the_same_ops_and_hand_overs_for_4_members_and_64(as_on_a_gpu):
    def cost(size):
        x = torch.randn(size, 5, 3)
        with without_audits(), vmap([Fit(seed) for seed in range(size)]) as members:
            members(x)
            with watching() as traffic:
                members(x)
        return traffic.ops, traffic.counts, len(traffic.programs)

    assert cost(4) == cost(64)


def test_only_members_that_differ_in_a_python_value_are_recorded():
    fits = [Fit(seed, 0.1 / seed, 0.5 if seed < 6 else 0.25) for seed in range(1, 9)]
    with (
        mock.patch.object(calls, "record", wraps=calls.record) as traced,
        mock.patch.object(function, "record_like", wraps=function.record_like) as quick,
        vmap(fits) as members,
    ):
        members(torch.ones(8, 5, 3))
    assert (traced.call_count, quick.call_count) == (1, 1)


def test_members_keep_values_that_no_guard_sees_and_tensors_that_they_alias():
    def reading(table):
        return lambda x: x * float(table[0])

    with vmap([reading(np.full(300_000, value, np.float32)) for value in (1, 2, 3)]) as members:
        assert members(torch.ones(3)).tolist() == [1, 2, 3]

    def adding(first, second):
        return lambda x: first.add_(x) + second

    same = torch.ones(())
    with (
        pytest.raises(LoweringError, match="Member 1"),
        vmap([adding(torch.ones(()), torch.ones(())), adding(same, same)]) as members,
    ):
        members(torch.ones(2))


def test_envs_are_told_apart_by_their_constants_and_by_nothing_else():
    class Table(Payer):
        def __init__(self, pay):
            super().__init__()
            self.pay = jnp.full(512, pay)

        def step(self, key, state, action):
            reward = jax.nn.relu(self.pay[state.astype(int)])
            return tandemrl.Step(state, jnp.zeros(1), reward, False)

    envs = [tandemrl.make_vec(Table(pay), 2, device="cpu") for pay in (1.0, 5.0, 9.0, 5.0)]
    assert envs[1].program == envs[3].program != envs[2].program
    with vmap([tandemrl.Collector(own, lambda obs: obs, 2, seed=0).collect for own in envs]) as members:
        assert members()["reward"].mean((1, 2)).tolist() == [1, 5, 9, 5]


def test_every_reader_sees_present_values_between_calls():
    fits = [Fit(1), Fit(2)]
    view, file = fits[1].net[0].bias.detach().numpy(), io.BytesIO()
    before = view.copy()
    with vmap(fits) as members:
        for _ in range(5):
            members(torch.ones(2, 5, 3))
        torch.save(fits[1].optimizer.state_dict(), file)
        assert view.tolist() == fits[1].net[0].bias.tolist() != before.tolist()
    file.seek(0)
    assert torch.load(file)["state"][0]["step"] == 5


@pytest.mark.parametrize("changes_at", [1, 5])
def test_a_value_that_no_guard_sees_is_found_by_an_audit_or_at_the_end(changes_at, monkeypatch):
    monkeypatch.setattr("tandemrl.bridge.lowering.checking.audit._SHARE_OF_TIME", 0)
    table, call = np.zeros(300_000, np.float32), 0
    with pytest.raises(LoweringError, match="no longer does"), vmap([lambda x: x * float(table[0])] * 3) as members:
        for call in range(8):
            table[0] = call >= changes_at
            members(torch.ones(3))
    assert call == (1 if changes_at == 1 else 7)


def test_a_state_dict_continues_the_random_numbers():
    functions = [lambda: torch.rand(3)] * 2
    with vmap(functions) as members:
        members()
        saved, expected = members.state_dict(), members()
    with vmap(functions) as members:
        members.load_state_dict(saved)
        assert torch.equal(members(), expected) and not torch.equal(*expected)
    with pytest.raises(ValueError, match="population of 2, not 1"):
        vmap(functions[:1]).load_state_dict(saved)


def test_random_numbers_have_torchs_distributions_and_follow_the_seeds():
    def draws(scale):
        size = (4000,)
        return lambda: {
            "uniform": torch.empty(size).uniform_(-scale, scale),
            "norm": torch.normal(0.0, scale, size),
            "expon": torch.empty(size).exponential_(1 / scale),
            "cauchy": torch.empty(size).cauchy_(0, scale),
            "lognorm": torch.empty(size).log_normal_(0, scale),
            "geometric": torch.empty(size).geometric_(1 / (1 + scale)),
            "bernoulli": torch.empty(size).bernoulli_(scale / 4),
            "integers": torch.randint(-2, 3, size),
            "order": torch.randperm(50),
        }

    with vmap([draws(1.0), draws(2.0)], seeds=[7, 8]) as members:
        first, second = members(), members()
    with vmap([draws(2.0)], seeds=[8]) as alone:
        assert_near({name: values[0] for name, values in alone().items()}, {k: v[1] for k, v in first.items()})
    assert not torch.equal(first["norm"], second["norm"])
    for member, scale in enumerate((1.0, 2.0)):
        own = {name: values[member] for name, values in first.items()}
        laws = {"uniform": (-scale, 2 * scale), "norm": (0, scale), "expon": (0, scale), "cauchy": (0, scale)}
        for name, parameters in (laws | {"lognorm": (scale,)}).items():
            assert stats.kstest(own[name], getattr(stats, name)(*parameters).cdf).pvalue > 1e-3, name
        assert own["geometric"].mean() == pytest.approx(1 + scale, rel=0.06)
        assert own["bernoulli"].mean() == pytest.approx(scale / 4, abs=0.03)
        assert set(own["integers"].tolist()) == {-2, -1, 0, 1, 2}
        assert sorted(own["order"].tolist()) == list(range(50)) != own["order"].tolist()


def test_every_order_is_as_likely_and_equal_draws_are_independent():
    with vmap([lambda: torch.stack([torch.randperm(3), torch.randperm(3)])] * 2000, seeds=range(2000)) as members:
        _, counts = members().unique(dim=0, return_counts=True)
    assert len(counts) == 36 and stats.chisquare(counts).pvalue > 1e-3


def test_other_work_is_refused_with_its_line():
    def member(squared):
        def function(x):
            x = x + 1
            if squared:
                x = x.square()
            return x.sum()

        return function

    refused = pytest.raises(LoweringError, match=r"Member 2 does other work .*`x = x.square\(\)`")
    with refused, vmap(map(member, (False, False, True))) as members:
        members(torch.ones(3, 2))
    with pytest.raises(LoweringError, match=r"Member 1 .*self\.net\(x\)"), vmap([Fit(1), Fit(1, width=5)]) as members:
        members(torch.ones(2, 5, 3))


def test_members_may_share_what_they_only_read():
    table, total = torch.arange(3.0), torch.zeros(())
    with vmap([lambda x: table @ x] * 2) as members:
        assert members(torch.eye(3)[1:]).tolist() == [1, 2]
    with pytest.raises(ValueError, match="that member 1 writes to"), vmap([total.add_] * 2) as members:
        members(torch.ones(2))


def halve_by_data(fit):
    for weight in fit.net.parameters():
        weight.data.mul_(0.5)


EDITS = {
    "a number": lambda fit: setattr(fit, "decay", 2 * fit.decay),
    "a tensor that is only read": lambda fit: fit.scale.data.copy_(fit.net[0].bias[0].detach()),
    "weights": halve_by_data,
    "weights, from a list": lambda fit: nn.init.constant_(fit.net[0].bias, fit.net[2].bias.tolist()[0]),
    "the optimizer's state": lambda fit: fit.optimizer.state.clear(),
    "one learning rate": lambda fit: fit.decay > 0.5 and fit.optimizer.param_groups[0].update(lr=0.3),
}


def test_changes_between_calls_have_the_effect_that_they_have_in_plain_torch():
    plain, ours = ([Fit(seed, 0.05, 0.3 * seed) for seed in (1, 2)] for _ in range(2))
    with keeping_programs(), vmap(ours) as members:
        for name, edit in [*EDITS.items(), ("nothing", id)]:
            for x in torch.randn(2, 2, 5, 3):
                expected = [fit(row)["loss"].item() for fit, row in zip(plain, x, strict=True)]
                assert members(x)["loss"].tolist() == pytest.approx(expected, rel=1e-3), f"before {name}"
            for fit in (*plain, *ours):
                edit(fit)
    assert_near([fit.state() for fit in ours], [fit.state() for fit in plain])


def test_a_change_in_a_later_member_alone_is_followed_even_to_other_ops():
    class Switching(Fit):
        clips = False

        def __call__(self, x):
            return super().__call__(x.clamp(-0.5, 0.5) if self.clips else x)

    plain, ours = ([Switching(seed, 0.05) for seed in (1, 2, 3)] for _ in range(2))
    changes = {1: (2, "decay", 3.0), 2: (1, "decay", 3.0), 3: (1, "clips", True)}
    with vmap(ours) as members:
        for call, x in enumerate(torch.randn(5, 3, 5, 3)):
            for fits in (plain, ours) if call in changes else ():
                setattr(fits[changes[call][0]], *changes[call][1:])
            expected = torch.stack([fit(row)["loss"] for fit, row in zip(plain, x, strict=True)])
            assert_near(members(x)["loss"], expected)
    assert_near([fit.state() for fit in ours], [fit.state() for fit in plain])


def test_a_replay_memory_can_be_used_between_calls():
    memories = [tandemrl.ReplayBuffer(10) for _ in range(2)]
    with vmap([lambda x, own=own: own.add(TensorDict({"x": x}, 2)) for own in memories]) as members:
        members(torch.tensor([[0.0, 1], [2, 3]]))
        members(torch.tensor([[4.0, 5], [6, 7]]))
        assert len(memories[0]) == 4
        memories[1].add(TensorDict({"x": torch.tensor([-1.0])}, 1))
        members(torch.tensor([[8.0, 9], [10, 11]]))
        assert list(map(len, memories)) == [6, 7]
    held = [own.state_dict()["transitions"]["x"].tolist() for own in memories]
    assert held == [[0, 1, 4, 5, 8, 9], [2, 3, 6, 7, -1, 10, 11]]


def test_mistakes_in_the_call_are_named(monkeypatch):
    with pytest.raises(ValueError, match="list of functions"):
        vmap(torch.sin)
    with pytest.raises(ValueError, match="1 seeds for 2"):
        vmap([torch.sin] * 2, seeds=[1])
    members = vmap([torch.sin, torch.cos])
    with pytest.raises(ValueError, match="only while it is open"):
        members(torch.zeros(2))
    monkeypatch.setenv("TANDEMRL_JIT", "0")
    with members:
        assert members(torch.zeros(2)).tolist() == [0, 1]
        with pytest.raises(ValueError, match="a row for each of the 2"):
            members(torch.zeros(3))


@pytest.mark.slow
def test_replay_memories_stay_where_they_are(device):
    learners = [Learner(seed, device=device, capacity=100_000) for seed in (1, 2, 3)]
    with vmap([learner.round for learner in learners]) as members:
        members(torch.ones(3))
        with without_audits(), watching() as traffic, torch.profiler.profile(record_shapes=True) as profile:
            members(torch.ones(3))
    copies = [event for event in profile.events() if event.name in ("aten::copy_", "aten::cat")]
    assert copies and all(100_000 not in shape for event in copies for shape in event.input_shapes) and traffic.programs
    for memory in (program.memory_analysis() for program in traffic.programs):
        assert memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes < 100_000
