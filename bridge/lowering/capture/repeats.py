"""Records a loop whose step changes state, such as a nested `.scan` or a rollout, as one node.

Only the first row runs while recording, and its results stand in for those of the others. Whatever the step writes to
outside itself is handed from each step to the next. Unlike `tandemrl.scan`, no gradient flows through such a loop.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tandemrl._errors import InputError
from tandemrl.bridge.interop import devices, trees
from tandemrl.bridge.lowering.capture import torch_compat
from tandemrl.bridge.lowering.capture.dispatch_mode import Recorder
from tandemrl.bridge.lowering.capture.gradients import Gradients
from tandemrl.bridge.lowering.capture.nesting import Nest, Report, untraced
from tandemrl.bridge.lowering.capture.random_ops import Draw, Turns
from tandemrl.bridge.lowering.capture.scopes import Scope
from tandemrl.bridge.lowering.graph import CHECKED_ROWS, Carry, Link, Node, Ref, Repeat
from tandemrl.bridge.lowering.source import user_line


@dataclass(frozen=True, kw_only=True)
class Repetition:
    """A loop to record or to check."""

    step: Callable[[list[Tensor]], Any]
    """Takes one row of each of `rows`, and returns nested tensors."""
    length: int
    rows: Sequence[Tensor] = ()
    count: Tensor | None = None
    """How many of the rows are taken, if not all. The results of the others are zeros."""
    count_on_host: Callable[[], int] | None = None
    """Gives that number before a call, so that no random numbers are drawn for the other rows."""
    generator: torch.Generator | None = None
    """Takes the place of torch's default generator, and fills each of the step's draws for all rows at once."""


class _Step(NamedTuple):
    """One recorded step."""

    scope: Scope
    nodes: list[Node]
    noise: list[tuple[Draw, Ref]]
    given: list[Ref]
    results: list[Tensor]
    """The tensors of its result, then those of its reports."""
    result_refs: list[Ref]
    spec: trees.TreeSpec
    reports: list[Report]


def is_unrolled(nest: Nest) -> str | None:
    """Why the loop at the user's present line has to be a Python loop, if it has."""
    return nest.unrolling.reasons.get(user_line())


def repeat(nest: Nest, loop: Repetition) -> Any:
    """Has the effect of calling the step on each row in turn. Returns its results, stacked."""
    if nest.recorder is None:
        return _checked(loop, min(loop.length, CHECKED_ROWS))
    source = user_line()
    try:
        return _record(nest, nest.recorder, source, loop)
    except Exception as error:  # a step may work only when unrolled, as one does that calls `int` on a constant row
        if loop.rows and loop.count is None and not isinstance(error, InputError):
            nest.unrolling.blame(source, f"as a loop, it raised {type(error).__name__}: {error}")
        nest.unrolling.lengths[source] = loop.length
        raise


def _checked(loop: Repetition, taken: int) -> Any:
    """Takes the first rows in plain torch. Their results are repeated for the others, as in `emit/repeat.py`."""
    results = []
    for row in range(taken):
        tensors, spec = trees.flatten(loop.step([tensor[row] for tensor in loop.rows]))
        results.append([tensor.clone() for tensor in tensors])
    stacks = (torch.stack([column[row % taken] for row in range(loop.length)]) for column in zip(*results, strict=True))
    return trees.unflatten(spec, stacks, lead=(loop.length,))


