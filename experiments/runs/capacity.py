"""Checks on a run's sizes before it starts: against the memory that is free, and against its step budget."""

import contextlib
import itertools
import math
import os
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import torch
from torch import nn

from tandemrl._errors import InputError, counted
from tandemrl.agents.spec import Sizes
from tandemrl.bridge.interop import devices
from tandemrl.bridge.interop.free_memory import free_memory, in_words
from tandemrl.bridge.nested.ring import OVERLAY_SHARE
from tandemrl.jaxenvs.core import Env
from tandemrl.jaxenvs.spaces import space_structs

_FEWEST_ROLLOUTS = 10
_SCALAR_BYTES = 14
"""A transition's reward, its two flags and its episode's two totals."""
_COPIES_OF_WEIGHTS = 6
"""The weights, their gradients and Adam's two moments, and half as much again for a checkpoint."""
_WIDTHS = "hidden_sizes", "critic_hidden_sizes"
_OUT_OF_MEMORY = "can't allocate memory", "out of memory", "RESOURCE_EXHAUSTED", "size calculation overflowed"


class _Need(NamedTuple):
    """The least memory that one part of a run takes."""

    size: float
    """In bytes."""
    statement: str
    flags: str


def check_memory(sizes: Sizes, config: Any, env: Env, device: torch.device, policy: nn.Module | None = None) -> None:
    """Refuses a run that cannot fit on `device`, and names the part of it that needs the most.

    Each part's size is a lower bound, from `sizes` and from those of the options that have the built-in agents' names.

    Args:
        policy: Once it has been built, its weights are counted instead of being estimated.
    """
    needs = [*_transitions(sizes, config, _transition_bytes(env)), _networks(config, policy)]
    free = free_memory(device)
    if sum(need.size for need in needs) > free:
        _, statement, flags = max(needs)
        raise InputError(f"{statement}, but {in_words(free)} is free on {device}. Lower {flags}.")


def check_population(
    members: int, sizes: Sizes, config: Any, env: Env, device: torch.device, policy: nn.Module
) -> None:
    """Refuses a population that cannot fit, and names the largest that would.

    A GPU works on all members at once, and a CPU on one for each core. One at a time is copied for its checkpoint.
    """
    replay, *working = (need.size for need in _transitions(sizes, config, _transition_bytes(env)))
    networks = _networks(config, policy).size
    free = free_memory(device)
    each, at_work = replay / 2 * (1 + OVERLAY_SHARE) + networks, sum(working) + 2 * networks
    if devices.is_asynchronous(device):
        each += at_work
        fitting = int((free - replay / 2) // each)
    else:
        fitting = int((free - replay / 2 - at_work * min(members, os.cpu_count() or 1)) // each)
    if fitting < members:
        advice = f"The largest that fits is --vmap {fitting}." if fitting > 0 else "Leave out --vmap."
        raise InputError(
            f"A population of {members:,} needs {in_words(each)} for each member, but {in_words(free)} is free on "
            f"{device}. {advice}"
        )


@contextlib.contextmanager
def out_of_memory_as(kind: type[Exception], advice: str) -> Iterator[None]:
    """Turns a failure to allocate, by Python, torch or XLA, into an error of this kind."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY)):
            raise
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise kind(f"There is not enough memory ({cause}). {advice}") from None


def warn_if_short(sizes: Sizes, total_steps: int, num_envs: int, num_agents: int = 1) -> None:
    """Warns if the run would make no update, or only a handful of rollouts."""
    transitions = total_steps * num_agents
    if sizes.warmup >= transitions:
        message = f"learning_starts is {sizes.warmup:,}, so these {total_steps:,} steps make no update."
        warnings.warn(f"{message} Lower --learning-starts, or raise --total-timesteps.", stacklevel=2)
    elif transitions < _FEWEST_ROLLOUTS * sizes.rollout:
        rollouts = math.ceil(transitions / sizes.rollout)
        size = f"{counted(rollouts, 'rollout')} of {counted(num_envs, 'env')}"
        message = f"{total_steps:,} steps are only {size}, too few to learn from."
        warnings.warn(f"{message} Lower --num-envs, or raise --total-timesteps.", stacklevel=2)


def _transitions(sizes: Sizes, config: Any, row: int) -> Iterator[_Need]:
    """What the replay memory, a rollout, one batch and a round's batches need. A transition takes `row` bytes."""
    replay = f"A replay memory of {sizes.replay:,} transitions needs {in_words(row * sizes.replay)}"
    yield _Need(2 * row * sizes.replay, f"{replay}, and as much again to be saved", "--buffer-size")
    rollout = f"A rollout of {sizes.rollout:,} transitions needs {in_words(row * sizes.rollout)}"
    flags = "--num-envs or --num-steps"
    yield _Need(2 * row * sizes.rollout, f"{rollout}, and as much again to be learned from", flags)

    outputs = max(sum(_widths(config, name)) for name in _WIDTHS)  # Each layer's is kept for the backward pass.
    size = sizes.batch * (row + 4 * outputs)
    yield _Need(size, f"A batch of {sizes.batch:,} transitions needs {in_words(size)}", "--batch-size")
    if sizes.drawn > sizes.batch:
        size = row * sizes.drawn
        flags = "--gradient-steps, --batch-size or --num-steps" if sizes.replay else f"{flags}, or --update-epochs"
        yield _Need(size, f"One round's updates draw {sizes.drawn:,} transitions, which need {in_words(size)}", flags)


def _networks(config: Any, policy: nn.Module | None) -> _Need:
    if policy is None:
        memory = _whole(getattr(config, "memory_size", 0))
        layers = (itertools.pairwise([1, *_widths(config, name), 1]) for name in _WIDTHS if getattr(config, name, None))
        weights = 3 * memory**2 + sum(a * b for a, b in itertools.chain(*layers))
    else:
        weights = sum(weight.numel() for weight in policy.parameters() if weight.requires_grad)
    size = 4 * _COPIES_OF_WEIGHTS * weights
    flags = [name for name in (*_WIDTHS, "memory_size") if getattr(config, name, None) is not None]
    named = " or ".join(f"--{name.replace('_', '-')}" for name in flags) or "its size"
    return _Need(size, f"A network of {weights:,} weights or more needs {in_words(size)} to be trained", named)


def _widths(config: Any, name: str) -> list[int]:
    widths = getattr(config, name, ())
    return list(map(_whole, widths)) if isinstance(widths, tuple | list) else []


def _whole(value: object) -> int:
    """A user's agent may mean anything by an option's name."""
    return value if isinstance(value, int) else 0


def _transition_bytes(env: Env) -> int:
    """Two observations, an action as float32 or int64, and the scalars."""
    obs = sum(part.size * part.dtype.itemsize for part in jax.tree.leaves(space_structs(env.observation_space)))
    action_parts = jax.tree.leaves(space_structs(env.action_space))
    action = sum(part.size * (4 if part.dtype.kind == "f" else 8) for part in action_parts)
    return 2 * obs + action + _SCALAR_BYTES
