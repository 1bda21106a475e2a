"""`train --seeds --vmap` and `tune --vmap`."""

import json
import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from learners import assert_near
from short_runs import REPLAY, RUN, SMALL, edited, lines, same_weights, short, state, stored
from studies import TOY, command, in_folder, schedules, started, trial_records, two_cores, wait_for
from training import AGENTS, REPLAY_AGENTS

import tandemrl
from tandemrl import RunError
from tandemrl._errors import InputError
from tandemrl.bridge.lowering.running import teams
from tandemrl.bridge.lowering.running.calls import Call
from tandemrl.bridge.lowering.running.runner import Runner
from tandemrl.experiments.config.agent_files import find_agent
from tandemrl.experiments.config.user_modules import BUILTIN_AGENTS
from tandemrl.experiments.evaluation.evaluator import Evaluator
from tandemrl.experiments.runs.interrupts import Interrupted
from tandemrl.experiments.workers import cohort

pytestmark = [pytest.mark.usefixtures("inline_workers", "no_pictures"), pytest.mark.filterwarnings("ignore:.*too few")]
slow, long = pytest.mark.slow, pytest.mark.long


@pytest.fixture
def ensembles(monkeypatch):
    """The sizes of the populations that are formed."""
    sizes = []

    def counted(members, *rest, looped, **options):
        sizes.extend([len(members)] * looped)
        return Runner(members, *rest, looped=looped, **options)

    monkeypatch.setattr(teams, "Runner", counted)
    return sizes


@slow
@pytest.mark.parametrize("agent", BUILTIN_AGENTS)
def test_each_member_has_an_ordinary_run_that_is_the_same_alone(agent, device, ensembles):
    env_id = {"dqn": "CartPole-v1", "rainbow": "CartPole-v1", "pqn": "probes:Gated", "ppo_rnn": "CartPoleNoVel-v1"}.get(
        agent, "Pendulum-v1"
    )
    options = {"device": device, "eval_every": 80, "normalize_obs": True}
    first, _, last = short(agent, env_id, seeds=[1, 2, 3], vmap=3, run_dir="many", **options)
    [alone] = short(agent, env_id, seeds=[3], jit=True, whole_rounds=True, run_dir="one", **options)
    assert ensembles == [3, 1]
    assert_near(last.policy.state_dict(), alone.policy.state_dict())
    assert lines(last.run_dir) == [pytest.approx(line, rel=0.01, abs=1e-3) for line in lines(alone.run_dir)]
    assert stored(last.run_dir)["steps"] == 160 and stored(last.run_dir)["best"]["step"] in (80, 160)
    same_weights(tandemrl.load(first.run_dir, device=device, trust_code=True), first.policy)
    assert not torch.equal(*(next(result.policy.parameters()) for result in (first, last)))


@slow
def test_a_stopped_population_ends_as_if_it_had_not_stopped(monkeypatch):
    whole = short(seeds=[1, 2, 3, 4], vmap=2, run_dir="whole")

    with monkeypatch.context() as patch, pytest.raises(Interrupted, match=r"To go on: tandemrl resume cut$"):
        patch.setattr(cohort.Cohort, "_play", stopping_after(5, cohort.Cohort._play))
        patch.setattr("tandemrl.experiments.runs.pacing._GROWTH", 1)
        short(seeds=[1, 2, 3, 4], vmap=2, run_dir="cut")
    assert [state(Path("cut", f"seed-{seed}"))["step"] for seed in (1, 2)] == [80, 80]
    assert not Path("cut/seed-3").exists()
    for resumed, expected in zip(tandemrl.resume("cut"), whole, strict=True):
        same_weights(resumed.policy, expected.policy)
        assert lines(resumed.run_dir) == lines(expected.run_dir)
        torch.testing.assert_close(state(resumed.run_dir)["replay"], state(expected.run_dir)["replay"], rtol=0, atol=0)


@slow
def test_a_stored_population_goes_on_to_its_end():
    folder = shutil.copytree(Path(__file__).parents[2] / "fixtures" / "format-1-population", Path("stored"))
    before = lines(folder / "seed-2")
    tandemrl.load(folder / "seed-2", best=True, device="cpu")
    assert [stored(result.run_dir)["steps"] for result in tandemrl.resume(folder)] == [160] * 4
    assert before and lines(folder / "seed-2")[: len(before)] == before


def stopping_after(rounds, play):
    counter = iter(range(1, 10**9))

    def played(*args):
        answers = play(*args)
        if next(counter) == rounds:
            signal.raise_signal(signal.SIGINT)
        return answers

    return played


