"""Train and evaluate one Stable-Baselines3 or SBX agent. Takes the job as JSON, and writes outcome.json."""

import importlib
import json
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.env_util import make_vec_env


def greedy_return(model: Any, env_id: str, episodes: int, seed: int) -> float:
    """The mean return of one episode in each of `episodes` envs, stepped together."""
    envs = gymnasium.make_vec(env_id, num_envs=episodes)
    obs, _ = envs.reset(seed=seed)
    returns = np.zeros(episodes)
    playing = np.ones(episodes, bool)
    while playing.any():
        obs, reward, terminated, truncated, _ = envs.step(model.predict(obs, deterministic=True)[0])
        returns += reward * playing
        playing &= ~(terminated | truncated)
    return float(returns.mean())


def main(library: str, agent: str, env_id: str, seed: int, episodes: int, settings: dict[str, Any]) -> dict[str, Any]:
    """Train the agent and score its greedy policy."""
    total = settings.pop("total_timesteps")
    num_envs = settings.pop("n_envs", 1)
    if "threads" in settings:
        torch.set_num_threads(settings.pop("threads"))
    if settings.get("max_grad_norm", 0) is None:
        # SB3's DQN has no switch for clipping, and would pay for work that the other side does not do.
        torch.nn.utils.clip_grad_norm_ = lambda *args, **kwargs: None  # type: ignore[assignment]
    module = importlib.import_module({"sb3": "stable_baselines3", "sbx": "sbx"}[library])
    envs = make_vec_env(env_id, num_envs, seed=seed)
    model = getattr(module, agent.upper())("MlpPolicy", envs, seed=seed, **settings)

    start = time.perf_counter()
    model.learn(total)
    trained = time.perf_counter()
    score = greedy_return(model, env_id, episodes, seed + 10_000)
    return {
        "steps": model.num_timesteps,
        "updates": model._n_updates,  # noqa: SLF001  (SB3 has no public count)
        "return": score,
        "train": trained - start,
        "evaluate": time.perf_counter() - trained,
        "num_envs": num_envs,
        "num_steps": model.train_freq.frequency,
        "device": str(model.device),
        "torch_threads": torch.get_num_threads(),
    }


if __name__ == "__main__":
    Path("outcome.json").write_text(json.dumps(main(**json.loads(sys.argv[1]))))
