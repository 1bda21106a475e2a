"""Enters the built-in envs in Gymnasium's registry, without importing them."""

import os

import gymnasium

from tandemrl.jaxenvs.registry import env_ids, gymnasium_id

REGISTERED_IN = os.getpid()
"""The process that imported tandemrl. Any other that finds these ids was forked from it."""

# Gymnasium applies the time limit itself, and wants it before an env is built.
_LIMITS_AND_THRESHOLDS = {
    "Acrobot-v1": (500, -100.0),
    "CartPole-v1": (500, 475.0),
    "CartPoleNoVel-v1": (500, 475.0),
    "Doors-v0": (35, None),
    "MountainCar-v0": (200, -110.0),
    "MountainCarContinuous-v0": (999, 90.0),
    "Pendulum-v1": (200, None),
    "PendulumNoVel-v1": (200, None),
}


def register_all() -> None:
    """Registers each built-in env with Gymnasium, under `tandemrl/`."""
    for env_id in env_ids():
        limit, threshold = _LIMITS_AND_THRESHOLDS.get(env_id, (None, None))
        gymnasium.register(
            gymnasium_id(env_id),
            entry_point="tandemrl.bridge.envs.gymnasium_api:SingleEnv",
            vector_entry_point="tandemrl.bridge.envs.gymnasium_api:NumpyVectorEnv",
            max_episode_steps=limit,
            reward_threshold=threshold,
            kwargs={"env_id": env_id},
        )
