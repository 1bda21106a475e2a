"""Fits any callable to the collector's policy protocol for an evaluation, and decides whether it may be compiled."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from tandemrl._errors import InputError
from tandemrl.agents.action_ranges import is_bounded
from tandemrl.agents.masks import Choices
from tandemrl.agents.observations import MASK, has_part
from tandemrl.bridge.envs.actions import Actions, as_tensor
from tandemrl.bridge.interop.devices import default_generator
from tandemrl.jaxenvs.core import Env
from tandemrl.jaxenvs.spaces import space_bounds, space_structs
from tandemrl.jaxenvs.wrappers.legal import CHOICE_SPACES

Act = Callable[..., dict[str, Any]]
"""A policy that returns a tensor under "action" and, if it was given a carry, the next one under "carry"."""

GENERATORS = threading.RLock()
"""Torch's default generators serve all threads. Whoever seeds them, or counts on their stream, holds this meanwhile."""


class RandomActions(nn.Module):
    """A policy that acts uniformly at random, among the actions that any action mask allows."""

    low: Tensor
    high: Tensor

    def __init__(self, env: Env, actions: Actions, generator: torch.Generator) -> None:
        super().__init__()
        space = env.action_space
        if isinstance(space, spaces.Box) and not is_bounded(space):
            raise InputError(f"Random actions need a bounded action space, not {space}.")
        self.shape = actions.shape
        self.discrete = actions.discrete
        self.choices = masked_choices(env, generator.device)
        self.generator = generator
        for name, bound in zip(("low", "high"), space_bounds(space), strict=True):
            tensor = as_tensor(bound.astype(space_structs(space).dtype))
            self.register_buffer(name, tensor.to(generator.device, actions.dtype))

    def forward(self, obs: Any) -> Tensor:
        if self.choices is not None:
            legal = self.choices.legal(obs)
            return self.choices.action(torch.where(legal, self.uniform(legal.shape), -1.0).argmax(-1))
        if self.discrete:
            offset = (self.uniform(self.shape) * (self.high - self.low + 1)).long()
            return torch.minimum(self.low + offset, self.high)
        share = self.uniform(self.shape)
        return (1 - share) * self.low + share * self.high

    def uniform(self, shape: tuple[int, ...]) -> Tensor:
        """Numbers in [0, 1) from this policy's own generator."""
        return torch.rand(shape, generator=self.generator, device=self.low.device, dtype=torch.float32)


def masked_choices(env: Env, device: torch.device) -> Choices | None:
    """The env's choices, if it has an action mask. A mask that does not fit them raises `InputError`."""
    if has_part(env.observation_space, MASK) and isinstance(env.action_space, CHOICE_SPACES):
        return Choices(env.observation_space, env.action_space).to(device)
    return None


def initial_carry(policy: object, num_envs: int) -> Any:
    """The memory that the policy's episodes start with, or `None` if it has none."""
    make = getattr(policy, "initial_carry", None)
    if make is not None and not callable(make):
        raise InputError(f"A policy's initial_carry must be a method that takes num_envs, not a {type(make).__name__}.")
    return make(num_envs) if make else None


def without_extras(policy: Callable[..., Any]) -> Act:
    """`policy` as an `Act`. It may itself return arrays, lists, or a dict with any extras."""

    def act(obs: Any, **memory: Any) -> dict[str, Any]:
        output = policy(obs, **memory)
        is_dict = hasattr(output, "get")
        carry = output.get("carry", None) if is_dict else None
        if memory and carry is None:
            raise InputError('A policy with initial_carry must return a dict with "action" and the next "carry".')
        if not memory and carry is not None:
            message = 'The policy returns a "carry" but has no initial_carry(num_envs), so it plays without memory.'
            warnings.warn(message, stacklevel=1)
        action = as_tensor(output.get("action", output) if is_dict else output)
        return {"action": action, "carry": carry} if memory else {"action": action}

    return act


def epsilon_greedy(policy: Act, epsilon: float, random: RandomActions, actions: Actions) -> Act:
    """`policy`, with each env's action replaced by a random one with chance `epsilon`."""

    def act(obs: Any, **memory: Any) -> dict[str, Any]:
        substitutes = random(obs)  # first, since the policy may write into `obs`
        output = policy(obs, **memory)
        chosen = output["action"].to(substitutes.device)
        actions.check_shape(chosen.shape)
        if epsilon == 1:  # Drawing no more numbers keeps these the same episodes as those of `random` alone.
            return output | {"action": substitutes}
        explores = random.uniform((len(chosen), *[1] * (chosen.ndim - 1))) < epsilon
        chosen = chosen if chosen.is_floating_point() else chosen.long()
        return output | {"action": torch.where(explores, substitutes, chosen)}

    return act


def may_compile(policy: object, users_code: bool) -> bool:
    """Whether `policy` is a module of at most 32 bits that has no hooks and, unless `users_code`, no user's code.

    Only torch's and tandemrl's own modules are known to have no side effects. Trying to lower one of the user's would
    not tell, since that cannot see everything that Python code may do, such as printing.
    """
    if not isinstance(policy, nn.Module) or any(map(_has_hooks, (nn.modules.module, *policy.modules()))):
        return False
    if any(tensor.dtype == torch.float64 for tensor in (*policy.parameters(), *policy.buffers())):
        return False
    return users_code or all(
        type(module).__module__.startswith(("torch.nn.", "tandemrl.")) and not any(map(callable, vars(module).values()))
        for module in policy.modules()
    )


def _has_hooks(owner: object) -> bool:
    """Whether a module, or torch for all modules, has hooks on `forward`. Torch has no public way to ask."""
    return any(hooks for name, hooks in vars(owner).items() if name.endswith(("forward_hooks", "forward_pre_hooks")))


@contextlib.contextmanager
def evaluating(policy: object, seed: int, device: torch.device) -> Iterator[None]:
    """Eval mode, no gradients and seeded generators, all undone afterwards."""
    modes = {module: module.training for module in policy.modules()} if isinstance(policy, nn.Module) else {}
    try:
        if isinstance(policy, nn.Module):
            policy.eval()
        with GENERATORS, torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.default_generator.manual_seed(seed)
            default_generator(device).manual_seed(seed)
            yield
    finally:
        for module, training in modes.items():
            module.training = training
