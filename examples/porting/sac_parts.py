"""The parts of a CleanRL-style SAC that stay the same on every rung, with the settings of CleanRL's SAC."""

import argparse

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor, nn

LOG_STD_MIN = -5
LOG_STD_MAX = 2


def parse() -> argparse.Namespace:
    """Reads the flags, and seeds NumPy and torch."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--env-id", default="Pendulum-v1")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--total-timesteps", type=int, default=15_000)
    parser.add_argument("--learning-starts", type=int, default=5_000)
    parser.add_argument("--policy-lr", type=float, default=3e-4)
    parser.add_argument("--q-lr", type=float, default=1e-3)
    parser.add_argument("--buffer-size", type=int, default=1_000_000)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--gamma", type=float, default=0.99)
    parser.add_argument("--tau", type=float, default=0.005)
    parser.add_argument("--policy-frequency", type=int, default=2)
    parser.add_argument("--width", type=int, default=256, help="of each hidden layer")
    args = parser.parse_args()
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)
    return args


def network(inputs: int, width: int, outputs: int) -> nn.Module:
    """Two hidden layers."""
    hidden = nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class Critics(nn.Module):
    """Two Q-networks."""

    def __init__(self, envs: VectorEnv, width: int) -> None:
        super().__init__()
        inputs = envs.single_observation_space.shape[0] + envs.single_action_space.shape[0]
        self.first = network(inputs, width, 1)
        self.second = network(inputs, width, 1)

    def forward(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Each network's values, one for each row."""
        both = torch.cat([obs, action], 1)
        return self.first(both)[:, 0], self.second(both)[:, 0]


class Actor(nn.Module):
    """A Gaussian policy, squashed into the actions' bounds."""

    def __init__(self, envs: VectorEnv, width: int) -> None:
        super().__init__()
        space = envs.single_action_space
        self.network = network(envs.single_observation_space.shape[0], width, 2 * space.shape[0])
        self.register_buffer("action_scale", torch.tensor((space.high - space.low) / 2, dtype=torch.float32))
        self.register_buffer("action_bias", torch.tensor((space.high + space.low) / 2, dtype=torch.float32))

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Sampled actions, through which gradients flow, and their log probabilities."""
        mean, spread = self.network(obs).chunk(2, dim=1)
        log_std = LOG_STD_MIN + (LOG_STD_MAX - LOG_STD_MIN) * (spread.tanh() + 1) / 2
        normal = torch.distributions.Normal(mean, log_std.exp())
        sample = normal.rsample()
        squashed = sample.tanh()
        log_prob = normal.log_prob(sample) - torch.log(self.action_scale * (1 - squashed**2) + 1e-6)
        return self.action_bias + self.action_scale * squashed, log_prob.sum(1)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """Makes one gradient step."""
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@torch.no_grad()
def move_towards(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Moves each of the target's weights a share `tau` of the way to the source's."""
    for old, new in zip(target.parameters(), source.parameters(), strict=True):
        old.lerp_(new, tau)