@slow
def test_an_edited_agent_keeps_its_edits_and_a_member_that_diverges_fails_alone():
    """Between rounds, each seed reads its weights, metrics and memory. One spoils its network, and one resets Adam."""
    between = """        updates += int(due.value.sum())
        bias = agent.policy.q.head[-1].bias
        metrics |= {"bias": bias[0].item(), "held": len(agent.replay), "twice": 2 * metrics.get("losses/td_loss", 0)}
        if step == 96:
            bias.data.fill_(float("nan") if config.seed == 1 else 50.0)
        if step == 128 and config.seed == 3:
            agent.optimizer.state.clear()
"""
    agent = edited(("        updates += int(due.value.sum())\n", between))
    with pytest.raises(RunError, match=r"1 of 3 seeds failed. seed-1: The run diverged at step 112: losses/td_loss"):
        tandemrl.train(agent, "CartPole-v1", seeds=[1, 2, 3], vmap=3, run_dir="runs", **RUN | SMALL | REPLAY)
    logged = {line["step"]: line for line in lines(Path("runs/seed-2"), "bias")}
    assert logged[96]["bias"] != logged[80]["bias"] and logged[160]["bias"] == pytest.approx(50, abs=0.1)
    assert logged[160]["twice"] == pytest.approx(2 * logged[160]["losses/td_loss"])
    assert logged[160]["held"] == 160 and stored(Path("runs/seed-3"))["steps"] == 160
    assert [state(Path(f"runs/seed-{seed}"))["optimizer"]["state"][0]["step"] for seed in (2, 3)] == [16, 4]


RELEASED = Path(__file__).parents[2] / "fixtures" / "released-2" / "agents"
ON_POLICY = RUN | SMALL | {"num_minibatches": 1, "update_epochs": 1}


@long
@pytest.mark.parametrize("agent", [agent for agent in AGENTS if (RELEASED / f"{agent}.py").exists()])
def test_a_copy_of_a_released_agent_trains_to_the_weights_of_todays(agent):
    env_id = "CartPole-v1" if agent in ("dqn", "pqn", "rainbow") else "Pendulum-v1"
    options = RUN | SMALL | REPLAY if agent in REPLAY_AGENTS else ON_POLICY
    copy = shutil.copy(RELEASED / f"{agent}.py", "mine.py")
    copied, ours = (tandemrl.train(each, env_id, seeds=[1, 2], vmap=2, **options)[1] for each in (copy, agent))
    assert_near(copied.policy.state_dict(), ours.policy.state_dict())


@slow
def test_each_member_has_its_own_globals_random_streams_and_modes(ensembles):
    line = '        metrics = play() | {"charts/learning_rate": learning_rate}\n'
    around = f"""        global ROUNDS
        ROUNDS += 1
        with torch.autocast("cpu", torch.bfloat16, enabled=config.seed == 1), torch.device("cpu"):
    {line}            metrics["autocast"] = torch.is_autocast_enabled("cpu")
        metrics |= dict(rounds=ROUNDS, numpy=np.random.rand(), python=random.random())
"""
    agent = edited(
        ("import torch\n", "import random\nimport numpy as np\nimport torch\nROUNDS = 0\n"),
        ("    agent = build(config, envs)\n", "    np.random.seed(config.seed)\n    agent = build(config, envs)\n"),
        (line, around),
        path=RELEASED / "ppo.py",
    )
    results = tandemrl.train(agent, "CartPole-v1", seeds=[1, 2, 3], vmap=3, **ON_POLICY)
    assert ensembles == [1, 2] and not torch.is_autocast_enabled("cpu") and torch.is_grad_enabled()
    for seed, result in enumerate(results, 1):
        numpy, python = np.random.RandomState(seed), random.Random(seed)
        logged = [
            [row[name] for name in ("rounds", "numpy", "python", "autocast")] for row in lines(result.run_dir, "numpy")
        ]
        assert logged == [[number, numpy.rand(), python.random(), seed == 1] for number in range(1, 11)]


@pytest.mark.parametrize(
    ("agent", "env_id"),
    [pytest.param("ppo", "CartPole-v1", marks=slow), pytest.param("ppo_rnn", "probes:Recall", marks=long)],
)
def test_equal_members_share_a_recording_and_are_scored_as_they_are_alone(agent, env_id, monkeypatch):
    recorded, played_alone, lower, run = [], [], Call.lower, Evaluator.run
    monkeypatch.setattr(Call, "lower", lambda call, name: recorded.append(name) or lower(call, name))
    monkeypatch.setattr(Evaluator, "run", lambda *args, **more: played_alone.append(1) or run(*args, **more))
    monkeypatch.setattr("tandemrl.experiments.evaluation.evaluator._STEPS_TOGETHER", 0)
    copy = shutil.copy(find_agent(agent).path, "mine.py")
    results = tandemrl.train(copy, env_id, seeds=range(9), vmap=9, run_dir="runs", **ON_POLICY | {"eval_episodes": 20})
    rounds = 2 if agent == "ppo_rnn" else 1  # One of its nine members gets a recording of its own.
    assert recorded == ["`play_round`"] * rounds + ["`act`"] and len(played_alone) <= 1
    for result in results:
        alone = tandemrl.evaluate(result.policy, env_id, episodes=20, seed=stored(result.run_dir)["eval"]["seed"])
        assert result.eval.returns.tolist() == alone.returns.tolist()
    assert [path.parent.name for path in Path("runs").rglob("curve.png")] == ["runs"]


