"""Train and evaluate sb3-contrib's RecurrentPPO on CartPoleNoVel. Takes the job as JSON, and writes outcome.json."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.wrappers import TransformObservation
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

POSITIONS = np.array([1, 0, 1, 0], np.float32)
"""Multiplying CartPole's observation by this zeroes its velocities."""


def without_velocities(env: gymnasium.Env) -> gymnasium.Env:
    return TransformObservation(env, lambda obs: obs * POSITIONS, env.observation_space)


def greedy_return(model: RecurrentPPO, statistics: VecNormalize, episodes: int, seed: int) -> float:
    """The mean return of one episode in each of `episodes` envs, stepped together."""
    envs = gymnasium.make_vec("CartPole-v1", num_envs=episodes)
    obs, _ = envs.reset(seed=seed)
    memory = None
    returns = np.zeros(episodes)
    playing = np.ones(episodes, bool)
    while playing.any():
        action, memory = model.predict(statistics.normalize_obs(obs * POSITIONS), memory, deterministic=True)
        obs, reward, terminated, truncated, _ = envs.step(action)
        returns += reward * playing
        playing &= ~(terminated | truncated)
    return float(returns.mean())


def main(seed: int, episodes: int, settings: dict[str, Any], **_: str) -> dict[str, Any]:
    """Train the agent and score its greedy policy."""
    total = settings.pop("total_timesteps")
    num_envs = settings.pop("n_envs")
    torch.set_num_threads(settings.pop("threads"))
    for name in ("learning_rate", "clip_range"):
        settings[name] = LinearSchedule(settings[name], end=0.0, end_fraction=1.0)
    settings["policy_kwargs"]["activation_fn"] = torch.nn.ReLU
    envs = make_vec_env("CartPole-v1", num_envs, seed=seed, wrapper_class=without_velocities)
    envs = VecNormalize(envs, gamma=settings["gamma"])
    model = RecurrentPPO("MlpLstmPolicy", envs, seed=seed, **settings)

    start = time.perf_counter()
    model.learn(total)
    trained = time.perf_counter()
    score = greedy_return(model, envs, episodes, seed + 10_000)
    return {
        "steps": model.num_timesteps,
        "updates": model.num_timesteps * model.n_epochs // model.batch_size,
        "return": score,
        "train": trained - start,
        "evaluate": time.perf_counter() - trained,
        "num_envs": num_envs,
        "num_steps": model.n_steps,
        "device": str(model.device),
        "torch_threads": torch.get_num_threads(),
    }


if __name__ == "__main__":
    Path("outcome.json").write_text(json.dumps(main(**json.loads(sys.argv[1]))))
