"""Records one call of a function as a graph, and leaves no trace of it."""

import re
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tandemrl._errors import InputError, LoweringError
from tandemrl.bridge.interop import trees
from tandemrl.bridge.lowering.capture import nesting, torch_compat
from tandemrl.bridge.lowering.capture.dispatch_mode import Recorder
from tandemrl.bridge.lowering.capture.gradients import Gradients, Grads, stand_ins
from tandemrl.bridge.lowering.capture.intercept import portable_ops
from tandemrl.bridge.lowering.capture.nesting import Nest, Proxy
from tandemrl.bridge.lowering.capture.optimizers import Steps
from tandemrl.bridge.lowering.capture.random_ops import Draw
from tandemrl.bridge.lowering.capture.rebinding import Vacated
from tandemrl.bridge.lowering.capture.scopes import Unrolling
from tandemrl.bridge.lowering.graph import every_node
from tandemrl.bridge.lowering.guarding.guards import Role
from tandemrl.bridge.lowering.guarding.search import Search
from tandemrl.bridge.lowering.guarding.tracing import Tracer
from tandemrl.bridge.lowering.guarding.twins import Twin
from tandemrl.bridge.lowering.recording.recording import Recording, load
from tandemrl.bridge.lowering.source import failing_line

Call = Callable[[list[Tensor]], Any]
"""The user's function, as a function of its input tensors."""

_SCALER_ADVICE = "A GradScaler decides on the host whether to step. Leave it out, and use float32 or bfloat16."
_ADVICE_BY_PATH = {
    r"\.(training|requires_grad)$": "Set it outside the function, or put it back before returning.",
    r"last_epoch|_step_count|_last_lr|param_groups": "Step schedulers, and set learning rates, between calls.",
    r"\.weight$": "If that is `weight_norm` or `spectral_norm`, use the one in `nn.utils.parametrizations`.",
    r"opt\w*\.state\b": "If that is an optimizer's first step, take it eagerly.",
    r"\._(scale|growth_tracker|per_optimizer_states)\b": _SCALER_ADVICE,
    "": "Count and log outside the function. To keep a tensor, update it in place (`x.copy_(...)`, `x.add_(...)`), "
    "return it, or give a policy's memory to the Collector as `carry=`.",
}

_MOST_SETTLING_CALLS = 3


def same_streams_after(enabled: bool = True) -> AbstractContextManager[Any]:
    """A context that leaves torch's default random generators as it found them."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    return torch.random.fork_rng(gpus, enabled=enabled)


def record(name: str, call: Call, inputs: list[Tensor], roots: dict[str, Any]) -> Recording:
    """Records `call(inputs)` until two recordings agree, which catches clocks and iterators.

    If that fails, and a scan may be the cause, it starts over with that scan unrolled.

    Args:
        name: What errors call the function.
        call: The function.
        inputs: Example inputs, which are not changed.
        roots: Where the search for guards starts: the function and its other arguments, by name.
    """
    unrolling = Unrolling()
    while True:
        search = Search(roots)
        try:
            with same_streams_after():
                return _record_twice(name, call, inputs, search, unrolling)
        except BaseException as error:
            search.guards.restore(originals=True)
            search.guards.restore_streams()
            if not (isinstance(error, LoweringError) and unrolling.give_way()):
                raise


def record_again(name: str, call: Call, inputs: list[Tensor], recording: Recording) -> Recording:
    """Records once more, like `recording` but more quickly: nothing is traced, and no guard is tested or restored."""
    load([recording])
    grads: Grads = {parameter: grad for parameter, grad in recording.incoming_grads.items() if grad is not None}
    with same_streams_after(enabled=bool(recording.draws)):
        return _record_once(name, call, inputs, recording.search, recording.unrolling, grads, None, recording.proxies)


def record_like(name: str, call: Call, inputs: list[Tensor], model: Recording, twin: Twin) -> Recording:
    """Records a function that differs from that of `model` in its numbers. That needs one call, and no trace."""
    grads = stand_ins(list(map(twin.counterparts.of, model.gradients.produced)))
    with same_streams_after():
        return _record_once(name, call, inputs, twin.search, model.unrolling, grads, None)


def first_difference(a: Recording, b: Recording) -> str | None:
    """The source line at which two recordings first differ: in an op, a draw or a tensor from outside."""
    for one, other in zip(a.body, b.body, strict=False):
        if repr(one) != repr(other):
            return other.source
    extra = a.body[len(b.body) :] + b.body[len(a.body) :]
    if extra:
        return extra[0].source
    for ref, one_draw, other_draw in zip(b.graph.noise, a.draws, b.draws, strict=False):
        if _plain(one_draw) != _plain(other_draw):
            return _first_use(b, ref.buffer)
    for buffer, tensor in b.sources.items():
        if not _interchangeable(a.sources.get(buffer), tensor):
            return _first_use(b, buffer)
    if len(a.draws) != len(b.draws):
        return "a random draw"
    return None if all(map(_interchangeable, a.returned, b.returned)) else "its return statement"


def generator_ids(recording: Recording) -> list[int | None]:
    """Which generator each draw is from. `None` is the default one."""
    return [torch_compat.generator_id(draw.generator) if draw.generator else None for draw in recording.draws]


def explain_failure(name: str, error: Exception, during: str) -> LoweringError:
    """The error to raise in place of one that the user's function raised."""
    line = failing_line(error)
    frames = traceback.walk_tb(error.__traceback__)
    if any(frame.f_globals.get("__name__") == torch.amp.GradScaler.__module__ for frame, _ in frames):
        advice = _SCALER_ADVICE
    else:
        advice = "Set TANDEMRL_JIT=0 to run it in plain torch. If it works there, move that line out of the function."
    place = f" at {line}" if line else ""
    return LoweringError(f"Cannot lower {name}: {during}, it raised {type(error).__name__}{place}: {error}. {advice}")


