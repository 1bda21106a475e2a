"""The backward pass of a recorded `scan`: a second loop, which takes the steps in reverse.

To autograd the whole scan is one op. When a backward pass reaches it, autograd differentiates the one recorded step,
and those ops are the second loop's step. The forward loop stacks whatever tensors of its own they read, so nothing is
computed twice. While recording, the gradients have the right form but the values of that single step.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from tandemrl.bridge.lowering.capture import torch_compat
from tandemrl.bridge.lowering.capture.dispatch_mode import Recorder
from tandemrl.bridge.lowering.capture.random_ops import Draw
from tandemrl.bridge.lowering.capture.scopes import Scope
from tandemrl.bridge.lowering.graph import Carry, Link, Node, Ref, Scan

_ONLY_MOVES = re.compile(
    r"torch::autograd::AccumulateGrad|(Add|Sub|Clone|Cat|Stack|Where|MaskedFill|View|Select|Slice|Squeeze|Unsqueeze)B"
)


class RecordedStep(NamedTuple):
    """One step of a scan, with autograd's graph from `given` and `stand_ins` to `results`."""

    scope: Scope
    nodes: list[Node]
    noise: list[tuple[Draw, Ref]]
    given: list[Tensor]
    """The tensors of its carry, then those of its row."""
    given_refs: list[Ref]
    closed_over: list[Tensor]
    """The other tensors that it uses and that need gradients."""
    stand_ins: list[Tensor]
    """The leaves that took their place."""
    results: list[Tensor]
    """The tensors of the next carry, then those of its output."""
    result_refs: list[Ref]


def attach_backward(
    recorder: Recorder, scan: Scan, step: RecordedStep, sources: list[Tensor], results: list[Tensor]
) -> None:
    """Makes the results of a loop differentiable.

    Args:
        recorder: The recorder of the function.
        scan: The forward loop.
        step: Its recorded step.
        sources: The initial carry, the inputs, and `step.closed_over`.
        results: The last carry and the stacked outputs.
    """
    backward = _Backward(recorder, scan, step)
    if backward.differentiable:
        _ScanOp.apply(backward, [results[index] for index in backward.differentiable], *sources)


