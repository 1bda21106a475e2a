"""Runs an agent's loop without a run folder."""

import importlib
from collections import deque
from unittest import mock

import torch
from probes import TWO, UNIT

from tandemrl import make_vec
from tandemrl.agents.directing import Director
from tandemrl.bridge.lowering.running.runner import Runner
from tandemrl.bridge.nested.count import Count

RELEASED_AGENTS = ["dqn", "pqn", "ppo", "ddpg", "td3", "sac"]
"""Those of which tests/fixtures holds runs."""
AGENTS = [*RELEASED_AGENTS, "ppo_rnn", "fast_td3", "rainbow"]
REPLAY_AGENTS = ["dqn", "ddpg", "td3", "sac", "fast_td3", "rainbow"]
DISCRETE_AGENTS = ["dqn", "pqn", "rainbow"]
SMALL = {"hidden_sizes": (16,), "batch_size": 32, "train_frequency": 1, "num_envs": 4, "num_steps": 8}
ON_POLICY = {"hidden_sizes": (16,), "num_minibatches": 2, "update_epochs": 5, "num_envs": 4, "num_steps": 8}


def actions_for(agent):
    """The smallest action space that the agent takes. PPO takes both, and gets the continuous one."""
    return TWO if agent in DISCRETE_AGENTS else UNIT


def configured(agent, **options):
    """The agent's module, and a `Config` with small networks and batches."""
    module = importlib.import_module(f"tandemrl.agents.{agent}")
    memory = {"memory_size": 8} if agent == "ppo_rnn" else {}
    return module, module.Config(**(SMALL if agent in REPLAY_AGENTS else ON_POLICY) | memory | options)


def greedy(policy, obs):
    """The policy's actions. One with memory takes the observations for the first of their episodes."""
    if not hasattr(policy, "initial_carry"):
        return policy(obs)
    rows = len(next(iter(obs.values())) if isinstance(obs, dict) else obs)
    return policy(obs, carry=policy.initial_carry(rows))["action"]


def loop(agent, env, device="cpu", state=None, **options):
    """The agent's `train` generator, not yet started."""
    module, config = configured(agent, **options)
    return module.train(config, make_vec(env, config.num_envs, device=device), state)


def finished(*args, **kwargs):
    """The last `Progress` of `loop`."""
    return deque(loop(*args, **kwargs), maxlen=1)[0]


def _counts_in(draws):
    """Those that say for how many rows torch draws."""
    of_loops = [turns.rows.__self__ for draw in draws for turns in draw.loops if turns.rows]
    return of_loops + [arg for draw in draws for arg in getattr(draw.filler, "args", ()) if isinstance(arg, Count)]


def finished_on_torchs_numbers(*args, **kwargs):
    """`finished`, but a whole round's graph gets the random numbers of eager torch, and not those of a key."""

    class TorchDraws(Director):
        def play(self, block):
            lowered = block.lowered
            for count in _counts_in(lowered.recording.draws):  # Its value is the round's last integer.
                count._value = int([tensor for tensor in block.inputs if tensor.dtype == torch.int32][-1])
            lowered.runner = lowered.runner or Runner([lowered], self.library.programs, looped=True)
            return lowered.runner.run(block.inputs)

    with TorchDraws().directing(), mock.patch("tandemrl.agents.rounds.draw_keys"):
        return finished(*args, **kwargs)


def learned(progress):
    """The networks and optimizer states."""
    state = progress.state_dict()
    return {
        name: part["state"] if "optimizer" in name else part
        for name, part in state.items()
        if isinstance(part, dict) and name not in ("collector", "replay")
    }
