"""The ways of stepping envs that `tandemrl bench` compares, each as a function that runs one rollout."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import gymnasium
import jax
import numpy as np
import torch
from torch import nn

from tandemrl.bridge.collector import Collector
from tandemrl.bridge.interop.devices import jax_device
from tandemrl.bridge.vector import VectorEnv, make_vec
from tandemrl.experiments.bench import gymnasium_peer
from tandemrl.experiments.bench.scan import make_rollout
from tandemrl.jaxenvs.keys import seed_data
from tandemrl.jaxenvs.registry import make
from tandemrl.jaxenvs.wrappers.batched import Batched

EPSILON = 0.1
ROLLOUT_STEPS = 64
ROLLOUT_TRANSITIONS = 2**18  # bounds a batch's memory
GYMNASIUM_TRANSITIONS = 2**10  # bounds a call's time; Gymnasium's rate does not depend on the rollout's length


@dataclass(frozen=True)
class Side:
    """One way of stepping envs, ready to be timed.

    Attributes:
        name: A key of `report.SIDES`.
        policy: Whether a network chooses the actions. Otherwise they are random.
        steps: The length of a rollout.
        rollout: Takes `steps` steps in every env.
    """

    name: str
    policy: bool
    steps: int
    rollout: Callable[[], Any]


class EpsilonGreedy(nn.Module):
    """DQN's acting policy, with hidden layers of 120 and 84 units."""

    def __init__(self, inputs: int, actions: int) -> None:
        super().__init__()
        self.actions = actions
        self.q = nn.Sequential(nn.Linear(inputs, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, actions))

    def forward(self, obs: torch.Tensor, epsilon: torch.Tensor | float) -> torch.Tensor:
        greedy = self.q(obs.float()).argmax(-1)
        explore = torch.rand(greedy.shape, device=obs.device) < epsilon
        return torch.where(explore, self.random(obs), greedy)

    def random(self, obs: torch.Tensor) -> torch.Tensor:
        """Uniformly random actions."""
        return torch.randint(self.actions, obs.shape[:1], device=obs.device)


def make_policy(env_id: str, device: torch.device) -> EpsilonGreedy:
    """A policy for the env, with the same weights every time."""
    env: Any = make(env_id)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return EpsilonGreedy(env.observation_space.shape[0], int(env.action_space.n)).to(device)


def stepped(
    name: str, envs: gymnasium.vector.VectorEnv, steps: int, act: Callable[[Any], Any], drawn: np.ndarray | torch.Tensor
) -> list[Side]:
    """A vector env stepped from Python: on the actions `drawn` beforehand, and on those of the policy."""
    obs, _ = envs.reset(seed=0)
    rows = list(drawn[:steps])

    def without_policy() -> None:
        nonlocal obs
        for actions in rows:
            obs = envs.step(actions)[0]

    @torch.no_grad()
    def with_policy() -> None:
        nonlocal obs
        for _ in range(steps):
            obs = envs.step(act(obs))[0]

    return [Side(name, False, steps, without_policy), Side(name, True, steps, with_policy)]


def fused(envs: VectorEnv, steps: int, policy: EpsilonGreedy, epsilon: float = EPSILON) -> list[Side]:
    """The fused collector: on random actions, and on those of the policy."""
    random = Collector(envs, policy.random, steps=steps, mode="fused")
    greedy = Collector(envs, policy, steps=steps, mode="fused")
    return [
        Side("fused", False, steps, random.collect),
        Side("fused", True, steps, lambda: greedy.collect(epsilon=epsilon)),
    ]


def scanned(env_id: str, num_envs: int, steps: int, policy: EpsilonGreedy, epsilon: float = EPSILON) -> Side:
    """The same rollout as the fused collector's, written by hand in JAX."""
    envs = Batched(make(env_id), num_envs)
    program = make_rollout(envs, steps)
    linear = [layer for layer in policy.q if isinstance(layer, nn.Linear)]
    device = jax_device(linear[0].weight.device)
    weights = [(layer.weight.T.numpy(force=True).copy(), layer.bias.numpy(force=True)) for layer in linear]
    start = (*jax.jit(envs.reset)(seed_data(0)), jax.random.key(0))
    layers, epsilon_array, carry = jax.device_put((weights, np.float32(epsilon), start), device)

    def rollout() -> dict[str, jax.Array]:
        nonlocal carry
        carry, batch = program(layers, epsilon_array, carry)
        return jax.block_until_ready(batch)

    return Side("scan", True, steps, rollout)


def build(env_id: str, num_envs: int, device: torch.device, cleanup: ExitStack) -> list[Side]:
    """Every side that fits this env count, all on one policy."""
    policy = make_policy(env_id, device)
    steps = min(max(ROLLOUT_TRANSITIONS // num_envs, 1), ROLLOUT_STEPS)
    gymnasium_steps = min(max(GYMNASIUM_TRANSITIONS // num_envs, 1), steps)
    drawn = np.random.default_rng(0).integers(policy.actions, size=(steps, num_envs))

    def act_on_numpy(obs: np.ndarray) -> np.ndarray:
        return policy(torch.from_numpy(obs).to(device), EPSILON).cpu().numpy()

    peers: dict[str, Callable[[str, int], gymnasium.vector.VectorEnv]] = {"sync": gymnasium_peer.make_sync}
    if num_envs <= gymnasium_peer.async_limit():
        peers["async"] = gymnasium_peer.make_async
    sides = []
    for name, make_peer in peers.items():
        peer = cleanup.enter_context(closing(make_peer(env_id, num_envs)))
        sides += stepped(name, peer, gymnasium_steps, act_on_numpy, drawn)

    step_envs = make_vec(env_id, num_envs, device=device)
    fused_envs = make_vec(env_id, num_envs, device=device)
    sides += stepped("step", step_envs, steps, lambda obs: policy(obs, EPSILON), torch.from_numpy(drawn).to(device))
    return [*sides, *fused(fused_envs, steps, policy), scanned(env_id, num_envs, steps, policy)]
