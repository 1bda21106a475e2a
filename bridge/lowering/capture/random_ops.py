"""Random ops. Torch draws plain noise before the program runs, and the program takes it as an input.

So `torch.manual_seed` and `generator=` keep their meaning, and no generator has to be compiled. An op whose
distribution depends on a tensor, such as `multinomial`, is computed from such noise.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tag, Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tandemrl.bridge.interop import devices
from tandemrl.bridge.lowering.capture import torch_compat
from tandemrl.bridge.lowering.capture.decompose import decompose
from tandemrl.bridge.lowering.emit.ranges import ANY, Range
from tandemrl.bridge.lowering.emit.rules import sampling
from tandemrl.bridge.lowering.graph import CHECKED_ROWS

Noise = Callable[..., Tensor]
"""`noise(method, shape, *args, dtype=None)` gives a new tensor, filled by that in-place method."""

_FILLS = {"uniform_", "normal_", "exponential_", "random_", "bernoulli_", "cauchy_", "log_normal_", "geometric_"}
_FACTORIES = {"rand": "uniform_", "randn": "normal_", "randint": "random_", "randperm": "randperm"}
# Each is accepted with a probability above 0.95, so all of them fail less than twice in 10⁸ samples.
_GAMMA_PROPOSALS = 6
_BRANCHES = 8


class Turns(NamedTuple):
    """A loop that a draw is made in."""

    number: int
    """Tells it from the graph's other loops."""
    cut: bool = False
    """Whether a check takes only its first rows."""
    at_once: bool = False
    """Whether each draw is filled for all the rows in one go, and not in the order of eager torch."""
    rows: Callable[[], int] | None = None
    """Gives the number of rows that the coming call takes, if that changes."""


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
    loops: tuple[Turns, ...] = ()
    """The loops that it is drawn in, the outermost first. `shape` begins with their lengths."""
    filler: Callable[[Tensor], None] | None = field(default=None, compare=False)
    """Takes the place of `method` on the host, for a draw that depends on what the host knows before each call."""

    @property
    def values(self) -> Range:
        """The range of its numbers, if they are integers between known bounds."""
        if self.method == "randperm":
            return Range(0, self.shape[-1] - 1)
        if self.method == "random_" and self.args and None not in self.args:
            return Range((0, *self.args)[-2], self.args[-1] - 1)
        return ANY

    def fill(self, tensor: Tensor, default: torch.Generator | None = None) -> Tensor:
        """Fills a tensor of this shape, which may have more leading axes or fewer.

        `default` is the generator to use if the function named none.
        """
        if self.filler:
            self.filler(tensor)
            return tensor
        generator = self.generator or default
        if tensor.dtype is not self.dtype and self.dtype is not torch.int64:  # another dtype would get other numbers
            return tensor.copy_(self.fill(torch.empty_like(tensor, dtype=self.dtype), default))
        if self.method != "randperm":
            return getattr(tensor, self.method)(*self.args, generator=generator)
        if tensor.numel() > self.shape[-1] and devices.is_asynchronous(tensor.device):  # two ops for all the rows
            keys = torch.rand(tensor.shape, dtype=torch.float64, device=tensor.device, generator=generator)
            return tensor.copy_(keys.argsort(-1))
        for row in tensor.view(-1, self.shape[-1]):
            torch.randperm(len(row), generator=generator, out=row)
        return tensor

    def tensor(self) -> Tensor:
        """Draws into a new tensor."""
        return self.fill(torch.empty(self.shape, dtype=self.dtype, device=self.device))


def in_eager_order(
    pairs: Iterable[tuple[Draw, Tensor]], cut: bool = False, depth: int = 0
) -> Iterator[tuple[Draw, Tensor]]:
    """Draws with the tensors to fill, in the pieces and the order in which eager torch draws: a loop's step by step.

    Args:
        cut: Whether this is for a program whose loops are cut short.
    """
    for loops, group in groupby(pairs, lambda pair: pair[0].loops[depth : depth + 1]):
        if not loops or (loops[0].at_once and not cut):
            yield from group
            continue
        [loop] = loops
        count = CHECKED_ROWS if cut and loop.cut else loop.rows() if loop.rows else None
        draws, targets = zip(*group, strict=True)
        for rows in zip(*(target[:count].unbind() for target in targets), strict=True):
            yield from in_eager_order(zip(draws, rows, strict=True), cut, depth + 1)


