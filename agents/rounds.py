"""A round of training, which collects, stores, samples and updates, as one function that can be compiled whole."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tandemrl._errors import LoweringError
from tandemrl.agents.progress import Mean, Metrics, as_floats
from tandemrl.bridge.envs.jax_envs import JaxVectorEnv
from tandemrl.bridge.interop import reads
from tandemrl.bridge.jit import jit
from tandemrl.bridge.lowering.checking.audit import StaleRecordingError
from tandemrl.bridge.lowering.running.function import is_enabled
from tandemrl.bridge.nested.count import Count
from tandemrl.bridge.vector import VectorEnv

_LARGEST_INTEGER = 2**31 - 1


class _CountAt(NamedTuple):
    """Stands for a `Count` among a compiled round's arguments."""

    place: int
    most: int


class Round:
    """An agent's function for one round, as its `train` calls it.

    Compiled, the round is one program, and its numbers reach it as 0-d tensors. If it cannot be compiled whole, as on
    Gymnasium's own envs, it runs as it is, and compiles only its parts. Under `--vmap`, a call waits for the other
    members' calls, and all are played together.

    Args:
        function: Does all of a round's work on tensors, and returns its metrics. It takes numbers, tensors and
            `learning.due`'s counts, and changes no Python value.
        envs: The envs that it collects from.
        compiled: Whether to compile it.
        steps: The length of the run. A program counts in 32 bits.
    """

    def __init__(self, function: Callable[..., Metrics], envs: VectorEnv, compiled: bool, steps: int = 0) -> None:
        self._function = function
        self._counts: dict[_CountAt, Count] = {}
        self.can_compile = compiled and isinstance(envs, JaxVectorEnv) and steps <= _LARGEST_INTEGER and is_enabled()
        self._jitted = jit(self.on_tensors) if self.can_compile and envs.hooks.whole_rounds else None
        self._in_population = envs.hooks.enlist(self) if envs.hooks.enlist else None

    def __call__(self, *args: Any) -> dict[str, float]:
        """Plays one round, and returns its metrics."""
        if self._in_population:
            return self._in_population(self._for_program(args))
        if self._jitted is not None:
            try:
                names, numbers = self._jitted(*self._for_program(args))
            except StaleRecordingError:  # earlier rounds were wrong
                raise
            except LoweringError as error:
                self._jitted = None
                warnings.warn(f"A round is compiled in parts, which is slower. {error}", RuntimeWarning, stacklevel=2)
            else:
                return as_metrics(names, reads.read_all(numbers))
        return as_floats(self._function(*args))

    def on_tensors(self, *args: Any) -> tuple[tuple[str, ...], Tensor]:
        """The round as it is compiled. It returns its metrics' names, and each one's total and weight."""
        metrics = self._function(*(self._counts[arg] if isinstance(arg, _CountAt) else arg for arg in args))
        means = [value if isinstance(value, Mean) else Mean(value, 1) for value in metrics.values()]
        numbers = [torch.as_tensor(number).detach().float().reshape(()) for mean in means for number in mean]
        device = next((number.device for number in numbers if not number.is_cpu), torch.device("cpu"))
        return tuple(metrics), torch.stack([number.to(device) for number in numbers]) if numbers else torch.zeros(0)

    def _for_program(self, args: tuple[Any, ...]) -> list[Any]:
        converted = list(args)
        for place, arg in enumerate(args):
            if isinstance(arg, Count):
                converted[place] = _CountAt(place, arg.most)
                self._counts.setdefault(converted[place], arg).value = arg.value
            elif isinstance(arg, bool | int | float):
                dtype = torch.bool if isinstance(arg, bool) else torch.int32 if isinstance(arg, int) else torch.float32
                converted[place] = torch.scalar_tensor(arg, dtype=dtype, device="cpu")
        return converted


def as_metrics(names: tuple[str, ...], numbers: list[float]) -> dict[str, float]:
    """The metrics that `Round.on_tensors` has returned."""
    means = zip(names, numbers[::2], numbers[1::2], strict=True)
    return as_floats({name: Mean(total, weight) for name, total, weight in means})
