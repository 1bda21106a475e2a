"""Times the ways of stepping envs that `tandemrl bench` compares."""

import time
from contextlib import ExitStack
from statistics import median
from typing import Any

import gymnasium
import jax
import torch

from tandemrl.experiments.bench import gymnasium_peer
from tandemrl.experiments.bench.report import RATIO_POINT, Point
from tandemrl.experiments.bench.sides import Side, build


def seconds_per_rollout(side: Side, device: torch.device, at_least: float = 0.0) -> float:
    """The mean time of a rollout, over as many as fill `at_least` seconds."""
    calls = 0
    elapsed = 0.0
    start = time.perf_counter()
    while not calls or elapsed < at_least:
        side.rollout()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        calls += 1
        elapsed = time.perf_counter() - start
    return elapsed / calls


def measure(env_id: str, num_envs: int, device: torch.device, *, quick: bool) -> list[Point]:
    """The speed of every side at one env count. The sides take turns, so a busy spell slows them alike."""
    precise = not quick and (env_id, num_envs) == RATIO_POINT
    repeats = 9 if precise else 3
    seconds = 0.12 if precise else 0.06
    if quick:
        seconds = 0.01
    with ExitStack() as cleanup:
        sides = build(env_id, num_envs, device, cleanup)
        first = [seconds_per_rollout(side, device) for side in sides]
        rounds = [[seconds_per_rollout(side, device, seconds) for side in sides] for _ in range(repeats)]
    return [
        Point(
            env_id=env_id,
            num_envs=num_envs,
            side=side.name,
            policy=side.policy,
            steps=side.steps,
            rate=side.steps * num_envs / median(times),
            rates=[side.steps * num_envs / each for each in times],
            compile_seconds=max(cold - median(times), 0.0),
        )
        for side, cold, times in zip(sides, first, zip(*rounds, strict=True), strict=True)
    ]


def setup(device: torch.device) -> dict[str, Any]:
    """The hardware and library versions, for bench.json."""
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        "cores": gymnasium_peer.cores(),
        "torch_threads": torch.get_num_threads(),
        "versions": {module.__name__: str(module.__version__) for module in (torch, jax, gymnasium)},
    }
