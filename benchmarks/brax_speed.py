"""Collect from one Brax env with tandemrl and with TorchRL, and write the table in docs/other-environments.md."""

import os
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from statistics import median

from measure import machine
from overlays import overlay
from pages import fill, table
from report import spread, verdict
from venvs import ROOT

# It never ends early, so neither side resets.
ENV, NUM_ENVS, STEPS, ROUNDS = "halfcheetah", 64, 32, 5


def sides() -> dict[str, Callable[[], object]]:
    from tensordict.nn import TensorDictModule
    from torch import nn
    from torchrl.collectors import Collector
    from torchrl.envs import BraxEnv

    import tandemrl

    envs = tandemrl.make_vec(f"brax:{ENV}", NUM_ENVS, device="cpu")
    (inputs,), (outputs,) = envs.single_observation_space.shape, envs.single_action_space.shape
    net = nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs), nn.Tanh()
    )
    policy = TensorDictModule(net, in_keys=["observation"], out_keys=["action"])
    # By default it clears JAX's caches every 20 steps, and then spends nearly all its time compiling.
    their_envs = BraxEnv(ENV, batch_size=[NUM_ENVS], cache_clear_frequency=False)
    theirs = iter(Collector(their_envs, policy, frames_per_batch=NUM_ENVS * STEPS))
    return {"tandemrl": tandemrl.Collector(envs, net, STEPS, mode="fused").collect, "TorchRL": lambda: next(theirs)}


def seconds(collect: Callable[[], object]) -> float:
    start = time.perf_counter()
    collect()
    return time.perf_counter() - start


def main() -> None:
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    sys.path[:0] = str(overlay("brax")), str(overlay("torchrl"))
    collectors = sides()
    first, *rounds = ({name: seconds(collect) for name, collect in collectors.items()} for _ in range(1 + ROUNDS))
    rates = {name: [NUM_ENVS * STEPS / times[name] for times in rounds] for name in collectors}
    ratio = median(rates["tandemrl"]) / median(rates["TorchRL"])
    rows = [[name, spread(rates[name], 0), f"{first[name]:.1f}"] for name in collectors]
    versions = ", ".join(f"{name} {version(name)}" for name in ("brax", "torchrl"))
    text = (
        f"{table(['Side', 'Steps a second', 'First rollout with its compiling, s'], rows)}\n\n"
        f"That is {ratio:.2f}× TorchRL, against a target of 1×: {verdict(ratio >= 1, False)}. "
        f"Measured on {machine()}, with {versions}."
    )
    print(text)
    fill(ROOT / "docs" / "other-environments.md", "speed", text)


if __name__ == "__main__":
    main()
