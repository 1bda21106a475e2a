"""Torch's modes, such as `no_grad` and `autocast`, as one value that can be put back."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tandemrl.bridge.lowering.capture import torch_compat

_KINDS = "cpu", "cuda"


class Modes:
    """The modes that are in force in this thread when it is made."""

    def __init__(self) -> None:
        self._grad = torch.is_grad_enabled()
        self._dtype = torch.get_default_dtype()
        self._precision = torch_compat.matmul_precision()
        self._autocast = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in _KINDS]
        self._autocast_depth = _autocast_depth()
        self._function_modes = torch_compat.function_modes()

    def apply(self) -> None:
        """Puts them in force."""
        torch.set_grad_enabled(self._grad)
        if torch.get_default_dtype() is not self._dtype:
            torch.set_default_dtype(self._dtype)
        if torch_compat.matmul_precision() != self._precision:
            torch.set_float32_matmul_precision(self._precision)
        for kind, enabled, dtype in self._autocast:
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
        while (depth := _autocast_depth()) != self._autocast_depth:  # At depth 0, autocast forgets its weights.
            torch.autocast_increment_nesting() if depth < self._autocast_depth else torch.autocast_decrement_nesting()
            torch.clear_autocast_cache()
        torch_compat.set_function_modes(self._function_modes)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A context in which they are in force."""
        before = Modes()
        self.apply()
        try:
            yield
        finally:
            before.apply()


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
