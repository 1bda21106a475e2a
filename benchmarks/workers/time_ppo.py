"""Train tandemrl's PPO or Brax's on a Playground task, a round at a time. Takes the job as JSON.

After each round it writes a line to the file descriptor "pipe", and waits for one on its input, or for its end.
"""

import functools
import json
import os
import sys
from collections.abc import Callable
from typing import Any

SEQUENCE = 30
"""The steps in each of Brax's sequences, if they divide the rollout."""


def ours(task: str, rounds: int, device: str, options: dict[str, Any], pause: Callable[[], None]) -> None:
    """A callback makes the run play one round a call, as Brax does here."""
    import tandemrl

    run = {"device": device, "jit": True, "whole_rounds": True, "track": False, "preset": "none"}
    tandemrl.train("ppo", f"playground:{task}", callback=lambda now: pause() if now.updates else None, **options | run)


def brax(task: str, rounds: int, device: str, options: dict[str, Any], pause: Callable[[], None]) -> None:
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
        policy_params_fn=lambda step, *_: pause() if step else None,
        seed=options["seed"],
    )


def pause_for(pipe: int) -> None:
    """Says that a round is over, and waits to be asked for the next."""
    os.write(pipe, b"\n")
    if not sys.stdin.readline():
        os._exit(0)


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    side, pause = job.pop("side"), functools.partial(pause_for, job.pop("pipe"))
    {"tandemrl": ours, "Brax": brax}[side](**job, pause=pause)
