"""The update of each of torch's optimizers, written without reading a tensor on the host.

Each optimizer has two functions here. The first picks the numbers that its update needs from a parameter group. It
takes complements and logarithms too, in double precision, as torch does. The second is the update of one parameter,
which gets those numbers as 0-d tensors in `h`, and the parameter's state under torch's keys from `state`.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, optim

Group = dict[str, Any]
Numbers = dict[str, float]
Tensors = dict[str, Tensor]


class State(Protocol):
    """Gives one tensor of a parameter's optimizer state, which starts filled with `initial`."""

    def __call__(self, name: str, initial: float = 0.0) -> Tensor: ...


class UpdateRule(NamedTuple):
    """One optimizer's two functions."""

    numbers: Callable[[Group], Numbers]
    update: Callable[[Tensor, Tensor, State, Group, Tensors], None]


def _log(beta: float) -> float:
    return math.log(beta) if beta else -math.inf


def _bias_correction(step: Tensor, log_beta: Tensor) -> Tensor:
    """1 - βᵗ, which float32 could not take directly for a β near 1."""
    return -torch.expm1(step * log_beta)


def _adam_numbers(group: Group) -> Numbers:
    numbers = {"eps": group["eps"]}
    for name, beta in zip(("first", "second"), map(float, group["betas"]), strict=True):
        numbers |= {name: beta, f"{name}_rate": 1 - beta, f"log_{name}": _log(beta)}
    return numbers


def _first_moment(grad: Tensor, state: State, h: Tensors) -> Tensor:
    mean = state("exp_avg")
    return mean.add_((grad - mean) * h["first_rate"])


def _second_moment(grad: Tensor, state: State, h: Tensors) -> Tensor:
    return state("exp_avg_sq").mul_(h["second"]).add_(grad * h["second_rate"] * grad)


def _adam(param: Tensor, grad: Tensor, state: State, group: Group, h: Tensors) -> None:
    step = state("step").add_(1)
    mean = _first_moment(grad, state, h)
    square = _second_moment(grad, state, h)
    if group["amsgrad"]:
        square = state("max_exp_avg_sq").clamp_(min=square)
    step_size = h["lr"] / _bias_correction(step, h["log_first"])
    debias = torch.rsqrt(_bias_correction(step, h["log_second"]))
    param.sub_(step_size * mean / (square.sqrt() * debias + h["eps"]))


def _radam_numbers(group: Group) -> Numbers:
    beta = float(group["betas"][1])
    rho_limit = 2 / (1 - beta) - 1
    rho_scale = -2 / _log(beta)
    rho = {"rho_limit": rho_limit, "rho_scale": rho_scale, "rho_offset": rho_limit - rho_scale}
    return _adam_numbers(group) | rho


def _radam(param: Tensor, grad: Tensor, state: State, group: Group, h: Tensors) -> None:
    step = state("step").add_(1)
    mean = _first_moment(grad, state, h)
    square = _second_moment(grad, state, h)
    # The paper's ρₜ = ρ∞ - 2tβᵗ/(1 - βᵗ) is a small difference of large numbers, which float32 would lose. With
    # x = -t log β it is offset + scale·(1 - x/(eˣ - 1)), and the last factor has a series for small x.
    x = -step * h["log_second"]
    series = x * (1 / 2 - x * (1 / 12 - x * x * (1 / 720 - x * x / 30240)))
    rho = h["rho_offset"] + h["rho_scale"] * torch.where(x < 0.5, series, 1 - x / x.expm1())
    limit = h["rho_limit"]
    rectifier = ((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)).sqrt()
    adaptive = rectifier * _bias_correction(step, h["log_second"]).sqrt() / (square.sqrt() + h["eps"])
    step_size = h["lr"] / _bias_correction(step, h["log_first"])
    param.sub_(step_size * mean * torch.where(rho > 5, adaptive, 1.0))


def _nadam_numbers(group: Group) -> Numbers:
    return _adam_numbers(group) | {"log_momentum_decay": group["momentum_decay"] * math.log(0.96)}


def _nadam(param: Tensor, grad: Tensor, state: State, group: Group, h: Tensors) -> None:
    step = state("step").add_(1)
    mu, next_mu = (h["first"] * (1 - 0.5 * torch.exp(t * h["log_momentum_decay"])) for t in (step, step + 1))
    product = state("mu_product", 1.0).mul_(mu)
    mean = _first_moment(grad, state, h)
    square = _second_moment(grad, state, h)
    direction = grad * ((1 - mu) / (1 - product)) + mean * (next_mu / (1 - product * next_mu))
    param.sub_(h["lr"] * direction / ((square / _bias_correction(step, h["log_second"])).sqrt() + h["eps"]))


