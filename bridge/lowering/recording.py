"""Records one call of a function, and leaves no trace of it."""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tandemrl._errors import LoweringError
from tandemrl.bridge.interop import trees
from tandemrl.bridge.lowering.capture.dispatch_mode import Recorder, identity
from tandemrl.bridge.lowering.capture.gradients import Gradients, Grads, stand_ins
from tandemrl.bridge.lowering.capture.intercept import portable_ops
from tandemrl.bridge.lowering.capture.optimizers import Steps, StepsTaken
from tandemrl.bridge.lowering.capture.random_ops import Draw
from tandemrl.bridge.lowering.graph import Graph, Node
from tandemrl.bridge.lowering.guards import Watch

Call = Callable[[list[Tensor]], Any]

_REMEDIES = {
    r"\.(training|requires_grad)$": "Set it outside the function, or put it back before returning.",
    r"last_epoch|_step_count|_last_lr|param_groups": "Step schedulers, and set learning rates, between calls.",
    r"opt\w*\.state\b": "If that is an optimizer's first step, take it eagerly.",
    "": "Update a tensor in place (`x.copy_(...)`, `x.add_(...)`), return the value, or give a policy's memory to the "
    "Collector as `carry=`.",
}

_lock = threading.RLock()  # recording changes process-wide torch settings for a moment
_active = threading.local()


@dataclass(frozen=True)
class Sample:
    """What torch computed in the recorded call, for checking the compiled program against."""

    noise: list[Tensor]
    outputs: list[Tensor]
    mutable: list[Tensor]


@dataclass
class Recording:
    graph: Graph
    body: tuple[Node, ...]
    """The function's own nodes, without those that carry the gradients out."""
    spec: trees.TreeSpec
    """How the function's result is made of the graph's outputs."""
    written_inputs: list[int]
    """The inputs that it changes in place. Their new values are the graph's last outputs."""
    fixed: list[Tensor]
    mutable: list[Tensor]
    draws: list[Draw]
    steps: StepsTaken
    gradients: Gradients
    sample: Sample | None


def is_recording() -> bool:
    return getattr(_active, "recording", False)


def record(name: str, call: Call, inputs: list[Tensor], watch: Watch) -> Recording:
    """Records `call(inputs)` until two recordings agree, which catches most values from beyond `watch`'s reach."""
    with _lock:
        first = _record_once(name, call, inputs, watch, {})
        grads = stand_ins(first.gradients.produced)
        second = _record_once(name, call, inputs, watch, grads)
        if first.steps.stepped != second.steps.stepped:
            raise LoweringError(
                f"Cannot lower {name}: an optimizer steps before the gradients exist, so the first call differs from "
                "the rest. Call the function once eagerly, or move backward() ahead of step()."
            )
        if grads and _first_difference(first, second):  # it accumulates, which takes an op that `first` did not need
            first = _record_once(name, call, inputs, watch, grads)
        if node := _first_difference(first, second):
            raise LoweringError(
                f"Cannot lower {name}: two calls on the same input ran differently at {node.source}. A Python value "
                "there changes by itself, as a clock or an iterator does. Pass it in as a tensor."
            )
        if _generators(first) != _generators(second):
            raise LoweringError(f"Cannot lower {name}: it creates a torch.Generator. Create that outside.")
        if first.spec != second.spec:
            raise LoweringError(f"Cannot lower {name}: it returns a Python value that differs from call to call.")
        return second


def _generators(recording: Recording) -> list[int]:
    return [identity(draw.generator) for draw in recording.draws if draw.generator]


def _first_difference(a: Recording, b: Recording) -> Node | None:
    for one, other in zip(a.body, b.body, strict=False):
        if repr(one) != repr(other):
            return one
    return next(iter(a.body[len(b.body) :] + b.body[len(a.body) :]), None)


def _record_once(name: str, call: Call, inputs: list[Tensor], watch: Watch, grads: Grads) -> Recording:
    inputs = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in inputs]
    recorder = Recorder(inputs, watch.torch_generators)
    steps = Steps(recorder)
    actual: Grads = {parameter: parameter.grad for parameter in (*watch.parameters, *grads)}
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    _active.recording = True
    try:
        for parameter, grad in grads.items():
            parameter.grad = grad
        with torch.random.fork_rng(gpus), portable_ops(recorder), steps.installed(), recorder:
            result = call(inputs)
            body = tuple(recorder.nodes)
            gradients = Gradients(recorder, recorder.leaves | actual | grads)
        if recorder.error:
            raise recorder.error
        _refuse_side_effects(name, watch)
        outputs, spec = trees.flatten(result)
        written = [index for index, tensor in enumerate(inputs) if recorder.buffer_of(tensor) in recorder.written]
        outputs += [inputs[index] for index in written]
        graph = recorder.graph(outputs)
        mutable = [recorder.outside[buffer] for buffer in recorder.originals]
        return Recording(
            graph=graph,
            body=body,
            spec=spec,
            written_inputs=written,
            fixed=[recorder.outside[ref.buffer] for ref in graph.fixed],
            mutable=mutable,
            draws=recorder.draws,
            steps=steps.taken,
            gradients=gradients,
            sample=Sample(recorder.noise, [t.detach().clone() for t in outputs], [t.clone() for t in mutable]),
        )
    finally:
        _active.recording = False
        recorder.undo()
        watch.restore()
        for parameter, grad in (recorder.leaves | actual).items():
            parameter.grad = grad


def _refuse_side_effects(name: str, watch: Watch) -> None:
    if path := watch.drawn_from():
        raise LoweringError(
            f"Cannot lower {name}: it draws from `{path}`, and that one draw would be used for ever. "
            "Use torch.rand, torch.randn or torch.randint."
        )
    if path := watch.changed():
        remedy = next(remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, path))
        raise LoweringError(
            f"Cannot lower {name}: it rebinds or changes `{path}`, and a compiled program cannot change Python values. "
            + remedy
        )
