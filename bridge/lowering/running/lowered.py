"""A recording, with all that a runner, the check and the audit need to know of it."""

import copy
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from tandemrl._errors import LoweringError
from tandemrl.bridge.interop.programs import must_be_deterministic
from tandemrl.bridge.interop.transport import Slot
from tandemrl.bridge.lowering.capture import torch_compat
from tandemrl.bridge.lowering.capture.modes import Modes
from tandemrl.bridge.lowering.checking.audit import Schedule
from tandemrl.bridge.lowering.recording.recording import Recording
from tandemrl.bridge.lowering.running.merge import Work


def _settings(device: torch.device) -> tuple[Hashable, ...]:
    """The settings of torch that decide which ops a function runs, and how they are compiled."""
    modes = torch.get_default_dtype(), torch.is_grad_enabled(), torch_compat.autocast_dtypes()
    validates = getattr(Distribution, torch_compat.VALIDATES_ARGUMENTS)
    return device, torch_compat.matmul_precision(), modes, validates, device.type == "cuda" and must_be_deterministic()


class Lowered:
    """One recording, bound to the tensors and Python values that it was made with.

    Attributes:
        device: Where its program runs: on the GPU if any of its tensors lies there.
        modes: Torch's, when it was recorded.
        input_slots: The room that one call's arguments need.
        noise_slots: The room that one call's random draws need.
        output_types: The device and dtype of each of the graph's outputs.
        verified: Whether the check has passed, for it or for a recording of the same work.
        runner: The `Runner` that it is a member of, once it has one.
    """

    def __init__(self, name: str, recording: Recording, inputs: list[Tensor]) -> None:
        self.name = name
        self.recording = recording
        self.graph = recording.graph
        self.work = Work(recording)
        self.schedule = Schedule()
        self.verified = False
        self.runner: Any = None
        placed: list[Any] = [*inputs, *recording.fixed, *recording.mutable, *recording.draws]
        devices = {item.device for item in placed if item.device.type != "cpu"}
        if len(devices) > 1:
            found = " and ".join(sorted(map(str, devices)))
            raise LoweringError(f"Cannot lower {name}: its tensors are on {found}. Move them to one device.")
        self.device = devices.pop() if devices else torch.device("cpu")
        self.modes = Modes()
        self.settings = _settings(self.device)
        self._written = _addresses(recording.mutable)
        self.input_slots = tuple(Slot(tuple(x.shape), x.dtype, x.device != self.device) for x in inputs)
        self.noise_slots = tuple(Slot(x.shape, x.dtype, x.device != self.device) for x in recording.draws)
        self.output_types = list(zip(recording.output_devices, (ref.dtype for ref in self.graph.outputs), strict=True))

    def shared_with(self, recording: Recording) -> "Lowered":
        """The same for an equal function. The two share their audits."""
        other = copy.copy(self)
        vars(other).update(recording=recording, runner=None, _written=_addresses(recording.mutable))
        return other

    def outdated_by(self) -> str | None:
        """What has changed since the recording, if anything."""
        if _settings(self.device) != self.settings:
            return "torch's grad mode, autocast, precision, determinism, validation or default dtype"
        return self.recording.outdated_by()

    def writes_to(self, tensor: Tensor) -> bool:
        """Whether the tensor's storage is part of the state that the function updates."""
        return tensor.untyped_storage().data_ptr() in self._written


def _addresses(tensors: list[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}
