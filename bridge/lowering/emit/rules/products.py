"""Matrix products, and the distances between rows."""

import math
import string

import jax.numpy as jnp
import numpy as np
from jax import lax

from tandemrl.bridge.lowering.emit.rules.reductions import vector_norm
from tandemrl.bridge.lowering.emit.rules.table import Array, Out, rule
from tandemrl.jaxenvs.fusion import materialize

_WIDE_LAYER = 512


@rule("mm", "bmm", "mv", "dot")
def _matmul(out: Out, x: Array, y: Array) -> Array:
    return jnp.matmul(x, y)


@rule("mm_transposed")
def _transposed_matmul(out: Out, x: Array, y: Array) -> Array:
    """`mm` of a transposed `x`, as in a weight's gradient.

    XLA would fold the transpose into the product, which its fast CPU kernel then declines. Copying the smaller operand
    into that kernel's layout costs less.
    """

    def on_cpu(x: Array, y: Array) -> Array:
        keep = lax.optimization_barrier
        return keep(keep(y.T) @ x.T).T if y.size < x.size else keep(x) @ y

    return lax.platform_dependent(x, y, cpu=on_cpu, default=jnp.matmul)


@rule("addmm", "baddbmm", "addmv")
def _addmm(out: Out, bias: Array, x: Array, y: Array, beta: float = 1, alpha: float = 1) -> Array:
    if x.ndim == y.ndim == 2 and len(y) >= _WIDE_LAYER and 4 * len(x) <= y.shape[1]:
        # XLA's CPU kernel repacks its right operand on every call, so that should be the small batch, not the weights.
        product = lax.platform_dependent(x, y, cpu=lambda x, y: materialize(y.T @ x.T).T, default=jnp.matmul)
    else:
        product = _matmul(out, x, y)
    product = product if alpha == 1 else alpha * product
    return product if beta == 0 else product + (bias if beta == 1 else beta * bias)


@rule("addbmm")
def _addbmm(out: Out, bias: Array, x: Array, y: Array, beta: float = 1, alpha: float = 1) -> Array:
    product = alpha * jnp.einsum("bij,bjk->ik", x, y)
    return product if beta == 0 else product + beta * bias


@rule("_trilinear")
def _trilinear(out: Out, x: Array, y: Array, z: Array, *axes: list[int] | int) -> Array:
    """The product of three tensors, summed over some axes, as in `bilinear`.

    `axes` lists the axes that each tensor lacks, and then those to sum over.
    """
    lacking: list[list[int]] = [entry for entry in axes if isinstance(entry, list)]
    rank = x.ndim + len(lacking[0])
    letters = [
        "".join(string.ascii_letters[axis] for axis in range(rank) if axis not in {a % rank for a in absent})
        for absent in lacking
    ]
    return jnp.einsum("{},{},{}->{}".format(*letters), x, y, z)


def _distance_slope(difference: Array, p: float, distance: Array) -> Array:
    """The gradient of `distance`, the p-norm of `difference` along its last axis. It is 0 where it is undefined."""
    distance = distance[..., None]
    if p in (0, 1):
        return p * jnp.sign(difference)
    if math.isinf(p):
        return jnp.sign(difference) * (abs(difference) == distance)
    slope = difference / distance if p == 2 else jnp.sign(difference) * (abs(difference) / distance) ** (p - 1)
    return jnp.where((distance == 0) | ((difference == 0) & (p < 1)), 0, slope)


@rule("_cdist_forward")
def _cdist(out: Out, x: Array, y: Array, p: float, compute_mode: int | None) -> Array:
    return vector_norm(x[..., :, None, :] - y[..., None, :, :], p, -1)


@rule("_cdist_backward")
def _cdist_backward(out: Out, grad: Array, x: Array, y: Array, p: float, distance: Array) -> Array:
    if distance.size == 0:
        return jnp.zeros(out.shape)
    slope = _distance_slope(x[..., :, None, :] - y[..., None, :, :], p, distance)
    return (grad[..., None] * slope).sum(-2).reshape(out.shape)


@rule("_pdist_forward")
def _pdist(out: Out, x: Array, p: float = 2) -> Array:
    first, second = np.triu_indices(len(x), 1)
    return vector_norm(x[first] - x[second], p, -1)


@rule("_pdist_backward")
def _pdist_backward(out: Out, grad: Array, x: Array, p: float, distance: Array) -> Array:
    first, second = np.triu_indices(len(x), 1)
    pull = grad[:, None] * _distance_slope(x[first] - x[second], p, distance)
    return jnp.zeros_like(x).at[first].add(pull).at[second].add(-pull)
