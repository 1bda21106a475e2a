"""Runs a function for real, notes everything that it returns and changes, and puts it all back."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tandemrl.bridge.interop import trees
from tandemrl.bridge.lowering.capture import nesting, torch_compat
from tandemrl.bridge.lowering.capture.torch_compat import storage_id
from tandemrl.bridge.lowering.recording.record import same_streams_after
from tandemrl.bridge.lowering.recording.recording import Recording


class Value(NamedTuple):
    """One tensor that a call returned or changed."""

    label: str
    """What messages call it."""
    after: Tensor
    before: Tensor | None = None
    """For a tensor that the call updated, its former values."""


class Effects(NamedTuple):
    """All that one call did."""

    spec: trees.TreeSpec
    """The form of its result."""
    values: dict[Hashable, Value]
    """Its results, and the tensors, gradients and optimizer state that it left."""
    streams: list[Tensor]
    """The states in which it left the random generators."""


def _memory(tensor: Tensor) -> Tensor:
    """A flat tensor over all of `tensor`'s storage. Writing to it does not count as a write for autograd."""
    with torch.inference_mode(False):
        return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())


class _WriteLog(torch_compat.DispatchMode):
    """Saves each known storage just before this thread first writes to it. The ops themselves run as they are."""

    def __init__(self, known: dict[int, Tensor]) -> None:
        super().__init__()
        self.saved: dict[int, tuple[Tensor, Tensor]] = {}
        """Each storage's memory, and a copy of its former values."""
        self._known = known

    def save(self, tensor: Any) -> None:
        if isinstance(tensor, list | tuple):
            for item in tensor:
                self.save(item)
        elif isinstance(tensor, Tensor) and tensor.layout == torch.strided:
            storage = storage_id(tensor)
            if storage in self._known and storage not in self.saved:
                memory = _memory(tensor)
                self.saved[storage] = (memory, memory.clone())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        schema = torch_compat.schema(func)
        if schema.is_mutable:
            for index, argument in enumerate(schema.arguments):
                if argument.alias_info is not None and argument.alias_info.is_write:
                    self.save(args[index] if index < len(args) else kwargs.get(argument.name))
        result = func(*args, **kwargs)
        if schema.name.removeprefix("aten::").removeprefix("new_").startswith("empty"):
            result.zero_()  # as in a program, so that what was never written compares equal
        return result


