"""Time whole rounds, many seeds and a study as one program, record the results, and rewrite docs/populations.md."""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import fmean
from typing import Any

import torch
import tuning
from cases import CARTPOLE, OUR_PPO_SEEDS, REJAX_PPO_SEEDS, ROUNDS, SEEDS, Case
from measure import measure, origin
from population_tables import IN_TWO_WORKERS, JOBS, ONE_PROGRAM, REJAX
from records import Entry, Records, from_runs, spread
from tables import publish
from venvs import PEERS

import tandemrl
from tandemrl.agents import dqn, learning
from tandemrl.agents.progress import Progress
from tandemrl.bridge.interop import clock
from tandemrl.experiments.config.agent_files import find_agent
from tandemrl.experiments.config.settings import resolve
from tandemrl.experiments.runs.pacing import RunDirector

SIDES = {
    JOBS: Case("jobs", "tandemrl", "ppo", {}, CARTPOLE, OUR_PPO_SEEDS | {"jit": True, "jobs": 2}),
    ONE_PROGRAM: Case("vmap", "tandemrl", "ppo", {}, CARTPOLE, OUR_PPO_SEEDS | {"vmap": 32}),
    IN_TWO_WORKERS: Case("vmap-jobs", "tandemrl", "ppo", {}, CARTPOLE, OUR_PPO_SEEDS | {"vmap": 16, "jobs": 2}),
    REJAX: Case("rejax", "rejax", "ppo", {}, CARTPOLE, REJAX_PPO_SEEDS),
}
_NO_ARITHMETIC = {"preset": "none", "num_envs": 2, "num_steps": 2, "num_minibatches": 1, "update_epochs": 1}
_FULL_MEMORY = {"preset": "none", "total_timesteps": 102_400, "train_frequency": 512, "no_track": True}


def _idle(members: int, rounds: int, tracked: bool = False) -> Case:
    settings = _NO_ARITHMETIC | {"hidden_sizes": 4, "seeds": members, "vmap": members, "total_timesteps": 4 * rounds}
    return Case(
        f"host-{members}-{rounds}",
        "tandemrl",
        "ppo",
        {},
        CARTPOLE,
        settings | {"track" if tracked else "no_track": True},
    )


HOST = {
    "1 seed, 16 rounds": _idle(1, 16),
    "256 seeds, 16 rounds": _idle(256, 16),
    "256 seeds, 1,040 rounds": _idle(256, 1040),
    "256 seeds, 16 rounds, tracked": _idle(256, 16, tracked=True),
}
MEMORY = {
    n: Case(f"memory-{n}", "tandemrl", "dqn", {}, CARTPOLE, _FULL_MEMORY | {"seeds": n, "vmap": n}) for n in (1, 256)
}
STUDIES = {JOBS: "--trials 64", IN_TWO_WORKERS: "--trials 64 --vmap 16"}
WHOLE = "whole rounds"
IN_PARTS = "in parts"
ROWS_OF_A_SCAN = 500
ROUNDS_OF_A_TURN = 50


def _loop(config: dqn.Config, whole_rounds: bool) -> Iterator[Progress]:
    """Plays the rounds as a run does, in blocks if they are whole. It yields after each `ROUNDS_OF_A_TURN`."""
    director = RunDirector()
    director.whole, director.knows_loop = whole_rounds, True
    reports = dqn.train(config, tandemrl.make_vec(CARTPOLE, config.num_envs, device="cpu"))
    with director.directing():
        report = next(reports)
    while report.step < config.total_timesteps:
        director.stop = min(report.step + ROUNDS_OF_A_TURN * config.num_envs * config.num_steps, config.total_timesteps)
        while report.step < director.stop:
            report = next(reports)
        yield report


def _updates_alone(config: dqn.Config) -> Callable[[], object]:
    """A function that makes `ROWS_OF_A_SCAN` updates, on batches that are ready."""
    agent = dqn.build(config, tandemrl.make_vec(CARTPOLE, config.num_envs, device="cpu"))
    agent.replay.add(learning.transitions(agent.collector.collect(epsilon=1.0)))
    batches = learning.draw_batches(agent.replay, (ROWS_OF_A_SCAN, config.batch_size), config.gamma)
    batches["tau"] = dqn.target_rates(config, 0, ROWS_OF_A_SCAN)
    return partial(tandemrl.jit(agent.update).scan, batches)


def loop_and_updates(seed: int) -> dict[str, Any]:
    """The seconds of CleanRL's DQN loop in both forms, and of as many updates alone. They take turns."""
    given = {"env_id": CARTPOLE, "preset": "cleanrl", "jit": True, "seed": seed}
    config = resolve(find_agent("dqn"), given).build_config()
    loops = {form: _loop(config, form == WHOLE) for form in (WHOLE, IN_PARTS)}
    scan = _updates_alone(config)
    seconds = {side: {"run": 0.0, "compile": 0.0} for side in (*loops, "updates")}

    @contextmanager
    def timed(side: str) -> Iterator[None]:
        compiling, start = clock.totals()["compile"], time.perf_counter()
        yield
        compiling = clock.totals()["compile"] - compiling
        seconds[side]["run"] += time.perf_counter() - start - compiling
        seconds[side]["compile"] += compiling

    scans = 0
    while True:
        for form, loop in loops.items():
            with timed(form):
                report = next(loop, None)
        if report is None:
            return origin() | {"seed": seed} | seconds
        while (scans + 1) * ROWS_OF_A_SCAN <= report.updates:
            with timed("updates"):
                scan()
            scans += 1


