"""A round of training, which collects, stores, samples and updates, as one function that can be compiled whole."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from tandemrl._errors import InputError, LoweringError
from tandemrl.agents import directing, schedules
from tandemrl.agents.progress import Mean, Metrics, as_floats, measured
from tandemrl.bridge.envs.jax_envs import JaxVectorEnv
from tandemrl.bridge.interop import reads, trees
from tandemrl.bridge.lowering.capture import nesting
from tandemrl.bridge.lowering.checking.audit import StaleRecordingError
from tandemrl.bridge.lowering.running.calls import ScanCall
from tandemrl.bridge.lowering.running.function import Cache, is_enabled
from tandemrl.bridge.lowering.running.noise import draw_keys
from tandemrl.bridge.lowering.running.teams import Block
from tandemrl.bridge.nested.count import Count
from tandemrl.bridge.vector import VectorEnv
from tandemrl.jaxenvs.parameters import integer

_LARGEST_INTEGER = 2**31 - 1
_DTYPES = {"b": torch.bool, "i": torch.int32, "u": torch.int32, "f": torch.float32}
_ADVICE = "Pass what changes from round to round to the `Round`, as a number or a tensor."

_Rates = dict[Optimizer, np.ndarray]


class _Counted(NamedTuple):
    """A `Count` among a compiled round's arguments."""

    tensor: Tensor
    most: int


