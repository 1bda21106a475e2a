"""Compares the lowering with eager torch on torch's own databases of ops (OpInfo) and modules (ModuleInfo).

    python tests/bridge/lowering/emit/sweep.py [NAME ...] [--results FILE] [--pick N]

A few samples of each entry are compiled as one program, forward and backward. That program is called on the samples,
and again on each of the `VARIANTS` of them. Where torch raises on one of those or of the `BAD_VALUES`, it has to raise
too. The exit status is 1 if an entry crashes, or if it is refused or differs and docs/jit-operations.md does not
say so.

This is a script, because importing torch's test suite changes settings of the whole process.
"""

import argparse
import collections
import faulthandler
import fnmatch
import functools
import json
import random
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import torch
from torch.testing._internal import common_methods_invocations, common_modules, common_utils
from torch.utils import _pytree as pytree

from tandemrl import LoweringError, jit
from tandemrl._errors import BadValueError
from tandemrl.bridge.interop.dlpack import NARROWED
from tandemrl.bridge.lowering.capture.dispatch_mode import Recorder
from tandemrl.bridge.lowering.capture.intercept import portable_ops
from tandemrl.bridge.lowering.capture.random_ops import OwnSamplers
from tandemrl.bridge.lowering.emit.assertions import with_assertions
from tandemrl.bridge.lowering.emit.interpret import interpret

MANUAL = Path(__file__).parents[4] / "docs" / "jit-operations.md"
MOST_REFUSED_OPS = 80
LARGEST_SAMPLE = 3000  # elements
NOT_COMPARABLE = re.compile(r"(new_)?empty.*|jiterator.*")  # uninitialised memory, and CUDA source code
# A singular vector or an eigenvector is defined only up to its sign.
UP_TO_SIGN = {"svd", "linalg.svd", "linalg.eigh", "svd_lowrank", "pca_lowrank"}
# Torch's own kernel reads out of bounds, and can take the process down, when the grid is not finite.
FINITE_ONLY = {"grid_sampler_2d", "grid_sampler_3d", "nn.functional.grid_sample"}


def sprinkle(x, share, values):
    """`x` with a share of its elements replaced by some of `values`."""
    chosen = torch.tensor(values, dtype=x.dtype)[torch.randint(len(values), x.shape)]
    return torch.where(torch.rand(x.shape) < share, chosen, x)


VARIANTS = {
    "samples": lambda x: x,
    "others": lambda x: x * (0.9 + 0.1 * torch.rand(())) if x.is_floating_point() else x.flip(list(range(x.ndim))),
    "ties": lambda x: (x / x.abs().max() * 2).round() if x.is_floating_point() and x.any() else x,
    "zeros": lambda x: sprinkle(x, 0.4, [0.0]) if x.is_floating_point() else x,
    "large": lambda x: x * 1000 if x.is_floating_point() else x,
    "infinities": lambda x: sprinkle(x, 0.15, [torch.inf, -torch.inf]) if x.is_floating_point() else x,
    "NaN": lambda x: sprinkle(x, 0.15, [torch.nan]) if x.is_floating_point() else x,
}
BAD_VALUES = {
    "beyond the end": lambda x: x + 100 if x.dtype == torch.int64 else x,
    "before the start": lambda x: -1 - x if x.dtype == torch.int64 else x,
    "negated": lambda x: -x if x.is_floating_point() else x,
}
NOT_FINITE = {"infinities", "NaN"}


class Case(NamedTuple):
    """One sample, as a function from a list of tensors to its results and their gradients."""

    function: Callable
    tensors: list
    label: str


def case_of(call, arguments, label, for_gradient=lambda result: result):
    leaves, structure = pytree.tree_flatten(arguments, is_leaf=lambda value: isinstance(value, torch.Size))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(tensors):
        filled, inputs = list(leaves), []
        for place, tensor in zip(places, tensors, strict=True):
            filled[place] = tensor.clone().requires_grad_(leaves[place].requires_grad)
            inputs.append(filled[place])
        result = call(*pytree.tree_unflatten(filled, structure))
        values = [value.detach() for value in (*tensors_in(result), *inputs)]
        outputs = [value for value in tensors_in(result) if value.requires_grad]
        if outputs:
            outputs = [value for value in tensors_in(for_gradient(result)) if value.requires_grad]
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        if outputs and wanted:
            weights = [torch.arange(y.numel()).cos().reshape(y.shape).to(y.dtype) for y in outputs]
            values += torch.autograd.grad(outputs, wanted, weights, materialize_grads=True)
        return values

    tensors = [leaves[place].detach() for place in places]
    return Case(function, [x.contiguous() if x.layout == torch.strided else x for x in tensors], label)


def tensors_in(result):
    return [value for value in pytree.tree_leaves(result) if isinstance(value, torch.Tensor)]


def op_cases(info):
    for sample in info.sample_inputs("cpu", torch.float32, requires_grad=info.supports_autograd):
        yield case_of(
            lambda first, args, kwargs: info.op(first, *args, **kwargs),
            (sample.input, sample.args, sample.kwargs),
            sample.summary(),
            sample.output_process_fn_grad,
        )


