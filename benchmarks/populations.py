"""Time whole rounds, many seeds and a study as one program, record the results, and rewrite docs/populations.md."""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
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

SIDES = {
    JOBS: Case("jobs", "tandemrl", "ppo", {}, CARTPOLE, OUR_PPO_SEEDS | {"jit": True, "jobs": 2}),
    ONE_PROGRAM: Case("vmap", "tandemrl", "ppo", {}, CARTPOLE, OUR_PPO_SEEDS | {"vmap": 32}),
    IN_TWO_WORKERS: Case("vmap-jobs", "tandemrl", "ppo", {}, CARTPOLE, OUR_PPO_SEEDS | {"vmap": 16, "jobs": 2}),
    REJAX: Case("rejax", "rejax", "ppo", {}, CARTPOLE, REJAX_PPO_SEEDS),
}
STUDIES = {JOBS: "--trials 64", IN_TWO_WORKERS: "--trials 64 --vmap 16"}
WHOLE = "whole rounds"
IN_PARTS = "in parts"
ROWS_OF_A_SCAN = 500
ROUNDS_OF_A_TURN = 50


def _loop(config: dqn.Config, whole_rounds: bool) -> Iterator[Progress]:
    envs = tandemrl.make_vec(CARTPOLE, config.num_envs, device="cpu")
    envs.hooks = replace(envs.hooks, whole_rounds=whole_rounds)
    return dqn.train(config, envs)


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
                reports = list(islice(loop, ROUNDS_OF_A_TURN))
        if not reports:
            return origin() | {"seed": seed} | seconds
        while (scans + 1) * ROWS_OF_A_SCAN <= reports[-1].updates:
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
    """32 seeds of PPO by each side. One run keeps its curves, for the plot."""
    runs: dict[str, list[dict[str, Any]]] = {side: [] for side in SIDES}
    for seed in SEEDS[:ROUNDS]:
        for side, case in SIDES.items():
            run = origin() | measure(case, seed, PEERS / "populations") | {"seed": seed}
            if (side, seed) != (ONE_PROGRAM, SEEDS[0]):
                run.pop("curves", None)
            runs[side].append(run)
            print(f"{side}, seed {seed}: {run['wall']:.1f} s", flush=True)
    if len({(run["steps"], run["updates"]) for measured in runs.values() for run in measured}) > 1:
        raise RuntimeError("The sides did different work, so their times cannot be compared.")
    entries = []
    for side, measured in runs.items():
        figures = {name: spread([run[name] for run in measured]) for name in ("wall", "compile", "return", "peak_mb")}
        figures["times"] = spread([base["wall"] / run["wall"] for run, base in zip(measured, runs[JOBS], strict=True)])
        entries.append(from_runs("population-seeds", {"side": side}, figures, measured))
    return entries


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
    parts = {"rounds": rounds, "seeds": seeds, "studies": studies}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts), help="the tables to measure")
    records = Records()
    for name in parser.parse_args().only:
        records.put(parts[name]())
        publish(records)


if __name__ == "__main__":
    main()
