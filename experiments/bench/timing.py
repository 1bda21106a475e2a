"""Time the sides of `tandemrl bench` at one env count, taking turns."""

import time
from contextlib import ExitStack
from statistics import median
from typing import Any

import gymnasium
import jax
import torch

from tandemrl.experiments.bench import gymnasium_peer
from tandemrl.experiments.bench import sides as bench_sides
from tandemrl.experiments.bench.report import TARGET_POINT, Point


def seconds_per_rollout(side: bench_sides.Side, device: torch.device, at_least: float = 0.0) -> float:
    """The mean over as many rollouts as fill `at_least` seconds."""
    start, calls, elapsed = time.perf_counter(), 0, 0.0
    while not calls or elapsed < at_least:
        side.rollout()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        calls, elapsed = calls + 1, time.perf_counter() - start
    return elapsed / calls


def measure(env_id: str, num_envs: int, device: torch.device, *, quick: bool) -> list[Point]:
    repeats, seconds = (3, 0.01) if quick else (9, 0.12) if (env_id, num_envs) == TARGET_POINT else (3, 0.06)
    with ExitStack() as cleanup:
        sides = bench_sides.build(env_id, num_envs, device, cleanup)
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
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        "cores": gymnasium_peer.cores(),
        "torch_threads": torch.get_num_threads(),
        "versions": {module.__name__: str(module.__version__) for module in (torch, jax, gymnasium)},
    }
