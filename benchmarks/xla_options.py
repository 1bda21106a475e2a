"""Time a block of rounds on a GPU under other XLA options, and without merged kernels, beside the defaults.

Each variant is the program that `tandemrl.train` has just run, compiled again and called on the same arguments.
"""

import argparse
import contextlib
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import jax
import torch
from measure import origin
from records import RESULTS, Records, from_runs, spread
from round_cases import WORKS

import tandemrl
from tandemrl.bridge.interop import devices, programs
from tandemrl.bridge.lowering.emit.merging import limits
from tandemrl.bridge.lowering.running import runner

UNMERGED = "No merged kernels"
_NO_ANNOTATOR = {"xla_disable_hlo_passes": "dynamic-slice-annotator"}
_CAPTURED = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,WHILE,CONVOLUTION"
_IN_GRAPHS = _NO_ANNOTATOR | {"xla_gpu_enable_command_buffer": _CAPTURED, "xla_gpu_graph_min_graph_size": 1}
VARIANTS: dict[str, dict[str, Any]] = {
    "The defaults": {},
    UNMERGED: {},
    "No slice annotator": _NO_ANNOTATOR,
    "Loops in CUDA graphs": _IN_GRAPHS,
    "Loops in graphs, concurrent regions": _IN_GRAPHS
    | {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT_REGIONS"},
    "Loops in graphs, no CUB sort": _IN_GRAPHS | {"xla_gpu_enable_cub_radix_sort": False},
    "Loops in graphs, unrolled": _IN_GRAPHS | {"xla_gpu_command_buffer_unroll_loops": True},
    "Not deterministic": {"xla_gpu_exclude_nondeterministic_ops": False},
}
"""What each adds to the options that tandemrl sets. The first is the yardstick of the others."""
BLOCK = 3
"""The block that is timed. A run's first blocks have only a round or two."""
TURNS = 7


@contextlib.contextmanager
def variant(name: str) -> Iterator[dict[str, Any]]:
    """Within this, programs for a GPU are those of a variant. It gives their options."""
    options = programs.gpu_options() | VARIANTS[name]
    no_limits = {limit: 0 for limit in vars(limits) if limit.isupper()}
    with (
        mock.patch.object(programs, "gpu_options", lambda: options),
        mock.patch.multiple(limits, **no_limits) if name == UNMERGED else contextlib.nullcontext(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", "JAX .* rejects the XLA option")
        yield options


def at_block(work: str, device: str, experiment: Callable[[Callable[..., Any], tuple[Any, ...], int], None]) -> None:
    """Trains up to the `BLOCK`, and gives the experiment the program's function, its arguments and its rounds."""
    compile_for, execute, rounds = runner.compile_for, vars(runner.Runner)["_execute"], []

    def counting(self: runner.Runner, *arguments: Any) -> Any:
        rounds.append(arguments[-1])
        return execute(self, *arguments)

    def watching(on: torch.device, function: Callable[..., Any], *structs: Any, **options: Any) -> Any:
        program, calls = compile_for(on, function, *structs, **options), []

        def call(*arguments: Any) -> Any:
            calls.append(None)
            if len(calls) == BLOCK:
                experiment(function, arguments, rounds[-1])
                raise SystemExit(0)
            return program(*arguments)

        return call

    case = WORKS[work]
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(devices, "is_asynchronous", lambda device: True),
        mock.patch.object(runner, "compile_for", watching),
        mock.patch.object(runner.Runner, "_execute", counting),
    ):
        tandemrl.train(case.agent, case.env_id, **case.options(device), run_dir=f"{folder}/run", quiet=True)


def compare(
    work: str, device: str, records: Records, function: Callable[..., Any], arguments: tuple[Any, ...], rounds: int
) -> None:
    """Compiles each variant, and times it in turns with the defaults. Each is recorded before the next is tried."""

    def milliseconds(program: Callable[..., Any]) -> float:
        start = time.perf_counter()
        jax.block_until_ready(program(*arguments))
        return 1e3 * (time.perf_counter() - start) / rounds

    default = None
    for name in VARIANTS:
        start = time.perf_counter()
        try:
            with variant(name) as options:  # A new function is traced anew.
                program = programs.compile_for(torch.device(device), partial(function), *arguments, cpu_options=options)
            milliseconds(program)
        except (jax.errors.JaxRuntimeError, RuntimeWarning) as error:
            if default is None:
                raise
            print(f"{work}: {name} failed. {str(error).splitlines()[0]}", flush=True)
            continue
        compiling = time.perf_counter() - start
        default = default or program
        usual, own = zip(*((milliseconds(default), milliseconds(program)) for _ in range(TURNS)), strict=True)
        figures = {"milliseconds": spread(own), "times": median(usual) / median(own), "compile": compiling}
        runs = [{"milliseconds": own, "rounds": rounds, **origin(device)}]
        records.put([from_runs("gpu-options", {"work": work, "variant": name}, figures, runs)])
        print(f"{work}: {name}, {median(own):.2f} ms a round, {figures['times']:.2f}× as fast", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=WORKS, help="the round to time")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda", help="a CPU only shows that it works")
    parser.add_argument("--out", type=Path, default=RESULTS, metavar="DIR", help="the folder of the records")
    args = parser.parse_args()
    if args.device == "cpu" and args.out == RESULTS:
        parser.error("a CPU's times need --out, since they must not be published as a GPU's")
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    args.out.mkdir(parents=True, exist_ok=True)
    at_block(args.work, args.device, partial(compare, args.work, args.device, Records(args.out)))
    raise SystemExit(f"The run ended before block {BLOCK}.")


if __name__ == "__main__":
    main()
