"""Train and evaluate many seeds of rejax's PPO under `jax.vmap`. Takes the job as JSON, and writes outcome.json."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import gymnax
import jax
import rejax
from rejax.evaluate import evaluate


def main(library: str, agent: str, env_id: str, seed: int, episodes: int, settings: dict[str, Any]) -> dict[str, Any]:
    """Compile all the runs as one program without their evaluations, run it, and score the greedy policies."""
    keys = jax.random.split(jax.random.PRNGKey(seed), settings.pop("seeds"))
    algorithm = rejax.get_algo(agent).create(
        env=env_id, eval_freq=settings["total_timesteps"], skip_initial_evaluation=True, **settings
    )
    algorithm = algorithm.replace(eval_callback=lambda *_: ())

    start = time.perf_counter()
    program = jax.jit(jax.vmap(algorithm.train)).lower(keys).compile()
    compiled = time.perf_counter()
    states, _ = jax.block_until_ready(program(keys))
    trained = time.perf_counter()

    def score(state: Any, key: jax.Array) -> jax.Array:
        def greedy(obs: jax.Array, _: jax.Array) -> jax.Array:
            obs = algorithm.normalize_obs(state.obs_rms_state, obs)
            return algorithm.actor.apply(state.actor_ts.params, obs[None], method="_action_dist").mode()[0]

        return evaluate(greedy, key, *gymnax.make(env_id), episodes, algorithm.env_params.max_steps_in_episode)[1]

    returns = jax.jit(jax.vmap(score))(states, jax.random.split(jax.random.PRNGKey(seed + 10_000), len(keys)))
    return {
        "steps": int(states.global_step.sum()),
        "updates": int(states.actor_ts.step.sum()),
        "return": float(returns.mean()),
        "compile": compiled - start,
        "train": trained - compiled,
        "num_envs": algorithm.num_envs,
        "num_steps": algorithm.num_steps,
    }


if __name__ == "__main__":
    Path("outcome.json").write_text(json.dumps(main(**json.loads(sys.argv[1]))))
