"""Checks a compiled program against the user's function, run untouched in eager torch.

Both run once from the same state, and all that they return and change is compared. An updated tensor is judged by its
change, so that a wrong optimizer step cannot hide behind a large weight. The tolerance is tight. Where a value misses
it, eager torch is run again with other rounding errors, and the value passes only if those move it about as far.
"""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from tandemrl._errors import BadValueError, InputError, LoweringError
from tandemrl.bridge.lowering.capture import random_ops, torch_compat
from tandemrl.bridge.lowering.checking.effects import Effects, Sandbox, Value
from tandemrl.bridge.lowering.checking.rounding import OtherRounding
from tandemrl.bridge.lowering.graph import Graph, every_node
from tandemrl.bridge.lowering.recording.record import explain_failure
from tandemrl.bridge.lowering.recording.recording import Recording

_RELATIVE = 2e-4  # of an element's own size plus its tensor's typical size
_RELATIVE_IN_FLOAT64 = 1e-2  # for a function that computes in 64 bits, which JAX does not
_LAST_PLACES = 4  # of an updated value, which rounds when its change is added
_SMALLEST_RESULT = 1e-6
_SMALLEST_STATE = 1e-30  # XLA flushes denormal numbers to zero
_ERROR_SIZES = (8, 8, 16, 16, 32, 32, 64, 64, 64, 64, 64, 64)  # in roundings, for each pair of runs
_LARGEST_ERROR = 0.03
_MARGIN = 4  # how much further than those runs a value may be off
_NOT_FINITE = "plain torch gives infinities or NaN, and "


def verify(
    name: str,
    recording: Recording,
    arguments: Sequence[Tensor],
    compiled: Callable[[], Any],
    untouched: Callable[[], Any],
) -> bool:
    """Raises `LoweringError` unless `compiled()` has the effects of `untouched()`. Neither leaves a trace.

    Args:
        name: What errors call the function.
        recording: What was compiled.
        arguments: The tensors that both are given.
        compiled: Runs the program once, with its random draws, and stores the new state.
        untouched: Calls the user's function.

    Returns:
        Whether they could be compared. They cannot on a bad value, or while another thread changes the state.
    """
    # A table has rows that were never written.
    state = [*arguments, *(x for buffer, x in recording.sources.items() if buffer not in recording.graph.tables)]
    try:
        fault = _find_fault(recording, arguments, compiled, untouched)
        if fault and threading.active_count() > 1:
            before = _checksums(state)
            fault = _find_fault(recording, arguments, compiled, untouched)
            if fault and _checksums(state) != before:
                return False
    except BadValueError:  # The call itself raises that, unless the check had made up the value.
        return False
    except _EagerError as error:
        if any(tensor.is_floating_point() and tensor.isnan().any() for tensor in state):
            return False
        raise explain_failure(name, error.cause, "in plain torch") from error.cause
    if fault and fault.startswith(_NOT_FINITE):
        raise LoweringError(
            f"Cannot check {name}: {fault}. That happens when training diverges at once, so try a lower learning rate. "
            "TANDEMRL_JIT=0 runs the function in plain torch."
        )
    if fault:
        raise LoweringError(
            f"Cannot lower {name}: {fault}. It may depend on 64-bit precision, or on tensors that share memory. "
            "Otherwise please report this as a bug; TANDEMRL_JIT=0 runs the function in plain torch meanwhile."
        )
    return True


class _EagerError(Exception):
    """The untouched function raised."""

    def __init__(self, cause: Exception) -> None:
        self.cause = cause


def _checksums(tensors: list[Tensor]) -> list[str]:
    return [repr(float(tensor.sum())) for tensor in tensors]


@contextmanager
def _unvalidated() -> Iterator[None]:
    """Other rounding would fail the validation of a distribution's arguments."""
    before = getattr(Distribution, torch_compat.VALIDATES_ARGUMENTS)
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)


def _find_fault(
    recording: Recording,
    arguments: Sequence[Tensor],
    compiled: Callable[[], Any],
    untouched: Callable[[], Any],
) -> str | None:
    recording.steps.load()
    for proxy in recording.proxies.values():
        proxy.load()
    sandbox = Sandbox(recording, arguments)
    # The program draws noise for contiguous copies of the arguments.
    same_draws = recording.draws_like_torch and all(tensor.is_contiguous() for tensor in arguments)

    def run_eagerly(*modes: AbstractContextManager[Any]) -> Effects:
        samplers = [] if same_draws or not recording.draws else [random_ops.OwnSamplers()]
        torch.clear_autocast_cache()
        try:
            return sandbox.run(untouched, _unvalidated(), *modes, *samplers)
        except InputError:
            raise
        except Exception as error:
            raise _EagerError(error) from error
        finally:
            torch.clear_autocast_cache()

    ours = sandbox.run(compiled, logged=False)
    theirs = run_eagerly()
    if ours.spec != theirs.spec:
        return "the form of its result, or of its arguments afterwards, differs between torch and JAX"
    unit, relative = _precision(recording.graph, any(tensor.is_cuda for tensor in recording.sources.values()))
    suspects: dict[Hashable, _Suspects] = {}
    for key, value in (ours.values | theirs.values).items():
        our_values, their_values = _after(ours, key, value), _after(theirs, key, value)
        if our_values is None or their_values is None:
            return f"{value.label} exists after the call in only one of torch and JAX"
        if (our_values.shape, our_values.dtype) != (their_values.shape, their_values.dtype):
            return f"the shape or dtype of {value.label} differs between torch and JAX"
        found = _Suspects(value._replace(after=their_values), our_values, relative, is_result=isinstance(key, int))
        if found.remain():
            suspects[key] = found

    for rounding in _other_roundings(unit):
        if not suspects:
            break
        try:
            other = run_eagerly(rounding)
        except _EagerError:  # a value crossed a limit that torch checks
            continue
        for key, found in suspects.items():
            found.allow_for(_after(other, key, found.expected))
        suspects = {key: found for key, found in suspects.items() if found.remain()}
    if suspects:
        return next(iter(suspects.values())).describe()
    if threading.active_count() == 1 and not all(map(torch.equal, ours.streams, theirs.streams)):
        return "how many random numbers it draws differs between torch and JAX"
    return None


