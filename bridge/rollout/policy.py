"""The policy protocol: how collection and evaluation call a policy, and what it may return."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from tandemrl._errors import InputError
from tandemrl.bridge.envs.actions import Actions
from tandemrl.bridge.interop import trees

ENV_ENTRIES = ("obs", "reward", "next_obs", "terminated", "truncated", "episode_return", "episode_length", "info")
"""The entries of a batch that come from the envs. A policy's extras need other names."""
_HOST = torch.device("cpu")


class Memory:
    """What a collector keeps between rollouts, besides its envs' state.

    Attributes:
        carry: The policy's.
        episode_counts: The envs' after the last rollout. An env that has begun an episode since then needs a new carry.
    """

    def __init__(self, carry: list[Tensor], episode_counts: Tensor) -> None:
        self.carry = carry
        self.episode_counts = episode_counts
        self._homes: list[Tensor] = []

    def __tandemrl_parts__(self) -> tuple[Any, ...]:
        """A recording has its tensors through a proxy."""
        return ()

    def settle(self) -> list[Tensor]:
        """Moves the attributes into lasting tensors, which a compiled function can change in place. Returns those."""
        tensors = [self.episode_counts, *self.carry]
        with torch.inference_mode(False):
            self._homes = self._homes or [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in tensors]
        for home, tensor in zip(self._homes, tensors, strict=True):
            if home is not tensor:
                home.copy_(tensor)
        self.episode_counts, *self.carry = self._homes
        return self._homes


