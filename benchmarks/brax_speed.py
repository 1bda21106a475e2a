"""Collect from one Brax env with tandemrl and TorchRL, record the rates, and rewrite docs/other-environments.md."""

import argparse
import os
import sys
import time
from collections.abc import Callable
from statistics import median

from measure import origin
from overlays import overlay
from records import Entry, Records, from_runs, spread
from tables import publish

ENV = "halfcheetah"  # It never ends early, so neither side resets.
NUM_ENVS = 64
STEPS = 32
ROUNDS = 5


def sides() -> dict[str, Callable[[], object]]:
    """For each library, a function that collects one rollout. The overlays must be on the path by now."""
    from tensordict.nn import TensorDictModule
    from torch import nn
    from torchrl.collectors import Collector
    from torchrl.envs import BraxEnv

    import tandemrl

    envs = tandemrl.make_vec(f"brax:{ENV}", NUM_ENVS, device="cpu")
    (inputs,) = envs.single_observation_space.shape
    (outputs,) = envs.single_action_space.shape
    net = nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs), nn.Tanh()
    )
    policy = TensorDictModule(net, in_keys=["observation"], out_keys=["action"])
    # By default it clears JAX's caches every 20 steps, and then spends nearly all its time compiling.
    their_envs = BraxEnv(ENV, batch_size=[NUM_ENVS], cache_clear_frequency=False)
    theirs = iter(Collector(their_envs, policy, frames_per_batch=NUM_ENVS * STEPS))
    return {"tandemrl": tandemrl.Collector(envs, net, STEPS, mode="fused").collect, "TorchRL": lambda: next(theirs)}


def seconds(collect: Callable[[], object]) -> float:
    """How long one rollout takes."""
    start = time.perf_counter()
    collect()
    return time.perf_counter() - start


def compare(collectors: dict[str, Callable[[], object]], measured_with: dict[str, str]) -> list[Entry]:
    """Each side's row. The sides take turns, after a first rollout each that compiles."""
    first = {name: seconds(collect) for name, collect in collectors.items()}
    rates: dict[str, list[float]] = {name: [] for name in collectors}
    for _ in range(ROUNDS):
        for name, collect in collectors.items():
            rates[name].append(NUM_ENVS * STEPS / seconds(collect))
    entries = []
    for name in collectors:
        times = median(rates[name]) / median(rates["TorchRL"])
        figures = {"rate": spread(rates[name]), "times": times, "first_rollout": first[name]}
        runs = [{"rate": rate, **measured_with} for rate in rates[name]]
        entries.append(from_runs("brax", {"side": name}, figures, runs))
    return entries


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    sys.path[:0] = [str(overlay("brax")), str(overlay("torchrl"))]
    records = Records()
    records.put(compare(sides(), origin(packages=("torch", "jax", "brax", "torchrl"))))
    publish(records)


if __name__ == "__main__":
    main()
