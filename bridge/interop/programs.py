"""Compiles the bridge's programs ahead of their first call, so that the time is booked as compiling."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import jax
import torch

from tandemrl.bridge.interop import clock
from tandemrl.bridge.interop.devices import jax_device

IN_SEQUENCE = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
"""XLA's CPU option to run ops on one thread, which reusing buffers forces. For ops too short to wake a thread for."""
IN_PLACE = {"xla_cpu_copy_insertion_use_region_analysis": True}
"""XLA's CPU option to update a loop's weights in place. Without it, each turn first copies them."""

# Tuning Triton's matrix kernels more than doubles the compile time, and they are no faster here than cuBLAS.
_GPU_OPTIONS: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False}

Program = Callable[..., Any]

_MOST_KEPT = 64
_kept: OrderedDict[Hashable, Program] | None = None


def keep_programs() -> None:
    """From now on, programs outlive their collectors and jitted functions, for later ones that do the same work.

    An `Env` is known by its identity, so this is only for a process that never changes one.
    """
    global _kept
    if _kept is None:
        _kept = OrderedDict()


def compile_for(
    device: torch.device,
    function: Program,
    *args: Any,
    cpu_options: dict[str, Any] | None = None,
    work: Hashable | None = None,
) -> Program:
    """`function`, compiled for arguments shaped like `args`. Its results lie on `device`.

    Args:
        device: Where the program runs.
        function: A pure JAX function.
        *args: Example arguments.
        cpu_options: XLA's compiler options, which apply on a CPU only.
        work: A key that tells what `function` computes from every other computation. After `keep_programs`, a
            program with the same key and shapes is used again.
    """
    if _kept is None or work is None:
        return _compile(device, function, args, cpu_options)
    leaves, structure = jax.tree.flatten(args)
    key = work, device, structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    program = _kept.pop(key, None)
    if program is None:
        program = _compile(device, function, args, cpu_options)
    _kept[key] = program  # last, as the most recently used
    if len(_kept) > _MOST_KEPT:
        _kept.popitem(last=False)
    return program


def _compile(
    device: torch.device, function: Program, args: tuple[Any, ...], cpu_options: dict[str, Any] | None
) -> Program:
    target = jax_device(device)
    with clock.section("compile"), jax.default_device(target):
        lowered = jax.jit(function, out_shardings=jax.sharding.SingleDeviceSharding(target)).lower(*args)
        options = cpu_options if device.type == "cpu" else _GPU_OPTIONS
        if options:
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # XLA's options change between releases
                return lowered.compile(options)
        return lowered.compile()
