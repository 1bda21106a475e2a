"""Stops XLA's CPU compiler from computing the same values many times over.

That compiler gives each output its own loop, and copies into each loop all the arithmetic that leads to it. An env's
dynamics then run once for every state field, observation and flag, partly in loops that cannot be vectorised.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp

Tree = TypeVar("Tree")


@jax.jit
def materialize(tree: Tree) -> Tree:
    """`tree` unchanged, but on a CPU computed once and kept in memory for all who read it."""
    return jax.lax.platform_dependent(tree, cpu=_through_branch, default=_identity)


def _through_branch(tree: Tree) -> Tree:
    # Nothing is fused across a conditional. A barrier alone is removed before fusion, but it does last long enough to
    # keep the constant condition from being folded.
    always = jax.lax.optimization_barrier(True)
    return jax.lax.cond(always, _identity, lambda tree: jax.tree.map(jnp.zeros_like, tree), tree)


def _identity(tree: Tree) -> Tree:
    return tree