def _record(nest: Nest, recorder: Recorder, source: str, loop: Repetition) -> Any:
    scopes = recorder.scopes
    if torch_compat.transforms_are_active() or any(tensor.requires_grad for tensor in loop.rows):
        scopes.unroll(source, "gradients may flow into its rows")
    row_refs = [recorder.use(tensor) for tensor in loop.rows]
    count = None if loop.count is None else recorder.use(loop.count)
    step = None
    while step is None:
        step = _record_step(nest, recorder, source, loop)
    if any(ref.buffer in step.scope.written for ref in row_refs):
        scopes.unroll(source, "its step changes the tensors that its rows come from")

    stacks = untraced(lambda: [x.detach().unsqueeze(0).repeat_interleave(loop.length, 0) for x in step.results])
    asynchronous = any(devices.is_asynchronous(tensor.device) for tensor in (*loop.rows, *stacks))
    turns = Turns(len(recorder.draws), cut=True, at_once=asynchronous or bool(loop.generator), rows=loop.count_on_host)
    rows = list(map(Link, row_refs, step.given))
    for draw, ref in step.noise:
        if loop.generator and not draw.generator:
            draw = replace(draw, generator=loop.generator, device=devices.with_index(loop.generator.device))
        rows.append(Link(recorder.stack_of(ref, loop.length, scopes.current), ref))
        recorder.add_draw(replace(draw, shape=(loop.length, *draw.shape), loops=(turns, *draw.loops)), rows[-1].outer)
    node = Repeat(
        nodes=tuple(step.nodes),
        length=loop.length,
        carries=tuple(Carry(*[recorder.whole(buffer)] * 4) for buffer in step.scope.written),
        rows=tuple(rows),
        stacks=list(map(Link, map(recorder.adopt, stacks), step.result_refs)),
        count=count,
    )
    recorder.add_scan(node, step.scope)

    for stack, result in zip(stacks, step.results, strict=True):
        if result.requires_grad:
            stack.requires_grad_().register_hook(lambda _: scopes.unroll(source, "gradients flow out of its results"))
    if count is None and any(stack.requires_grad for stack in stacks):
        nest.unrolling.lengths[source] = loop.length  # a suspect, since `autograd.grad` fails short of the hooks
    remaining = iter(stacks)
    result = trees.unflatten(step.spec, remaining, lead=(loop.length,))
    nest.reports += [(report, [next(remaining) for _ in range(report.size)]) for report in step.reports]
    return _without_autograd_leaves(result)


def _without_autograd_leaves(result: Any) -> Any:
    """Torch would refuse a write in place to a leaf that needs gradients."""
    return trees.map_tensors(lambda tensor: tensor.clone() if tensor.requires_grad else tensor, result)


def _record_step(nest: Nest, recorder: Recorder, source: str, loop: Repetition) -> _Step | None:
    """Records the step. Returns None if it has shown that a later step would start from something else."""
    grads = {parameter: parameter.grad for parameter in (*nest.parameters, *recorder.leaves)}
    constants = recorder.constants()
    first_report, first_stepped = len(nest.reports), len(nest.stepped)
    with recorder.scopes.opened(source, repeats=loop.length) as scope, recorder.set_aside() as (nodes, noise):
        given = untraced(lambda: [tensor[0].clone() for tensor in loop.rows])
        given_refs = [recorder.adopt(tensor) for tensor in given]
        scope.given.update(ref.buffer for ref in given_refs)
        results, spec = trees.flatten(loop.step(given))
        results = [tensor.clone() for tensor in results]  # one may be a gradient, whose memory is written to below
        reports = nest.reports[first_report:]
        del nest.reports[first_report:]
        results += [tensor for _, tensors in reports for tensor in tensors]
        result_refs = [recorder.use(tensor) for tensor in results]

        # A gradient that the step binds needs lasting memory outside the step, in which the next step finds it.
        grads = recorder.leaves | grads
        homeless = [parameter for parameter, grad in grads.items() if grad is None and parameter.grad is not None]
        if not homeless:
            Gradients(recorder, grads).bind()
    torch.clear_autocast_cache()  # it may hold tensors of this step
    if homeless or constants.intersection(scope.written):
        del nest.stepped[first_stepped:]
        for parameter, grad in grads.items():
            parameter.grad = grad
        for parameter in homeless:
            parameter.grad = torch.zeros_like(parameter)
        return None
    return _Step(scope, nodes, noise, given_refs, results, result_refs, spec, [report for report, _ in reports])
