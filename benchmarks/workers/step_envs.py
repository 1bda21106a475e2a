"""Measure one library's env steps a second on pre-drawn actions. Takes the job as JSON, and writes outcome.json."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import gymnasium
import numpy as np

Rollout = tuple[Callable[[], None], float]
"""A function that steps through all the actions once, and the seconds that it took to compile."""


def draw_actions(env_id: str, steps: int, num_envs: int, seed: int) -> np.ndarray:
    """Random actions of shape [steps, num_envs, ...], the same for every library."""
    space: Any = gymnasium.spaces.Discrete(6) if env_id.startswith("MinAtar/") else gymnasium.make(env_id).action_space
    rng = np.random.default_rng(seed)
    if isinstance(space, gymnasium.spaces.Discrete):
        return rng.integers(space.n, size=(steps, num_envs), dtype=np.int32)
    return rng.uniform(space.low, space.high, (steps, num_envs, *space.shape)).astype(np.float32)


def game(env_id: str) -> str:
    """The game's name in a MinAtar id."""
    return env_id.removeprefix("MinAtar/").removesuffix("-v0")


def scanned(step: Callable[[Any, Any], Any], state: Any, inputs: Any) -> Rollout:
    """A rollout that is one compiled `lax.scan` of `step` over `inputs`."""
    import jax

    state, inputs = jax.block_until_ready(jax.device_put((state, inputs)))
    start = time.perf_counter()
    program = jax.jit(lambda state, inputs: jax.lax.scan(step, state, inputs)).lower(state, inputs).compile()

    def rollout() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(program(state, inputs))

    return rollout, time.perf_counter() - start


def looped(envs: Any, actions: np.ndarray) -> Rollout:
    """A rollout that steps a vector env from Python."""

    def rollout() -> None:
        for action in actions:
            envs.step(action)

    return rollout, 0.0


def with_tandemrl(env_id: str, actions: np.ndarray, seed: int) -> Rollout:
    """Our batched env in a scan, with no hand-over to torch."""
    import jax

    import tandemrl
    from tandemrl.jaxenvs.keys import seed_data
    from tandemrl.jaxenvs.wrappers.batched import Batched

    envs = Batched(tandemrl.make(env_id), actions.shape[1])

    def step(state: Any, action: Any) -> Any:
        state, out = envs.step(state, action)
        return state, (out.obs, out.reward, out.terminated, out.truncated)

    return scanned(step, jax.jit(envs.reset)(seed_data(seed))[0], actions)


def with_gymnax(env_id: str, actions: np.ndarray, seed: int) -> Rollout:
    """gymnax's env under `vmap` in a scan, with its keys split beforehand."""
    import gymnax
    import jax

    if env_id.startswith("MinAtar/"):
        env, params = gymnax.make(f"{game(env_id)}-MinAtar", use_minimal_action_set=False)
    else:
        env, params = gymnax.make(env_id)
    keys = jax.random.split(jax.random.key(seed), (len(actions) + 1, actions.shape[1]))

    def step(state: Any, inputs: Any) -> Any:
        key, action = inputs
        obs, state, reward, *ended, _ = jax.vmap(env.step, (0, 0, 0, None))(key, state, action, params)
        return state, (obs, reward, *ended)

    return scanned(step, jax.vmap(env.reset, (0, None))(keys[0], params)[1], (keys[1:], actions))


def with_envpool(env_id: str, actions: np.ndarray, seed: int) -> Rollout:
    """EnvPool, on its default thread count."""
    import envpool

    envs = envpool.make_gymnasium(env_id, num_envs=actions.shape[1], seed=seed)
    envs.reset()
    return looped(envs, actions)


def with_gymnasium(env_id: str, actions: np.ndarray, seed: int) -> Rollout:
    """Gymnasium's vector env that is written in NumPy."""
    envs = gymnasium.make_vec(env_id, num_envs=actions.shape[1], vectorization_mode="vector_entry_point")
    envs.reset(seed=seed)
    return looped(envs, actions)


LIBRARIES = {
    "tandemrl": with_tandemrl,
    "gymnax": with_gymnax,
    "envpool": with_envpool,
    "gymnasium": with_gymnasium,
}


def main(library: str, seed: int, settings: dict[str, Any]) -> dict[str, Any]:
    """Each env's steps a second, as the median of at least three rollouts after a first one, and its compile time."""
    steps = settings["steps"]
    num_envs = settings["num_envs"]
    results = {}
    for env_id in settings["env_ids"]:
        rollout, compile_seconds = LIBRARIES[library](env_id, draw_actions(env_id, steps, num_envs, seed), seed)
        rollout()
        times: list[float] = []
        while len(times) < 3 or sum(times) < settings["seconds"]:
            start = time.perf_counter()
            rollout()
            times.append(time.perf_counter() - start)
        results[env_id] = {"rate": steps * num_envs / median(times), "compile": compile_seconds}
    return {"envs": results}


if __name__ == "__main__":
    Path("outcome.json").write_text(json.dumps(main(**json.loads(sys.argv[1]))))
