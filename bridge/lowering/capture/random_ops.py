"""Random ops. Torch draws the numbers before the program runs, and the program takes them as inputs.

So `torch.manual_seed` and `generator=` keep their meaning, and no generator has to be compiled.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Draw:
    """One random tensor whose distribution does not depend on any other tensor."""

    method: str
    """The in-place `Tensor` method that fills it, or "randperm"."""
    args: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    generator: torch.Generator | None

    def fill(self, tensor: Tensor, default: torch.Generator | None = None) -> Tensor:
        """Fills a tensor of this shape, or of this shape behind one leading axis."""
        generator = self.generator or default
        if self.method != "randperm":
            return getattr(tensor, self.method)(*self.args, generator=generator)
        for row in tensor.view(-1, *self.shape):
            torch.randperm(len(row), generator=generator, out=row)
        return tensor


_FILLS = {"uniform_", "normal_", "exponential_", "random_", "bernoulli_", "cauchy_", "log_normal_", "geometric_"}
_FACTORIES = {"rand": "uniform_", "randn": "normal_", "randint": "random_", "randperm": "randperm"}


def sample(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], draw: Callable[[Draw], Tensor]) -> Any:
    """Computes the random op `name` from plain draws, or returns `NotImplemented`."""
    generator = kwargs.get("generator")
    like = next((arg for arg in args if isinstance(arg, Tensor)), None)

    def noise(method: str, shape: Any, *params: Any, dtype: torch.dtype | None = None) -> Tensor:
        dtype = kwargs.get("dtype") or dtype or (torch.get_default_dtype() if like is None else like.dtype)
        device = kwargs.get("device") or (torch.device("cpu") if like is None else like.device)
        return draw(Draw(method, params, tuple(shape), dtype, device, generator))

    first, *rest = args
    if any(isinstance(arg, Tensor) for arg in rest) and name not in ("normal", "bernoulli_"):
        return NotImplemented
    if name == "randperm":
        return noise("randperm", [first], dtype=torch.int64)
    if name in _FACTORIES:
        return noise(_FACTORIES[name], args[-1], *args[:-1], dtype=torch.int64 if name == "randint" else None)
    if name.removesuffix("_like") in _FACTORIES:
        return noise(_FACTORIES[name.removesuffix("_like")], first.shape, *rest)
    if name == "bernoulli_" and rest and isinstance(rest[0], Tensor):
        return first.copy_(noise("uniform_", first.shape, dtype=rest[0].dtype) < rest[0])
    if name in _FILLS:
        return first.copy_(noise(name, first.shape, *rest))
    if name == "bernoulli":
        return (
            noise("bernoulli_", first.shape, *rest)
            if rest
            else (noise("uniform_", first.shape) < first).to(first.dtype)
        )
    if name == "normal":
        mean, std = first, rest[0] if rest else 1.0
        if like is None:
            return noise("normal_", rest[1], mean, std)
        return noise("normal_", torch.broadcast_shapes(*(a.shape for a in args if isinstance(a, Tensor)))) * std + mean
    if name == "multinomial":
        return _multinomial(noise, *args)
    return NotImplemented


def _multinomial(noise: Callable[..., Tensor], weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    """An exponential race: each category rings after a time of rate `weight`, and the earliest win."""
    if replacement and count > 1:
        times = noise("exponential_", (*weights.shape[:-1], count, weights.shape[-1]))
        picks = (weights.unsqueeze(-2) / times).argmax(-1)
    else:
        scores = weights / noise("exponential_", weights.shape)
        picks = scores.argmax(-1, keepdim=True) if count == 1 else scores.topk(count).indices
    # Torch would raise on NaN weights. -1 is no category, so the check on actions raises in its place.
    return torch.where(weights.sum(-1, keepdim=True) > 0, picks, -1)
