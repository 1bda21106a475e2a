"""Blocks of rounds, against runs that play one round at a time."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from short_runs import REPLAY, RUN, SMALL, edited, lines, same_weights, short, state, stored

import tandemrl
from tandemrl import LoweringError, RunError
from tandemrl.agents.progress import episode_metrics
from tandemrl.agents.rounds import Round
from tandemrl.bridge.interop.programs import keeping_programs
from tandemrl.experiments.runs.pacing import Pace, RunDirector

pytestmark = [pytest.mark.usefixtures("inline_workers", "no_pictures"), pytest.mark.filterwarnings("ignore:.*too few")]
slow, long = pytest.mark.slow, pytest.mark.long
WHOLE = {"jit": True, "whole_rounds": True}
MINE = RUN | SMALL | REPLAY | WHOLE


@pytest.fixture
def blocks(monkeypatch):
    """The length of each block that is played. The clock never cuts one short."""
    lengths, play = [], RunDirector.play
    monkeypatch.setattr(Pace, "rounds", property(lambda _: 1000, lambda *_: None), raising=False)
    monkeypatch.setattr(RunDirector, "play", lambda self, block: lengths.append(len(block.keys)) or play(self, block))
    return lengths


@pytest.mark.parametrize(
    ("agent", "env_id"),
    [
        pytest.param("dqn", "CartPole-v1", marks=slow),
        pytest.param("ppo", "probes:Payer", marks=long),
        pytest.param("pqn", "probes:Gated", marks=long),
        pytest.param("ppo_rnn", "CartPoleNoVel-v1", marks=long),
        *(pytest.param(agent, "Pendulum-v1", marks=long) for agent in ("ddpg", "td3", "sac", "fast_td3")),
    ],
)
def test_a_run_does_not_depend_on_the_length_of_its_blocks(agent, env_id, blocks):
    options = WHOLE | {"total_timesteps": 9000, "anneal_lr": True, "eval_every": 4000, "checkpoint_every": 5000}
    with keeping_programs():
        ours = short(agent, env_id, run_dir="blocks", **options)
        in_blocks = blocks.copy()
        single = short(agent, env_id, run_dir="single", callback=lambda progress: None, **options)
    assert blocks[len(in_blocks) :] == [1] * 563 and sum(in_blocks) == 563 and max(in_blocks) > 1
    same_weights(ours.policy, single.policy)
    assert lines(ours.run_dir) == lines(single.run_dir) and len(lines(ours.run_dir, "eval/mean")) == 3
    assert stored(ours.run_dir)["updates"] == stored(single.run_dir)["updates"]
    assert torch.equal(state(ours.run_dir)["random"], state(single.run_dir)["random"])


PLAN = "warmup=config.learning_starts)"
END = "        updates += int(due.value.sum())\n"


@slow
@pytest.mark.parametrize(("every", "steps"), [("", range(16, 161, 16)), (", every=64", [32, 64, 128, 160])])
def test_python_in_an_edited_loop_runs_after_each_round_unless_it_says_how_often(every, steps, blocks):
    agent = edited((PLAN, f"{PLAN[:-1]}{every})"), (END, END + '        metrics |= {"seen": step}\n'))
    result = tandemrl.train(agent, "CartPole-v1", **MINE)
    assert [line["seen"] for line in lines(result.run_dir, "seen")] == list(steps)
    assert [line["step"] for line in lines(result.run_dir, "charts/epsilon")] == list(range(16, 161, 16))


@long
def test_an_edited_loop_sees_the_same_metrics_wherever_else_its_blocks_end_and_must_count_their_rounds(blocks):
    seen = END + '        metrics |= {"seen": metrics["losses/td_loss"]} if step % 64 == 0 else {}\n'
    every = PLAN, f"{PLAN[:-1]}, every=64)"
    for options in ({}, {"eval_every": 48}):
        logged = lines(tandemrl.train(edited(every, (END, seen)), "CartPole-v1", **MINE | options).run_dir, "seen")
        assert [line["seen"] for line in logged] == [line["losses/td_loss"] for line in logged] and len(logged) == 2
    with pytest.raises(RunError, match=r"add `len\(steps\) \* size`"):
        tandemrl.train(edited(every, ("+= len(steps) * rollout_size", "+= rollout_size")), "CartPole-v1", **MINE)


def test_pythons_and_numpys_streams_follow_the_seed_go_on_after_a_resume_and_leave_the_callers_alone():
    drawing = END + '        metrics |= {"drawn": np.random.randn() + random.random()}\n'
    agent = edited(("import torch\n", "import random\nimport numpy as np\nimport torch\n"), (END, drawing))
    options, before = RUN | SMALL | REPLAY, (random.getstate(), np.random.get_state()[1].tolist())
    [whole] = tandemrl.train(agent, "CartPole-v1", seeds=[3], **options)
    half = tandemrl.train(agent, "CartPole-v1", seed=3, **options | {"total_timesteps": 80})
    tandemrl.resume(half.run_dir, total_timesteps=160, trust_code=True)
    ours, theirs = ([line["drawn"] for line in lines(run.run_dir, "drawn")] for run in (half, whole))
    assert ours == theirs and len(set(ours)) == 10
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


@slow
def test_a_fault_inside_a_block_is_named_by_its_own_step(blocks):
    line = "    metrics = episodes(rollout)\n"
    agent = edited((line, line + '    metrics["losses/mine"] = 1 / (updates - 6)\n'))
    with pytest.raises(RunError, match="diverged at step 96: losses/mine is inf"):
        tandemrl.train(agent, "CartPole-v1", run_dir="run", **MINE)
    assert blocks == [2, 8] and lines(Path("run"))[-1]["step"] == 96


@slow
def test_a_faulty_reward_inside_a_block_is_named_by_its_own_step(blocks):
    with pytest.raises(RunError, match="diverged at step 89: the reward of env 0 is nan"):
        short("td3", "probes:Spoiled", env_kwargs={"at": 45}, **WHOLE)
    assert blocks == [2, 8]


@pytest.mark.parametrize("whole", [pytest.param(False, marks=long), pytest.param(True, marks=slow)])
def test_a_run_is_audited_when_it_ends(whole, monkeypatch):
    monkeypatch.setattr("tandemrl.bridge.lowering.checking.audit._SHARE_OF_TIME", 0)
    Path("scale.txt").write_text("1")
    line = "        learning.descend("
    agent = edited(
        (line, '        with open("scale.txt") as file:\n            loss = loss * int(file.read())\n' + line)
    )

    def change(progress):
        if progress.step == 144:
            Path("scale.txt").write_text("2")

    with pytest.raises(LoweringError, match="no longer does what was compiled"):
        tandemrl.train(agent, "CartPole-v1", run_dir="run", callback=change, **MINE | {"whole_rounds": whole})
    assert not Path("run/result.json").exists()


def test_a_round_may_branch_on_a_bool_and_read_its_learning_rate():
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 1.0)

    def play_round(learning):
        if learning:
            optimizer.zero_grad()
            weight.sum().backward()
            optimizer.step()
        return {"weight": weight.detach()[0], "rate": torch.tensor(optimizer.param_groups[0]["lr"])}

    director = RunDirector()
    director.block_length = lambda *_, **__: 4
    with director.directing():
        play = Round(play_round, tandemrl.make_vec("CartPole-v1", device="cpu"), True)
    steps = play.plan(0, 1, every=8)
    play.set_learning_rate(optimizer, 2.0**steps)
    metrics = play(steps > 1)
    rounds = [*(own for _, own in director.take_earlier_rounds()), metrics]
    assert rounds == [{"weight": weight, "rate": 2**number} for number, weight in enumerate([0, 0, -4, -12])]
    assert optimizer.param_groups[0]["lr"] == 8
    steps = play.plan(0, 1, every=8)
    play.set_learning_rate(optimizer, np.array([1, 2, 2, 1]))  # a cycle, which ends where it began
    last = play(steps < 0)
    assert [own["rate"] for _, own in director.take_earlier_rounds()] + [last["rate"]] == [1, 2, 2, 1]
    with pytest.raises(ValueError, match=r"block has 4 rounds, but an array for it has the shape \(3,\)"):
        play(play.plan(0, 1, every=8)[1:])


def test_episode_metrics_in_a_round_points_to_episodes():
    collector = tandemrl.Collector(tandemrl.make_vec("CartPole-v1", 2, device="cpu"), lambda obs: obs[:, 0] > 0, 4)
    with pytest.raises(LoweringError, match=r"`episodes\(rollout\)`"):
        tandemrl.jit(lambda: episode_metrics(collector.collect()))()


def test_a_callback_is_told_the_seed_and_the_folder():
    seen = set()
    short(seeds=[7, 8], run_dir="runs", callback=lambda progress: seen.add((progress.seed, progress.run_dir)))
    assert seen == {(seed, Path(f"runs/seed-{seed}").absolute()) for seed in (7, 8)}


def test_blocks_grow_to_half_a_second_and_shrink_when_rounds_slow_down(monkeypatch):
    now, pace, lengths = [0.0], Pace(), []
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    for seconds in [1 / 256] * 4 + [1 / 16, 2]:
        with pace.timing(pace.rounds):
            now[0] += pace.rounds * seconds
        lengths.append(pace.rounds)
    assert lengths == [8, 64, 128, 128, 8, 1]