class Sandbox:
    """Runs the compiled and the plain form of one recorded function, each from the same state.

    Args:
        recording: Says which tensors, optimizers and generators the function can touch.
        arguments: The tensors that the function is given.
    """

    def __init__(self, recording: Recording, arguments: Sequence[Tensor]) -> None:
        self._recording = recording
        self._nest = nesting.Nest(None, recording.unrolling, dict(recording.proxies))
        guards = recording.search.guards
        self._parameters = list(recording.incoming_grads)
        self._optimizers = list(dict.fromkeys(group.optimizer for group in recording.steps.hyperparameters.values()))
        self._generators = [*guards.torch_generators, *(draw.generator for draw in recording.draws if draw.generator)]
        self._rebindable = list({*guards.tensors, *self._parameters, *recording.rebound, *arguments})
        either = [*(parameter.grad for parameter in self._parameters), *recording.incoming_grads.values()]
        grads = [grad for grad in either if grad is not None and grad.layout == torch.strided]
        tensors = [*recording.fixed, *recording.mutable, *guards.tensors, *arguments, *grads]
        self._known = {storage_id(tensor): tensor for tensor in tensors}
        self._labels = {storage_id(tensor): "an argument" for tensor in arguments}
        self._labels |= {storage_id(tensor): f"`{path}`" for tensor, path in reversed(guards.tensors.items())}
        self._sure_to_change = [*recording.mutable, *grads, *(arguments[index] for index in recording.written_inputs)]
        # Gradients and optimizer state are compared by their parameter, since each run keeps them in other memory.
        created = [states.values() for states in recording.steps.created.values()]
        states = [state for states in (*created, *(o.state.values() for o in self._optimizers)) for state in states]
        in_optimizers = [value for state in states for value in state.values() if isinstance(value, Tensor)]
        self._known |= {storage_id(tensor): tensor for tensor in in_optimizers}
        self._compared_apart = set(map(storage_id, in_optimizers)) | set(map(storage_id, grads)) - self._labels.keys()

    def run(self, function: Callable[[], Any], *modes: AbstractContextManager[Any], logged: bool = True) -> Effects:
        """Calls `function` inside `modes`. Without `logged`, it must write only where the recording does."""
        log = _WriteLog(self._known)
        log.save(self._sure_to_change)
        with same_streams_after(), self._undoing(log):
            before = {key: value.after for key, value in self._optimizer_state().items()}
            homes = [(tensor, tensor.data) for tensor in self._rebindable]
            try:
                with nesting.entered(self._nest), log if logged else nullcontext(), ExitStack() as stack:
                    for mode in modes:
                        stack.enter_context(mode)
                    result = function()
                tensors, spec = trees.flatten(result)
                values: dict[Hashable, Value] = {
                    index: Value("a result", tensor.detach().clone()) for index, tensor in enumerate(tensors)
                }
            finally:
                _move_home(homes, log)
            for storage, (memory, former) in log.saved.items():
                if storage not in self._compared_apart:
                    label = self._labels.get(storage, "a tensor that it updates")
                    values["memory", storage] = Value(label, memory.clone(), former)
            values |= self._gradients()
            values |= {key: value._replace(before=before.get(key)) for key, value in self._optimizer_state().items()}
            streams = [generator.get_state() for generator in (torch.default_generator, *self._generators)]
            return Effects(spec, values, streams)

    def _name(self, parameter: Tensor) -> str:
        return self._labels.get(storage_id(parameter), "a parameter")

    def _gradients(self) -> dict[Hashable, Value]:
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        # Torch's foreach form of Nesterov momentum uses .grad as scratch space.
        scratch = {parameter for group in groups if group.get("nesterov") for parameter in group["params"]}
        return {
            ("grad", id(parameter)): Value(f"the gradient of {self._name(parameter)}", parameter.grad.detach().clone())
            for parameter in self._parameters
            if parameter.grad is not None and parameter not in scratch
        }

    def _optimizer_state(self) -> dict[Hashable, Value]:
        return {
            (id(optimizer), id(parameter), key): Value(
                f"{type(optimizer).__name__}'s {key} for {self._name(parameter)}", value.detach().clone()
            )
            for optimizer in self._optimizers
            for parameter, state in optimizer.state.items()
            for key, value in state.items()
            if isinstance(value, Tensor)
        }

    @contextmanager
    def _undoing(self, log: _WriteLog) -> Iterator[None]:
        search = self._recording.search
        steps = self._recording.steps
        grads = [(parameter, parameter.grad) for parameter in self._parameters]
        streams = [(generator, generator.get_state()) for generator in self._generators]
        created = dict(steps.created)
        by_parameter = [optimizer.state for optimizer in self._optimizers]
        states = [(state, dict(state)) for states in by_parameter for state in (states, *states.values())]
        try:
            yield
        finally:
            for memory, former in log.saved.values():
                memory.copy_(former)
            for parameter, grad in grads:
                parameter.grad = grad
            for generator, stream in streams:
                generator.set_state(stream)
            for state, items in states:
                state.clear()
                state.update(items)
            steps.created.update(created)
            if search.accept_caches():
                search.guards.restore()


def _move_home(homes: list[tuple[Tensor, Tensor]], log: _WriteLog) -> None:
    """Gives each tensor whose `.data` was assigned its own memory again, holding its new values, as a program does."""
    moved = [(tensor, home, tensor.detach().clone()) for tensor, home in homes if tensor.data_ptr() != home.data_ptr()]
    for tensor, home, values in moved:
        tensor.data = home
        if values.shape == home.shape:
            log.save(home)
            home.copy_(values)