def module_cases(info, training):
    samples = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=True, training=training)
    for sample in samples:
        module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).train(training)
        state = dict(module.named_parameters()) | dict(module.named_buffers())
        call = functools.partial(torch.func.functional_call, module)
        yield case_of(call, (state, sample.forward_input.args, sample.forward_input.kwargs), f"{module} {sample.desc}")


def entries():
    """Each entry's name, with a function that yields its cases."""
    found = {
        info.full_name: functools.partial(op_cases, info)
        for info in common_methods_invocations.op_db
        if torch.float32 in info.supported_dtypes("cpu") and not NOT_COMPARABLE.fullmatch(info.name)
    }
    for info in common_modules.module_db:
        name = f"module.{info.module_cls.__name__}"
        if not info.is_lazy:
            found[name] = functools.partial(module_cases, info, True)
            if info.train_and_eval_differ:
                found[f"{name}.eval"] = functools.partial(module_cases, info, False)
    return found


def runs_eagerly(case, tensors):
    try:
        case.function(tensors)
    except Exception:
        return False
    return True


def choose(cases, count):
    """Some of the cases that eager torch can run, small ones if there are enough."""
    cases = random.Random(0).sample(cases, len(cases))
    cases.sort(key=lambda case: sum(tensor.numel() for tensor in case.tensors) > LARGEST_SAMPLE)
    chosen = []
    for case in cases:
        if len(chosen) < count and runs_eagerly(case, case.tensors):
            chosen.append(case)
    return chosen


def record(function, example):
    inputs, structure = pytree.tree_flatten(example)
    inputs = [tensor.clone() for tensor in inputs]
    recorder = Recorder(inputs, [])
    with portable_ops(recorder), recorder:
        outputs, result = pytree.tree_flatten(function(pytree.tree_unflatten(inputs, structure)))
    return recorder, recorder.graph(outputs), result


def lower(function, example):
    """Like `jit`, but without its check of the first call, which would turn a wrong rule into a refusal."""
    recorder, graph, result = record(function, example)
    recorder.undo()
    asserted = with_assertions(graph, [draw.values for draw in recorder.draws])
    program = jax.jit(functools.partial(interpret, asserted.graph))

    def arrays(tensors):
        return [jax.dlpack.from_dlpack(x.to(NARROWED.get(x.dtype, x.dtype)).contiguous().clone()) for x in tensors]

    def run(tensors):
        state = [arrays(recorder.outside[ref.buffer] for ref in refs) for refs in (graph.fixed, graph.mutable)]
        noise = [draw.fill(torch.empty(draw.shape, dtype=draw.dtype)) for draw in recorder.draws]
        outputs, _ = program(*state, arrays(pytree.tree_leaves(tensors)), arrays(noise))
        if asserted.assertions and (failure := asserted.first_failure(torch.from_dlpack(outputs.pop()))):
            raise failure[1]
        outputs = [torch.from_dlpack(x).to(ref.dtype) for x, ref in zip(outputs, graph.outputs, strict=True)]
        return pytree.tree_unflatten(outputs, result)

    return run, bool(recorder.own_samplers)


