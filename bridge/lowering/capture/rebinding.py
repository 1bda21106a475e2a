"""Assignments to `Tensor.data`, which move a tensor to other memory.

While recording, the tensor really moves, so every alias behaves as in eager torch. A compiled program can only write
into memory that it knows, though. So when the function returns, a tensor from outside goes back to its own memory and
takes its new value along. That is refused where it would change which of the function's tensors share memory.
"""

import gc
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from typing import NoReturn

from torch import Tensor, nn

from tandemrl.bridge.lowering.capture.strides import is_own, may_overlap, same_window
from tandemrl.bridge.lowering.capture.torch_compat import has_storage, storage_id, storage_users

_NAME = "an assignment to Tensor.data"
_ADVICE = "Use `tensor.data.copy_(value)`, or assign the old data back before the function returns."


class Rebindings:
    """Knows which tensor objects outlive the recorded call, and where those that it moved came from."""

    def __init__(self, inputs: list[Tensor], refuse: Callable[..., NoReturn]) -> None:
        self._refuse = refuse
        self._inputs = {id(tensor) for tensor in inputs}
        self._lasting = {id(tensor): tensor for tensor in inputs}
        self._views: dict[int, Tensor] = {}  # kept alive, so that no other tensor takes the same id
        self._homes: dict[int, Tensor] = {}
        self._sources: dict[int, str] = {}
        self._moved: list[Tensor] = []
        self.vacated: list[Tensor] = []
        """The tensors that `settle` has brought home."""

    @property
    def rebound(self) -> list[Tensor]:
        """The tensors from outside whose `.data` was assigned."""
        return [self._lasting[key] for key in self._homes if key not in self._inputs]

    def saw(self, tensor: Tensor) -> None:
        """Notes a tensor in memory from outside. Unless the call made it, as a view, it outlives the call."""
        if id(tensor) not in self._views:
            self._lasting[id(tensor)] = tensor

    def made(self, views: Iterable[Tensor]) -> None:
        """Notes views that the call made of memory from outside."""
        self._views.update((id(view), view) for view in views)

    def is_from_outside(self, tensor: Tensor) -> bool:
        """Whether the tensor object was there before the call, and is not an argument."""
        return id(tensor) in self._lasting and id(tensor) not in self._inputs

    def assign(self, target: Tensor, value: Tensor, source: str) -> None:
        """Does `target.data = value`, which the user's code asks for at the line `source`."""
        if id(target) in self._lasting:
            self._homes.setdefault(id(target), target.data)
            self._sources[id(target)] = source
        else:
            self.made([target])
        target.data = value

    def settle(self, dynamic_views: Container[Tensor]) -> None:
        """Brings each moved tensor home with its new value. The recorder must be on."""
        moved = [tensor for key, tensor in self._lasting.items() if not same_window(tensor, self._home(tensor))]
        now, before = defaultdict(list), defaultdict(list)
        for key, tensor in self._lasting.items():
            before[storage_id(self._home(tensor))].append(tensor)
            if key not in self._inputs:
                now[storage_id(tensor)].append(tensor)
        for tensor in moved:
            home, source = self._home(tensor), self._sources[id(tensor)]
            if (tensor.shape, tensor.dtype, tensor.device) != (home.shape, home.dtype, home.device):
                self._refuse(_NAME, "it changes the tensor's shape, dtype or device.", source)
            if tensor in dynamic_views or any(
                other is not tensor and may_overlap(other, tensor) for other in now[storage_id(tensor)]
            ):
                self._refuse(_NAME, f"it leaves two tensors sharing memory. {_ADVICE}", source)
            if any(other is not tensor and may_overlap(self._home(other), home) for other in before[storage_id(home)]):
                self._refuse(_NAME, f"it parts two tensors that share memory. {_ADVICE}", source)
        values = [tensor.data.clone() for tensor in moved]
        self.restore()
        for tensor, value in zip(moved, values, strict=True):
            tensor.data.copy_(value)
        self.vacated = [tensor for tensor in moved if id(tensor) not in self._inputs]
        self._moved = moved

    def check_result(self, result: Tensor) -> None:
        """Refuses a result that eager torch would have left with a moved tensor's old value."""
        for tensor in self._moved:
            if result is not tensor and may_overlap(result, tensor):
                self._refuse(_NAME, "the function returns the old data. Return a clone.", self._sources[id(tensor)])

    def restore(self) -> None:
        """Puts every moved tensor back in its own memory."""
        for key, home in self._homes.items():
            self._lasting[key].data = home

    def _home(self, tensor: Tensor) -> Tensor:
        return self._homes.get(id(tensor), tensor)


class Vacated:
    """A tensor that eager torch would move to other memory at every call, and that a program overwrites in place."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._users = 0

    def part_from_other_tensors(self) -> None:
        """Moves the other tensors on its memory, such as an earlier `state_dict()`'s, so that they keep their values.

        Only a search of all objects finds them, so that is made only when the memory has gained or lost a user.
        """
        tensor = self.tensor
        if storage_users(tensor) == self._users:
            return
        tensors = (x for x in gc.get_objects() if type(x) in (Tensor, nn.Parameter) and has_storage(x))
        others = [x for x in tensors if x is not tensor and not is_own(x) and may_overlap(x, tensor)]
        if others:
            copy = tensor.untyped_storage().clone()
            for other in others:
                other.data = other.new_empty(0).set_(copy, other.storage_offset(), other.shape, other.stride())
        self._users = storage_users(tensor)
