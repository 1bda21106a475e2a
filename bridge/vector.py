"""`make_vec`: any env behind Gymnasium's vector API, with torch tensors in and out."""

from typing import Any

import torch

from tandemrl.bridge.envs.base import Hooks, VectorEnv
from tandemrl.bridge.envs.host_envs import HostBatch, HostVectorEnv
from tandemrl.bridge.envs.jax_envs import JaxVectorEnv
from tandemrl.bridge.envs.program import ByIdentity, EnvProgram
from tandemrl.bridge.interop.devices import resolve_device
from tandemrl.bridge.interop.programs import kept
from tandemrl.jaxenvs.adapters.host import HostEnv
from tandemrl.jaxenvs.core import Env
from tandemrl.jaxenvs.parameters import integer, limit_for
from tandemrl.jaxenvs.registry import as_env
from tandemrl.jaxenvs.wrappers.multiplayer import batch_of

__all__ = ["VectorEnv", "make_vec"]


def make_vec(
    env: str | Env,
    num_envs: int = 1,
    *,
    device: str | torch.device | None = None,
    max_episode_steps: int | None = None,
    env_kwargs: dict[str, Any] | None = None,
) -> VectorEnv:
    """Makes copies of an env that step together and reset themselves, with torch tensors in and out.

    Args:
        env: An id, an `Env`, or one of Gymnasium's `FuncEnv`s.
        num_envs: How many copies to make. A team's batch has a row for each agent of each copy.
        device: Where the envs run and their tensors lie. `None` takes the current GPU if torch has one.
        max_episode_steps: The time limit. `None` takes the env's own.
        env_kwargs: The env's parameters, if `env` is an id.
    """
    return vectorize(as_env(env, env_kwargs), num_envs, resolve_device(device), Hooks(), max_episode_steps)


def vectorize(
    env: Env, num_envs: int, device: torch.device, hooks: Hooks, max_episode_steps: int | None = None
) -> VectorEnv:
    """`make_vec` for a caller that has resolved the env and the device, and has hooks for the collectors."""
    if isinstance(env, HostEnv):
        return HostVectorEnv(HostBatch(env, num_envs, limit_for(env, max_episode_steps)), device, hooks)
    key = ByIdentity(env), integer("num_envs", num_envs, minimum=1), limit_for(env, max_episode_steps), "program"
    program = kept(key, lambda: EnvProgram(batch_of(env, num_envs, max_episode_steps)))  # one that is traced, if any
    return JaxVectorEnv(program, device, hooks)
