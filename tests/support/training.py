"""Runs an agent's loop without a run folder."""

import importlib
from collections import deque

from gymnasium import spaces
from probes import UNIT

from tandemrl import make_vec

AGENTS = ["dqn", "ddpg", "sac"]
SMALL = {"hidden_sizes": (16,), "batch_size": 32, "train_frequency": 1, "num_envs": 4, "num_steps": 8}


def actions_for(agent):
    return spaces.Discrete(2) if agent == "dqn" else UNIT


def loop(agent, env, device="cpu", state=None, **options):
    module = importlib.import_module(f"tandemrl.agents.{agent}")
    config = module.Config(**SMALL | options)
    return module.train(config, make_vec(env, config.num_envs, device=device), state)


def finished(*args, **kwargs):
    return deque(loop(*args, **kwargs), maxlen=1)[0]