class _ScanOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: "_Backward", results: list[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.scan_backward = backward
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        with torch_compat.without_function_modes():
            return None, None, *ctx.scan_backward.record(grads)


class _Backward:
    """Records the backward loop of one scan, as often as a backward pass reaches it.

    Results and leaves are named by their index. In both lists the carry comes first.
    """

    def __init__(self, recorder: Recorder, forward: Scan, step: RecordedStep) -> None:
        self._recorder = recorder
        self._forward = forward
        self._step = step
        self._source = step.scope.source
        self._carried = len(forward.carries)
        self._leaves = step.given + step.stand_ins
        self._saved: dict[int, Link] = {}  # by the forward step's buffer
        self.differentiable = [index for index, result in enumerate(step.results) if result.requires_grad]
        self._reaches = {index: self._leaves_behind(index) for index in self.differentiable}

    def record(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Takes the gradients of the differentiable results, and returns those of the scan's sources."""
        recorder, carried = self._recorder, self._carried
        if torch.is_grad_enabled():
            recorder.scopes.unroll(self._source, "its gradient is differentiated again")
        incoming = {index: grad for index, grad in zip(self.differentiable, grads, strict=True) if grad is not None}
        seeds, targets = self._live(set(incoming))
        if not targets:
            return [None] * len(self._leaves)

        if self._ops_behind(seeds) - self._ops_behind(incoming):
            # Torch skips these ops in the last step. The loop would give them a gradient of 0, and 0 times ∞ is NaN.
            recorder.scopes.unrolling.last_steps_apart[self._source] += 1
            recorder.scopes.unrolling.start_again()
            recorder.refuse("a scan as a loop", "its last carry has no gradient.", self._source)

        # A carry's gradient starts at zero if the last carry was not used, and is zero after a step that ignores it.
        carries = sorted(index for index in {*seeds, *targets} if index < carried)
        starts = {index: torch.zeros_like(self._leaves[index]) for index in carries} | incoming
        outer = {index: recorder.use(tensor) for index, tensor in starts.items()}
        with recorder.scopes.opened(self._source, self._step.scope) as scope, recorder.set_aside() as (nodes, noise):
            with torch_compat.without_dispatch_modes():
                given = {index: _zeros(self._step.results[index]) for index in starts}
            before = {index: recorder.adopt(tensor) for index, tensor in given.items()}
            found = self._differentiate(seeds, targets, given)
            zeros = {index: torch.zeros_like(given[index]) for index in carries if index not in found}
            after = {index: recorder.use(tensor) for index, tensor in (found | zeros).items()}
        recorder.forget_leaves(self._step.stand_ins)
        if noise:
            recorder.scopes.unroll(self._source, "its backward pass draws random numbers")

        rows = range(carried, len(self._step.given))
        with torch_compat.without_dispatch_modes():
            totals = {
                index: _zeros(self._leaves[index], self._forward.length if index in rows else None) for index in after
            }
            for index, grad in found.items():
                totals[index].copy_(grad)
        finals = {index: recorder.adopt(tensor) for index, tensor in totals.items()}
        read = [*(ref for node in nodes for ref in node.operands), *after.values()]
        scan = Scan(
            nodes=tuple(nodes),
            length=self._forward.length,
            carries=tuple(Carry(outer[index], before[index], after[index], finals[index]) for index in carries),
            rows=(*(Link(outer[index], before[index]) for index in seeds if index >= carried), *self._save(read)),
            stacks=[Link(finals[index], after[index]) for index in found if index in rows],
            sums=tuple(Link(finals[index], after[index]) for index in found if index >= rows.stop),
            reverse=True,
        )
        recorder.add_scan(scan, scope)
        return [totals[index] if index in found else None for index in range(len(self._leaves))]

    def _differentiate(self, seeds: list[int], targets: list[int], given: dict[int, Tensor]) -> dict[int, Tensor]:
        grads = torch.autograd.grad(
            [self._step.results[index] for index in seeds],
            [self._leaves[index] for index in targets],
            [given[index] for index in seeds],
            retain_graph=True,
            allow_unused=True,
        )
        return {index: grad for index, grad in zip(targets, grads, strict=True) if grad is not None}

    def _live(self, seeds: set[int]) -> tuple[list[int], list[int]]:
        """The results that have a gradient in some step, and the leaves that those reach. Others keep `.grad` None."""
        while True:
            targets = {leaf for index in seeds for leaf in self._reaches[index]}
            earlier = {index for index in targets if index < self._carried and index in self._reaches}
            if earlier <= seeds:
                return sorted(seeds), sorted(targets)
            seeds = seeds | earlier

    def _save(self, read: list[Ref]) -> list[Link]:
        """Has the forward loop stack those of its step's buffers that are among `read`."""
        recorder, scope = self._recorder, self._step.scope
        buffers = sorted({ref.buffer for ref in read if recorder.scopes.owners.get(ref.buffer) is scope})
        for buffer in buffers:
            if buffer not in self._saved:
                whole = recorder.whole(buffer)
                self._saved[buffer] = Link(recorder.stack_of(whole, self._forward.length, scope.parent), whole)
                self._forward.stacks.append(self._saved[buffer])
        return [self._saved[buffer] for buffer in buffers]

    def _nodes_behind(self, results: Iterable[int]) -> set[Any]:
        """Autograd's nodes between some results and the leaves."""
        pending: list[Any] = [self._step.results[index].grad_fn for index in results]
        seen = set()
        while pending:
            node = pending.pop()
            if node is not None and node not in seen:
                seen.add(node)
                pending += [parent for parent, _ in node.next_functions]
        return seen

    def _ops_behind(self, results: Iterable[int]) -> set[Any]:
        """Those of the nodes that may turn a gradient of 0 into NaN."""
        return {node for node in self._nodes_behind(results) if not _ONLY_MOVES.match(node.name())}

    def _leaves_behind(self, index: int) -> set[int]:
        """The leaves that a result depends on."""
        places = {id(leaf): place for place, leaf in enumerate(self._leaves)}
        result, nodes = self._step.results[index], self._nodes_behind([index])
        if any(isinstance(node, BackwardCFunction) and not hasattr(node, "scan_backward") for node in nodes):
            self._recorder.scopes.unroll(self._source, "its step uses an autograd.Function or a backward hook")
        leaves = [result] if result.grad_fn is None else [node.variable for node in nodes if hasattr(node, "variable")]
        if any(id(leaf) not in places for leaf in leaves):
            self._recorder.scopes.unroll(self._source, "its step uses a weight in a way that cannot be followed")
        return {places[id(leaf)] for leaf in leaves}


def _zeros(like: Tensor, rows: int | None = None) -> Tensor:
    return like.new_zeros(like.shape if rows is None else (rows, *like.shape))
