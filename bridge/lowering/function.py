"""A torch function that runs as JAX programs: keeps its recordings current, and moves its state in and out."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import jax
import torch
from torch import Tensor

from tandemrl._errors import LoweringError
from tandemrl.bridge.interop import clock
from tandemrl.bridge.interop.transport import SharedTensor
from tandemrl.bridge.lowering.guards import Watch
from tandemrl.bridge.lowering.packing import Packing
from tandemrl.bridge.lowering.recording import Call, record

Program = TypeVar("Program")

_KEPT_RECORDINGS = 4  # for each kind of input: enough to switch between train() and eval(), say
_KEPT_PROGRAMS = 16
_QUIET_REPEATS = 5


def _settings() -> tuple[Any, ...]:
    return (
        torch.get_float32_matmul_precision(),
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_enabled("cuda"),
    )


class Lowered:
    """One recording, bound to the tensors and Python values that it was made with."""

    def __init__(self, name: str, roots: dict[str, Any], call: Call, inputs: list[Tensor]) -> None:
        self._name, self._roots = name, roots
        self._watch, self._settings = Watch(roots), _settings()
        self.recording = recording = record(name, call, inputs, self._watch)
        self.graph = recording.graph
        placed: list[Any] = [*inputs, *recording.fixed, *recording.mutable, *recording.draws]
        devices = {item.device for item in placed if item.device.type != "cpu"}
        if len(devices) > 1:
            raise LoweringError(f"Cannot lower {name}: its tensors are on {' and '.join(sorted(map(str, devices)))}.")
        self.device = devices.pop() if devices else torch.device("cpu")
        self._fixed = [SharedTensor(tensor, self.device) for tensor in recording.fixed]
        self._mutable = [SharedTensor(tensor, self.device) for tensor in recording.mutable]
        self._written = {tensor.untyped_storage().data_ptr() for tensor in recording.mutable}
        self._packing = Packing(self.graph)
        self._targets = self._packing.targets(recording.mutable)

    def outdated_by(self) -> str | None:
        """What has changed since the recording, if anything."""
        if _settings() != self._settings:
            return "torch's grad, autocast or precision mode"
        return self._watch.changed() or (None if self.recording.gradients.fit() else "which parameters have a .grad")

    def writes_to(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._written

    def load(self) -> tuple[list[jax.Array], list[jax.Array]]:
        """The graph's fixed and mutable state, as torch has it now."""
        self.recording.steps.load()
        self.recording.gradients.load()
        return [mirror.array() for mirror in self._fixed], [mirror.array() for mirror in self._mutable]

    def store(self, packed: Sequence[jax.Array]) -> None:
        """Writes a program's results into torch's own tensors."""
        recording = self.recording
        if packed:
            torch._foreach_copy_(self._targets, self._packing.unpack(packed))
        recording.gradients.store()
        grew = bool(recording.steps.created)
        recording.steps.store()
        if grew:
            self._watch = Watch(self._roots)

    def verify(self, outputs: Sequence[Tensor], packed: Sequence[jax.Array] | None = None) -> None:
        """Raises unless the program gave what torch gave while recording. Pass it the recording's inputs and noise."""
        sample = self.recording.sample
        assert sample is not None
        # Adam and RMSprop turn a gradient that is only rounding error into a whole step, in either direction.
        slack = 20 * sum(h.learning_rate() for h in self.recording.steps.hyperparameters.values())
        checks = [("a result", *pair, 0.0) for pair in zip(outputs, sample.outputs, strict=False)]
        if packed is not None:
            pairs = zip(self._packing.unpack(packed), self._packing.targets(sample.mutable), strict=True)
            checks += [("a tensor that it updates", *pair, slack) for pair in pairs]
        for what, ours, theirs, extra in checks:
            if not _agree(ours.to(theirs.device).reshape(theirs.shape), theirs, extra):
                raise LoweringError(
                    f"Cannot lower {self._name}: {what}, of {theirs.numel()} values, differs between torch and JAX "
                    "on the same input. It may depend on 64-bit precision; otherwise please report this as a bug."
                )


def _agree(ours: Tensor, theirs: Tensor, slack: float) -> bool:
    """Loose on purpose: it must pass rounding, and a comparison or argmax that rounding flips for a few elements."""
    if theirs.is_floating_point():
        rtol = max(1e-2, 8 * torch.finfo(theirs.dtype).eps)
        scale = float(theirs.nan_to_num(0, 0, 0).abs().max()) if theirs.numel() else 0.0
        close = torch.isclose(ours.to(theirs.dtype), theirs, rtol, 1e-4 + 0.1 * rtol * scale + slack, equal_nan=True)
    else:
        close = ours.to(theirs.dtype) == theirs
    return int((~close).sum()) <= 0.05 * theirs.numel()


class Cache(Generic[Program]):
    """The recordings and compiled programs of one function."""

    def __init__(self, function: Callable[..., Any], advice: str) -> None:
        self._function, self._advice = function, advice
        self._name = f"`{getattr(function, '__name__', type(function).__name__)}`"
        self._recordings: OrderedDict[Hashable, list[tuple[Lowered, Program]]] = OrderedDict()
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()
        self._repeats = 0

    def get(
        self,
        key: Hashable,
        call: Call,
        inputs: Callable[[], list[Tensor]],
        statics: Sequence[Any],
        build: Callable[[Lowered, list[Tensor]], Program],
    ) -> tuple[Lowered, Program]:
        """A recording of `call(inputs())` that is still true, and its program. `key` tells kinds of input apart.

        `build` compiles and verifies a program. It is not called again for a recording that has the same graph.
        """
        cause = "the shapes or non-tensor values of its arguments" if self._recordings else None
        entries = self._recordings.get(key, [])
        for index, entry in enumerate(entries):
            changed = entry[0].outdated_by()
            if changed is None:
                entries.insert(0, entries.pop(index))
                self._recordings.move_to_end(key)
                return entry
            cause = cause if index else f"`{changed}`"

        with clock.section("compile"):
            roots = {self._name.strip("`"): self._function} | {
                f"<argument {i}>": value for i, value in enumerate(statics)
            }
            lowered = Lowered(self._name, roots, call, examples := inputs())
            signature = lowered.graph.signature, lowered.device, lowered.recording.spec
            program = self._programs.pop(signature, None) or build(lowered, examples)
            lowered.recording.sample = None
        self._programs[signature] = program
        self._recordings[key] = [(lowered, program), *entries[: _KEPT_RECORDINGS - 1]]
        for kept in (self._programs, self._recordings):
            if len(kept) > _KEPT_PROGRAMS:
                kept.popitem(last=False)
        self._repeats += cause is not None
        if self._repeats == _QUIET_REPEATS:
            message = f"{self._name} keeps being recorded and compiled again, last because of {cause}. {self._advice}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        return lowered, program