def _interchangeable(a: Tensor | None, b: Tensor | None) -> bool:
    """Equal values will do, since each recording makes its own tensors for hyperparameters and new optimizer state."""
    if a is None or b is None:
        return a is b
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    return a.data_ptr() == b.data_ptr() or bool(((a == b) | ((a != a) & (b != b))).all())


def _plain(draw: Draw) -> Draw:
    """The draw without the objects that it is made with, in which equal functions differ."""
    return replace(draw, generator=None, loops=tuple(turns._replace(rows=None) for turns in draw.loops))


def _first_use(recording: Recording, buffer: int) -> str:
    uses = (node.source for node in recording.body if f"%{buffer}(" in repr(node))
    return next(uses, "its return statement")


def _record_twice(name: str, call: Call, inputs: list[Tensor], search: Search, unrolling: Unrolling) -> Recording:
    tracer = Tracer(search)
    first = _record_once(name, call, inputs, search, unrolling, {}, tracer)
    grads = stand_ins(first.gradients.produced)
    second = _record_once(name, call, inputs, search, unrolling, grads, tracer)
    for _ in range(_MOST_SETTLING_CALLS):
        if search.accepted:  # only another call can tell a cache that has filled from a counter
            second = _record_once(name, call, inputs, search, unrolling, grads, tracer)
    if search.accepted:
        raise _side_effect(name, search.accepted[0].path)
    if first.steps.stepped != second.steps.stepped:
        raise LoweringError(
            f"Cannot lower {name}: an optimizer steps before the gradients exist, so the first call differs from "
            "the rest. Call the function once eagerly, or move backward() ahead of step()."
        )
    line = first_difference(first, second)
    if grads and line:  # it accumulates gradients, which takes an op that `first` did not need
        first = _record_once(name, call, inputs, search, unrolling, grads, tracer)
        line = first_difference(first, second)
    if line:
        raise LoweringError(
            f"Cannot lower {name}: two calls on the same input ran differently at {line}. A value there changes by "
            "itself, as a clock or an iterator does. Get it outside the function, and pass it in as a tensor."
        )
    if generator_ids(first) != generator_ids(second):
        raise LoweringError(f"Cannot lower {name}: it creates a torch.Generator. Create that outside.")
    if first.spec != second.spec:
        raise LoweringError(
            f"Cannot lower {name}: it returns a Python object that differs from call to call, or leaves one in an "
            "argument. Return tensors, and build the object outside."
        )
    return second