class _PerRound(NamedTuple):
    """An argument with a number for each round of a block. With `most`, they are the values of a `Count`."""

    values: np.ndarray
    most: int | None = None

    def plain(self, number: int) -> Any:
        value = self.values[number].item()
        return value if self.most is None else Count(value, self.most)

    def for_program(self, rounds: slice) -> Any:
        values = self.values[rounds]
        if values.dtype.kind in "iu" and np.abs(values).max() > _LARGEST_INTEGER:
            raise InputError(f"A compiled round counts in 32 bits, and cannot take {np.abs(values).max()}.")
        tensor = torch.tensor(values, dtype=_DTYPES[values.dtype.kind], device="cpu")
        return tensor if self.most is None else _Counted(tensor, self.most)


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
        self._last_step = steps
        self._director = directing.current()
        can_compile = compiled and isinstance(envs, JaxVectorEnv) and steps <= _LARGEST_INTEGER and is_enabled()
        self._director.enlist(can_compile)
        self._is_whole = can_compile and self._director.whole
        self._recordings = Cache(getattr(function, "func", function), _ADVICE, self._director.library)
        self._branches_on_bools = False
        self._scheduled_optimizers: list[Optimizer] = []
        self._planned_rounds: int | None = None
        self._planned_rates: _Rates = {}

    def plan(self, step: int, size: int, *, warmup: int = 0, every: int | None = None) -> np.ndarray:
        """Makes the next call play a block of rounds, and returns the step at which each of them begins.

        In that call, an array has a number for each round. The block's length depends on the clock.

        Args:
            step: The transitions so far.
            size: The transitions of one round.
            warmup: The step after which rounds make updates, and so take longer.
            every: Also ends a block at each multiple of so many steps, for Python that has to run there. Without it,
                a `train` that differs from the built-in agents' gets blocks of one round.
        """
        rounds = 1
        if every is not None:
            every = integer("every", every, minimum=1)
        if self._is_whole and (every or self._director.knows_loop):
            rounds = self._director.block_length(step, size, is_new_work=step <= warmup < step + size)
        ends = [self._last_step, warmup - (warmup - step) % size, (step // every + 1) * every if every else 0]
        self._planned_rounds = min([rounds, *(-((step - end) // size) for end in ends if end > step)])
        return step + size * np.arange(self._planned_rounds)

    def set_learning_rate(self, optimizer: Optimizer, rate: float | np.ndarray) -> None:
        """Sets an optimizer's learning rate for the next call: one number, or one for each round of its block."""
        self._planned_rates[optimizer] = self._for_each_round(np.asarray(rate, float))

    def __call__(self, *args: Any) -> dict[str, float]:
        """Plays the block that was planned, or else one round. Returns the last round's metrics."""
        given = list(map(self._argument, args))
        rounds, rates = self._planned_rounds or 1, self._planned_rates
        self._planned_rounds, self._planned_rates = None, {}
        played: list[dict[str, float]] = []
        while (first := len(played)) < rounds:
            _set_rates(rates, first)
            if self._is_whole:
                played += self._play_whole(given, rates, slice(first, rounds))
            else:
                plain = (arg.plain(first) if isinstance(arg, _PerRound) else arg for arg in given)
                played.append(as_floats(self._function(*plain)))
        _set_rates(rates, -1)
        self._director.log_earlier_rounds(played[:-1])
        return played[-1]

    def on_tensors(self, *args: Any, rates: Sequence[Tensor] = (), row: Any = None) -> tuple[tuple[str, ...], Tensor]:
        """The round as it is compiled. It returns its metrics' names, and each one's total and weight.

        Args:
            row: Anything with a row for each round, for a function that takes no arguments.
        """
        if nest := nesting.current():
            nest.learning_rates = dict(zip(self._scheduled_optimizers, rates, strict=True))
        metrics = self._function(*(Count.of(*arg) if isinstance(arg, _Counted) else arg for arg in args))
        means = [value if isinstance(value, Mean) else Mean(value, 1) for value in metrics.values()]
        numbers = [torch.as_tensor(number).detach().float().reshape(()) for mean in means for number in mean]
        device = next((number.device for number in numbers if not number.is_cpu), torch.device("cpu"))
        return tuple(metrics), torch.stack([number.to(device) for number in numbers]) if numbers else torch.zeros(0)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Count):
            return _PerRound(self._for_each_round(np.asarray(value.value)), value.most)
        if isinstance(value, bool | int | float | np.bool_ | np.number):
            return _PerRound(self._for_each_round(np.asarray(value)))
        is_schedule = self._planned_rounds and isinstance(value, np.ndarray)
        return _PerRound(self._for_each_round(value)) if is_schedule else value

    def _for_each_round(self, values: np.ndarray) -> np.ndarray:
        rounds = self._planned_rounds or 1
        if values.shape not in ((), (rounds,)):
            raise InputError(f"The block has {rounds} rounds, but an array for it has the shape {values.shape}.")
        return values if values.ndim else values.repeat(rounds)

    def _play_whole(self, given: list[Any], rates: _Rates, rounds: slice) -> list[dict[str, float]]:
        """Plays the first of these rounds, as many as one program can. After a refusal it plays none."""
        flags = [arg.values for arg in given if isinstance(arg, _PerRound) and arg.values.dtype == bool]
        if self._branches_on_bools and flags:
            _, alike = next(itertools.groupby(zip(*(values[rounds] for values in flags), strict=True)))
            rounds = slice(rounds.start, rounds.start + len(list(alike)))
        try:
            call = self._call_for(given, rates, rounds)
            lowered = self._recordings.get(call)
            for optimizer, values in rates.items():  # any rate of these rounds that differs from the first
                own = values[rounds]
                schedules.set_learning_rate(optimizer, float(own[np.argmax(own != own[0])]))
            if call.rows > 1 and rates and lowered.outdated_by():  # The function itself reads a rate, as a number.
                _set_rates(rates, rounds.start)
                call = self._call_for(given, rates, slice(rounds.start, rounds.start + 1))
            call.refuse_overlaps(lowered)
            outputs = self._director.play(Block(lowered, call.tensors, draw_keys(call.rows)))
        except StaleRecordingError:  # earlier rounds were wrong
            raise
        except LoweringError as error:
            if flags and not self._branches_on_bools:  # Each value of a bool then gets a program of its own.
                self._branches_on_bools = True
            elif self._director.allows_parts:
                self._is_whole = False
                warnings.warn(f"A round is compiled in parts, which is slower. {error}", RuntimeWarning, stacklevel=3)
            else:
                raise
            return []
        call.finish(lowered, outputs, lambda row: self._director.at_round(rounds.start + row))
        names, numbers = trees.unflatten(lowered.recording.spec, outputs)
        return _by_round(names, reads.read_all(numbers.flatten()), call.rows)

    def _call_for(self, given: list[Any], rates: _Rates, rounds: slice) -> ScanCall:
        count = rounds.stop - rounds.start

        def for_program(arg: Any) -> Any:
            if not isinstance(arg, _PerRound):
                return trees.map_tensors(lambda tensor: tensor.expand(count, *tensor.shape), arg)
            is_branch = self._branches_on_bools and arg.values.dtype == bool
            return arg.plain(rounds.start) if is_branch else arg.for_program(rounds)

        self._scheduled_optimizers[:] = rates
        rows = [_PerRound(values).for_program(rounds) for values in rates.values()]
        row = torch.zeros(count, device="cpu")
        call = ScanCall(self.on_tensors, tuple(map(for_program, given)), {"rates": rows, "row": row})
        call.refuse_unfit_tensors()
        return call


def _set_rates(rates: _Rates, number: int) -> None:
    for optimizer, values in rates.items():
        schedules.set_learning_rate(optimizer, float(values[number]))


def _by_round(names: tuple[str, ...], numbers: list[float], rounds: int) -> list[dict[str, float]]:
    """Each round's metrics, from what `Round.on_tensors` has returned for one round after another."""
    means = zip(numbers[::2], numbers[1::2], strict=True)
    return [measured(zip(names, means, strict=False)) for _ in range(rounds)]