def sample(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], draw: Callable[[Draw], Tensor]) -> Any:
    """Computes the random op `name` from plain draws, or returns `NotImplemented`."""
    like = next((arg for arg in args if isinstance(arg, Tensor)), None)
    generator = kwargs.get("generator") or next((arg for arg in args if isinstance(arg, torch.Generator)), None)
    first, *rest = (arg for arg in args if not isinstance(arg, torch.Generator))

    def noise(method: str, shape: Sequence[int], *params: Any, dtype: torch.dtype | None = None) -> Tensor:
        dtype = kwargs.get("dtype") or dtype or (torch.get_default_dtype() if like is None else like.dtype)
        device = kwargs.get("device") or (torch.device("cpu") if like is None else like.device)
        return draw(Draw(method, params, tuple(shape), dtype, devices.with_index(device), generator))

    if name in _SAMPLERS:
        return _SAMPLERS[name](noise, first, *rest)
    if any(isinstance(arg, Tensor) for arg in rest):
        return NotImplemented
    if name == "randperm":
        return noise("randperm", [first], dtype=torch.int64)
    if name in _FACTORIES:
        return noise(_FACTORIES[name], args[-1], *args[:-1], dtype=torch.int64 if name == "randint" else None)
    if name.removesuffix("_like") in _FACTORIES:
        return noise(_FACTORIES[name.removesuffix("_like")], first.shape, *rest)
    if name in _FILLS:
        return first.copy_(noise(name, first.shape, *rest))
    return NotImplemented


def repeats_torch(name: str, args: tuple[Any, ...]) -> bool:
    """Whether `sample` gives the very numbers that eager torch gives for the same state of the generator."""
    if not all(arg.is_contiguous() for arg in args if isinstance(arg, Tensor)):
        return False  # torch fills in the order of memory
    if name == "multinomial":
        return len(args) < 3 or not args[2] or args[1] == 1
    if name in ("bernoulli", "bernoulli_"):
        return args[0].is_cpu
    return name == "normal" or name in _FILLS or name.removesuffix("_like") in _FACTORIES