class Policy:
    """The user's policy behind one signature, with checks on what it returns.

    Args:
        function: Called as `function(obs, **keywords)`. It returns actions, or a dict with "action" and extras.
        actions: The envs' rules for a batch of actions.
        carry: The initial value of the policy's memory, or `None`. Past this class, a carry is a flat list of tensors.
        device: Where the envs' tensors lie.
        marks: The envs' entries of a batch besides `ENV_ENTRIES`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        actions: Actions,
        carry: Any,
        device: torch.device,
        marks: tuple[str, ...] = (),
    ) -> None:
        if not callable(function):
            raise InputError(f"A policy is a function or nn.Module from observations to actions, not {function!r}.")
        self.function = function
        self._actions = actions
        self._device = device
        self._taken = *ENV_ENTRIES, *marks
        self._rows = actions.shape[0]
        self._floats: set[str] = set()  # keywords
        tensors, self._carry_spec = trees.flatten(carry)
        self.initial_carry = [tensor.detach().to(device, copy=True) for tensor in tensors]
        if carry is not None and (
            trees.statics(self._carry_spec) or any(t.shape[:1] != (self._rows,) for t in tensors)
        ):
            raise InputError(
                f"carry must be a tensor, or a dict or tuple of them, with {self._rows} rows: one for each env."
            )

    def __tandemrl_parts__(self) -> tuple[Any, ...]:
        """What a recording has of it."""
        return self.function, self._carry_spec, *self.initial_carry

    def keywords(self, values: dict[str, Any]) -> dict[str, Tensor]:
        """Numbers as 0-d tensors on the host. A keyword that was a float stays one, so `epsilon=0` compiles nothing."""
        tensors = {}
        for name, value in sorted(values.items()):
            if name == "carry":
                raise InputError("Give the carry's initial value to the Collector, not to collect().")
            if isinstance(value, Tensor):
                tensors[name] = value.detach() if value.is_cpu else value.detach().to(self._device)
            elif isinstance(value, bool | np.bool_):
                tensors[name] = torch.scalar_tensor(bool(value), dtype=torch.bool, device=_HOST)
            elif isinstance(value, int | np.integer) and name not in self._floats:
                tensors[name] = torch.scalar_tensor(int(value), dtype=torch.int64, device=_HOST)
            elif isinstance(value, float | numbers.Real):
                self._floats.add(name)
                tensors[name] = torch.scalar_tensor(float(value), dtype=torch.float32, device=_HOST)
            else:
                raise InputError(f"collect({name}=...) takes a number or a tensor, not {type(value).__name__}.")
        return tensors

    def on_device(self, keywords: dict[str, Tensor]) -> dict[str, Tensor]:
        """The keywords as the policy gets them, beside its observations."""
        return {name: tensor.to(self._device) for name, tensor in keywords.items()}

    def __call__(
        self, obs: Any, carry: list[Tensor], keywords: dict[str, Tensor]
    ) -> tuple[Tensor, dict[str, Any], list[Tensor]]:
        """The actions, the extras to record, and the next carry."""
        if self.initial_carry:
            keywords = {**keywords, "carry": trees.unflatten(self._carry_spec, carry)}
        result = self.function(obs, **keywords)
        extras = dict(result.items()) if isinstance(result, Mapping | TensorDictBase) else {"action": result}
        if "action" not in extras:
            raise InputError(f'The policy returned a dict without "action"; its keys are {list(extras)}.')
        action = extras.pop("action")
        if isinstance(action, np.ndarray):
            action = torch.as_tensor(action.copy(), device=self._device)
        if not isinstance(action, Tensor):
            raise InputError(f'The policy must return a tensor, or a dict with "action", not {type(action).__name__}.')
        self._actions.check_shape(action.shape)
        clashes = extras.keys() & self._taken
        if clashes:
            raise InputError(
                f"The policy returned {sorted(clashes)}, which the batch has already. Choose another name."
            )
        next_carry = self._next_carry(extras)
        for name, extra in extras.items():
            tensors, spec = trees.flatten(extra)
            if trees.statics(spec) or any(tensor.shape[:1] != (self._rows,) for tensor in tensors):
                raise InputError(
                    f"The policy's extra {name!r} must be a tensor with {self._rows} rows: one for each env."
                )
        return action, extras, next_carry

    def restarted(self, carry: list[Tensor], ended: Tensor) -> list[Tensor]:
        """`carry`, back at its initial value in the rows of the envs that have `ended`."""
        pairs = zip(self.initial_carry, carry, strict=True)
        return [torch.where(ended.view(-1, *[1] * (start.ndim - 1)), start, value) for start, value in pairs]

    def _next_carry(self, extras: dict[str, Any]) -> list[Tensor]:
        """Takes the next carry out of `extras`, and checks it against the initial one."""
        if not self.initial_carry:
            if "carry" in extras:
                raise InputError('The policy returned "carry", but the Collector has no carry= to start from.')
            return []
        if "carry" not in extras:
            raise InputError('With carry=, the policy must return a dict that has the next one under "carry".')
        carry = extras.pop("carry")
        if (
            isinstance(carry, Mapping)
            and isinstance(self._carry_spec, trees.Branch)
            and set(carry) == set(self._carry_spec.keys)
        ):
            carry = {key: carry[key] for key in self._carry_spec.keys}
        tensors, _ = trees.flatten(carry)
        found = [(tuple(t.shape), t.dtype) for t in tensors]
        wanted = [(tuple(t.shape), t.dtype) for t in self.initial_carry]
        if found != wanted:
            raise InputError(f"The policy returned a carry of {found}, but it started as {wanted}.")
        return tensors

    def recorded(self, extras: dict[str, Any], carry: list[Tensor]) -> dict[str, Any]:
        """The batch's entries for the extras and for the carry that the policy was given."""
        if carry:
            extras = {**extras, "carry": trees.unflatten(self._carry_spec, carry)}
        return _by_name(extras)


def _by_name(tree: Any) -> Any:
    """`tree` as nested dicts. A TensorDict holds no tuples, so their items go under "0", "1" and so on."""
    if isinstance(tree, Tensor):
        return tree
    items = enumerate(tree) if isinstance(tree, list | tuple) else tree.items()
    return {str(key): _by_name(value) for key, value in items}