def difference(ours, theirs, in_double):
    """Says how two results differ, if by more than rounding. `in_double()` is torch's result in 64 bits."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return f"{ours.dtype} {list(ours.shape)} for {theirs.dtype} {list(theirs.shape)}"
    if theirs.is_floating_point() and theirs.numel():
        tolerance = max(1e-3, 4 * torch.finfo(theirs.dtype).eps)
        scale = max(1.0, float(theirs.nan_to_num(0, 0, 0).abs().median()))
        wrong = ~torch.isclose(ours, theirs, tolerance, 0.1 * tolerance * scale, equal_nan=True)
        if wrong.any() and (exact := in_double()) is not None and exact.shape == theirs.shape:
            # Where the problem is ill-conditioned, torch's own rounding error is the measure.
            rounding = float((theirs - exact).nan_to_num(0, 0, 0).abs().max())
            wrong &= ~torch.isclose(ours.double(), exact.double(), tolerance, 10 * rounding, equal_nan=False)
    else:
        wrong = ours != theirs
    return f"{ours[wrong][:3].tolist()} for {theirs[wrong][:3].tolist()}" if wrong.any() else None


def result_in_double(case, tensors, index):
    try:
        return case.function([x.double() if x.dtype == torch.float32 else x for x in tensors])[index]
    except Exception:
        return None


def raises(compiled, inputs):
    try:
        compiled(inputs)
    except BadValueError:
        return True
    return False


def compare(name, cases, options):
    """The first difference on each variant that has one."""

    def function(inputs):
        return [case.function(tensors) for case, tensors in zip(cases, inputs, strict=True)]

    example = [case.tensors for case in cases]
    if options.record_only:
        record(function, example)
        return {}
    compiled, own_samplers = lower(function, example)
    compiled = jit(function) if options.jit else compiled
    differences = {}
    for variant, change in (VARIANTS | BAD_VALUES).items():
        if name in FINITE_ONLY and variant in NOT_FINITE:
            continue
        torch.manual_seed(options.seed)
        inputs = [list(map(change, case.tensors)) for case in cases]
        for index, case in enumerate(cases):
            if not runs_eagerly(case, inputs[index]):
                if not raises(compiled, [*example[:index], inputs[index], *example[index + 1 :]]):
                    differences.setdefault(variant, f"only torch raises, in {case.label}")
                inputs[index] = case.tensors
        if variant in BAD_VALUES:
            continue
        torch.manual_seed(options.seed)
        with OwnSamplers() if own_samplers else torch.enable_grad():
            expected = function(inputs)
        torch.manual_seed(options.seed)
        try:
            got = compiled(inputs)
        except BadValueError as error:
            differences[variant] = f"only jit raises: {error}"
            continue
        for case, tensors, *results in zip(cases, inputs, got, expected, strict=True):
            for index, pair in enumerate(zip(*results, strict=True)):
                pair = map(torch.abs, pair) if name in UP_TO_SIGN else pair
                if found := difference(*pair, functools.partial(result_in_double, case, tensors, index)):
                    differences.setdefault(variant, f"result {index} is {found}, in {case.label}")
    return differences


def examine(name, make_cases, options):
    """An entry's verdict, and the details behind it."""
    common_utils.set_rng_seed(options.seed)
    cases = choose(list(make_cases()), options.samples)
    if not cases:
        return "refused", {"error": "eager torch runs none of the samples"}
    try:
        differences = compare(name, cases, options)
    except LoweringError as error:
        return "refused", {"error": re.sub(r" at /.*?`\):", ":", str(error))}
    except Exception as error:
        return "crashes", {"error": repr(error)}
    if not differences:
        return "agrees", {}
    return "differs on infinities or NaN" if differences.keys() <= NOT_FINITE else "differs", differences


def documented():
    """The patterns of names that the manual lists, for each verdict that needs listing."""
    sections = dict(re.findall(r"^#+ (.*)\n((?:(?!#).*\n)*)", MANUAL.read_text(), re.MULTILINE))

    def names(heading):
        cells = re.findall(r"^\|(.*?)\|", sections[heading], re.MULTILINE)
        return re.findall(r"`([\w.*-]+)`", " ".join(cells))

    finite = names("On finite input")
    return {
        "refused": names("Refused ops"),
        "differs": finite,
        "differs on infinities or NaN": finite + names("On infinities and NaN"),
        "crashes": [],
    }


def is_documented(name, verdict):
    """The manual writes `F.pad` for `nn.functional.pad.reflect`, and `nn.GRU` for `module.GRU.eval`."""
    name = name.replace("nn.functional.", "F.").replace("module.", "nn.")
    return verdict == "agrees" or any(
        fnmatch.fnmatchcase(name, pattern) or name.startswith(f"{pattern}.") for pattern in documented()[verdict]
    )


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["*"], help="entries such as 'linalg.*' or 'module.GRU'")
    parser.add_argument("--pick", type=int, help="examine only this many entries, chosen by the seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--samples", type=int, default=6, help="how many samples of each entry to compile")
    parser.add_argument("--results", type=Path, help="keep the verdicts in this file, and skip those that it holds")
    parser.add_argument("--record-only", action="store_true", help="compile nothing, and so find only missing rules")
    parser.add_argument("--jit", action="store_true", help="call through tandemrl.jit, with all its checks")
    return parser.parse_args()


def main():
    options = parse_options()
    faulthandler.enable()
    warnings.simplefilter("ignore")
    np.seterr(all="ignore")
    # Torch's test suite freezes the backends' flags, and seeds the generator inside each random op.
    torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = True
    common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

    found = entries()
    names = [name for name in found if any(fnmatch.fnmatchcase(name, pattern) for pattern in options.names)]
    if not names:
        sys.exit(f"No entry is named {' or '.join(options.names)}.")
    if options.pick:
        names = random.Random(options.seed).sample(names, options.pick)
    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    for name in names:
        if name not in results:
            results[name] = examine(name, found[name], options)
            if len(results) % 100 == 0:
                jax.clear_caches()  # or the programs fill the memory
            if options.results:
                options.results.write_text(json.dumps(results, indent=1))

    surprises = [name for name in names if not is_documented(name, results[name][0])]
    for name in surprises:
        verdict, details = results[name]
        print(f"{name} {verdict}", *(f"    {key}: {text[:300]}" for key, text in details.items()), sep="\n")
    ops = collections.Counter(results[name][0] for name in names if not name.startswith("module."))
    modules = collections.Counter(results[name][0] for name in names if name.startswith("module."))
    for kind, counts in (("ops", ops), ("modules", modules)):
        print(f"{counts.total()} {kind}:", ", ".join(f"{verdict} {count}" for verdict, count in counts.most_common()))
    sys.exit(bool(surprises) or ops["refused"] > MOST_REFUSED_OPS)


if __name__ == "__main__":
    main()
