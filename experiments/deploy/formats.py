"""Writing a policy as ONNX or as a `torch.export` program, and checking the file against the policy."""

import contextlib
import importlib
import json
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tandemrl._errors import RunError
from tandemrl.experiments.deploy.interface import Inputs
from tandemrl.experiments.deploy.serving import act, named_outputs
from tandemrl.jaxenvs.adapters.extras import require

_TRACED_ROWS = 5
_TOLERANCE = 1e-4
"""Of an output's largest value. Two libraries add up a layer's products in different orders."""
_TIES = 0.005
"""The share of discrete actions that may differ, since that rounding can decide between two equal values."""

Runner = Callable[[Inputs], dict[str, Tensor]]
"""A written file, as a function from inputs to named outputs."""


class _Deployed(nn.Module):
    """A policy without its extra outputs."""

    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, obs: Any, carry: Any = None) -> Any:
        return act(self.policy, obs, carry)


def require_onnx() -> None:
    """Refuses to go on without the packages that write and run ONNX."""
    for package in ("onnx", "onnxscript", "onnxruntime"):
        require(package, "onnx")


def write_pt2(policy: nn.Module, example: Inputs, metadata: dict[str, Any], path: Path) -> Runner:
    """Writes a `torch.export` program, which is called as the policy is. Returns it as loaded from the file."""
    with _exporting(policy):
        with path.open("wb") as file:
            extra_files = {f"{name}.json": json.dumps(value) for name, value in metadata.items()}
            torch.export.save(_program(policy, example), file, extra_files=extra_files)
        with path.open("rb") as file:
            module = torch.export.load(file).module()
    return lambda inputs: named_outputs(module(inputs.obs, **_memory(inputs)))


def write_onnx(policy: nn.Module, example: Inputs, metadata: dict[str, Any], path: Path) -> Runner:
    """Writes one ONNX file, with a named input for each array. Returns it as onnxruntime runs it."""
    inputs = list(example.named())
    outputs = list(example.outputs_of(policy))
    with _exporting(policy):
        program = _program(policy, example)
        converted: Any = torch.onnx.export(program, verbose=False)
        model = converted.model
        _name_values(model.graph, inputs, outputs)
        converted.rename_axes({model.graph.inputs[0].shape[0]: "batch"})
        model.metadata_props.update({name: json.dumps(value) for name, value in metadata.items()})
        for node in model.graph.all_nodes():  # These hold the paths and the lines of the policy's source.
            node.metadata_props.clear()
        path.write_bytes(converted.model_proto.SerializeToString())
        runtime = importlib.import_module("onnxruntime")
        runtime.disable_telemetry_events()
        session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(batch: Inputs) -> dict[str, Tensor]:
        arrays = session.run(outputs, {name: tensor.numpy() for name, tensor in batch.named().items()})
        return dict(zip(outputs, map(torch.from_numpy, arrays), strict=True))

    return run


def _name_values(graph: Any, inputs: list[str], outputs: list[str]) -> None:
    """Names an ONNX graph's inputs and outputs. Torch names the other values after ops, as a key may be named too."""
    named = dict(zip([*graph.inputs, *graph.outputs], [*inputs, *outputs], strict=True))
    values = [*graph.inputs, *graph.initializers.values(), *(x for node in graph.all_nodes() for x in node.outputs)]
    prefix = "_" * (1 + max(map(len, named.values())))
    for number, value in enumerate(values):
        if value.name in named.values():
            value.name = f"{prefix}{number}"
    for value, name in named.items():
        value.name = name


def check(run: Runner, policy: nn.Module, played: Inputs) -> None:
    """Raises unless the file gives the policy's outputs, for all of `played` at once and for smaller batches."""
    rows = len(next(iter(played.named().values())))
    for size in (rows, 1, 2):
        batch = played.first(size)
        expected = batch.outputs_of(policy)
        try:
            with torch.no_grad():
                found = run(batch)
        except Exception as error:
            raise RunError(f"The exported policy fails on a batch of {size}: {_first_line(error)}") from error
        for name, values in expected.items():
            if fault := _difference(found[name], values):
                raise RunError(
                    f"The exported {name} differs from the policy's, for a batch of {size}: {fault}. A policy that "
                    "draws random numbers, or keeps state outside of its carry, cannot be exported."
                )


def _difference(found: Tensor, expected: Tensor) -> str | None:
    if found.shape != expected.shape:
        return f"its shape is {list(found.shape)}, not {list(expected.shape)}"
    if expected.is_floating_point():
        largest = float(expected.nan_to_num(0, 0, 0).abs().max())
        close = found.isclose(expected, rtol=0, atol=_TOLERANCE * largest + 1e-7, equal_nan=True)
        return None if close.all() else f"by up to {(found - expected).abs().max():.3g}"
    wrong = int((found != expected).sum())
    return f"in {wrong} of {expected.numel()} places" if wrong > _TIES * expected.numel() else None


def _program(policy: nn.Module, example: Inputs) -> torch.export.ExportedProgram:
    example = example.first(_TRACED_ROWS)
    shapes: Any = torch.export.ShapesCollection()
    batch = torch.export.Dim("batch", min=1)
    for tensor in example.named().values():
        shapes[tensor] = {0: batch}
    program = torch.export.export(_Deployed(policy), (example.obs,), _memory(example), dynamic_shapes=shapes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    return program


def _memory(inputs: Inputs) -> dict[str, Any]:
    return {} if inputs.carry is None else {"carry": inputs.carry}


@contextlib.contextmanager
def _exporting(policy: nn.Module) -> Iterator[None]:
    """Lets ordinary policy code be traced for any batch size, silences the exporters, and words their errors."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        # A distribution's check of its arguments branches on their values.
        distribution = torch.distributions.Distribution
        stack.callback(distribution.set_default_validate_args, distribution._validate_args)  # noqa: SLF001
        distribution.set_default_validate_args(False)
        for name in {type(module).__module__ for module in policy.modules()} & sys.modules.keys():
            names = vars(sys.modules[name])
            if not name.startswith("torch.") and "len" not in names:
                names["len"] = _symbolic_len
                stack.callback(names.pop, "len")
        try:
            yield
        except OSError:
            raise
        except Exception as error:
            cause = error.__cause__ or error
            raise RunError(f"The policy cannot be exported. {type(cause).__name__}: {_first_line(cause)}") from error


def _symbolic_len(value: Any) -> Any:
    """Python's `len` has to return an int, which would fix the batch size at that of the example."""
    return value.shape[0] if isinstance(value, Tensor) else len(value)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