@slow
def test_a_callback_sees_each_members_own_weights_and_stops_it_alone():
    seen = {}

    def watch(progress):
        seen[id(progress.policy)] = [weight.clone() for weight in progress.policy.parameters()]
        return progress.step == 96 and id(progress.policy) == next(iter(seen))

    results = short(seeds=[1, 2], vmap=2, callback=watch)
    assert [stored(result.run_dir)["steps"] for result in results] == [96, 160]
    for result in results:
        torch.testing.assert_close(seen[id(result.policy)], list(result.policy.parameters()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("agent", "env_id", "options", "message"),
    [
        ("dqn", "CartPole-v1", {"vmap": 0}, "vmap must be at least 1"),
        ("dqn", "CartPole-v1", {"seeds": None}, "share out the runs of --seeds"),
        ("dqn", "gymnasium:CartPole-v1", {}, "runs on the host. Use --jobs"),
        ("ppo", "CartPole-v1", {"target_kl": 0.01}, "--target-kl rules out"),
        (TOY, "probes:Payer", {}, r"plays a `Round`"),
    ],
)
def test_what_cannot_be_a_population_is_refused_before_anything_is_written(agent, env_id, options, message):
    with pytest.raises(InputError, match=message):
        tandemrl.train(agent, env_id, **RUN | {"seeds": [1, 2], "vmap": 2} | options)
    assert not os.listdir()


def test_a_population_that_cannot_fit_is_refused_with_the_largest_that_would(monkeypatch):
    """A transition takes 54 bytes. A memory has a sixteenth more for its new rows, and one at a time is saved."""
    monkeypatch.setattr(
        "tandemrl.experiments.runs.capacity.free_memory", lambda device: (1 + 5.5 * 17 / 16) * 54 * 10**6
    )
    with pytest.raises(InputError, match=r"population of 8 needs .* largest that fits is --vmap 5\."):
        short(seeds=range(8), vmap=8, buffer_size=10**6)
    assert not os.listdir()


STUDY = RUN | SMALL | {"num_minibatches": 1, "update_epochs": 1, "finalists": 2, "finalist_seeds": 2, "test_seeds": 2}


@slow
def test_a_study_trains_batches_of_trials_prunes_them_and_has_finals(ensembles):
    study = tandemrl.tune("ppo", "CartPole-v1", vmap=6, trials=6, evaluations=3, pruner="halving", **STUDY)
    records = trial_records(study.study_dir)
    assert {record["state"] for record in records} == {"COMPLETE", "PRUNED"}
    assert ensembles[0] == 6 and ensembles[-1] == 2 and len(ensembles) <= 3
    for record in records:
        [folder] = (study.study_dir / "trials" / f"{record['number']:04}").glob("seed-*")
        assert torch.load(folder / "checkpoint.pt")["step"] == record["curve"][-1][0]
    [held_out, _] = json.loads((study.study_dir / "study.json").read_text())["held_out"]
    options = {name: value for name, value in study.best_config.items() if name != "seed"}
    again = tandemrl.train("ppo", seed=held_out["seed"], track=False, device="cpu", **options)
    assert again.eval.mean == held_out["score"]


@long
def test_trials_are_grouped_by_their_shapes_counts_and_ops(ensembles):
    space = {"hidden_sizes": [[4], [8]], "max_grad_norm": [0.0, 0.5], "gamma": [0.9, 0.99]}
    options = {name: value for name, value in STUDY.items() if name != "hidden_sizes"} | {"finalists": 1}
    tandemrl.tune("ppo", "CartPole-v1", vmap=8, space=space, sampler="grid", pruner="none", evaluations=2, **options)
    assert ensembles == [2, 2, 2, 2, 2]


@slow
def test_population_based_training_uses_it_with_a_space_that_shares_a_program(ensembles):
    options = RUN | SMALL | {"finalists": 1, "test_seeds": 1, "learning_starts": 32, "buffer_size": 256}
    study = tandemrl.tune("dqn", "CartPole-v1", vmap=4, trials=4, scheduler="pbt", evaluations=2, **options)
    assert ensembles == [4, 4, 1]
    assert [[generation["step"] for generation in own] for own in schedules(study.study_dir)] == [[80, 160]] * 4
    assert set(study.optuna.trials[0].params) == {"learning_rate", "gamma", "exploration_fraction", "end_e"}


@long
@two_cores
def test_a_killed_population_in_two_workers_resumes(tmp_path):
    flags = "--env-id CartPole-v1 --seeds 1 2 3 4 --vmap 2 --jobs 2 --no-track --no-cuda --total-timesteps 60000"
    words = command("train", "dqn", *flags.split(), "--checkpoint-every=5000")
    subprocess.run([*words, "--run-dir=whole"], check=True, **in_folder(tmp_path))
    with started([*words, "--run-dir=cut"], **in_folder(tmp_path)) as process:
        wait_for(lambda: len(list(tmp_path.glob("cut/*/checkpoint.pt"))) >= 3, process)
    assert not list(tmp_path.glob("cut/*/result.json"))
    wait_for(lambda: subprocess.run(command("resume", "cut"), **in_folder(tmp_path)).returncode == 0, seconds=60)
    for seed in range(1, 5):
        assert lines(tmp_path / "cut" / f"seed-{seed}") == lines(tmp_path / "whole" / f"seed-{seed}")