def _after(effects: Effects, key: Hashable, like: Value) -> Tensor | None:
    """What a run left under `key`. Memory that it did not write to holds what it did before."""
    if key in effects.values:
        return effects.values[key].after
    return like.before if isinstance(key, tuple) and key[0] == "memory" else None


def _precision(graph: Graph, on_gpu: bool) -> tuple[float, float]:
    """The relative error of the graph's coarsest rounding, and the relative tolerance that goes with it."""
    outputs = (ref for node in every_node(graph.nodes) for ref in node.outputs)
    dtypes = {ref.dtype for ref in outputs if ref and ref.dtype.is_floating_point}
    unit = max(torch.finfo(dtype).eps for dtype in {torch.float32, *dtypes})
    uses_cudnn = torch.backends.cudnn.enabled and _uses_cudnn(graph)
    if graph.precision == "medium":
        unit = max(unit, torch.finfo(torch.bfloat16).eps)
    elif on_gpu and (graph.precision == "high" or uses_cudnn):
        unit = max(unit, torch.finfo(torch.float16).eps)  # TensorFloat-32 has as many digits
    return unit, max(_RELATIVE_IN_FLOAT64 if torch.float64 in dtypes else _RELATIVE, 4 * unit)


def _uses_cudnn(graph: Graph) -> bool:
    """cuDNN uses TensorFloat-32 by default, in convolutions and recurrent layers. The latter show by their gates."""
    ops = {node.op for node in every_node(graph.nodes)}
    return "convolution" in ops or {"sigmoid", "tanh"} <= ops


def _other_roundings(unit: float) -> Iterator[OtherRounding]:
    for seed, size in enumerate(_ERROR_SIZES):
        for sign in (1, -1):
            yield OtherRounding(unit, min(size * unit, _LARGEST_ERROR), seed, sign)


class _Suspects:
    """The elements of one tensor in which the program is further from torch than is explained so far."""

    def __init__(self, expected: Value, ours: Tensor, relative: float, is_result: bool) -> None:
        self.expected = expected
        theirs = expected.after.reshape(-1)
        ours = ours.to(theirs.device).reshape(-1)
        self._indices = (ours != theirs).nonzero().squeeze(1)
        self._ours = ours[self._indices].double()
        self._theirs = theirs[self._indices].double()
        self._tolerance = torch.zeros_like(self._theirs)
        if theirs.is_floating_point() and len(self._indices):
            before = torch.zeros_like(theirs) if expected.before is None else expected.before.reshape(-1)
            changes = (theirs - before.nan_to_num(0, 0, 0)).abs().nan_to_num(0, 0, 0)
            moved = changes[changes > 0]
            typical = float(moved[:: len(moved) // 4096 + 1].median()) if len(moved) else 0.0
            self._tolerance += relative * (changes[self._indices] + typical)
            self._tolerance += _LAST_PLACES * torch.finfo(theirs.dtype).eps * self._theirs.abs().nan_to_num(0, 0, 0)
            self._tolerance += _SMALLEST_RESULT * relative / _RELATIVE if is_result else _SMALLEST_STATE
        self._keep(_distance(self._ours, self._theirs) > self._tolerance)

    def remain(self) -> bool:
        """Whether any element is still suspect."""
        return len(self._indices) > 0

    def allow_for(self, other: Tensor | None) -> None:
        """Clears the elements that eager torch, with other rounding, moved about as far."""
        if other is None or other.shape != self.expected.after.shape:
            return
        moved = _distance(other.reshape(-1)[self._indices].double(), self._theirs)
        if other.is_floating_point():
            self._keep(_distance(self._ours, self._theirs) > self._tolerance + _MARGIN * moved)
        else:  # an index that rounding can change may become any other
            self._keep(moved == 0)

    def describe(self) -> str:
        """The difference, for an error message."""
        worst = _distance(self._ours, self._theirs).argmax()
        difference = (
            f"{self.expected.label} differs between torch and JAX on the same input, by more than rounding explains, "
            f"in {len(self._indices)} of {self.expected.after.numel()} values (torch has "
            f"{float(self._theirs[worst]):.7g} where JAX has {float(self._ours[worst]):.7g})"
        )
        return difference if self._theirs[worst].isfinite() else _NOT_FINITE + difference

    def _keep(self, mask: Tensor) -> None:
        self._indices = self._indices[mask]
        self._ours = self._ours[mask]
        self._theirs = self._theirs[mask]
        self._tolerance = self._tolerance[mask]


def _distance(a: Tensor, b: Tensor) -> Tensor:
    """`|a - b|`, where NaN is as far from any number as can be, and equal to itself."""
    same = (a == b) | (a.isnan() & b.isnan())
    return torch.where(same, 0.0, (a - b).abs().nan_to_num(torch.inf, torch.inf))
