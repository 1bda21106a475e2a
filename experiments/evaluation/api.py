"""`tandemrl.evaluate`: any policy on any env, in one call."""

import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tandemrl._errors import InputError, counted
from tandemrl.bridge.interop.devices import resolve_device
from tandemrl.experiments.evaluation.evaluator import Evaluator, Scores
from tandemrl.experiments.evaluation.matches import Opponent
from tandemrl.experiments.evaluation.wrapping import wrapped_for
from tandemrl.jaxenvs.core import Env
from tandemrl.jaxenvs.registry import as_env, with_turns
from tandemrl.jaxenvs.wrappers.players import has_turns


def evaluate(
    policy: Callable[..., Any],
    env_id: str | Env,
    *,
    episodes: int = 100,
    seed: int = 0,
    epsilon: float = 0.0,
    max_steps: int | None = None,
    env_kwargs: dict[str, Any] | None = None,
    device: str | torch.device | None = None,
    num_envs: int | None = None,
    opponent: Callable[..., Any] | None = None,
    opening_moves: int | None = None,
) -> Scores:
    """Scores a policy on whole episodes.

    A module runs in eval mode, and is put back afterwards. One that is made only of torch's and tandemrl's own layers
    is compiled if the episodes run long. Any other policy is called at every step.

    Args:
        policy: Any callable from a batch of observations to actions, or to a dict with "action". One with memory has
            `initial_carry(num_envs)`, takes the keyword `carry`, and returns the next under "carry".
        env_id: An id, an `Env` or a `FuncEnv`. For a run's policy, an id gets that run's `frame_stack` and
            `action_repeat`.
        episodes: How many episodes to play.
        seed: Seeds the env, `epsilon` and the policy's draws from torch. The caller's generators are left alone.
        epsilon: The chance of a random action at each step.
        max_steps: Cuts episodes off earlier than the env's own limit. Without either, the limit is 10,000 steps.
        env_kwargs: The env's parameters, if `env_id` is an id.
        device: Where observations arrive. By default, the device of the policy's weights.
        num_envs: Of Gymnasium's own envs, the most to open at once. By default 10. The episodes do not depend on it.
        opponent: In a game with turns, the other player's policy. By default it moves at random. `policy` moves first
            in the even episodes, and second in the odd ones.
        opening_moves: How many of a game's first moves are random: by default 2 against an `opponent`, and else none.
    """
    if not callable(policy):
        is_path = isinstance(policy, str | os.PathLike)
        hint = f" For a saved run, pass tandemrl.load({str(policy)!r})." if is_path else ""
        raise InputError(f"evaluate takes a policy that can be called, not a {type(policy).__name__}.{hint}")
    is_match = opponent is not None or opening_moves is not None
    if opponent is not None and not callable(opponent):
        raise InputError(f"opponent takes a policy, such as tandemrl.load returns, not a {type(opponent).__name__}.")
    env = as_env(env_id, with_turns(env_id, env_kwargs or {}) if is_match and isinstance(env_id, str) else env_kwargs)
    if is_match and not has_turns(env):
        raise InputError(f"{type(env).__name__} has no turns, so it takes neither an opponent nor opening_moves.")
    if isinstance(env_id, str):
        env = wrapped_for(policy, env)
    if device is None and isinstance(policy, nn.Module):
        device = next((tensor.device for tensor in (*policy.parameters(), *policy.buffers())), None)
    other = Opponent(opponent, opening_moves=opening_moves)
    evaluator = Evaluator(
        env, episodes, resolve_device(device), max_steps, most_open=num_envs, compile_users_code=False, opponent=other
    )
    try:
        scores = evaluator.run(policy, seed, epsilon)
    except (RuntimeError, LookupError) as error:  # what torch raises for observations of another shape
        error.add_note(
            f"The env's observations are {env.observation_space}. A policy that was trained with wrappers or "
            "env_kwargs needs the same ones here. For a saved run, `tandemrl eval DIR` applies them."
        )
        raise
    cut = evaluator.capped(scores)
    if cut and max_steps is None:
        subject = f"{counted(cut, 'episode')} {'was' if cut == 1 else 'were'}"
        message = f"{subject} cut off at {scores.lengths.max():,} steps. max_steps sets another limit."
        warnings.warn(message, stacklevel=2)
    return scores
