"""A JAX function as one flat list of ops on numbered values."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from tandemrl.bridge.lowering.emit.merging.thin import spelled_out

_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
"""The ops that only call a function, and the parameter that holds it."""


class Op(NamedTuple):
    """One of JAX's primitives, applied to values."""

    equation: JaxprEqn
    params: dict[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def name(self) -> str:
        """The primitive's name."""
        return self.equation.primitive.name

    def __call__(self, *arrays: Any) -> Sequence[Any]:
        primitive = self.equation.primitive
        with self.equation.ctx.manager:
            results = primitive.bind(*arrays, **primitive.get_bind_params(self.params))
        return results if primitive.multiple_results else [results]


def left_alone(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which a `Trace` takes as a single op."""

    def single_op(*arrays: Any) -> Any:
        return function(*arrays)

    return jax.jit(single_op)


class Trace:
    """What a function does on a GPU, with its calls opened, its thin ops spelled out, and no op done twice.

    Args:
        members: How many copies of the function run side by side.
        arguments: Arrays, or their shapes and dtypes.

    Attributes:
        ops: Those that the results depend on, in order.
        makers: The place in `ops` of the op that makes a value.
        types: The shape and dtype of each value.
        constants: The values that depend on no argument, and that no op makes.
        has_effects: Whether it prints or calls the host, in which case it has to run as it is.
    """

    def __init__(self, function: Callable[..., Sequence[Any]], members: int, *arguments: Any) -> None:
        self.members = members
        self.ops: list[Op] = []
        self.types: list[Any] = []
        self.constants: dict[int, Any] = {}
        self._made: dict[Hashable, Any] = {}
        self._transposed: dict[int, int] = {}
        closed = jax.make_jaxpr(function)(*arguments)
        self.has_effects = bool(closed.effects)
        self.inputs = list(map(self._new, closed.in_avals))
        self.outputs = self._open(closed, self.inputs)
        self.ops = self._needed()
        self.makers = {value: place for place, op in enumerate(self.ops) for value in op.outputs}

    def shapes(self, values: Iterable[int]) -> list[tuple[int, ...]]:
        """The shape of each value."""
        return [self.types[value].shape for value in values]

    def _new(self, aval: Any) -> int:
        self.types.append(aval)
        return len(self.types) - 1

    def _constant(self, aval: Any, value: Any) -> int:
        is_known = not aval.shape and not isinstance(value, jax.Array | jax.core.Tracer)
        key = aval, np.asarray(value).tobytes() if is_known else id(value)
        if key not in self._made:
            self._made[key] = self._new(aval)
            self.constants[self._made[key]] = value
        return self._made[key]

    def _open(self, closed: Any, inputs: Sequence[int]) -> list[int]:
        jaxpr = closed.jaxpr
        values = {var: self._constant(var.aval, x) for var, x in zip(jaxpr.constvars, closed.consts, strict=True)}
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def number(atom: Any) -> int:
            return self._constant(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            values.update(zip(equation.outvars, self._add(equation, list(map(number, equation.invars))), strict=True))
        return list(map(number, jaxpr.outvars))

    def _add(self, equation: JaxprEqn, inputs: list[int]) -> Sequence[int]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS and params.get("name") != "single_op":
            return self._open(params[_CALLS[name]], inputs)
        if name == "cond" and (platforms := params.get("branches_platforms")):
            on_a_gpu = next(place for place, names in enumerate(platforms) if names is None or "cuda" in names)
            return self._open(params["branches"][on_a_gpu], inputs[1:])
        if name == "dot_general":
            params = self._without_transposes(params, inputs)
        if simpler := spelled_out(name, params, [self.types[x] for x in inputs], self.members):
            return self._open(simpler, inputs)
        if name == "transpose" and inputs[0] in self._transposed and params["permutation"] == (1, 0):
            return [self._transposed[inputs[0]]]
        key = equation.primitive, *params.items(), *inputs
        if key in self._made:
            return self._made[key]
        outputs = self._made[key] = tuple(self._new(var.aval) for var in equation.outvars)
        if name == "transpose" and params["permutation"] == (1, 0):
            self._transposed[outputs[0]] = inputs[0]
        self.ops.append(Op(equation, params, tuple(inputs), outputs))
        return outputs

    def _without_transposes(self, params: dict[str, Any], inputs: list[int]) -> dict[str, Any]:
        """Points `inputs` at the matrices themselves, so that a layer's two passes are seen to read the same one."""
        contracted, batched = params["dimension_numbers"]
        if batched[0] or len(contracted[0]) != 1:
            return params
        pairs = zip(inputs, contracted, strict=True)
        axes = tuple((1 - axis if x in self._transposed else axis,) for x, (axis,) in pairs)
        inputs[:] = [self._transposed.get(x, x) for x in inputs]
        return params | {"dimension_numbers": (axes, batched)}

    def _needed(self) -> list[Op]:
        wanted, needed = set(self.outputs), []
        for op in reversed(self.ops):
            if not wanted.isdisjoint(op.outputs):
                wanted.update(op.inputs)
                needed.append(op)
        return needed[::-1]
