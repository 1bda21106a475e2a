"""Describes a recording to the user: what it holds, and what to know before it is compiled."""

import textwrap
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from tandemrl.bridge.lowering.capture.torch_compat import storage_id
from tandemrl.bridge.lowering.checking.audit import Schedule
from tandemrl.bridge.lowering.graph import Scan, every_node
from tandemrl.bridge.lowering.recording.recording import Recording

_MANY_OPS = 5_000
_MANY_TURNS = 50
_MANY_OPS_IN_A_LOOP = 250  # XLA's time grows faster than the length of a chain of writes to one tensor


def cautions(name: str, recording: Recording) -> list[str]:
    """What to tell the user before a recording is compiled."""
    found = [_slow_to_compile(name, recording), _widens_in_vain(name, recording)]
    return [message for message in found if message]


def _widens_in_vain(name: str, recording: Recording) -> str | None:
    for node in recording.body:
        is_cast = node.op == "_to_copy" and node.args[0].dtype == torch.float32
        if is_cast and node.kwargs.get("dtype") == torch.float64:
            return f"{name} converts to float64 at {node.source}, but a compiled program computes in float32."
    return None


def _slow_to_compile(name: str, recording: Recording) -> str | None:
    total = len(list(every_node(recording.graph.nodes)))
    unrolling = recording.unrolling
    longest = max(unrolling.reasons, key=unrolling.lengths.__getitem__, default=None)
    if longest and total >= _MANY_OPS_IN_A_LOOP and (unrolling.lengths[longest] >= _MANY_TURNS or total >= _MANY_OPS):
        return (
            f"{name} has {total:,} ops, and may be slow to compile. The {unrolling.lengths[longest]:,} steps of the "
            f"scan at {longest} are unrolled, because {unrolling.reasons[longest]}."
        )
    loops = [loop for loop in recording.loops if loop.turns >= _MANY_TURNS and loop.ops >= _MANY_OPS_IN_A_LOOP]
    if not loops and total < _MANY_OPS:
        return None
    message = f"{name} has {total:,} ops, and may be slow to compile."
    loops = loops or [loop for loop in recording.loops if loop.ops >= total / 4]
    if not loops:
        return message
    loop = max(loops, key=lambda loop: loop.ops)
    return (
        f"{message} The Python loop at {loop.source} is unrolled: its {loop.turns:,} turns make {loop.ops:,} of them. "
        "Write it as ops on whole tensors, or with tandemrl.scan, or move it outside the function and use .scan."
    )


def describe(recording: Recording, schedule: Schedule) -> str:
    """A recording's inputs, state, ops and guards, one section for each."""
    graph = recording.graph
    search = recording.search
    names = _names(recording)
    nodes = list(every_node(graph.nodes))
    ops = Counter(node.op for node in nodes)
    loops = [_loop(node.args[0], node.source) for node in nodes if node.op == "scan"]
    unrolled = [f"{source}, because {reason}" for source, reason in recording.unrolling.reasons.items()]

    draws = [draw for draw in recording.draws if draw.method != "announce"]

    def named(tensors: list[Tensor]) -> list[str]:
        return [names.get(storage_id(tensor)) or _form(tensor.shape, tensor.dtype) for tensor in tensors]

    sections = [
        _section("Inputs", [_form(ref.shape, ref.dtype) for ref in graph.inputs]),
        _section("Outputs", [_form(ref.shape, ref.dtype) for ref in graph.outputs]),
        _section("State that it reads", named(recording.fixed)),
        _section("State that it updates", named(recording.mutable)),
        _section("Random draws", [f"{draw.method} {_form(draw.shape, draw.dtype)}" for draw in draws]),
        *([_section("Loops", loops)] if loops else []),
        *([_section("Unrolled scans", unrolled)] if unrolled else []),
        f"Ops ({len(nodes)}):",
        _indented(f"{op}\N{NO-BREAK SPACE}{count}" for op, count in ops.most_common()).replace(
            "\N{NO-BREAK SPACE}", " "
        ),
        f"Guards on Python values: {len(search.guards)}",
        *([_section("Too large to guard", search.unguarded)] if search.unguarded else []),
        f"Calls: {schedule.calls}. Audits: {schedule.audits}.",
    ]
    return "\n".join(filter(None, sections))


def _loop(scan: Scan, source: str) -> str:
    return f"{scan.length} steps of {len(scan.nodes)} ops{', backward,' if scan.reverse else ''} at {source}"


def _names(recording: Recording) -> dict[int, str]:
    """A name and a form for each storage that has one."""
    paths = recording.search.guards.tensors
    named = list(reversed(paths.items()))
    for parameter, grad in recording.incoming_grads.items():
        if grad is not None:
            named.append((grad, f"{paths.get(parameter, 'a parameter')}.grad"))
    for optimizer in {group.optimizer for group in recording.steps.hyperparameters.values()}:
        for parameter, state in optimizer.state.items():
            owner = paths.get(parameter, "a parameter")
            tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
            named += [(value, f"{type(optimizer).__name__}'s {key} for {owner}") for key, value in tensors.items()]
    return {storage_id(tensor): f"{name}: {_form(tensor.shape, tensor.dtype)}" for tensor, name in named}


def _form(shape: Iterable[int], dtype: torch.dtype) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def _section(title: str, lines: list[str]) -> str:
    return "\n  ".join([f"{title} ({len(lines)}):", *lines]) if lines else f"{title}: none"


def _indented(items: Iterable[str]) -> str:
    return textwrap.fill(", ".join(items), width=100, initial_indent="  ", subsequent_indent="  ")
