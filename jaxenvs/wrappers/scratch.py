"""Finds the parts of an env's state that need not be kept from one step to the next.

A physics engine's state is mostly forces, contacts and matrices, which each step computes anew. Without them a state is
tens of times smaller, and XLA leaves out the work that only they needed.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters.partial_eval import dce_jaxpr

from tandemrl.jaxenvs.core import Step


def needed_leaves(step: Callable[..., Step], key: Any, state: Any, action: Any, scratch: Callable[[Any], bool]) -> Any:
    """A tree like `state`, which is false for each scratch leaf on which the results of no later step depend.

    Args:
        step: The env's `step`. The next three are the shapes and dtypes of its arguments.
        scratch: See `Hints.scratch`.
    """

    def state_first(state: Any, key: Any, action: Any) -> tuple[Any, ...]:
        new = step(key, state, action)
        return new.state, new.obs, new.reward, new.terminated, new.truncated, new.info

    program = jax.make_jaxpr(state_first)(state, key, action).jaxpr
    paths, structure = jax.tree.flatten_with_path(state)
    needed = [not scratch(path) for path, _ in paths]
    while True:
        _, read = dce_jaxpr(program, needed + [True] * (len(program.outvars) - len(needed)))
        more = [was or now for was, now in zip(needed, read, strict=False)]
        if more == needed:
            return jax.tree.unflatten(structure, needed)
        needed = more
