"""Adam, AdamW, RMSprop and SGD in a form that can be recorded.

Torch's own steps read the step count on the host and bake each hyperparameter into their ops. While recording, the
steps below stand in for them. They keep torch's state under torch's keys, and read the hyperparameters from a tensor
that is refreshed before every call, so a scheduler never causes a recompile.
"""

import inspect
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer, RMSprop
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._python_dispatch import _disable_current_modes

from tandemrl.bridge.lowering.capture.dispatch_mode import Recorder

Group = dict[str, Any]
Numbers = dict[str, Any]
Slot = Callable[[str], Tensor]


def _adam_numbers(group: Group) -> Numbers:
    # Complements and logarithms are taken here, in double precision, as torch takes them.
    numbers = {"eps": group["eps"]}
    for name, beta in zip(("first", "second"), map(float, group["betas"]), strict=True):
        numbers |= {name: beta, f"{name}_rate": 1 - beta, f"log_{name}": math.log(beta) if beta else -math.inf}
    return numbers


def _adam(param: Tensor, grad: Tensor, slot: Slot, group: Group, h: Numbers) -> None:
    step = slot("step").add_(1)
    mean = slot("exp_avg")
    mean.add_((grad - mean) * h["first_rate"])
    square = slot("exp_avg_sq").mul_(h["second"]).add_(grad * h["second_rate"] * grad)
    if group["amsgrad"]:
        square = slot("max_exp_avg_sq").clamp_(min=square)
    step_size = h["lr"] / -torch.expm1(step * h["log_first"])
    debias = torch.rsqrt(-torch.expm1(step * h["log_second"]))
    param.sub_(step_size * mean / (square.sqrt() * debias + h["eps"]))


def _rmsprop_numbers(group: Group) -> Numbers:
    return {"alpha": group["alpha"], "rate": 1 - group["alpha"], "eps": group["eps"], "momentum": group["momentum"]}


def _rmsprop(param: Tensor, grad: Tensor, slot: Slot, group: Group, h: Numbers) -> None:
    slot("step").add_(1)
    square = slot("square_avg").mul_(h["alpha"]).add_(grad * h["rate"] * grad)
    if group["centered"]:
        mean = slot("grad_avg")
        mean.add_((grad - mean) * h["rate"])
        square = square - mean * mean
    direction = grad / (square.sqrt() + h["eps"])
    if group["momentum"]:
        direction = slot("momentum_buffer").mul_(h["momentum"]).add_(direction)
    param.sub_(h["lr"] * direction)


def _sgd_numbers(group: Group) -> Numbers:
    return {"momentum": group["momentum"], "undamped": 1 - group["dampening"]}


def _sgd(param: Tensor, grad: Tensor, slot: Slot, group: Group, h: Numbers) -> None:
    if group["momentum"]:
        # Torch does not dampen the first gradient, which is the one that meets an empty buffer.
        velocity = slot("momentum_buffer")
        share = torch.where(velocity.any(), h["undamped"], 1.0) if group["dampening"] else 1.0
        velocity.mul_(h["momentum"]).add_(grad * share)
        grad = grad + h["momentum"] * velocity if group["nesterov"] else velocity
    param.sub_(h["lr"] * grad)


_STEPS = {
    inspect.unwrap(Adam.step): (_adam, _adam_numbers),  # AdamW is Adam with a flag
    inspect.unwrap(RMSprop.step): (_rmsprop, _rmsprop_numbers),
    inspect.unwrap(SGD.step): (_sgd, _sgd_numbers),
}


def is_followed(optimizer: Optimizer) -> bool:
    """Whether this module stands in for the optimizer's step. Any other is recorded as it is."""
    return inspect.unwrap(type(optimizer).step) in _STEPS


def structure(group: Group) -> tuple[Any, ...]:
    """What of a parameter group decides which ops its step has."""
    switches = (
        "amsgrad",
        "centered",
        "nesterov",
        "maximize",
        "decoupled_weight_decay",
        "weight_decay",
        "momentum",
        "dampening",
    )
    return (*(bool(group.get(name)) for name in switches), group["lr"] if isinstance(group["lr"], Tensor) else None)


