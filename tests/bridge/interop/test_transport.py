"""What a call hands over, counted on a CPU that takes the GPU's path."""

import copy
import importlib

import pytest
import torch
from probes import Counter
from torch import nn
from traffic import watching, without_audits

from tandemrl import Collector, jit, make_vec
from tandemrl.bridge.envs.base import Hooks
from tandemrl.bridge.interop import reads
from tandemrl.bridge.vector import vectorize
from tandemrl.experiments.runs.divergence import RolloutCheck
from tandemrl.jaxenvs.registry import make

pytestmark = pytest.mark.usefixtures("as_on_a_gpu")


@pytest.fixture(autouse=True)
def _no_audits():
    with without_audits():
        yield


def layers(count):
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)))


def steady(call):
    """The traffic of a third call: the first compiles, and the second gives a recurring count its own program."""
    call(), call()
    with watching() as traffic:
        call()
    return traffic


def update_traffic(depth, counts):
    network = layers(depth)
    optimizer = torch.optim.Adam(network.parameters())

    @jit
    def update(obs, action):
        loss = (network(obs + torch.randn_like(obs)).gather(1, action) * torch.rand(())).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def call(rows):
        optimizer.param_groups[0]["lr"] *= 0.9
        with reads.one_round():
            update.scan(torch.ones(rows, 3, 4), torch.zeros(rows, 3, 1, dtype=torch.int64))

    return [steady(lambda: call(rows)) for rows in counts]  # noqa: B023


@pytest.mark.parametrize("depth", [4, pytest.param(40, marks=pytest.mark.slow)])
def test_a_scan_costs_the_host_the_same_for_any_number_of_layers_and_rows(depth):
    one_row, many_rows = update_traffic(2, [1, 256])
    [deep] = update_traffic(depth, [256])
    assert one_row.counts == many_rows.counts == deep.counts == {"imports": 1, "exports": 2, "reads": 1}
    assert one_row.ops == many_rows.ops == deep.ops
    assert deep.ops["normal_"] == deep.ops["uniform_"] == 1
    assert (one_row.loops(), many_rows.loops(), deep.loops()) == ([], [256], [256])


def test_a_rollout_costs_the_host_the_same_for_any_number_of_layers_and_steps():
    def traffic(depth, steps):
        network = layers(depth)

        def policy(obs, epsilon, greedy):
            return ((network(obs)[:, 0] > 0) & ((torch.rand(len(obs)) > epsilon) | greedy)).long()

        collector = Collector(make_vec("CartPole-v1", 8, device="cpu"), policy, steps, mode="fused")
        return steady(lambda: collector.collect(epsilon=0.5, greedy=False))

    short, deep = traffic(2, 2), traffic(40, 128)
    assert short.counts == deep.counts and short.ops == deep.ops
    assert (deep.counts["imports"], deep.counts["reads"]) == (2, 1)  # one flat array of 32 bits, and one of bools
    assert 128 in deep.loops() and None not in deep.loops()


def test_a_step_and_a_reset_each_wait_for_torch_and_a_step_reads_nothing():
    envs = make_vec(Counter(), 4, device="cpu")
    assert steady(lambda: envs.reset(seed=1)).counts["imports"] == 1
    stepping = steady(lambda: envs.step(torch.ones(4, dtype=torch.int64)))
    assert stepping.counts == {"imports": 1, "exports": 2, "reads": 0}


def test_a_program_that_needs_nothing_from_torch_still_waits_for_it():
    collector = Collector(make_vec(Counter(), 4, device="cpu"), lambda obs: obs[:, 0].long(), 2, mode="fused")
    traffic = steady(collector.collect)
    assert traffic.counts["imports"] == 1
    assert "parameter(0)" in traffic.programs[0].as_text().split("ENTRY")[1]


SHORT = {"learning_starts": 64, "num_envs": 8, "num_steps": 8, "hidden_sizes": (8,), "batch_size": 8}


