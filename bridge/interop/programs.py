"""Compiles the bridge's programs ahead of their first call, so that the time is booked as compiling."""

import functools
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import jax
import numpy as np
import torch

from tandemrl.bridge.interop import clock
from tandemrl.bridge.interop.devices import jax_device, wait_for_torch

IN_SEQUENCE = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
"""XLA's CPU option to run ops on one thread, which reusing buffers forces. For ops too short to wake a thread for."""
_LIBRARY = "xla_cpu_experimental_ynn_fusion_type"  # which ops XLA leaves to its library of CPU kernels
_PRODUCTS = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
_IN_PLACE = {"xla_cpu_copy_insertion_use_region_analysis": True}  # or each turn of a loop first copies its weights
_ROUND_AS_WRITTEN = {"xla_allow_excess_precision": False}  # or XLA skips the rounding between two 16-bit ops
_SMALL_TENSOR = 1 << 16  # elements; with none larger, a second thread costs more to wake than it saves

Program = Callable[..., Any]
Value = TypeVar("Value")

_MOST_KEPT = 40  # A whole round's program holds about 1,000 memory maps, and Linux allows a process 65,530.


class Recent:
    """The `size` values that were asked for last."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: OrderedDict[Hashable, Any] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """The value for this key, from `make` if there is none."""
        value = self._values[key] = self._values.pop(key, None) or make()
        if len(self._values) > self._size:
            self._values.popitem(last=False)
        return value


_kept: Recent | None = None


def keep_programs() -> None:
    """From now on, programs outlive their collectors and jitted functions, for later ones that do the same work.

    An `Env` is known by its identity, so this is only for a process that never changes one.
    """
    global _kept
    if _kept is None:
        _kept = Recent(_MOST_KEPT)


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
    return make() if _kept is None else _kept.get(key, make)


def must_be_deterministic() -> bool:
    """Whether torch has been told to keep to deterministic algorithms. XLA's programs then do so too."""
    return torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()


def cpu_options_for(sizes: Iterable[int]) -> dict[str, Any]:
    """XLA's options on a CPU, for a recorded function whose tensors have so many elements."""
    return _IN_PLACE | IN_SEQUENCE if max(sizes, default=0) <= _SMALL_TENSOR else _IN_PLACE


def cpu_options_for_costly_envs(sizes: Iterable[int] = ()) -> dict[str, Any]:
    """The same for a program with the thousands of small ops of a physics engine.

    Calling XLA's library for their sums halves their speed, and a second thread slows them too. Large networks gain
    more than that by its products and by the thread.
    """
    return IN_SEQUENCE | {_LIBRARY: ""} if max(sizes, default=0) <= 2 * _SMALL_TENSOR else {_LIBRARY: _PRODUCTS}


def quick_to_compile() -> dict[str, Any]:
    """XLA's options on a CPU for a program that runs only once. Its older emitters, where it has them, are quicker."""
    older = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    return {"xla_backend_optimization_level": 0} | older


def gpu_options() -> dict[str, Any]:
    """XLA's options for a program that is compiled for a GPU now."""
    # Tuning Triton's matrix kernels more than doubles the compile time, and they are no faster here than cuBLAS.
    options = _ROUND_AS_WRITTEN | {"xla_gpu_enable_triton_gemm": False}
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
) -> Program:
    """`function`, compiled for arguments shaped like `args`. It runs on `device`.

    Args:
        device: Where the program runs.
        function: A pure JAX function.
        *args: Example arguments, or their shapes and dtypes.
        cpu_options: XLA's compiler options, which apply on a CPU only.
        work: A key that tells what `function` computes from every other computation. After `keep_programs`, a
            program with the same key and shapes is used again.
    """
    options = _ROUND_AS_WRITTEN | (cpu_options or {}) if device.type == "cpu" else gpu_options()
    make = functools.partial(_compile, device, function, args, options)
    if _kept is None or work is None:
        return make()
    leaves, structure = jax.tree.flatten(args)
    forms = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    return kept((work, device, tuple(options.items()), structure, forms), make)


def _compile(device: torch.device, function: Program, args: tuple[Any, ...], options: dict[str, Any]) -> Program:
    target = jax_device(device)
    sharding = jax.sharding.make_single_device_sharding(target)
    wait_for_torch(device)  # XLA tries kernels out, in memory that may have held a batch which torch is still reading
    # Naming the device that is the default already would make JAX trace again what it has traced for its shapes.
    is_default = target == (jax.config.values["jax_default_device"] or jax.local_devices()[0])
    with clock.section("compile"), nullcontext() if is_default else jax.default_device(target):
        # An argument that the program does not read is kept, since waiting for it is what orders the two libraries.
        lowered = jax.jit(function, keep_unused=True, in_shardings=sharding, out_shardings=sharding).lower(*args)
        _forget_lowerings()
        try:
            with clock.compiling():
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
