"""The parts of a CleanRL-style DQN that stay the same on every rung, with the settings of CleanRL's dqn.py."""

import argparse
import random

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import nn


def parse() -> argparse.Namespace:
    """Reads the flags, and seeds Python, NumPy and torch."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--env-id", default="CartPole-v1")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--total-timesteps", type=int, default=500_000)
    parser.add_argument("--learning-starts", type=int, default=10_000)
    parser.add_argument("--learning-rate", type=float, default=2.5e-4)
    parser.add_argument("--buffer-size", type=int, default=10_000)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--gamma", type=float, default=0.99)
    parser.add_argument("--train-frequency", type=int, default=10)
    parser.add_argument("--target-network-frequency", type=int, default=500)
    args = parser.parse_args()
    random.seed(args.seed)
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)
    return args


def make_q_network(envs: VectorEnv) -> nn.Module:
    """Hidden layers of 120 and 84, and one output for each action."""
    inputs = envs.single_observation_space.shape[0]
    actions = envs.single_action_space.n
    return nn.Sequential(nn.Linear(inputs, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, actions))


def epsilon_at(share_done: float) -> float:
    """The chance of a random action. It falls from 1 to 0.05 over the first half of the run."""
    return max(1 - 0.95 * share_done / 0.5, 0.05)