def _record_once(
    name: str,
    call: Call,
    inputs: list[Tensor],
    search: Search,
    unrolling: Unrolling,
    grads: Grads,
    tracer: Tracer | None,
    proxies: dict[int, Proxy] | None = None,
) -> Recording:
    """One recording, in which the parameters of `grads` start with those gradients."""
    guards = search.guards
    inputs = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in inputs]
    # These are watched for seeding. Without a tracer none is, so that other threads' draws stay undisturbed.
    recorder = Recorder(inputs, [torch.default_generator, *guards.torch_generators] if tracer else [], unrolling)
    steps = Steps(recorder)
    nest = Nest(recorder, unrolling, dict(proxies or {}), parameters=list(grads), stepped=steps.taken.stepped)
    actual: Grads = {parameter: parameter.grad for parameter in (*guards.parameters, *grads)}
    noted = len(guards.parameters)
    known = list(guards.tensors)
    versions = torch_compat.versions(known)

    def note_gradients() -> None:
        nonlocal noted
        for parameter in guards.parameters[noted:]:
            with torch_compat.without_function_modes():  # or a scan's step would seem to read `.grad` itself
                actual.setdefault(parameter, recorder.leaves.get(parameter, parameter.grad))
        noted = len(guards.parameters)

    try:
        for parameter, grad in grads.items():
            parameter.grad = grad
        with nesting.entered(nest), portable_ops(recorder), steps.installed(), recorder:
            result = tracer.run(lambda: call(inputs), recorder, note_gradients) if tracer else call(inputs)
            body = tuple(every_node(recorder.nodes))
            sources = dict(recorder.outside)
            incoming_grads = recorder.leaves | actual | grads
            gradients = Gradients(recorder, incoming_grads)
        if recorder.error:
            raise recorder.error
        if tracer:
            _refuse_python_draws(name, search)
            _refuse_side_effects(name, search)
        outputs, spec = trees.flatten(result)
        written = [index for index, tensor in enumerate(inputs) if recorder.buffer_of(tensor) in recorder.written]
        outputs += [tensor for _, tensors in nest.reports for tensor in tensors]
        outputs += [inputs[index] for index in written]
        graph = recorder.graph(outputs)
    except (LoweringError, InputError):
        raise
    except Exception as error:
        failure = explain_failure(name, error, "while it was recorded")
        raise (failure if _SCALER_ADVICE in str(failure) else recorder.error or failure) from error
    finally:
        recorder.undo()
        for parameter, grad in (recorder.leaves | actual).items():
            parameter.grad = grad
    if tracer:
        tracer.search_further()
    return Recording(
        graph=graph,
        body=body,
        spec=spec,
        written_inputs=written,
        output_devices=[tensor.device for tensor in outputs],
        fixed=[recorder.outside[ref.buffer] for ref in graph.fixed],
        mutable=[recorder.outside[buffer] for buffer in recorder.originals],
        sources=sources,
        returned=[recorder.outside.get(ref.buffer) for ref in graph.outputs],
        rebound=recorder.rebindings.rebound,
        vacated=list(map(Vacated, recorder.rebindings.vacated)),
        counted=[x for x, old, new in zip(known, versions, torch_compat.versions(known), strict=True) if old != new],
        draws=recorder.draws,
        draws_like_torch=not recorder.own_samplers,
        steps=steps.taken,
        gradients=gradients,
        incoming_grads=incoming_grads,
        search=search,
        loops=list(tracer.loops.values()) if tracer else [],
        unrolling=unrolling,
        proxies=nest.proxies,
        reports=[report for report, _ in nest.reports],
    )


def _refuse_python_draws(name: str, search: Search) -> None:
    path = search.guards.drawn_from()
    if path:
        raise LoweringError(
            f"Cannot lower {name}: it draws from `{path}`, and that one draw would be used for ever. "
            "Use torch.rand, torch.randn or torch.randint."
        )


def _refuse_side_effects(name: str, search: Search) -> None:
    """Raises if the call changed a Python value, but for what each guard's `Role` allows."""
    settled = []
    for guard in search.guards.broken():
        guard.changes += 1
        if guard.role is not Role.STATE and guard.changes == 1:
            settled.append(guard)
        elif guard.role is Role.INTERNAL:
            search.guards.remove(guard)
        else:
            raise _side_effect(name, guard.path)
    search.accept(settled)


def _side_effect(name: str, path: str) -> LoweringError:
    advice = next(advice for pattern, advice in _ADVICE_BY_PATH.items() if re.search(pattern, path))
    return LoweringError(
        f"Cannot lower {name}: it rebinds or changes `{path}`, and a compiled program cannot change Python values. "
        + advice
    )
