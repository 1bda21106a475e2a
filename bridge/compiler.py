"""Compiles the bridge's programs, with the options that suit small networks."""

from collections.abc import Callable
from typing import Any

import jax
import torch

from tandemrl.bridge import clock
from tandemrl.bridge.devices import jax_device

_CPU_OPTIONS: dict[str, Any] = {}


def compile_for(device: torch.device, function: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """`function`, compiled for arguments shaped like `args`. Its results lie on `device`."""
    target = jax_device(device)
    with clock.section("compile"), jax.default_device(target):
        lowered = jax.jit(function, out_shardings=jax.sharding.SingleDeviceSharding(target)).lower(*args)
        return lowered.compile(_CPU_OPTIONS if device.type == "cpu" else None)
