"""Stands in for the steps of torch's optimizers while recording.

Torch's own steps read the step count on the host and bake each hyperparameter into their ops. The steps in
`update_rules` keep torch's state under torch's keys, and read the hyperparameters from a tensor that is refreshed
before every call, so a scheduler never causes a recompile.
"""

import functools
import operator
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tandemrl.bridge.lowering.capture import nesting, torch_compat
from tandemrl.bridge.lowering.capture.counterparts import Counterparts
from tandemrl.bridge.lowering.capture.dispatch_mode import Recorder
from tandemrl.bridge.lowering.capture.update_rules import Group, Numbers, Tensors, update_rule

_SWITCHES = (
    "amsgrad",
    "centered",
    "nesterov",
    "maximize",
    "decoupled_weight_decay",
    "weight_decay",
    "momentum",
    "dampening",
    "differentiable",
)
_PLAIN = (bool, int, float, str, type(None))
_SCALAR_STATE = ("step", "mu_product")


def is_followed(optimizer: Optimizer) -> bool:
    """Whether this module stands in for the optimizer's step. Any other is recorded as it is."""
    return update_rule(optimizer) is not None


def groups(optimizer: Optimizer) -> tuple[Group, ...]:
    """The optimizer's parameter groups."""
    return tuple(optimizer.param_groups)


def structure(group: Group) -> tuple[Any, ...]:
    """The part of a parameter group that decides which ops its step has."""
    return (*(bool(group.get(name)) for name in _SWITCHES), group["lr"] if isinstance(group["lr"], Tensor) else None)


class Hyperparameters:
    """The numbers of one parameter group, in a tensor that the recorded step reads.

    That tensor lies on the host, so it reaches a GPU with the call's other host values, and without a wait.
    """

    def __init__(self, optimizer: Optimizer, group: Group) -> None:
        rule = update_rule(optimizer)
        assert rule is not None
        self.optimizer = optimizer
        self.rule = rule
        self.group = group
        self._numbers = self._current()
        self._plain_options: list[Any] = []
        self.tensor = torch.tensor(list(self._numbers.values()), dtype=torch.float32, device="cpu")

    def tensors(self) -> Tensors:
        """Each number as a 0-d tensor. A learning rate that is a tensor already is read where it lies."""
        numbers = self.tensor.to(self.group["params"][0].device).unbind()
        return {"lr": self.group["lr"], **dict(zip(self._numbers, numbers, strict=True))}

    def learning_rate(self) -> float:
        """The group's learning rate now."""
        return float(self.group["lr"])

    def refresh(self) -> None:
        """Copies the group's present numbers into the tensor."""
        options = list(self.group.values())
        if self._plain_options and all(map(operator.is_, options, self._plain_options)):
            return
        # A tensor or a list may change in place, so with one of those the numbers are worked out at every call.
        values = (value for name, value in self.group.items() if name not in ("params", "param_names"))
        items = (item for value in values for item in (value if type(value) is tuple else [value]))
        self._plain_options = options if all(isinstance(item, _PLAIN) for item in items) else []
        numbers = self._current()
        if numbers != self._numbers:
            self._numbers = numbers
            self.tensor.copy_(torch.tensor(list(numbers.values()), dtype=torch.float32, device="cpu"))

    def _current(self) -> Numbers:
        lr = self.group["lr"]
        numbers = {"weight_decay": self.group["weight_decay"], **self.rule.numbers(self.group)}
        if not isinstance(lr, Tensor):
            numbers = {"lr": lr, **numbers}
        return {name: float(value) for name, value in numbers.items()}


