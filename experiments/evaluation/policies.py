"""Fits any callable to the collector's policy protocol for an evaluation, and decides whether it may be compiled."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from tandemrl._errors import InputError
from tandemrl.bridge.envs.actions import Actions, as_tensor
from tandemrl.bridge.interop.devices import default_generator
from tandemrl.jaxenvs.spaces import space_bounds, space_structs


class RandomActions(nn.Module):
    """A policy that acts uniformly at random, among the actions that any action mask allows."""

    low: Tensor
    high: Tensor

    def __init__(self, space: Space, actions: Actions, generator: torch.Generator) -> None:
        super().__init__()
        if isinstance(space, spaces.Box) and not space.is_bounded():
            raise InputError(f"Random actions need a bounded action space, not {space}.")
        self.shape = actions.shape
        self.discrete = actions.discrete
        self.maskable = isinstance(space, spaces.Discrete)
        self.generator = generator
        for name, bound in zip(("low", "high"), space_bounds(space), strict=True):
            tensor = as_tensor(bound.astype(space_structs(space).dtype))
            self.register_buffer(name, tensor.to(generator.device, actions.dtype))

    def forward(self, obs: Any) -> Tensor:
        if self.maskable and isinstance(obs, dict) and "action_mask" in obs:
            allowed = obs["action_mask"].bool()
            return self.low + torch.where(allowed, self.uniform(allowed.shape), -1.0).argmax(1)
        if self.discrete:
            offset = (self.uniform(self.shape) * (self.high - self.low + 1)).long()
            return torch.minimum(self.low + offset, self.high)
        share = self.uniform(self.shape)
        return (1 - share) * self.low + share * self.high

    def uniform(self, shape: tuple[int, ...]) -> Tensor:
        """Numbers in [0, 1) from this policy's own generator."""
        return torch.rand(shape, generator=self.generator, device=self.low.device, dtype=torch.float32)


def actions_only(policy: Callable[[Any], Any]) -> Callable[[Any], Tensor]:
    """`policy`, returning only a tensor of actions. It may itself return arrays, lists, or a dict with any extras."""

    def act(obs: Any) -> Tensor:
        output = policy(obs)
        return as_tensor(output.get("action", output) if hasattr(output, "get") else output)

    return act


def epsilon_greedy(
    policy: Callable[[Any], Tensor], epsilon: float, random: RandomActions, actions: Actions
) -> Callable[[Any], Tensor]:
    """`policy`, with each env's action replaced by a random one with chance `epsilon`."""

    def act(obs: Any) -> Tensor:
        substitutes = random(obs)  # first, since the policy may write into `obs`
        chosen = policy(obs).to(substitutes.device)
        actions.check_shape(chosen.shape)
        if epsilon == 1:  # Drawing no more numbers keeps these the same episodes as those of `random` alone.
            return substitutes
        explores = random.uniform((len(chosen), *[1] * (chosen.ndim - 1))) < epsilon
        return torch.where(explores, substitutes, chosen if chosen.is_floating_point() else chosen.long())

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
        with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.default_generator.manual_seed(seed)
            default_generator(device).manual_seed(seed)
            yield
    finally:
        for module, training in modes.items():
            module.training = training