def rounds() -> list[Entry]:
    """A training loop beside its updates alone."""
    torch.set_num_threads(1)  # as a run does under --jit
    runs = [loop_and_updates(seed) for seed in SEEDS[:ROUNDS]]
    entries = []
    for form in (WHOLE, IN_PARTS):
        figures = {
            "loop": spread([run[form]["run"] for run in runs]),
            "updates": spread([run["updates"]["run"] for run in runs]),
            "times": spread([run[form]["run"] / run["updates"]["run"] for run in runs]),
            "compile": spread([run[form]["compile"] for run in runs]),
        }
        entries.append(from_runs("rounds", {"work": f"CleanRL's DQN, {form}"}, figures, runs))
    return entries


def seeds() -> list[Entry]:
    """32 seeds of PPO by each side."""
    runs = _in_turns(SIDES)
    if len({(run["steps"], run["updates"]) for measured in runs.values() for run in measured}) > 1:
        raise RuntimeError("The sides did different work, so their times cannot be compared.")
    entries = []
    for side, measured in runs.items():
        figures = {name: spread([run[name] for run in measured]) for name in ("wall", "compile", "return", "peak_mb")}
        figures["times"] = spread([base["wall"] / run["wall"] for run, base in zip(measured, runs[JOBS], strict=True)])
        entries.append(from_runs("population-seeds", {"side": side}, figures, measured))
    return entries


def _in_turns(cases: dict[Any, Case], turns: int = ROUNDS) -> dict[Any, list[dict[str, Any]]]:
    runs: dict[Any, list[dict[str, Any]]] = {name: [] for name in cases}
    for seed in SEEDS[:turns]:
        for name, case in cases.items():
            runs[name].append(origin() | measure(case, seed, PEERS / "populations") | {"seed": seed})
            if (name, seed) != (ONE_PROGRAM, SEEDS[0]):  # One run keeps its curves, for the plot.
                runs[name][-1].pop("curves", None)
            print(f"{name}, seed {seed}: {runs[name][-1]['wall']:.1f} s", flush=True)
    return runs


def host() -> list[Entry]:
    """Populations that do next to no arithmetic, beside one such seed."""
    runs = _in_turns(HOST)
    alone = next(iter(runs.values()))
    entries = []
    for work, measured in runs.items():
        times = [run["wall"] / base["wall"] for run, base in zip(measured, alone, strict=True)]
        figures = {"wall": spread([run["wall"] for run in measured]), "times": spread(times)}
        entries.append(from_runs("population-host", {"work": work}, figures, measured))
    return entries


def memory() -> list[Entry]:
    """What 256 members add to the process of one, beside their own tensors."""
    one, many = _in_turns(MEMORY, turns=1).values()
    added = [run["peak_mb"] - base["peak_mb"] for run, base in zip(many, one, strict=True)]
    own = [run["checkpoints_mb"] for run in many]
    figures = {
        "added": spread(added),
        "own": spread(own),
        "times": spread([a / b for a, b in zip(added, own, strict=True)]),
    }
    return [from_runs("population-memory", {"work": "256 seeds of DQN"}, figures, [*one, *many])]


def studies() -> list[Entry]:
    """A study of 64 trials with its finals, with and without `--vmap`."""
    runs: dict[str, list[dict[str, Any]]] = {side: [] for side in STUDIES}
    for seed in SEEDS[:ROUNDS]:
        for side, flags in STUDIES.items():
            runs[side].append(tuning.study("population", f"{flags} --seed {seed}", task="defaults") | {"seed": seed})
    entries = []
    for side, measured in runs.items():
        scores = [run["score"] for run in measured]
        times = [base["seconds"] / run["seconds"] for run, base in zip(measured, runs[JOBS], strict=True)]
        figures = {
            "seconds": spread([run["seconds"] for run in measured]),
            "times": spread(times),
            "million_steps": spread([run["steps"] / 1e6 for run in measured]),
            "held_out": {"mean": fmean(scores), "seeds": scores},
        }
        entries.append(from_runs("population-studies", {"side": side}, figures, measured))
    return entries


def main() -> None:
    parts = {"rounds": rounds, "seeds": seeds, "host": host, "memory": memory, "studies": studies}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts), help="the tables to measure")
    records = Records()
    for name in parser.parse_args().only:
        records.put(parts[name]())
        publish(records)


if __name__ == "__main__":
    main()