class Hyperparameters:
    """The numbers of one parameter group, in a tensor that the recorded step reads."""

    def __init__(self, optimizer: Optimizer, group: Group) -> None:
        self.optimizer, self._group = optimizer, group
        self.step, self._specific = _STEPS[inspect.unwrap(type(optimizer).step)]
        self._numbers = self._current()
        self._tensor = torch.tensor(list(self._numbers.values()), dtype=torch.float32, device=group["params"][0].device)

    def _current(self) -> Numbers:
        lr = self._group["lr"]
        numbers = {"weight_decay": self._group["weight_decay"], **self._specific(self._group)}
        return numbers if isinstance(lr, Tensor) else {"lr": lr, **numbers}

    def tensors(self) -> Numbers:
        return {"lr": self._group["lr"], **dict(zip(self._numbers, self._tensor.unbind(), strict=True))}

    def learning_rate(self) -> float:
        return float(self._group["lr"])

    def refresh(self) -> None:
        if (numbers := self._current()) != self._numbers:
            self._numbers = numbers
            self._tensor.copy_(torch.tensor(list(numbers.values()), dtype=torch.float32))


class StepsTaken:
    """What a lowered call has to do for the optimizers that it steps."""

    def __init__(self) -> None:
        self.hyperparameters: dict[int, Hyperparameters] = {}
        self.stepped: list[int] = []
        self.created: dict[Optimizer, dict[Tensor, dict[str, Tensor]]] = {}
        """State that an optimizer did not have yet. It is handed over only once the program has run."""

    def load(self) -> None:
        for hyperparameters in self.hyperparameters.values():
            hyperparameters.refresh()

    def store(self) -> None:
        while self.created:
            optimizer, states = self.created.popitem()
            for param, state in states.items():
                optimizer.state[param].update(state)
        for hyperparameters in self.hyperparameters.values():
            hyperparameters.optimizer._opt_called = True  # type: ignore[attr-defined]  # or schedulers warn


class Steps:
    """Takes over the optimizer steps of one recording."""

    def __init__(self, recorder: Recorder) -> None:
        self.taken = StepsTaken()
        self._recorder = recorder
        self._emptied: dict[Optimizer, list[Group]] = {}
        self._thread = threading.get_ident()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with register_optimizer_step_pre_hook(self._before), register_optimizer_step_post_hook(self._after):
            try:
                yield
            finally:
                for optimizer in list(self._emptied):
                    self._after(optimizer)

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if threading.get_ident() != self._thread or not is_followed(optimizer):
            return None
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            self._recorder.refuse(f"{type(optimizer).__name__}.step", "it has step hooks. Call them from the function.")
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in optimizer.param_groups:
                self._step(optimizer, group)
        # Torch's own step runs next, and finds nothing to do.
        self._emptied[optimizer], optimizer.param_groups = optimizer.param_groups, []
        return (optimizer,), {"closure": lambda: loss}

    def _after(self, optimizer: Optimizer, *call: Any) -> None:
        if optimizer in self._emptied:
            optimizer.param_groups = self._emptied.pop(optimizer)

    def _step(self, optimizer: Optimizer, group: Group) -> None:
        params = [param for param in group["params"] if param.grad is not None]
        if not params:
            return
        if id(group) not in self.taken.hyperparameters:
            with _disable_current_modes():
                self.taken.hyperparameters[id(group)] = Hyperparameters(optimizer, group)
        hyperparameters = self.taken.hyperparameters[id(group)]
        h = hyperparameters.tensors()
        for param in params:
            self.taken.stepped.append(id(param))
            grad = -param.grad if group["maximize"] else param.grad
            if group["weight_decay"] and group.get("decoupled_weight_decay"):
                param.mul_(1 - h["lr"] * h["weight_decay"])
            elif group["weight_decay"]:
                grad = grad + h["weight_decay"] * param
            hyperparameters.step(param, grad, self._slots(optimizer, group, param), group, h)

    def _slots(self, optimizer: Optimizer, group: Group, param: Tensor) -> Slot:
        def slot(name: str) -> Tensor:
            if (tensor := optimizer.state.get(param, {}).get(name)) is not None:
                return tensor
            created = self.taken.created.setdefault(optimizer, {}).setdefault(param, {})
            if name not in created:
                with _disable_current_modes():
                    device = param.device if group.get("fused") or group.get("capturable") else "cpu"
                    created[name] = (
                        torch.zeros((), dtype=torch.float32, device=device)
                        if name == "step"
                        else torch.zeros_like(param)
                    )
            return created[name]

        return slot