def _adamax(param: Tensor, grad: Tensor, state: State, group: Group, h: Tensors) -> None:
    step = state("step").add_(1)
    mean = _first_moment(grad, state, h)
    largest = state("exp_inf").mul_(h["second"]).clamp_(min=grad.abs() + h["eps"])
    param.sub_(h["lr"] / _bias_correction(step, h["log_first"]) * mean / largest)


def _adagrad_numbers(group: Group) -> Numbers:
    return {"lr_decay": group["lr_decay"], "eps": group["eps"]}


def _adagrad(param: Tensor, grad: Tensor, state: State, group: Group, h: Tensors) -> None:
    step = state("step").add_(1)
    total = state("sum", group["initial_accumulator_value"]).add_(grad * grad)
    param.sub_(h["lr"] / (1 + (step - 1) * h["lr_decay"]) * grad / (total.sqrt() + h["eps"]))


def _adadelta_numbers(group: Group) -> Numbers:
    return {"rho": group["rho"], "rate": 1 - group["rho"], "eps": group["eps"]}


def _adadelta(param: Tensor, grad: Tensor, state: State, group: Group, h: Tensors) -> None:
    state("step").add_(1)
    square = state("square_avg").mul_(h["rho"]).add_(grad * h["rate"] * grad)
    delta = (state("acc_delta") + h["eps"]).sqrt() / (square + h["eps"]).sqrt() * grad
    state("acc_delta").mul_(h["rho"]).add_(delta * h["rate"] * delta)
    param.sub_(h["lr"] * delta)


def _rmsprop_numbers(group: Group) -> Numbers:
    return {"alpha": group["alpha"], "rate": 1 - group["alpha"], "eps": group["eps"], "momentum": group["momentum"]}


def _rmsprop(param: Tensor, grad: Tensor, state: State, group: Group, h: Tensors) -> None:
    state("step").add_(1)
    square = state("square_avg").mul_(h["alpha"]).add_(grad * h["rate"] * grad)
    if group["centered"]:
        mean = state("grad_avg")
        mean.add_((grad - mean) * h["rate"])
        square = square - mean * mean
    direction = grad / (square.sqrt() + h["eps"])
    if group["momentum"]:
        direction = state("momentum_buffer").mul_(h["momentum"]).add_(direction)
    param.sub_(h["lr"] * direction)


def _sgd_numbers(group: Group) -> Numbers:
    return {"momentum": group["momentum"], "undamped": 1 - group["dampening"]}


def _sgd(param: Tensor, grad: Tensor, state: State, group: Group, h: Tensors) -> None:
    if group["momentum"] and group["dampening"]:
        # Torch does not dampen the first gradient. NaN marks a buffer that has met none, and is gone after this step.
        velocity = state("momentum_buffer", math.nan)
        grad = velocity.copy_(torch.where(velocity.isnan(), grad, velocity * h["momentum"] + grad * h["undamped"]))
    elif group["momentum"]:
        velocity = state("momentum_buffer").mul_(h["momentum"]).add_(grad)
        grad = grad + h["momentum"] * velocity if group["nesterov"] else velocity
    param.sub_(h["lr"] * grad)


_BY_STEP = {
    inspect.unwrap(kind.step): rule  # type: ignore[attr-defined]
    for kind, rule in {
        optim.Adam: UpdateRule(_adam_numbers, _adam),  # AdamW is Adam with a flag
        optim.RAdam: UpdateRule(_radam_numbers, _radam),
        optim.NAdam: UpdateRule(_nadam_numbers, _nadam),
        optim.Adamax: UpdateRule(_adam_numbers, _adamax),
        optim.Adagrad: UpdateRule(_adagrad_numbers, _adagrad),
        optim.Adadelta: UpdateRule(_adadelta_numbers, _adadelta),
        optim.RMSprop: UpdateRule(_rmsprop_numbers, _rmsprop),
        optim.SGD: UpdateRule(_sgd_numbers, _sgd),
    }.items()
}


def update_rule(optimizer: optim.Optimizer) -> UpdateRule | None:
    """The rule for an optimizer, unless it is of another kind or has a `step` of its own."""
    return _BY_STEP.get(inspect.unwrap(type(optimizer).step))
