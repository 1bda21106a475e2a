"""Writes down the ATen ops of a function while it runs for real, and can take their effects back."""

from typing import Any, NoReturn

import torch
from torch import Tag, Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from tandemrl._errors import LoweringError
from tandemrl.bridge.interop.dlpack import fresh
from tandemrl.bridge.lowering.capture import random_ops as noise
from tandemrl.bridge.lowering.capture.decompose import decompose
from tandemrl.bridge.lowering.emit.rules import RULES
from tandemrl.bridge.lowering.graph import Constant, Graph, Layout, Node, Ref
from tandemrl.bridge.lowering.source import user_line

READS_VALUE = (
    "it hands a tensor's value to Python (as .item(), float(), `if tensor:` and .numpy() do), which a compiled "
    "program cannot do. Keep the value in a tensor, and choose with torch.where."
)
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_TAKE_ONLY_SHAPE = {
    *(f"{kind}_like" for kind in ("empty", "zeros", "ones", "full")),
    *(f"new_{kind}" for kind in ("empty", "empty_strided", "zeros", "ones", "full")),
}


def identity(generator: Any) -> int:
    """The dispatcher hands over a generator in a new Python object."""
    return generator._cdata


def _tensors(values: Any) -> list[Tensor]:
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in _tensors(value)]
    return [values] if isinstance(values, Tensor) else []


def _whole(tensor: Tensor, size: int) -> Tensor:
    """A contiguous tensor over all of `tensor`'s storage, in its shape where possible."""
    dense = tensor.detach().permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    if dense.is_contiguous() and dense.numel() == size:
        return dense
    return dense.as_strided((size,), (1,), 0)


