"""A number of rows that changes from call to call of a compiled function, whose shapes cannot."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tandemrl.bridge.lowering.capture import nesting


class Count:
    """A number between 0 and `most`, or for a block of rounds an array with one for each round.

    Inside a compiled function there is room for `most` rows, of which `ReplayBuffer.sample` and `Jitted.scan_first`
    fill and use only the first `value`.
    """

    def __init__(self, value: Any, most: int) -> None:
        self.most = max(int(np.max(value)), most) if isinstance(value, np.ndarray) else max(value, most)
        self._value = value

    @classmethod
    def of(cls, tensor: Tensor, most: int) -> "Count":
        """Inside a compiled function, the count whose value an argument has."""
        nest = nesting.current()
        count = cls(0 if nest is not None and nest.recorder is not None else int(tensor), most)
        count.tensor = tensor
        return count

    @property
    def value(self) -> Any:
        """The number itself. A compiled function can only have it as `tensor`."""
        nest = nesting.current()
        if nest is not None and nest.recorder is not None:
            nest.recorder.refuse("a count's value", "it changes from call to call. Use its `rows` or its `tensor`.")
        return self._value

    @value.setter
    def value(self, value: int) -> None:
        if value != self._value and "tensor" in vars(self):
            self.tensor.fill_(value)
        self._value = value

    @property
    def rows(self) -> int:
        """How many rows to make room for: `value`, or inside a compiled function `most`."""
        return self._value if nesting.current() is None else self.most

    @functools.cached_property
    def tensor(self) -> Tensor:
        """`value`, in a lasting 0-d tensor on the host."""
        return nesting.untraced(lambda: torch.tensor(self._value, dtype=torch.int32, device="cpu"))

    def __tandemrl_parts__(self) -> tuple[int, Tensor]:
        """What a recording has of it."""
        return self.most, self.tensor

    def present_rows(self) -> int:
        """`rows`, as a function that a recording can keep."""
        return self.rows
