"""Compiles the bridge's programs ahead of their first call, so that the time is booked as compiling."""

import functools
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import jax
import numpy as np
import torch
from jax.extend.mlir.dialects import stablehlo
from jax.extend.mlir.passmanager import PassManager

from tandemrl.bridge.interop import clock
from tandemrl.bridge.interop.devices import jax_device, wait_for_torch

IN_SEQUENCE = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
"""XLA's CPU option to run ops on one thread, which reusing buffers forces. For ops too short to wake a thread for."""
QUICK_TO_COMPILE = {"xla_backend_optimization_level": 0}
"""XLA's CPU option for a program that runs only once."""
_IN_PLACE = {"xla_cpu_copy_insertion_use_region_analysis": True}  # or each turn of a loop first copies its weights
_ROUND_AS_WRITTEN = {"xla_allow_excess_precision": False}  # or XLA skips the rounding between two 16-bit ops
_SMALL_TENSOR = 1 << 16  # elements; with none larger, a second thread costs more to wake than it saves

Program = Callable[..., Any]
Value = TypeVar("Value")

_MOST_KEPT = 40  # A whole round's program holds about 1,000 memory maps, and Linux allows a process 65,530.
_kept: OrderedDict[Hashable, Any] | None = None


def keep_programs() -> None:
    """From now on, programs outlive their collectors and jitted functions, for later ones that do the same work.

    An `Env` is known by its identity, so this is only for a process that never changes one.
    """
    global _kept
    if _kept is None:
        _kept = OrderedDict()


@contextmanager
def keeping_programs() -> Iterator[None]:
    """`keep_programs`, for the length of a block."""
    global _kept
    before = _kept
    keep_programs()
    try:
        yield
    finally:
        _kept = before


def kept(key: Hashable, make: Callable[[], Value]) -> Value:
    """`make()`, or after `keep_programs` what it last gave for this key."""
    if _kept is None:
        return make()
    value = _kept.pop(key, None) or make()
    _kept[key] = value  # last, as the most recently used
    if len(_kept) > _MOST_KEPT:
        _kept.popitem(last=False)
    return value


def must_be_deterministic() -> bool:
    """Whether torch has been told to keep to deterministic algorithms. XLA's programs then do so too."""
    return torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()


def cpu_options_for(sizes: Iterable[int]) -> dict[str, Any]:
    """XLA's options on a CPU, for a recorded function whose tensors have so many elements."""
    return _IN_PLACE | IN_SEQUENCE if max(sizes, default=0) <= _SMALL_TENSOR else _IN_PLACE


def gpu_options() -> dict[str, Any]:
    """XLA's options for a program that is compiled for a GPU now."""
    # Tuning Triton's matrix kernels more than doubles the compile time, and they are no faster here than cuBLAS.
    options = {"xla_gpu_enable_triton_gemm": False}
    if must_be_deterministic():
        options["xla_gpu_exclude_nondeterministic_ops"] = True
        options["xla_gpu_enable_scatter_determinism_expander"] = True  # or a scatter takes a turn for each element
    return options


def compile_for(
    device: torch.device,
    function: Program,
    *args: Any,
    cpu_options: dict[str, Any] | None = None,
    work: Hashable | None = None,
    mesh: jax.sharding.Mesh | None = None,
    donates: int = 0,
) -> Program:
    """`function`, compiled for arguments shaped like `args`. It runs on `device`.

    Args:
        device: Where the program runs.
        function: A pure JAX function.
        *args: Example arguments, or their shapes and dtypes.
        cpu_options: XLA's compiler options, which apply on a CPU only.
        work: A key that tells what `function` computes from every other computation. After `keep_programs`, a
            program with the same key and shapes is used again.
        mesh: The devices that `args` are sharded over, if they do not lie on `device` alone.
        donates: How many of the first arguments give their memory to the results.
    """
    options = _ROUND_AS_WRITTEN | ((cpu_options or {}) if device.type == "cpu" else gpu_options())
    target = jax_device(device)
    placement: dict[str, Any] = {"donate_argnums": tuple(range(donates))}
    if mesh is None:
        placement |= dict.fromkeys(("in_shardings", "out_shardings"), jax.sharding.make_single_device_sharding(target))
    make = functools.partial(_compile, device, function, args, placement, options)
    if _kept is None or work is None:
        return make()
    leaves, structure = jax.tree.flatten(args)
    forms = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    return kept((work, device, mesh, tuple(options.items()), structure, forms), make)


def _compile(
    device: torch.device, function: Program, args: tuple[Any, ...], placement: dict[str, Any], options: dict[str, Any]
) -> Program:
    target = jax_device(device)
    wait_for_torch(device)  # XLA tries kernels out, in memory that may have held a batch which torch is still reading
    with clock.section("compile"), jax.default_device(target):
        # An argument that the program does not read is kept, since waiting for it is what orders the two libraries.
        lowered = jax.jit(function, keep_unused=True, **placement).lower(*args)
        _forget_lowerings()
        if "in_shardings" not in placement and "chlo.mulhi" in lowered.as_text():
            _spell_out_chlo(lowered.compiler_ir())
        try:
            return lowered.compile(options)
        except jax.errors.JaxRuntimeError:
            accepted = {name: value for name, value in options.items() if _accepts(target, name, value)}
            if accepted == options:
                raise
            return lowered.compile(accepted)


def _forget_lowerings() -> None:
    """Empties a private cache through which JAX 0.12 keeps every program, until memory maps run out.

    `jax.clear_caches` would also make the user's own JAX functions compile again.
    """
    with suppress(KeyError, AttributeError):
        sys.modules["jax._src.interpreters.pxla"]._dce_jaxpr.cache_clear()  # noqa: SLF001


def _spell_out_chlo(module: Any) -> None:
    """Rewrites composite ops as plain ones. XLA cannot shard a program that has `mulhi`, which Philox keys use."""
    stablehlo.register_stablehlo_passes()
    PassManager.parse("builtin.module(func.func(chlo-legalize-to-stablehlo))", module.context).run(module.operation)


@functools.cache
def _accepts(device: jax.Device, option: str, value: Any) -> bool:
    """Whether this XLA knows an option. They change between its releases."""
    try:
        with jax.default_device(device):
            jax.jit(lambda x: x).lower(jax.ShapeDtypeStruct((), np.float32)).compile({option: value})
    except jax.errors.JaxRuntimeError:
        message = f"JAX {jax.__version__} rejects the XLA option {option}={value}, so tandemrl compiles without it."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return False
    return True
