"""Scores a policy on whole episodes."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from tandemrl._errors import InputError
from tandemrl.bridge.envs.actions import Actions
from tandemrl.bridge.interop.devices import default_generator, resolve_device
from tandemrl.experiments.evaluation import media
from tandemrl.experiments.evaluation.actions import placeholders, randomize
from tandemrl.experiments.evaluation.players import HostPlayer, JaxPlayer
from tandemrl.jaxenvs.adapters.host import HostEnv
from tandemrl.jaxenvs.core import Env
from tandemrl.jaxenvs.parameters import integer
from tandemrl.jaxenvs.registry import as_env

_MAX_SLOTS = 1024
_MAX_HOST_SLOTS = 10
_FALLBACK_STEP_LIMIT = 10_000
_GIF_FRAMES = 60
_GIF_STEPS = 240


@dataclass(frozen=True, kw_only=True, eq=False)
class Scores:
    """The three arrays have one entry per episode."""

    returns: np.ndarray
    lengths: np.ndarray
    terminated: np.ndarray
    """Whether the episode reached a true end, rather than a time limit."""

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        return float(self.returns.std())

    def __repr__(self) -> str:
        return f"Scores(episodes={len(self.returns)}, mean={self.mean:.6g}, std={self.std:.6g})"


def evaluate(
    policy: Callable[[Any], Any],
    env_id: str | Env,
    *,
    episodes: int = 100,
    seed: int = 0,
    epsilon: float = 0.0,
    max_steps: int | None = None,
    env_kwargs: dict[str, Any] | None = None,
    device: str | torch.device | None = None,
) -> Scores:
    """Plays `episodes` whole episodes.

    Args:
        policy: Any callable from a batch of observations to actions, or to a dict with "action".
        env_id: An id, an `Env` or a `FuncEnv`.
        seed: Seeds the env, `epsilon` and the policy's draws from torch. The caller's generators are left alone.
        epsilon: The chance of a random action at each step.
        max_steps: Cuts episodes off earlier than the env's own limit. Without either, the limit is 10,000 steps.
        device: Where observations arrive. By default, the device of the policy's weights.
    """
    env = as_env(env_id, env_kwargs)
    if device is None and isinstance(policy, nn.Module):
        device = next((tensor.device for tensor in (*policy.parameters(), *policy.buffers())), None)
    evaluator = Evaluator(env, episodes, resolve_device(device), max_steps)
    scores = evaluator.run(policy, seed, epsilon)
    if max_steps is None and (cut := evaluator.capped(scores)):
        message = f"{cut} episodes were cut off at {_FALLBACK_STEP_LIMIT:,} steps. max_steps sets another limit."
        warnings.warn(message, stacklevel=2)
    return scores


class Evaluator:
    """The policy runs in torch between steps, so the JAX programs do not depend on it and can be compiled early."""

    def __init__(self, env: Env, episodes: int, device: torch.device, max_steps: int | None = None) -> None:
        self._env = env
        self._device = device
        self._episodes = integer("episodes", episodes, minimum=1)
        self._slots = min(self._episodes, _MAX_HOST_SLOTS if isinstance(env, HostEnv) else _MAX_SLOTS)
        self._actions = Actions(env.action_space, self._slots)
        max_steps = None if max_steps is None else integer("max_steps", max_steps, minimum=1)
        limits = [limit for limit in (env.max_episode_steps, max_steps) if limit is not None]
        self._limit = min(limits, default=_FALLBACK_STEP_LIMIT)
        arguments = self._slots, self._limit, device
        self._player = HostPlayer(env, *arguments) if isinstance(env, HostEnv) else JaxPlayer(env, *arguments)
        self._filmed: list[Any] = []

    def compile(self) -> None:
        """Optional. It touches only JAX, so it may run in a thread while torch trains."""
        self._player.compile()

    def run(self, policy: Callable[[Any], Any], seed: int, epsilon: float = 0.0, *, film: bool = False) -> Scores:
        """With `film`, keeps the start of the first episode for `write_gif`."""
        if not 0 <= epsilon <= 1:
            raise InputError(f"epsilon must be between 0 and 1, not {epsilon}.")
        space = self._env.action_space
        explorer = np.random.default_rng(seed)
        # Each slot owes a fixed number of episodes. Taking the first ones to end would favour short episodes.
        entry = np.arange(self._slots)
        returns = np.zeros(self._episodes)
        lengths = np.zeros(self._episodes, np.int64)
        terminated = np.zeros(self._episodes, bool)
        self._filmed = []
        with self._player.started(seed, film) as obs, _acting(policy, seed, self._device):
            while (owing := entry < self._episodes).any():
                if film and entry[0] == 0 and len(self._filmed) < _GIF_STEPS:
                    self._filmed.append(self._player.snapshot())
                output = policy(obs)
                actions = self._actions.on_host(output.get("action", output) if hasattr(output, "get") else output)
                if epsilon:
                    randomize(actions, explorer.random(self._slots) < epsilon, space, obs, explorer)
                obs, outcome = self._player.step(actions)
                if (ended := np.asarray(outcome[0]) & owing).any():
                    for scores, values in zip((terminated, returns, lengths), outcome[1:], strict=True):
                        scores[entry[ended]] = np.asarray(values)[ended]
                    entry[ended] += self._slots
        return Scores(returns=returns, lengths=lengths, terminated=terminated)

    def capped(self, scores: Scores) -> int:
        """How many episodes were cut off by a limit that is not the env's own."""
        if self._limit == self._env.max_episode_steps:
            return 0
        return int((~scores.terminated & (scores.lengths == self._limit)).sum())

    def summarize(self, scores: Scores, seed: int, epsilon: float = 0.0) -> dict[str, Any]:
        """The `eval` object of result.json."""
        return {
            "episodes": len(scores.returns),
            "mean": scores.mean,
            "std": scores.std,
            "mean_length": float(scores.lengths.mean()),
            "reward_per_step": float(scores.returns.sum() / scores.lengths.sum()),
            "terminated": float(scores.terminated.mean()),
            "capped": self.capped(scores),
            "max_steps": self._limit,
            "epsilon": epsilon,
            "seed": seed,
        }

    def play_randomly(self, seed: int, *, film: bool = False) -> Scores:
        """Uniformly random actions, among those that any action mask allows."""
        space = self._env.action_space
        return self.run(lambda obs: placeholders(space, self._slots), seed, 1.0, film=film)

    @property
    def renders(self) -> bool:
        return self._player.renders

    def check_rendering(self) -> None:
        """Draws one frame, so that a missing package shows before a long run."""
        with self._player.started(0, film=True):
            next(self._player.frames([self._player.snapshot()]))

    def write_gif(self, path: Path) -> None:
        stride = 1 if self._env._film_every_step else -(-len(self._filmed) // _GIF_FRAMES)
        media.write_gif(path, self._player.frames(self._filmed[::stride]))


@contextlib.contextmanager
def _acting(policy: object, seed: int, device: torch.device) -> Iterator[None]:
    """Eval mode, no gradients and seeded generators, all undone afterwards."""
    modes = {module: module.training for module in policy.modules()} if isinstance(policy, nn.Module) else {}
    try:
        if isinstance(policy, nn.Module):
            policy.eval()
        with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.default_generator.manual_seed(seed)
            default_generator(device).manual_seed(seed)
            yield
    finally:
        for module, training in modes.items():
            module.training = training
