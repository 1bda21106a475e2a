"""An agent whose score is known in closed form. On `probes:Payer` it ends at a reward a step of `quality`."""

import os
import random
import signal
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

import tandemrl


@dataclass(frozen=True, kw_only=True)
class Config:
    seed: int = 1
    total_timesteps: int = 90
    num_envs: int = 1
    x: float = 0.0
    count: int = 1
    sizes: tuple[int, ...] = (1,)
    kind: Literal["a", "b"] = "a"
    label: str = ""
    luck: float = 0.0
    diverges_above: float = 9.0
    pause: float = 0.0
    dies_once: str = ""
    """A file. The first run to remove it kills its own process."""
    bad_seed: int = -1
    """The seed that raises at step `bad_step`, or sends `bad_signal` to its own process if that is set."""
    bad_step: int = 30
    bad_signal: int = 0
    meets: str = ""
    """A folder. Runs wait until two processes have been there."""
    warns: bool = False

    def __post_init__(self):
        if self.count < 1:
            raise tandemrl._errors.InputError("count must be 1 or more.")
        if self.pause < 0:
            raise ValueError("pause must be 0 or more.")


def quality(x, luck=0.0, seed=0):
    return 1 - (x - 0.3) ** 2 + luck * random.Random(seed).gauss()


class Constant(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.value = torch.nn.Parameter(torch.zeros(1), requires_grad=False)

    def forward(self, obs):
        return self.value.expand(len(obs), 1)


def meet(folder):
    (folder / str(os.getpid())).touch()
    deadline = time.monotonic() + 300
    while len(list(folder.iterdir())) < 2:
        assert time.monotonic() < deadline
        time.sleep(0.02)


def train(config, envs, state=None):
    policy, step = Constant(), 0
    if state is not None:
        step = state["step"]
        policy.load_state_dict(state["policy"])
    metrics = {}
    if config.meets:
        meet(Path(config.meets))
    if config.warns:
        warnings.warn("The toy is old.", FutureWarning, stacklevel=1)
        warnings.warn("The toy is traced.", torch.jit.TracerWarning, stacklevel=1)
    while True:
        if (config.seed, step) == (config.bad_seed, config.bad_step):
            if not config.bad_signal:
                raise KeyError("a bug in the toy")
            signal.raise_signal(config.bad_signal)
        saved = {"step": step, "policy": {"value": policy.value.clone()}}
        yield tandemrl.Progress(step=step, updates=step, metrics=metrics, policy=policy, state_dict=saved.copy)
        if step >= config.total_timesteps:
            return
        if config.dies_once and step > 0 and Path(config.dies_once).exists():
            Path(config.dies_once).unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(config.pause)
        step += 10
        policy.value += quality(config.x, config.luck, config.seed) * 10 / config.total_timesteps
        metrics = {
            "charts/episodic_return": float(policy.value),
            "losses/loss": float("nan") if config.x > config.diverges_above else 0.0,
            "process/id": os.getpid(),
            "process/cores": len(os.sched_getaffinity(0)),
            "process/node": float(os.environ.get("TOY_NODE", 0)),
        }
