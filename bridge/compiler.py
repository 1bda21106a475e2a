"""Compiles the bridge's programs ahead of their first call, so that the time is booked as compiling."""

from collections.abc import Callable
from typing import Any

import jax
import torch

from tandemrl.bridge import clock
from tandemrl.bridge.devices import jax_device


def compile_for(device: torch.device, function: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """`function`, compiled for arguments shaped like `args`. Its results lie on `device`."""
    target = jax_device(device)
    with clock.section("compile"), jax.default_device(target):
        return jax.jit(function, out_shardings=jax.sharding.SingleDeviceSharding(target)).lower(*args).compile()