class Recorder(TorchDispatchMode):
    def __init__(self, inputs: list[Tensor], generators: list[torch.Generator]) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.draws: list[noise.Draw] = []
        self.noise: list[Tensor] = []
        self.outside: dict[int, Tensor] = {}
        """The storages that were there before the call, by buffer."""
        self.originals: dict[int, Tensor] = {}
        """The former values of those that it wrote to."""
        self.written: set[int] = set()
        self.leaves: dict[Tensor, Tensor | None] = {}
        """The parameters that it used, each with the gradient it had then."""
        self.error: LoweringError | None = None
        self._buffers: dict[int, int] = {}
        self._owners: list[Tensor] = []  # kept alive, so that no later storage takes the same address
        self._sizes: list[int] = []
        self._constant: set[int] = set()
        self._generators = {identity(generator): (generator, generator.get_state()) for generator in generators}
        self._streams = {key: state for key, (_, state) in self._generators.items()}
        self._noise_refs: list[Ref] = []
        self._decomposing: list[OpOverload] = []
        self._inputs = tuple(self._ref(tensor, made_here=True) for tensor in inputs)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # saying yes would import torch._dynamo, which takes seconds

    def refuse(self, what: str, reason: str) -> NoReturn:
        """Raises, and keeps the error in case the function swallows it."""
        self.error = LoweringError(f"Cannot lower {what} at {user_line()}: {reason}")
        raise self.error

    def buffer_of(self, tensor: Tensor) -> int | None:
        return self._buffers.get(tensor.untyped_storage()._cdata)

    def graph(self, outputs: list[Tensor]) -> Graph:
        results = tuple(map(self._ref, outputs))
        return Graph(
            nodes=tuple(self.nodes),
            sizes=tuple(self._sizes),
            inputs=self._inputs,
            noise=tuple(self._noise_refs),
            fixed=tuple(self._ref(t) for buffer, t in self.outside.items() if buffer not in self.originals),
            mutable=tuple(self._ref(self.outside[buffer]) for buffer in self.originals),
            outputs=results,
            precision=torch.get_float32_matmul_precision(),
        )

    def undo(self) -> None:
        for buffer, original in self.originals.items():
            self.outside[buffer].data.copy_(original)
        for generator, state in self._generators.values():
            generator.set_state(state)

    def _ref(self, tensor: Tensor, made_here: bool = False) -> Ref:
        if tensor.layout != torch.strided or tensor.is_complex():
            self.refuse("a sparse or complex tensor", "only dense, real tensors are supported.")
        buffer = self.buffer_of(tensor)
        if buffer is None:
            storage = tensor.untyped_storage()
            buffer = self._buffers[storage._cdata] = len(self._sizes)
            self._sizes.append(storage.nbytes() // tensor.element_size())
            self._owners.append(tensor.detach())
            if not made_here and self._sizes[buffer]:
                self.outside[buffer] = _whole(tensor, self._sizes[buffer])
        if self._owners[buffer].dtype != tensor.dtype:
            self.refuse("Tensor.view(dtype)", "one storage cannot be read as two dtypes.")
        if buffer in self.outside and tensor.requires_grad and tensor.is_leaf and tensor not in self.leaves:
            self.leaves[tensor] = tensor.grad
        return Ref(buffer, Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())), tensor.dtype)

    def _refs(self, arg: Any) -> Any:
        if isinstance(arg, Tensor):
            return self._ref(arg)
        return [self._refs(item) for item in arg] if isinstance(arg, list | tuple) else arg

    def _before_write(self, tensor: Tensor) -> None:
        buffer = self._ref(tensor).buffer
        self.written.add(buffer)
        self._constant.discard(buffer)
        if buffer in self.outside and buffer not in self.originals:
            if tensor.dtype == torch.float64:
                self.refuse("a write to a float64 tensor", "JAX computes in 32 bits, and would round it. Use float32.")
            self.originals[buffer] = self.outside[buffer].clone()

    def _emit(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any], results: Any) -> None:
        results = results if isinstance(results, tuple) else (results,)
        outputs = tuple(None if result is None else self._ref(result, made_here=True) for result in results)
        self.nodes.append(Node(op, args, kwargs, outputs, user_line()))

    def _emit_constant(self, tensor: Tensor) -> Tensor:
        values = fresh(tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()
        uniform = values.size and (values == values.flat[0]).all()
        self._emit("assign", (Constant(values.reshape(-1)[0] if uniform else values),), {}, tensor)
        self._constant.add(self._ref(tensor).buffer)
        return tensor

    def _draw(self, draw: noise.Draw) -> Tensor:
        with torch.utils._python_dispatch._disable_current_modes():
            generator = draw.generator or torch.default_generator
            _, state = self._generators.setdefault(identity(generator), (generator, generator.get_state()))
            if not torch.equal(generator.get_state(), self._streams.get(identity(generator), state)):
                self.refuse("a random draw", "the function seeds its generator. Seed it outside.")
            tensor = draw.fill(torch.empty(draw.shape, dtype=draw.dtype, device=draw.device))
            self._streams[identity(generator)] = generator.get_state()
            self.draws.append(draw)
            self.noise.append(tensor.clone())
            self._noise_refs.append(self._ref(tensor, made_here=True))
        return tensor

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._record(func, args, kwargs or {})

    def _record(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, tags = op.overloadpacket.__name__, op.tags
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        if op._can_decompose() and torch._C._dispatch_has_kernel_for_dispatch_key(
            op.name(), "CompositeImplicitAutograd"
        ):
            with self:
                return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if name == "lift_fresh":  # torch.tensor(...) and torch.from_numpy(...)
            return self._emit_constant(args[0])
        if op.namespace != "aten":
            return self._decompose(op, name, args, kwargs)
        if name in ("set_", "resize_", "resize_as_"):
            self.refuse(f"aten.{name}", "it replaces a tensor's memory. Write into the tensor with copy_.")
        if op.is_view or name in _UNDECLARED_VIEWS or Tag.inplace_view in tags:
            self._ref(args[0])
            return op(*args, **kwargs)
        if Tag.nondeterministic_seeded in tags and "out" not in kwargs:
            with self:
                result = noise.sample(name, args, kwargs, self._draw)
            return self._decompose(op, name, args, kwargs) if result is NotImplemented else result

        if name == "_efficientzerotensor":  # autograd's zero gradient, which has no memory
            return self._emit_constant(torch.zeros(*args, **kwargs))
        operands = _tensors([*args, *kwargs.values()])
        if not operands or name in _TAKE_ONLY_SHAPE:
            result = op(*args, **kwargs)
            return self._emit_constant(result.zero_() if "empty" in name else result) if _tensors(result) else result
        constant = all(self._ref(tensor).buffer in self._constant for tensor in operands)
        if Tag.data_dependent_output in tags:
            return op(*args, **kwargs) if constant else self.refuse(f"aten.{name}", READS_VALUE)
        if constant and Tag.dynamic_output_shape in tags and not op._schema.is_mutable:
            result = op(*args, **kwargs)
            for tensor in _tensors(result):
                self._emit_constant(tensor)
            return result

        if name in ("copy_", "fill_", "zero_"):
            rule, refs, options = "assign", (self._refs(args[1]) if name != "zero_" else 0,), {}
        elif name.removesuffix("_") in RULES and not any(arg.is_out for arg in op._schema.arguments):
            rule, refs = name.removesuffix("_"), tuple(map(self._refs, args))
            options = {key: self._refs(value) for key, value in kwargs.items()}
        else:
            return self._decompose(op, name, args, kwargs)
        if op._schema.is_mutable:
            self._before_write(args[0])
        result = op(*args, **kwargs)
        self._emit(rule, refs, options, result)
        if constant:
            self._constant.update(self._ref(tensor).buffer for tensor in _tensors(result))
        return result

    def _decompose(self, op: OpOverload, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        circular = op.namespace == "prims" and op in self._decomposing
        self._decomposing.append(op)
        try:
            with self:
                result = NotImplemented if circular else decompose(op, name, args, kwargs)
            if result is NotImplemented:
                reason = "there is no JAX rule for it."
                if Tag.dynamic_output_shape in op.tags:
                    reason = (
                        "the shape of its result depends on the data. Keep shapes fixed, with masks and torch.where."
                    )
                self.refuse(str(self._decomposing[0].overloadpacket), reason)
            return result
        finally:
            self._decomposing.pop()