class StepsTaken:
    """What a lowered call has to do for the optimizers that it steps."""

    def __init__(self) -> None:
        self.hyperparameters: dict[int, Hyperparameters] = {}
        """By the id of their parameter group."""
        self.stepped: list[int] = []
        """The id of each parameter that is updated, in order."""
        self.created: dict[Optimizer, dict[Tensor, dict[str, Tensor]]] = {}
        """State that an optimizer did not have yet. It is handed over only once the program has run."""

    def moved(self, other: Counterparts) -> "StepsTaken":
        """The same steps, of the counterparts of these optimizers."""
        steps = StepsTaken()
        for ours in self.hyperparameters.values():
            theirs = Hyperparameters(other.of(ours.optimizer), other.of(ours.group))
            other.pair(ours.tensor, theirs.tensor)
            steps.hyperparameters[id(theirs.group)] = theirs
        steps.stepped = [id(other.by_id(parameter)) for parameter in self.stepped]
        for optimizer, states in self.created.items():
            steps.created[other.of(optimizer)] = {
                other.of(parameter): {name: other.or_copy(tensor) for name, tensor in state.items()}
                for parameter, state in states.items()
            }
        return steps

    def load(self) -> None:
        """Before a call, takes in the hyperparameters as they are now."""
        for hyperparameters in self.hyperparameters.values():
            hyperparameters.refresh()

    def store(self) -> None:
        """After a call, leaves the optimizers as their own steps would have."""
        while self.created:
            optimizer, states = self.created.popitem()
            for param, state in states.items():
                optimizer.state[param].update(state)
        for hyperparameters in self.hyperparameters.values():
            torch_compat.mark_stepped(hyperparameters.optimizer)


class Steps:
    """Takes over the optimizer steps of one recording."""

    def __init__(self, recorder: Recorder) -> None:
        self.taken = StepsTaken()
        self._recorder = recorder
        self._hidden_groups: dict[Optimizer, list[Group]] = {}
        self._thread = threading.get_ident()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """A context in which this thread's calls of `optimizer.step()` come here."""
        with register_optimizer_step_pre_hook(self._before_step), register_optimizer_step_post_hook(self._after_step):
            try:
                yield
            finally:
                for optimizer in list(self._hidden_groups):
                    self._after_step(optimizer)

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if threading.get_ident() != self._thread or not is_followed(optimizer):
            return None
        what = f"{type(optimizer).__name__}.step"
        if torch_compat.has_step_hooks(optimizer):
            self._recorder.refuse(what, "it has step hooks. Call them from the function.")
        if any(group.get("differentiable") for group in optimizer.param_groups):
            self._recorder.refuse(what, "it is differentiable. Write the update with tensor ops.")
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in optimizer.param_groups:
                self._step(optimizer, group)
        # Torch's own step runs next, and finds nothing to do.
        self._hidden_groups[optimizer] = optimizer.param_groups
        optimizer.param_groups = []
        return (optimizer,), {"closure": lambda: loss}

    def _after_step(self, optimizer: Optimizer, *call: Any) -> None:
        if optimizer in self._hidden_groups:
            optimizer.param_groups = self._hidden_groups.pop(optimizer)

    def _step(self, optimizer: Optimizer, group: Group) -> None:
        params = [param for param in group["params"] if param.grad is not None]
        if not params:
            return
        if id(group) not in self.taken.hyperparameters:
            with torch_compat.without_dispatch_modes():
                self.taken.hyperparameters[id(group)] = Hyperparameters(optimizer, group)
        hyperparameters = self.taken.hyperparameters[id(group)]
        h = hyperparameters.tensors()
        if (nest := nesting.current()) and optimizer in nest.learning_rates:
            h["lr"] = nest.learning_rates[optimizer].to(params[0].device)
        for param in params:
            self.taken.stepped.append(id(param))
            grad = -param.grad if group["maximize"] else param.grad
            if group["weight_decay"] and group.get("decoupled_weight_decay"):
                param.mul_(1 - h["lr"] * h["weight_decay"])
            elif group["weight_decay"]:
                grad = grad + h["weight_decay"] * param
            hyperparameters.rule.update(param, grad, functools.partial(self._state, optimizer, group, param), group, h)

    def _state(self, optimizer: Optimizer, group: Group, param: Tensor, name: str, initial: float = 0.0) -> Tensor:
        """One tensor of a parameter's state, made as torch would make it if the optimizer has none yet."""
        existing = optimizer.state.get(param, {}).get(name)
        if existing is not None:
            return existing
        created = self.taken.created.setdefault(optimizer, {}).setdefault(param, {})
        if name not in created:
            with torch_compat.without_dispatch_modes():
                if name in _SCALAR_STATE:
                    device = param.device if group.get("fused") or group.get("capturable") else "cpu"
                    created[name] = torch.full((), initial, dtype=torch.float32, device=device)
                else:
                    created[name] = torch.full_like(param, initial)
        return created[name]
