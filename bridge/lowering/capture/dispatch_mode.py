"""The recorder, which writes down the ATen ops of a function while it runs, and can take their effects back."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tag, Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from tandemrl._errors import LoweringError
from tandemrl.bridge.interop.dlpack import fresh
from tandemrl.bridge.lowering.capture import random_ops, torch_compat
from tandemrl.bridge.lowering.capture.decompose import decompose
from tandemrl.bridge.lowering.capture.dynamic_views import DynamicViews
from tandemrl.bridge.lowering.capture.preconditions import check_values, require_factors
from tandemrl.bridge.lowering.capture.rebinding import Rebindings
from tandemrl.bridge.lowering.capture.scopes import Scope, Scopes, Unrolling
from tandemrl.bridge.lowering.capture.strides import repeats_elements, tensors_in, whole_shape, whole_storage
from tandemrl.bridge.lowering.capture.torch_compat import OpOverload, generator_id, storage_id
from tandemrl.bridge.lowering.emit.ranges import limits
from tandemrl.bridge.lowering.emit.rules import RULES
from tandemrl.bridge.lowering.graph import Constant, Foreign, Graph, Layout, Node, Ref, Scan
from tandemrl.bridge.lowering.source import user_line

READS_VALUE = (
    "it hands a tensor's value to Python (as .item(), float(), `if tensor:` and .numpy() do), which a compiled "
    "program cannot do. Keep the value in a tensor, and choose with torch.where. To branch in Python, decide outside "
    "the function and pass the decision as a bool."
)
_DYNAMIC_SHAPE = "the shape of its result depends on the data. Keep shapes fixed, with masks and torch.where."
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_TAKE_ONLY_SHAPE = {
    *(f"{kind}_like" for kind in ("empty", "zeros", "ones", "full")),
    *(f"new_{kind}" for kind in ("empty", "empty_strided", "zeros", "ones", "full")),
}
_BEYOND_32_BITS = "an integer beyond 32 bits", "JAX computes in 32 bits, and would wrap it."


class Recorder(torch_compat.DispatchMode):
    """A context in which every ATen op runs for real and is added to a graph.

    Args:
        inputs: The function's arguments. The graph takes new values for them at every call.
        generators: Random generators whose state `undo` should put back, besides those that the function draws from.
        unrolling: What earlier attempts have found out about the function's scans.
    """

    def __init__(
        self, inputs: list[Tensor], generators: list[torch.Generator], unrolling: Unrolling | None = None
    ) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.draws: list[random_ops.Draw] = []
        self.own_samplers: set[str] = set()
        """The random ops whose numbers are not those of eager torch, though their distribution is."""
        self.outside: dict[int, Tensor] = {}
        """The storages that were there before the call, by buffer."""
        self.originals: dict[int, Tensor] = {}
        """The former values of those that the call wrote to."""
        self.written: set[int] = set()
        """Every buffer that the call changed in place."""
        self.leaves: dict[Tensor, Tensor | None] = {}
        """The parameters that the call used, each with the gradient it had then."""
        self.new_gradients: set[Tensor] = set()
        """Those whose `.grad` the call bound to another tensor, or to None."""
        self.error: LoweringError | None = None
        """The last refusal, kept in case the function swallows it."""
        self.dynamic_views = DynamicViews(self.refuse)
        self.scopes = Scopes(unrolling or Unrolling(), self.refuse)
        self._wholes: dict[int, Ref] = {}
        self._buffers: dict[int, int] = {}  # by storage id
        self._ids: list[StorageWeakRef] = []  # These let the memory go, but no later storage takes the same id.
        self._sizes: list[int] = []
        self._constant: set[int] = set()  # buffers whose values are the same at every call
        self._generators = {generator_id(generator): (generator, generator.get_state()) for generator in generators}
        self._states_after_draw: dict[int, Tensor] = {}
        self._noise_refs: list[Ref] = []
        self._decomposing: list[OpOverload] = []
        self._only_validating = False
        self._inputs = tuple(self._ref(tensor, made_here=True) for tensor in inputs)
        self.rebindings = Rebindings(inputs, self.refuse)

    def refuse(self, what: str, reason: str, source: str | None = None) -> NoReturn:
        """Raises a `LoweringError` that names `source`, or else the user's line that is running."""
        self.error = LoweringError(f"Cannot lower {what} at {source or user_line()}: {reason}")
        raise self.error

    def buffer_of(self, tensor: Tensor) -> int | None:
        """The number of the tensor's storage in the graph, if the call has used it."""
        return self._buffers.get(storage_id(tensor)) if tensor.layout == torch.strided else None

    def is_constant(self, tensor: Tensor) -> bool:
        """Whether the call made the tensor from Python values alone, so that Python may read it back."""
        return self.buffer_of(tensor) in self._constant

    def constants(self) -> set[int]:
        """The buffers for which `is_constant` holds now."""
        return set(self._constant)

    def assign_data(self, target: Tensor, value: Tensor) -> None:
        """Does `target.data = value`."""
        with torch_compat.without_dispatch_modes():
            self._ref(target)
            self._ref(value)
        self.rebindings.assign(target, value, user_line())

    @contextmanager
    def only_validating(self) -> Iterator[None]:
        """Lets values be read, by code that is known to use them only to raise an error."""
        self._only_validating = True
        try:
            yield
        finally:
            self._only_validating = False

    def use(self, tensor: Tensor) -> Ref:
        """The graph's name for a tensor that a loop reads."""
        self._refresh(tensor)
        with torch_compat.without_dispatch_modes():
            return self._ref(tensor)

    def adopt(self, tensor: Tensor) -> Ref:
        """The graph's name for a tensor that was made with the recorder off, and that a loop gives its value."""
        with torch_compat.without_dispatch_modes():
            return self._ref(tensor, made_here=True)

    def whole(self, buffer: int) -> Ref:
        """A contiguous tensor over all of a buffer."""
        return self._wholes[buffer]

    def stack_of(self, row: Ref, length: int, owner: Scope | None) -> Ref:
        """A new buffer for so many rows like `row`. No tensor of torch's stands for it."""
        ref = Ref.contiguous(len(self._sizes), (length, *row.shape), row.dtype)
        self._sizes.append(math.prod(ref.shape))
        self._wholes[ref.buffer] = ref
        self.scopes.owners[ref.buffer] = owner
        return ref

    @contextmanager
    def set_aside(self) -> Iterator[tuple[list[Node], list[tuple[random_ops.Draw, Ref]]]]:
        """A context whose nodes and draws stay out of the graph. They are in the two lists once it has ended."""
        nodes: list[Node] = []
        noise: list[tuple[random_ops.Draw, Ref]] = []
        first_node, first_draw = len(self.nodes), len(self.draws)
        yield nodes, noise
        nodes += self.nodes[first_node:]
        noise += zip(self.draws[first_draw:], self._noise_refs[first_draw:], strict=True)
        del self.nodes[first_node:], self.draws[first_draw:], self._noise_refs[first_draw:]

    def add_draw(self, draw: random_ops.Draw, ref: Ref) -> None:
        """Makes `ref` an input of the graph, for numbers that have just been drawn."""
        generator = draw.generator or torch.default_generator
        with torch_compat.without_dispatch_modes():
            self._states_after_draw[generator_id(generator)] = generator.get_state()
        self.draws.append(draw)
        self._noise_refs.append(ref)

    def add_scan(self, scan: Scan, scope: Scope) -> None:
        """Adds the node of a loop whose step was recorded in `scope`."""
        inner = (scope, scope.forward or scope)
        read = [*(carry.initial for carry in scan.carries), *(link.outer for link in scan.rows)]
        read += [ref for ref in scan.step_operands if self.scopes.owners.get(ref.buffer) not in inner]
        outputs = (*(carry.final for carry in scan.carries), *(link.outer for link in (*scan.stacks, *scan.sums)))
        self.nodes.append(Node("scan", (scan, list(dict.fromkeys(read))), {}, outputs, scope.source))

    def add_foreign(self, function: Foreign, state: list[Tensor], inputs: list[Tensor], results: list[Tensor]) -> None:
        """Adds a call of a JAX function, from `state` and `inputs` to new values of `state` and to `results`.

        It is not run. The results are new tensors, made with the recorder off, whose values stand in for the true ones.
        """
        operands = [self.use(tensor) for tensor in (*state, *inputs)]
        with torch_compat.without_function_modes(), torch_compat.without_dispatch_modes():
            for tensor in state:
                self._before_write(tensor)
            self._emit("foreign", (function, operands), {}, [*state, *results])

    def take_rows(self, table: Tensor, index: Tensor) -> Tensor:
        """`table.index_select(0, index)`, for a table that is all of a large storage, and is used in no other way."""
        operands = self.use(table), self.use(index)
        with torch_compat.without_function_modes(), torch_compat.without_dispatch_modes():
            rows = table.index_select(0, index)
            self._emit("take_rows", operands, {}, rows)
        return rows

    def put_rows(self, table: Tensor, index: Tensor, rows: Tensor) -> None:
        """`table[index] = rows`, for indices that all differ. A GPU would sort any others, to be deterministic."""
        table.index_put_((index,), rows)
        self.nodes[-1].kwargs["unique"] = True

    def forget_leaves(self, tensors: Iterable[Tensor]) -> None:
        """Says that these tensors, though they lie in a parameter's memory, are not parameters."""
        for tensor in tensors:
            self.leaves.pop(tensor, None)

    def graph(self, outputs: list[Tensor]) -> Graph:
        """The graph of what has run, with `outputs` as its results. Call it after leaving the context."""
        for tensor in outputs:
            self._ref(tensor)
            self.rebindings.check_result(tensor)
            self._refresh(tensor)
        return Graph(
            nodes=tuple(self.nodes),
            sizes=tuple(self._sizes),
            inputs=self._inputs,
            noise=tuple(self._noise_refs),
            fixed=tuple(self._ref(t) for buffer, t in self.outside.items() if buffer not in self.originals),
            mutable=tuple(self._ref(self.outside[buffer]) for buffer in self.originals),
            outputs=tuple(map(self._ref, outputs)),
            precision=torch_compat.matmul_precision(),
        )

    def undo(self) -> None:
        """Puts back the tensors from outside and the random generators."""
        for buffer, original in self.originals.items():
            self.outside[buffer].data.copy_(original)
        for generator, state in self._generators.values():
            generator.set_state(state)

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_compat.without_function_modes():
            return self._record(func, args, kwargs or {})

    def _record(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Sorts an op into its kind. The recorder is off in here, and `with self` turns it on for the ops inside."""
        name = op.overloadpacket.__name__
        if op.namespace == "profiler" or name == "_assert_tensor_metadata":
            return op(*args, **kwargs)
        if name == "_assert_async":
            return self._emit("assert", (self.use(args[0]), args[1] if args[1:] else "An assertion fails"), {}, ())
        if name == "_linalg_check_errors":
            with self:
                return require_factors(args[0])
        if torch_compat.is_composite(op):
            with self:
                return torch_compat.call_composite(op, *args, **kwargs)
        if name == "lift_fresh":  # torch.tensor(...) and torch.from_numpy(...)
            return self._emit_constant(args[0])
        if op.namespace == "aten" and not self._decomposing:
            with self:
                check_values(name, args, kwargs)
        if op.namespace != "aten":
            return self._decompose(op, args, kwargs)
        if name in ("set_", "resize_", "resize_as_"):
            self.refuse(f"aten.{name}", "it replaces a tensor's memory. Write into the tensor with copy_.")
        if op.is_view or name in _UNDECLARED_VIEWS or Tag.inplace_view in op.tags:
            return self._record_view(op, args, kwargs)
        if Tag.nondeterministic_seeded in op.tags and "out" not in kwargs:
            return self._record_random(op, args, kwargs)
        if name == "_efficientzerotensor":  # autograd's zero gradient, which has no memory
            return self._emit_constant(torch.zeros(*args, **kwargs))

        operands = tensors_in([*args, *kwargs.values()])
        if not operands or name in _TAKE_ONLY_SHAPE:
            return self._fold(op, args, kwargs)
        buffers = {self._ref(tensor).buffer for tensor in operands}
        constant = buffers <= self._constant
        schema = torch_compat.schema(op)
        if Tag.data_dependent_output in op.tags:
            if not (constant or self._only_validating):
                self.refuse(f"aten.{name}", READS_VALUE)
            return op(*args, **kwargs)
        if constant and Tag.dynamic_output_shape in op.tags and not schema.is_mutable:
            return self._fold(op, args, kwargs)
        has_rule = name.removesuffix("_") in RULES or name in ("copy_", "fill_", "zero_")
        if not has_rule or any(argument.is_out for argument in schema.arguments):
            return self._decompose(op, args, kwargs)

        for tensor in operands:
            self._refresh(tensor)
        result = self._record_rule(op, args, kwargs)
        if constant:
            self._constant.update(self._ref(tensor).buffer for tensor in tensors_in(result))
        return result

    def _record_rule(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = op.overloadpacket.__name__
        if name in ("copy_", "fill_", "zero_"):
            rule = "assign"
            refs = (0 if name == "zero_" else self._refs(args[1]),)
            options = {}
        else:
            rule = name.removesuffix("_")
            refs = tuple(map(self._refs, args))
            options = {key: self._refs(value) for key, value in kwargs.items()}
        in_place = torch_compat.schema(op).is_mutable
        if in_place:
            self._before_write(args[0])
        result = op(*args, **kwargs)
        if any(x.dtype is torch.int64 for x in tensors_in([args, result])) and _has_wide_integer(args, kwargs):
            self.refuse(*_BEYOND_32_BITS)
        self._emit(rule, refs, options, result)
        if in_place and self.dynamic_views:
            with self:
                self.dynamic_views.after_write(args[0])
        return result

    def _record_view(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A view needs no node, since each later use of it names its own window on the buffer."""
        base = args[0]
        buffer = self._ref(base).buffer
        in_place = Tag.inplace_view in op.tags
        if in_place and self.rebindings.is_from_outside(base) and op.overloadpacket.__name__ != "detach_":
            self.refuse(str(op.overloadpacket), "it reshapes a tensor from outside the function. Drop the underscore.")
        if in_place:
            self.scopes.check_write(buffer)
        result = op(*args, **kwargs)
        if buffer in self.outside and not in_place:
            self.rebindings.made(tensors_in(result))
        return result

    def _record_random(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = op.overloadpacket.__name__
        if not random_ops.repeats_torch(name, args):
            self.own_samplers.add(name)
        with self:
            result = random_ops.sample(name, args, kwargs, self.draw)
        return self._decompose(op, args, kwargs) if result is NotImplemented else result

    def _fold(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs an op whose results are the same at every call, and keeps them as constants."""
        result = op(*args, **kwargs)
        for tensor in tensors_in(result):
            self._emit_constant(tensor.zero_() if "empty" in op.overloadpacket.__name__ else tensor)
        return result

    def _decompose(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        circular = op.namespace == "prims" and op in self._decomposing
        self._decomposing.append(op)
        try:
            with self:
                result = NotImplemented if circular else decompose(op, args, kwargs)
            if result is NotImplemented:
                reason = _DYNAMIC_SHAPE if Tag.dynamic_output_shape in op.tags else "there is no JAX rule for it."
                self.refuse(str(self._decomposing[0].overloadpacket), reason)
            return result
        finally:
            self._decomposing.pop()

    def _ref(self, tensor: Tensor, made_here: bool = False) -> Ref:
        """The tensor as the graph names it. A storage that is new, and was not `made_here`, is state from outside."""
        if tensor.layout != torch.strided or tensor.is_complex() or tensor.is_nested or tensor.is_quantized:
            self.refuse("a sparse or complex tensor", "only dense, real tensors are supported.")
        if tensor.is_neg():
            self.refuse("a lazily negated tensor", "call resolve_neg() on it outside the function.")
        buffer = self.buffer_of(tensor)
        if buffer is None:
            buffer = self._buffers[storage_id(tensor)] = len(self._sizes)
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            self._sizes.append(size)
            self._ids.append(StorageWeakRef(tensor.untyped_storage()))
            self._wholes[buffer] = Ref.contiguous(buffer, whole_shape(tensor, size), tensor.dtype)
            if made_here:
                self.scopes.owners[buffer] = self.scopes.current
            elif size:
                self.scopes.check_new(tensor)
                self.outside[buffer] = whole_storage(tensor, size)
        self.scopes.check_use(buffer)
        if self._wholes[buffer].dtype != tensor.dtype:
            self.refuse("Tensor.view(dtype)", "one storage cannot be read as two dtypes.")
        if buffer in self.outside:
            self.rebindings.saw(tensor)
            if tensor.requires_grad and tensor.is_leaf and tensor not in self.leaves:
                self.leaves[tensor] = tensor.grad
        return Ref(buffer, Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())), tensor.dtype)

    def _refs(self, arg: Any) -> Any:
        if isinstance(arg, Tensor):
            return self._ref(arg)
        return [self._refs(item) for item in arg] if isinstance(arg, list | tuple) else arg

    def _refresh(self, tensor: Tensor) -> None:
        if tensor in self.dynamic_views:
            with self:
                self.dynamic_views.before_use(tensor)

    def _before_write(self, tensor: Tensor) -> None:
        if repeats_elements(tensor):
            self.refuse("a write to an expanded tensor", "several of its elements share memory. Clone it first.")
        buffer = self._ref(tensor).buffer
        self.scopes.check_write(buffer)
        self.written.add(buffer)
        self._constant.discard(buffer)
        if buffer in self.outside and buffer not in self.originals:
            if tensor.dtype == torch.float64:
                self.refuse("a write to a float64 tensor", "JAX computes in 32 bits, and would round it. Use float32.")
            self.originals[buffer] = self.outside[buffer].clone()

    def _emit(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any], results: Any) -> None:
        results = results if isinstance(results, tuple | list) else (results,)
        outputs = tuple(None if result is None else self._ref(result, made_here=True) for result in results)
        self.nodes.append(Node(op, args, kwargs, outputs, user_line()))

    def _emit_constant(self, tensor: Tensor) -> Tensor:
        buffer = self._ref(tensor, made_here=True).buffer
        values = fresh(tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()
        if values.dtype == np.int64 and (values != values.astype(np.int32)).any():
            self.refuse(*_BEYOND_32_BITS)
        bits = values.view(f"u{values.itemsize}")  # tells 0.0 from -0.0
        uniform = values.size > 0 and (bits == bits.flat[0]).all()
        self._emit("assign", (Constant(values.reshape(-1)[0] if uniform else values),), {}, tensor)
        self._constant.add(buffer)
        return tensor

    def draw(self, draw: random_ops.Draw) -> Tensor:
        """Draws for real, and makes the numbers an input of the graph."""
        with torch_compat.without_function_modes(), torch_compat.without_dispatch_modes():
            generator = draw.generator or torch.default_generator
            key = generator_id(generator)
            _, first_state = self._generators.setdefault(key, (generator, generator.get_state()))
            if not torch.equal(generator.get_state(), self._states_after_draw.get(key, first_state)):
                self.refuse("a random draw", "the function seeds its generator. Seed it outside.")
            if draw.method == "random_" and draw.dtype is torch.int64 and not draw.values.within(limits(torch.int64)):
                self.refuse(*_BEYOND_32_BITS)
            tensor = draw.tensor()
            self.add_draw(draw, self._ref(tensor, made_here=True))
        return tensor


def _has_wide_integer(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    low, high = limits(torch.int64)
    return any(type(arg) is int and not low <= arg <= high for arg in (*args, *kwargs.values()))