class OwnSamplers(torch_compat.DispatchMode):
    """A context in which eager torch takes its random numbers as a compiled program does, so that the two compare.

    The gradients of gamma and Dirichlet samples are ours too, since torch's are a coarser approximation.
    """

    def __init__(self) -> None:
        super().__init__()
        self._backends: list[ExitStack] = []

    def __enter__(self) -> "OwnSamplers":
        with ExitStack() as stack:  # fused kernels would draw their dropout out of sight
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))
            self._backends.append(stack.pop_all())
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._backends.pop().close()

    def __torch_dispatch__(self, func: torch_compat.OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name in sampling.GRADIENTS:
            arrays = [arg.detach().float().cpu().numpy() for arg in args]
            return torch.from_numpy(np.array(jax.jit(sampling.GRADIENTS[name])(*arrays))).to(args[0])
        result = NotImplemented
        if Tag.nondeterministic_seeded in func.tags:
            if "out" not in kwargs:
                result = sample(name, args, kwargs, Draw.tensor)
            if result is NotImplemented:
                with self:
                    composite = torch_compat.is_composite(func)
                    result = (
                        torch_compat.call_composite(func, *args, **kwargs)
                        if composite
                        else decompose(func, args, kwargs)
                    )
        return func(*args, **kwargs) if result is NotImplemented else result


def _normal(noise: Noise, mean: Tensor | float, std: Tensor | float = 1.0, shape: Sequence[int] = ()) -> Tensor:
    shapes = [value.shape for value in (mean, std) if isinstance(value, Tensor)]
    if not shapes:
        return noise("normal_", shape, mean, std)
    return noise("normal_", torch.broadcast_shapes(*shapes)) * std + mean


def _bernoulli(noise: Noise, x: Tensor, *probability: float) -> Tensor:
    """Without a `probability`, `x` holds one for each element. With one, it gives only the shape."""
    if probability:
        return noise("bernoulli_", x.shape, *probability)
    return (noise("uniform_", x.shape) < x).to(x.dtype)


def _fill_bernoulli(noise: Noise, x: Tensor, probability: Tensor | float = 0.5) -> Tensor:
    if isinstance(probability, Tensor):
        return x.copy_(noise("uniform_", x.shape, dtype=probability.dtype) < probability)
    return x.copy_(noise("bernoulli_", x.shape, probability))


def _multinomial(noise: Noise, weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    """An exponential race: each category rings after a time of rate `weight`, and the earliest win."""
    if replacement and count > 1:
        rows = weights.reshape(-1, weights.shape[-1]).float()
        return _with_replacement(noise, rows, count).view(*weights.shape[:-1], count)
    scores = weights / noise("exponential_", weights.shape)
    return scores.argmax(-1, keepdim=True) if count == 1 else scores.topk(count).indices


def _with_replacement(noise: Noise, weights: Tensor, count: int) -> Tensor:
    """Each draw walks down a tree of sums, and takes a branch by its share. `weights` has the shape [rows, categories].

    One long cumulative sum would round small weights away.
    """
    levels: list[tuple[Tensor, int]] = []
    while not levels or weights.shape[1] > 1:
        size = weights.shape[1]
        groups = F.pad(weights, (0, -size % _BRANCHES)).view(len(weights), -1, _BRANCHES)
        levels.append((torch.where(groups > 0, groups.cumsum(2), 0), size))
        weights = levels[-1][0].amax(2)
    picks = torch.zeros(len(weights), count, 1, dtype=torch.int64, device=weights.device)
    for sums, size in reversed(levels):
        own = sums.gather(1, picks.expand(-1, -1, _BRANCHES))
        beyond = own > own.amax(2, keepdim=True) * noise("uniform_", picks.shape, dtype=torch.float32)
        picks = (picks * _BRANCHES + beyond.byte().argmax(2, keepdim=True)).clamp(max=size - 1)
    return picks


def _log_gamma_sample(noise: Noise, concentration: Tensor) -> Tensor:
    """The logarithm of a Gamma(concentration, 1) sample, by Marsaglia and Tsang's method.

    The method proposes d·v with v = (1 + z/√(9d))³ for a normal z, until one is accepted. Here a fixed number of
    proposals is drawn, and the first that is accepted counts. It needs a concentration α of at least 1, so below that
    it samples for α + 1 and multiplies by u^(1/α) for a uniform u.
    """
    alpha = concentration.float()
    normal = noise("normal_", (_GAMMA_PROPOSALS, *alpha.shape), dtype=torch.float32)
    uniform = noise("uniform_", (_GAMMA_PROPOSALS + 1, *alpha.shape), dtype=torch.float32)
    d = torch.where(alpha < 1, alpha + 1, alpha) - 1 / 3
    proposals = 3 * torch.log1p(normal * torch.rsqrt(9 * d))  # log v. Where v < 0 this is NaN, which is not accepted.
    accepted = uniform[1:].log() < normal * normal / 2 + d * (proposals - proposals.expm1())
    log_v = torch.zeros_like(alpha)
    for attempt in reversed(range(_GAMMA_PROPOSALS)):
        log_v = torch.where(accepted[attempt], proposals[attempt], log_v)
    boost = torch.where(alpha < 1, torch.log1p(-uniform[0]) / alpha, 0.0)
    return torch.where(alpha >= 0, d.log() + log_v + boost, torch.nan)


def _gamma(noise: Noise, concentration: Tensor) -> Tensor:
    dtype = concentration.dtype
    return _log_gamma_sample(noise, concentration).exp().to(dtype).clamp(min=_limits(dtype).tiny)


def _dirichlet(noise: Noise, concentration: Tensor) -> Tensor:
    """Gamma samples divided by their sum. As in torch, none is exactly 0 or 1, where `log_prob` would be infinite."""
    limits = _limits(concentration.dtype)
    shares = _log_gamma_sample(noise, concentration).softmax(-1)
    return shares.to(concentration.dtype).clamp(limits.tiny, 1 - limits.eps / 2)


def _limits(dtype: torch.dtype) -> torch.finfo:
    return torch.finfo(torch.float32 if dtype == torch.float64 else dtype)  # JAX computes in 32 bits


def _rrelu(
    noise: Noise, x: Tensor, slopes: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False
) -> Tensor:
    """A leaky ReLU with random slopes, which it leaves in `slopes` for the backward pass."""
    if not training:
        return torch.where(x > 0, x, x * ((lower + upper) / 2))
    return x * slopes.copy_(torch.where(x <= 0, noise("uniform_", x.shape, lower, upper), 1.0))


_SAMPLERS: dict[str, Callable[..., Tensor]] = {
    "normal": _normal,
    "bernoulli": _bernoulli,
    "bernoulli_": _fill_bernoulli,
    "multinomial": _multinomial,
    "_standard_gamma": _gamma,
    "_sample_dirichlet": _dirichlet,
    "rrelu_with_noise": _rrelu,
    "rrelu_with_noise_": lambda noise, x, *rest: x.copy_(_rrelu(noise, x, *rest)),
}
