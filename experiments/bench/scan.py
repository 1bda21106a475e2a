"""The fused collector's yardstick: the same rollout, written by hand in JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tandemrl.jaxenvs.wrappers.batched import Batched

Layers = list[tuple[jax.Array, jax.Array]]
"""Each layer's weights, as inputs × outputs, and its bias."""


def make_rollout(envs: Batched, steps: int) -> Callable[..., Any]:
    """A jitted `rollout(layers, epsilon, (state, obs, key))`, which returns the next such triple and the batch."""

    def rollout(layers: Layers, epsilon: jax.Array, carry: Any) -> tuple[Any, dict[str, jax.Array]]:
        *hidden_layers, (last_weights, last_bias) = layers

        def step(running: Any, draws: Any) -> tuple[Any, dict[str, jax.Array]]:
            state, obs = running
            explore, random_action = draws
            x = obs.astype(jnp.float32)
            for weights, bias in hidden_layers:
                x = jax.nn.relu(x @ weights + bias)
            values = x @ last_weights + last_bias
            action = jnp.where(explore, random_action, values.argmax(-1))
            state, out = envs.step(state, action)
            return (state, out.obs), {
                "obs": obs,
                "action": action,
                "reward": out.reward,
                "next_obs": out.final_obs,
                "terminated": out.terminated,
                "truncated": out.truncated,
                "episode_return": out.episode_return,
                "episode_length": out.episode_length,
            }

        state, obs, key = carry
        key, explore_key, action_key = jax.random.split(key, 3)
        shape = (steps, envs.num_envs)
        explore = jax.random.bernoulli(explore_key, epsilon, shape)
        random_actions = jax.random.randint(action_key, shape, 0, len(last_bias))
        (state, obs), batch = jax.lax.scan(step, (state, obs), (explore, random_actions))
        return (state, obs, key), batch

    return jax.jit(rollout)
