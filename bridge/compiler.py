"""Compiles the bridge's programs ahead of their first call, so that the time is booked as compiling."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import torch

from tandemrl.bridge import clock
from tandemrl.bridge.devices import jax_device

# This schedule reuses buffers, which chains the ops and so keeps XLA from handing each one to another thread.
_IN_SEQUENCE: dict[str, Any] = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


def compile_for(
    device: torch.device, function: Callable[..., Any], *args: Any, light: bool = False
) -> Callable[..., Any]:
    """`function`, compiled for arguments shaped like `args`. Its results lie on `device`.

    `light` says that its ops are too short to be worth waking a thread for.
    """
    target = jax_device(device)
    with clock.section("compile"), jax.default_device(target):
        lowered = jax.jit(function, out_shardings=jax.sharding.SingleDeviceSharding(target)).lower(*args)
        if light and device.type == "cpu":
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # XLA's options change between releases
                return lowered.compile(_IN_SEQUENCE)
        return lowered.compile()
