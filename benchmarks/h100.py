"""Compile programs for an H100 on a machine with no GPU, and count the kernels that they would launch.

XLA's CUDA compiler has to be on the path. It is the overlay "cuda-compiler".
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

from tandemrl.bridge.interop import devices, programs
from tandemrl.bridge.lowering.running import runner
from tandemrl.bridge.lowering.running.function import Cache

H100 = {
    "cuda_compute_capability": "{ major: 9 }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 << 20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 1 << 16,
    "registers_per_core_limit": 1 << 16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}

_NO_LAUNCH = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all", "add-dependency"),
    *("fusion-done", "async-done", "copy-done"),
}
"""Every other instruction of an optimised program is a kernel, a library call or a copy."""
_COMPUTATION = re.compile(r"^(?P<entry>ENTRY )?%(?P<name>\S+) \(.*?\{\n(?P<body>.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%\S+ = .*? (?P<op>[a-z][a-z-]*)\((?P<rest>.*)", re.MULTILINE)


class Loop(NamedTuple):
    """A loop of a program. One whose length is not known ahead has None as its `turns`."""

    turns: int | None
    launches: int
    """In one turn."""


class Count(NamedTuple):
    """What one call of a program asks of a GPU."""

    launches: int
    waits: int
    """How often the host has to read a value before it can queue more work."""
    loops: tuple[Loop, ...]
    """In the order in which they end."""


def compiled(function: Callable[..., Any], *arguments: Any, options: dict[str, Any]) -> jax.stages.Compiled:
    """The optimised program. Nothing is autotuned, which would take a device."""
    facts = " ".join(f"{name}: {value}" for name, value in H100.items())
    target = f'platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {facts} }}'
    [gpu] = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1").devices
    exported = jax.export.export(jax.jit(function), platforms=["cuda"])(*arguments)
    there = jax.sharding.SingleDeviceSharding(gpu)
    placed = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there), arguments)
    return jax.jit(exported.call).lower(*placed).compile(options | {"xla_gpu_autotune_level": 0})


def first_program(work: Callable[[], object]) -> jax.stages.Compiled:
    """The first program that tandemrl would compile for `work` on an H100, such as a run's block of rounds.

    `work` takes the GPU's path on the CPU, and is stopped there. No check against plain torch comes before.
    """

    def compile_for(device: Any, function: Any, *arguments: Any, **_: Any) -> None:
        raise SystemExit(compiled(function, *arguments, options=programs.gpu_options()))

    with (
        mock.patch.object(devices, "is_asynchronous", lambda device: True),
        mock.patch.object(Cache, "_check", lambda cache, lowered, call: setattr(lowered, "verified", True)),
        mock.patch.object(runner, "compile_for", compile_for),
    ):
        try:
            work()
        except SystemExit as stopped:
            if isinstance(stopped.code, jax.stages.Compiled):
                return stopped.code
            raise
    raise RuntimeError("The work compiled no recorded function.")


def count(program: jax.stages.Compiled) -> Count:
    """A branch counts as its costliest side, and a loop of unknown length as one turn. Each makes the host wait."""
    computations = list(_COMPUTATION.finditer(program.as_text()))
    bodies = {found["name"]: found["body"] for found in computations}

    def of_computation(name: str) -> Count:
        parts = [of_instruction(*found.group("op", "rest")) for found in _INSTRUCTION.finditer(bodies[name])]
        loops = tuple(loop for part in parts for loop in part.loops)
        return Count(sum(part.launches for part in parts), sum(part.waits for part in parts), loops)

    def of_instruction(op: str, rest: str) -> Count:
        if op == "while":
            turn = of_computation(*re.findall(r"body=%([\w.-]+)", rest))
            turns = next(map(int, re.findall(r'known_trip_count":\{"n":"(\d+)', rest)), None)
            loops = *turn.loops, Loop(turns, turn.launches)
            if turns is None:
                return Count(turn.launches, turn.waits + 1, loops)
            return Count(turns * turn.launches, turns * turn.waits, loops)
        if op in ("conditional", "call"):
            side = max((of_computation(name) for name in re.findall(r"%([\w.-]+)", rest) if name in bodies), key=_cost)
            return side._replace(waits=side.waits + (op == "conditional"))
        return Count(int(op not in _NO_LAUNCH), 0, ())

    return of_computation(next(found["name"] for found in computations if found["entry"]))


def _cost(side: Count) -> int:
    return side.launches


def peak_bytes(program: jax.stages.Compiled) -> int:
    """The GPU memory that a call needs: its arguments, its results and its scratch space."""
    memory = program.memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
