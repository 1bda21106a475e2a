"""Counts what passes between torch, JAX and the host."""

import contextlib
import re
from collections import Counter
from unittest import mock

import jax
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tandemrl.bridge.interop import dlpack
from tandemrl.bridge.lowering.checking.audit import Schedule


class Traffic:
    """The counts of "imports", "exports" and "reads" by the host, the torch ops by name, and the programs that ran."""

    def __init__(self):
        self.counts = Counter(imports=0, exports=0, reads=0)
        self.ops = Counter()
        self.programs = []

    def loops(self):
        """For each loop in those programs, its `known_trip_count`, or None."""
        lines = [line for program in self.programs for line in program.as_text().splitlines() if " while(" in line]
        found = [re.search(r'"known_trip_count":\{"n":"(\d+)"', line) for line in lines]
        return [match and int(match[1]) for match in found]


class _Ops(TorchDispatchMode):
    def __init__(self, traffic):
        super().__init__()
        self.traffic = traffic

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        self.traffic.ops[name] += 1
        indices = args[1] if name in ("index", "index_put", "index_put_") else []
        masked = any(index is not None and index.dtype == torch.bool for index in indices)
        shape_from_data = torch.Tag.dynamic_output_shape in func.tags and name != "index"
        self.traffic.counts["reads"] += masked or shape_from_data or torch.Tag.data_dependent_output in func.tags
        return func(*args, **(kwargs or {}))


class _Conversions(TorchFunctionMode):
    def __init__(self, traffic):
        super().__init__()
        self.traffic = traffic

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.traffic.counts["reads"] += func in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu)
        return func(*args, **(kwargs or {}))


def without_audits():
    """An audit runs the function in torch, at calls that depend on the clock."""
    return mock.patch.object(Schedule, "count_call", lambda schedule: False)


@contextlib.contextmanager
def watching():
    """A context that fills a `Traffic`."""
    traffic = Traffic()

    def counting(owner, name, count):
        real = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *args, **kwargs: count(*args) or real(*args, **kwargs))

    with (
        counting(jax.dlpack, "from_dlpack", lambda *_: traffic.counts.update(["imports"])),
        counting(dlpack, "_capsule", lambda *_: traffic.counts.update(["exports"])),
        counting(jax, "device_get", lambda *_: traffic.counts.update(["reads"])),
        counting(jax.stages.Compiled, "__call__", lambda program, *_: traffic.programs.append(program)),
        jax.transfer_guard_host_to_device("disallow_explicit"),  # an upload by JAX would be ordered after nothing
        _Conversions(traffic),
        _Ops(traffic),
    ):
        yield traffic
