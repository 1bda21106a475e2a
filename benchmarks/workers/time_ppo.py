"""Train tandemrl's PPO or Brax's on a Playground task. Takes the job as JSON, and writes when each round ended."""

import functools
import json
import sys
import time
from pathlib import Path
from typing import Any

SEQUENCE = 30
"""The steps in each of Brax's sequences, if they divide the rollout."""


class Done(Exception):
    """Ends our run before its evaluation, since Brax's has none."""


def ours(task: str, rounds: int, device: str, options: dict[str, Any], ends: list[float]) -> None:
    """A callback makes the run play one round a call, as Brax does here."""
    import tandemrl

    def note(progress: Any) -> None:
        if progress.updates:
            ends.append(time.time())
        if len(ends) == rounds:
            raise Done

    try:
        run = {"device": device, "jit": True, "whole_rounds": True, "track": False, "preset": "none"}
        tandemrl.train("ppo", f"playground:{task}", callback=note, **options | run)
    except Done:
        return


def brax(task: str, rounds: int, device: str, options: dict[str, Any], ends: list[float]) -> None:
    """Its products are in float32, as ours are and as Playground asks."""
    import jax

    jax.config.update("jax_default_matmul_precision", "highest")
    # Brax calls this, which JAX no longer has.
    jax.device_put_replicated = lambda tree, _: jax.tree.map(lambda x: jax.numpy.asarray(x)[None], tree)
    from brax.training.agents.ppo import networks, train
    from mujoco_playground import registry, wrapper

    rollout = options["num_envs"] * options["num_steps"]
    sequence = options["num_steps"] if options["num_steps"] % SEQUENCE else SEQUENCE
    train.train(
        registry.load(task, config_overrides={"impl": "jax"}),
        num_timesteps=rounds * rollout,
        num_evals=rounds + 1,
        run_evals=False,
        wrap_env_fn=wrapper.wrap_for_brax_training,
        episode_length=1000,
        num_envs=options["num_envs"],
        unroll_length=sequence,
        batch_size=rollout // sequence // options["num_minibatches"],
        num_minibatches=options["num_minibatches"],
        num_updates_per_batch=options["update_epochs"],
        normalize_observations=options["normalize_obs"],
        reward_scaling=options["reward_scale"],
        discounting=options["gamma"],
        learning_rate=options["learning_rate"],
        entropy_cost=options["ent_coef"],
        clipping_epsilon=options["clip_coef"],
        max_grad_norm=options["max_grad_norm"] or None,
        network_factory=functools.partial(
            networks.make_ppo_networks,
            policy_hidden_layer_sizes=options["hidden_sizes"],
            value_hidden_layer_sizes=options["critic_hidden_sizes"],
        ),
        policy_params_fn=lambda step, *_: ends.append(time.time()) if step else None,
        seed=options["seed"],
    )


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    times: list[float] = []
    {"tandemrl": ours, "Brax": brax}[job.pop("side")](**job, ends=times)
    Path("outcome.json").write_text(json.dumps(times))
