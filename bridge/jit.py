"""`jit`: an ordinary torch update, run as a compiled JAX loop."""

import functools
import threading
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tandemrl._errors import InputError, LoweringError
from tandemrl.bridge.interop import trees
from tandemrl.bridge.lowering.capture import nesting
from tandemrl.bridge.lowering.capture.repeats import Repetition, is_unrolled, repeat
from tandemrl.bridge.lowering.guarding.guards import Guards
from tandemrl.bridge.lowering.guarding.search import Search
from tandemrl.bridge.lowering.recording.recording import is_recording
from tandemrl.bridge.lowering.running import locks
from tandemrl.bridge.lowering.running.calls import Call, PlainCall, ScanCall
from tandemrl.bridge.lowering.running.function import Cache, is_enabled
from tandemrl.bridge.lowering.source import Origin, user_line
from tandemrl.bridge.nested.count import Count

_ADVICE = (
    "Keep shapes fixed. If the function computes with a number or NumPy array that changes, pass that as a tensor. If "
    "it branches on one, decide outside and pass the decision as a bool, as in `update(batch, step % 2 == 0)`."
)


def jit(function: Callable[..., Any]) -> "Jitted":
    """Compiles a torch function, which may call `backward()` and `optimizer.step()`.

    Calling the result has the effect of calling `function`, and `.scan` calls it once for each row of its arguments.
    What cannot be compiled raises `tandemrl.LoweringError` and changes nothing. With `TANDEMRL_JIT=0` in the
    environment, the function runs in plain torch.
    """
    if not callable(function):
        raise InputError(f"jit takes a function, not {type(function).__name__}.")
    return Jitted(function)


class Jitted:
    """A compiled torch function, as `jit` returns it.

    Arguments that are not tensors are static: each value gets a program of its own. Calls from several threads take
    turns.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._cache: Cache = Cache(function, _ADVICE)
        self._lock = threading.RLock()
        self._made_inside = is_recording()

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = f"_jit_{owner.__qualname__}.{name}"  # not `name`, which would hide a subclass's override

    def __get__(self, instance: Any, owner: type | None = None) -> "Jitted":
        """As a method's decorator, gives each instance a `Jitted` of its own."""
        if instance is None or not hasattr(self, "_attribute"):
            return self
        bound = vars(instance).get(self._attribute)
        if bound is None or getattr(bound.__wrapped__, "__self__", None) is not instance:  # a copy inherits the entry
            bound = Jitted(types.MethodType(self._function, instance))
            vars(instance)[self._attribute] = bound
        return bound

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles leave the compiled programs behind."""
        return Jitted, (self._function,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """One call of the function. Its results are detached."""
        if is_recording():
            return self._function(*args, **kwargs)
        if not is_enabled():
            return trees.map_tensors(Tensor.detach, self._function(*args, **kwargs))
        return self._run(PlainCall(self._function, args, kwargs))

    def scan(self, *args: Any, **kwargs: Any) -> Any:
        """One call for each row of the tensors' leading axis, in order, with the results stacked.

        Inside another jitted function, it becomes a loop in that function's program.
        """
        scan = ScanCall(self._function, args, kwargs)
        if nest := nesting.for_state():
            return scan.run_eagerly(Tensor.clone) if is_unrolled(nest) else self._repeat(nest, scan)
        if not is_enabled():
            return scan.run_eagerly(lambda tensor: tensor.detach().clone())
        return self._run(scan)

    def scan_first(self, count: Count | Tensor | None, *args: Any, **kwargs: Any) -> Any:
        """`scan`, but inside a compiled function it takes only the first `count` rows, and gives zeros for the others.

        There it is refused where `scan` would be unrolled.
        """
        nest = nesting.for_state()
        if nest is None:
            return self.scan(*args, **kwargs)
        if reason := is_unrolled(nest):
            raise LoweringError(f"Cannot lower the scan at {user_line()} as a loop: {reason}.")
        return self._repeat(nest, ScanCall(self._function, args, kwargs), count)

    def __tandemrl_parts__(self) -> tuple[Any, ...]:
        """What the recording of a function that calls it has of it."""
        return (self._function,)

    def explain(self) -> str:
        """A description of the latest program: its inputs, state and op counts, and why it was last recorded."""
        with self._lock:
            return self._cache.explain()

    def _repeat(self, nest: nesting.Nest, scan: ScanCall, count: Count | Tensor | None = None) -> Any:
        """Adds the scan to the function that is being recorded or checked."""

        def step(row: list[Tensor]) -> Any:
            if not (self._made_inside and nest.recorder):
                return scan.on_row(row)
            # The outer function's guards cover only what was there before its call, and not a counter of its own.
            guards = nesting.untraced(lambda: _closure_guards(self._function))
            result = scan.on_row(row)
            if changed := nesting.untraced(guards.changed):
                nest.recorder.scopes.unroll(source, f"it changes `{changed}`")
            return result

        source = user_line()
        tensor, on_host = (count.tensor, count.present_rows) if isinstance(count, Count) else (count, None)
        loop = Repetition(step=step, length=scan.rows, rows=scan.tensors, count=tensor, count_on_host=on_host)
        return repeat(nest, loop)

    def _run(self, call: Call) -> Any:
        call.refuse_unfit_tensors()
        with self._lock:
            lowered = self._cache.get(call)
            with locks.running([lowered.schedule]):
                return call.run(lowered, lowered.runner)


def _closure_guards(function: Callable[..., Any]) -> Guards:
    """Guards on the values that a function's own code names."""
    search = Search({"function": function})
    plain = getattr(function, "__func__", function)
    if isinstance(plain, types.FunctionType):
        search.add_code(plain.__code__, plain.__globals__, Origin.USER)
    return search.guards
