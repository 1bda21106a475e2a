"""Time single calls of `jit`, `collect` and `step` beside their yardsticks, record them, and rewrite the manual."""

import argparse
import copy
import importlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import gymnasium
import numpy as np
import torch
import torch.nn.functional as F
from cases import CARTPOLE
from measure import origin
from records import RESULTS, Entry, Records, from_runs, spread
from tensordict import TensorDict
from tensordict.nn import CudaGraphModule
from torch import Tensor, nn

import tandemrl

BATCH_SIZE = 128
SCAN_ROWS = 64
NUM_ENVS = 256
DRAWN = 256
ROLLOUT_STEPS = 64


@dataclass(frozen=True)
class Side:
    """One way of doing some work.

    Attributes:
        call: Does the work `count` times.
        count: What a call's time is divided by.
        compiles: Whether the first call compiles.
    """

    call: Callable[[], object]
    count: int = 1
    compiles: bool = True


def q_network(device: torch.device) -> nn.Module:
    """The network of CleanRL's DQN, for CartPole."""
    return nn.Sequential(nn.Linear(4, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 2)).to(device)


def dqn_update(q: nn.Module, **options: bool) -> Callable[[dict[str, Tensor]], Tensor]:
    """An update of `q` with the loss and the optimizer of CleanRL's DQN."""
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), lr=2.5e-4, **options)

    def update(batch: dict[str, Tensor]) -> Tensor:
        with torch.no_grad():
            y = batch["reward"] + 0.99 * target(batch["next_obs"]).max(dim=1).values * (1 - batch["done"])
        loss = F.mse_loss(q(batch["obs"]).gather(1, batch["action"]).squeeze(), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return update


def updates(device: torch.device, graphs: bool = False) -> dict[str, Side]:
    """One DQN update. The sides start from the same weights, and go round the same batches.

    Args:
        graphs: Whether the first side is `torch.compile` in a CUDA graph, as LeanRL has it, and not eager torch.
    """
    shape = (SCAN_ROWS, BATCH_SIZE)
    batches = {
        "obs": torch.randn(*shape, 4, device=device),
        "action": torch.randint(2, (*shape, 1), device=device),
        "reward": torch.randn(shape, device=device),
        "next_obs": torch.randn(*shape, 4, device=device),
        "done": (torch.rand(shape, device=device) < 0.05).float(),
    }
    rows = [{name: values[row].clone() for name, values in batches.items()} for row in range(SCAN_ROWS)]
    q = q_network(device)
    eager, single, scanned = (dqn_update(copy.deepcopy(q)) for _ in range(3))

    def row_by_row(update: Callable[[dict[str, Tensor]], Tensor]) -> Callable[[], object]:
        return lambda: [update(row) for row in rows]

    yardstick = {"Eager torch": Side(row_by_row(eager), SCAN_ROWS, compiles=False)}
    if graphs:
        compiled = torch.compile(dqn_update(copy.deepcopy(q), capturable=device.type == "cuda"))
        captured = CudaGraphModule(compiled, warmup=8)
        yardstick = {"`torch.compile`, CUDA graph": Side(row_by_row(captured), SCAN_ROWS)}
    return yardstick | {
        "One `jit` call": Side(row_by_row(tandemrl.jit(single)), SCAN_ROWS),
        f"One row of a scan of {SCAN_ROWS}": Side(partial(tandemrl.jit(scanned).scan, batches), SCAN_ROWS),
    }


def collects(device: torch.device) -> dict[str, Side]:
    """A long rollout and the shortest one, whose time is nearly all the fixed cost of `collect`."""
    q = q_network(device)

    def policy(obs: Tensor, epsilon: Tensor) -> Tensor:
        greedy = q(obs).argmax(-1)
        explore = torch.rand(greedy.shape, device=obs.device) < epsilon
        return torch.where(explore, torch.randint_like(greedy, 2), greedy)

    def side(steps: int) -> Side:
        envs = tandemrl.make_vec(CARTPOLE, NUM_ENVS, device=device)
        return Side(partial(tandemrl.Collector(envs, policy, steps, seed=0, mode="fused").collect, epsilon=0.1))

    return {f"{ROLLOUT_STEPS} steps": side(ROLLOUT_STEPS), "1 step": side(1)}


def rollouts(device: torch.device) -> dict[str, Side]:
    """The two fastest sides of `tandemrl bench`. This alone needs more than the public API."""
    from tandemrl.experiments.bench import sides

    policy = sides.make_policy(CARTPOLE, device)
    envs = tandemrl.make_vec(CARTPOLE, NUM_ENVS, device=device)
    [fused] = (side for side in sides.fused(envs, ROLLOUT_STEPS, policy) if side.policy)
    scan = sides.scanned(CARTPOLE, NUM_ENVS, ROLLOUT_STEPS, policy)
    return {"A scan written by hand in JAX": Side(scan.rollout), "The fused collector": Side(fused.rollout)}


def steps(device: torch.device) -> dict[str, Side]:
    """One step of one env, on actions drawn beforehand."""
    drawn = np.random.default_rng(0).integers(2, size=(ROLLOUT_STEPS, 1))

    def side(envs: Any, actions: list[Any], compiles: bool = True) -> Side:
        envs.reset(seed=0)
        return Side(lambda: [envs.step(action) for action in actions], len(actions), compiles)

    theirs = gymnasium.vector.SyncVectorEnv([partial(gymnasium.make, CARTPOLE)], autoreset_mode="SameStep")
    tensors = [torch.tensor(action, device=device) for action in drawn]
    return {
        "Gymnasium's `SyncVectorEnv`": side(theirs, list(drawn), compiles=False),
        "`make_vec`": side(tandemrl.make_vec(CARTPOLE, 1, device=device), tensors),
        "`make_cleanrl_vec`": side(tandemrl.make_cleanrl_vec(CARTPOLE, 1, device=device), list(drawn)),
    }


def priorities(device: torch.device) -> dict[str, Side]:
    """A prioritised draw of CartPole's transitions with its write-back, from a large and a small memory.

    It needs TorchRL, and the version of torch for which TorchRL's wheel was built.
    """
    peer = importlib.import_module("torchrl.data")

    def rows(count: int) -> TensorDict:
        entries = {name: torch.randn(count, 4) for name in ("obs", "next_obs")}
        entries |= {"reward": torch.randn(count), "action": torch.randint(2, (count,))}
        return TensorDict(entries | {"terminated": torch.rand(count) < 0.05}, count, device=device)

    def ours(count: int, compiled: bool = True, scanned: bool = False) -> Side:
        replay = tandemrl.ReplayBuffer(count, prioritized=0.6)
        replay.add(rows(count))

        def draw(*_: Tensor) -> TensorDict:
            batch = replay.sample(DRAWN, beta=0.4)
            replay.set_priority(batch["index"], batch["reward"].abs())
            return batch

        if scanned:
            return Side(partial(tandemrl.jit(draw).scan, torch.zeros(SCAN_ROWS, device=device)), SCAN_ROWS)
        return Side(tandemrl.jit(draw) if compiled else draw, compiles=compiled)

    storage = peer.LazyTensorStorage(1_000_000, device=device)
    theirs = peer.TensorDictPrioritizedReplayBuffer(alpha=0.6, beta=0.4, storage=storage, batch_size=DRAWN)
    theirs.extend(rows(1_000_000))

    def their_draw() -> None:
        batch = theirs.sample()
        theirs.update_priority(batch["index"], batch["reward"].abs())

    return {
        f"TorchRL {version('torchrl')}, a million rows": Side(their_draw, compiles=False),
        "Plain torch, a million rows": ours(1_000_000, compiled=False),
        "One `jit` call, a million rows": ours(1_000_000),
        "One `jit` call, 10,000 rows": ours(10_000),
        f"In a scan of {SCAN_ROWS}, a million rows": ours(1_000_000, scanned=True),
        f"In a scan of {SCAN_ROWS}, 10,000 rows": ours(10_000, scanned=True),
    }


WORKS = {
    "update": updates,
    "graphs": partial(updates, graphs=True),
    "collect": collects,
    "rollout": rollouts,
    "step": steps,
    "priorities": priorities,
}
"""Each gives its sides by name. The first is the yardstick of the others."""


def microseconds(side: Side, device: torch.device, at_least: float = 0.0) -> float:
    """The mean time of the side's work, over as many calls as fill `at_least` seconds."""
    calls = 0
    elapsed = 0.0
    start = time.perf_counter()
    while not calls or elapsed < at_least:
        side.call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        calls += 1
        elapsed = time.perf_counter() - start
    return 1e6 * elapsed / (calls * side.count)


def compare(work: str, device: torch.device, rounds: int, seconds: float) -> list[Entry]:
    """The rows of one work. Its sides take turns, so a busy spell slows them alike."""
    torch.manual_seed(0)
    sides = WORKS[work](device)
    first = {name: microseconds(side, device) for name, side in sides.items()}
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, side in sides.items():
            times[name].append(microseconds(side, device, seconds))

    yardstick = median(next(iter(times.values())))
    measured_with = origin(device.type, ("torch", "jax", "gymnasium"))
    table = "calls" if device.type == "cpu" else "gpu-calls"
    entries = []
    for name, side in sides.items():
        usual = median(times[name])
        compiling = max(first[name] - usual, 0) * side.count / 1e6 if side.compiles else None
        figures = {"microseconds": spread(times[name]), "times": yardstick / usual, "compile": compiling}
        runs = [{"microseconds": each, **measured_with} for each in times[name]]
        entries.append(from_runs(table, {"work": work, "side": name}, figures, runs))
    return entries


def describe(entry: Entry) -> str:
    """An entry's line in the terminal."""
    figures = entry.figures
    compiling = "" if figures["compile"] is None else f", after {figures['compile']:.1f} s of compiling"
    return (
        f"{entry.row['work']:<11}{entry.row['side']:<33}{figures['microseconds']['median']:>9,.0f} µs"
        f"{figures['times']:>7.2f}× as fast,{1 / figures['times']:>7.1%} of the time{compiling}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=WORKS, help="the work to time (default: all but priorities; graphs need a GPU)"
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=int, default=15, help="how many turns each side has")
    parser.add_argument("--seconds", type=float, default=0.2, help="the least length of a turn")
    parser.add_argument("--out", type=Path, metavar="DIR", help="put the records here, and leave the manual alone")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    torch.set_num_threads(1)  # More do not speed up a network this small, and on a busy machine they slow it greatly.
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    if args.device == "cpu":
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}

    folder = args.out or RESULTS
    folder.mkdir(parents=True, exist_ok=True)
    records = Records(folder)
    left_out = {"priorities"} if args.device == "cuda" else {"priorities", "graphs"}
    for work in args.only or [name for name in WORKS if name not in left_out]:
        entries = compare(work, torch.device(args.device), args.rounds, args.seconds)
        print(*map(describe, entries), sep="\n", flush=True)
        records.put(entries)
    if not args.out:
        from tables import publish  # Its plots need more than the public API.

        publish(records)


if __name__ == "__main__":
    main()
