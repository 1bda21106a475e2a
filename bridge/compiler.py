"""Compiles the bridge's programs ahead of their first call, so that the time is booked as compiling."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import torch

from tandemrl.bridge import clock
from tandemrl.bridge.devices import jax_device

IN_SEQUENCE = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
"""For ops too short to be worth waking a thread for. It reuses buffers, which chains the ops on one thread."""
IN_PLACE = {"xla_cpu_copy_insertion_use_region_analysis": True}
"""For loops that update weights. Without it, each turn first copies them."""


def compile_for(
    device: torch.device, function: Callable[..., Any], *args: Any, cpu_options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """`function`, compiled for arguments shaped like `args`. Its results lie on `device`."""
    target = jax_device(device)
    with clock.section("compile"), jax.default_device(target):
        lowered = jax.jit(function, out_shardings=jax.sharding.SingleDeviceSharding(target)).lower(*args)
        if cpu_options and device.type == "cpu":
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # XLA's options change between releases
                return lowered.compile(cpu_options)
        return lowered.compile()
