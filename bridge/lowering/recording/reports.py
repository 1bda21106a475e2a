"""Checks that need the host, inside functions that may be compiled. A program cannot raise, so they come after it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from tandemrl._errors import InputError
from tandemrl.bridge.interop import reads, trees
from tandemrl.bridge.lowering.capture import nesting
from tandemrl.bridge.lowering.capture.nesting import Report
from tandemrl.bridge.lowering.capture.preconditions import require


def when(flag: Tensor, callback: Callable[[Any], None], evidence: Any) -> None:
    """Calls `callback(evidence)` if the 0-d `flag` is true. In a compiled function, that is once the call has ended.

    Args:
        evidence: Nested tensors. The callback must take every tensor that it needs from these.
    """
    nest = nesting.for_state()
    if nest is None:
        reads.check([flag], lambda found: callback(evidence) if found else None)
    elif nest.recorder is not None:
        tensors, spec = trees.flatten(evidence)
        copies = [tensor.detach().clone() for tensor in (flag, *tensors)]
        nest.reports.append((Report(callback, spec, len(copies)), copies))


def demand(valid: Tensor, message: str) -> None:
    """Raises unless all of `valid` is true. Unlike with `when`, a compiled call that fails takes no effect."""

    def judge(holds: float) -> None:
        if not holds:
            raise InputError(f"{message}.")

    nest = nesting.current()
    if nest is None:
        reads.check([valid.all()], judge)
    elif nest.recorder is not None:
        require(valid, message)


def places(reports: Sequence[Report], stop: int) -> Iterator[tuple[Report, slice]]:
    """Each report, with the place of its tensors among outputs in which the last report ends at `stop`."""
    start = stop - sum(report.size for report in reports)
    for report in reports:
        yield report, slice(start, start + report.size)
        start += report.size


def deliver(report: Report, tensors: Sequence[Tensor], at_row: Callable[[int], None] | None = None) -> None:
    """Makes the calls that `when` has put off. The flag has an axis for each loop that the report was made in.

    Args:
        at_row: Is told before each call which row of the outermost loop it is for.
    """
    flag, *evidence = tensors

    def call_back(found: float) -> None:
        for index in flag.nonzero().tolist() if found else ():
            if at_row:
                at_row(index[0])
            report.callback(trees.unflatten(report.spec, [tensor[tuple(index)] for tensor in evidence]))

    reads.check([flag.any() if flag.ndim else flag], call_back)
