"""Train and evaluate RLtools' SAC on one of Gymnasium's envs. Takes the job as JSON, and writes outcome.json."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import RescaleAction


def greedy_return(state: Any, env_id: str, episodes: int, seed: int) -> float:
    """The mean return of one episode in each of `episodes` envs. RLtools acts on one observation at a time."""
    envs = gymnasium.vector.SyncVectorEnv([lambda: make_env(env_id, seed)] * episodes)
    obs, _ = envs.reset(seed=seed)
    returns = np.zeros(episodes)
    playing = np.ones(episodes, bool)
    while playing.any():
        obs, reward, terminated, truncated, _ = envs.step(np.stack([state.action(row) for row in obs]))
        returns += reward * playing
        playing &= ~(terminated | truncated)
    return float(returns.mean())


def make_env(env_id: str, seed: int) -> gymnasium.Env:
    """The env, with the actions from -1 to 1 that RLtools expects."""
    env = RescaleAction(gymnasium.make(env_id), np.float32(-1), np.float32(1))
    env.reset(seed=seed)
    return env


def main(library: str, agent: str, env_id: str, seed: int, episodes: int, settings: dict[str, Any]) -> dict[str, Any]:
    """Compile the training loop without its evaluations, run it, and score its greedy policy."""
    os.environ["TMPDIR"] = os.getcwd()  # RLtools keeps its compiled code there, so this makes the run cold.
    os.environ["RL_TOOLS_FORCE_MKL"] = "1"  # Without MKL it would go on, more slowly.
    import rltools

    total = settings.pop("total_timesteps")
    warmup = settings.pop("learning_starts")
    start = time.perf_counter()
    loop = getattr(rltools, agent.upper())(
        lambda: make_env(env_id, seed), enable_evaluation=False, STEP_LIMIT=total, N_WARMUP_STEPS=warmup, **settings
    )
    compiled = time.perf_counter()
    state = loop.State(seed)
    steps = 0
    while not state.step():
        steps += 1
    trained = time.perf_counter()
    score = greedy_return(state, env_id, episodes, seed + 10_000)
    return {
        "steps": steps,
        "updates": steps - warmup,  # It reports no count, and makes one update at each step after the warm-up.
        "return": score,
        "compile": compiled - start,
        "train": trained - compiled,
        "evaluate": time.perf_counter() - trained,
        "num_envs": 1,
        "num_steps": 1,
    }


if __name__ == "__main__":
    Path("outcome.json").write_text(json.dumps(main(**json.loads(sys.argv[1]))))
