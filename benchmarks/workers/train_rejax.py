"""Train and evaluate one rejax agent. Takes the job as JSON, and writes outcome.json."""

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
    """Compile the whole run ahead of time and without its evaluations, run it, and score its greedy policy."""
    algorithm = rejax.get_algo(agent).create(
        env=env_id, eval_freq=settings["total_timesteps"], skip_initial_evaluation=True, **settings
    )
    algorithm = algorithm.replace(eval_callback=lambda *_: ())
    key = jax.random.PRNGKey(seed)
    eval_key = jax.random.PRNGKey(seed + 10_000)

    start = time.perf_counter()
    program = jax.jit(algorithm.train).lower(key).compile()
    compiled = time.perf_counter()
    state, _ = jax.block_until_ready(program(key))
    trained = time.perf_counter()

    # rejax's own `make_act` explores, so the greedy action is taken from its networks.
    def greedy(obs: jax.Array, _: jax.Array) -> jax.Array:
        if algorithm.normalize_observations:
            obs = algorithm.normalize_obs(state.obs_rms_state, obs)
        if agent == "dqn":
            return algorithm.agent.apply(state.q_ts.params, obs[None])[0].argmax()
        actor = algorithm.actor
        mean = actor.apply(state.actor_ts.params, obs[None], method="_action_dist").mean()[0]
        return actor.action_loc + actor.action_scale * jax.numpy.tanh(mean)

    _, returns = evaluate(greedy, eval_key, *gymnax.make(env_id), episodes, algorithm.env_params.max_steps_in_episode)
    score = float(jax.device_get(returns).mean())
    return {
        "steps": int(state.global_step),
        "updates": int((state.q_ts if agent == "dqn" else state.critic_ts).step),
        "return": score,
        "compile": compiled - start,
        "train": trained - compiled,
        "evaluate": time.perf_counter() - trained,
        "num_envs": algorithm.num_envs,
        "num_steps": 1,
    }


if __name__ == "__main__":
    Path("outcome.json").write_text(json.dumps(main(**json.loads(sys.argv[1]))))