@pytest.mark.parametrize(
    ("name", "env_id", "options"),
    [
        ("dqn", "CartPole-v1", {**SHORT, "train_frequency": 4, "anneal_lr": True, "optimizer": "rmsprop", "n_step": 3}),
        pytest.param("sac", "Pendulum-v1", SHORT, marks=pytest.mark.slow),
        pytest.param("td3", "Pendulum-v1", SHORT, marks=pytest.mark.slow),
        pytest.param("ddpg", "Pendulum-v1", SHORT, marks=pytest.mark.slow),
        pytest.param("pqn", "CartPole-v1", {}, marks=pytest.mark.slow),
        pytest.param("ppo", "Pendulum-v1", {"normalize_obs": True, "normalize_reward": True}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.long_for("td3", "ddpg", "pqn", "sac")
def test_a_steady_round_is_one_program_whose_inner_loops_have_a_known_trip_count(name, env_id, options):
    agent = importlib.import_module(f"tandemrl.agents.{name}")
    config = agent.Config(jit=True, **options)
    envs = vectorize(make(env_id), config.num_envs, torch.device("cpu"), Hooks(check_rollout=RolloutCheck(0)))
    reports = agent.train(config, envs)
    for _ in range(4):
        next(reports)
    with watching() as traffic, reads.one_round():
        report = next(reports)
    assert any("loss" in name for name in report.metrics)
    # A replay memory adds imports of its columns and a flat array of bools, and a read of its new length.
    columns = len(report.state_dict().get("replay", {}).get("transitions", ()))
    columns += "n_step" in options  # Such returns read its tags too.
    assert (traffic.counts["imports"], traffic.counts["reads"]) == ((2 + columns, 2) if columns else (1, 1))
    assert len(traffic.programs) == 1 and len(traffic.loops()) >= 3 and traffic.loops().count(None) == 1


def test_step_counts_advance_on_the_host_and_the_weights_follow_eager_torch():
    ours = layers(2)
    theirs = copy.deepcopy(ours)

    def updater(network):
        optimizer = torch.optim.Adam(network.parameters(), 0.01)

        def update(x):
            for _ in range(2):
                optimizer.zero_grad()
                network(x).square().mean().backward()
                optimizer.step()

        return optimizer, update

    (optimizer, update), (_, eager) = updater(ours), updater(theirs)
    fast = jit(update)
    for rows in (3, 5, 3, 3):
        batches = torch.randn(rows, 6, 4)
        fast.scan(batches)
        for batch in batches:
            eager(batch)
    assert [state["step"].item() for state in optimizer.state.values()] == [28] * 4
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-5, rtol=1e-4)
    with watching() as traffic:
        fast.scan(batches)
    assert traffic.ops["_foreach_add_"] == 1 and traffic.counts["reads"] == 0


def test_a_number_that_is_not_only_counted_up_comes_back_from_the_program():
    counted, doubled, added = torch.zeros((), dtype=torch.int64), torch.ones(()), torch.zeros(())
    fast = jit(lambda x: (counted.add_(2), doubled.add_(1).mul_(2), added.add_(x)))
    fast.scan(torch.tensor([1.0, 2.0, 3.0]))
    assert (counted.item(), doubled.item(), added.item()) == (6, 22, 6)


def test_only_so_many_counts_get_a_program_of_their_own():
    fast = jit(lambda x: x + 1)
    loops = [steady(lambda: fast.scan(torch.zeros(rows))).loops() for rows in range(2, 12)]  # noqa: B023
    assert loops == [[rows] for rows in range(2, 10)] + [[None]] * 2


def test_each_row_gets_noise_of_its_own_from_one_draw():
    torch.manual_seed(0)
    normal, order = jit(lambda x: (x + torch.randn(()), torch.randperm(3))).scan(torch.zeros(600))
    assert abs(normal.mean()) < 0.15 and abs(normal.std() - 1) < 0.1
    permutations, counts = order.unique(dim=0, return_counts=True)
    assert (permutations.sort().values == torch.arange(3)).all() and len(counts) == 6 and counts.min() > 70


def test_a_large_tensor_that_is_only_read_is_not_copied():
    table, small = torch.rand(1 << 20), torch.ones(3)
    fast = jit(lambda index: table[index] * small)
    traffic = steady(lambda: fast(torch.tensor([0, 5, 7], dtype=torch.int32)))
    assert traffic.counts["imports"] == 2
    assert [struct.size for struct in traffic.programs[0].in_avals[0][0]] == [2 + 3 + 3]
    table[5] = 9
    assert fast(torch.tensor([5, 5, 5], dtype=torch.int32)).tolist() == [9, 9, 9]
