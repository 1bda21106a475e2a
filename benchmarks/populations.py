"""Time whole rounds, many seeds and a study as one program, record the results, and rewrite docs/populations.md."""

import argparse
import time
from statistics import fmean
from typing import Any

import tuning
from cases import CARTPOLE, OUR_PPO_SEEDS, REJAX_PPO_SEEDS, ROUNDS, SEEDS, Case
from measure import measure, origin
from population_tables import IN_TWO_WORKERS, JOBS, ONE_PROGRAM, REJAX
from records import Entry, Records, from_runs, spread
from tables import publish
from venvs import PEERS

import tandemrl
from tandemrl.agents import dqn, learning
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
ROWS_OF_A_SCAN = 500


def loop_and_updates(seed: int) -> dict[str, Any]:
    """The seconds of CleanRL's DQN loop, and of as many updates on batches that are ready. Compiling is left out."""
    given = {"env_id": CARTPOLE, "preset": "cleanrl", "jit": True, "seed": seed}
    config = resolve(find_agent("dqn"), given).build_config()
    envs = tandemrl.make_vec(CARTPOLE, config.num_envs, device="cpu")
    compiling, start = clock.totals()["compile"], time.perf_counter()
    *_, updates = (progress.updates for progress in dqn.train(config, envs))
    compiling = clock.totals()["compile"] - compiling
    loop = time.perf_counter() - start - compiling

    agent = dqn.build(config, envs)
    agent.replay.add(learning.transitions(agent.collector.collect(epsilon=1.0)))
    batches = learning.draw_batches(agent.replay, (ROWS_OF_A_SCAN, config.batch_size), config.gamma)
    batches["tau"] = dqn.target_rates(config, 0, ROWS_OF_A_SCAN)
    update = tandemrl.jit(agent.update)
    update.scan(batches)
    start = time.perf_counter()
    for _ in range(updates // ROWS_OF_A_SCAN):
        update.scan(batches)
    return origin() | {"seed": seed, "loop": loop, "updates": time.perf_counter() - start, "compile": compiling}


def rounds() -> list[Entry]:
    """A training loop beside its updates alone."""
    runs = [loop_and_updates(seed) for seed in SEEDS[:ROUNDS]]
    figures = {name: spread([run[name] for run in runs]) for name in ("loop", "updates", "compile")}
    figures["times"] = spread([run["loop"] / run["updates"] for run in runs])
    return [from_runs("rounds", {"work": "CleanRL's DQN"}, figures, runs)]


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
