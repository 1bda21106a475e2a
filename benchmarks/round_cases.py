"""The rounds whose launches are counted, each in our settings and in rejax's."""

from typing import Any, NamedTuple

from cases import CARTPOLE, OUR_REJAX_DQN, PENDULUM, REJAX_DQN


class Work(NamedTuple):
    """One round of training, the same on both sides."""

    description: str
    agent: str
    env_id: str
    ours: dict[str, Any]
    rejax: dict[str, Any]
    members: int = 1
    iterations: int = 1
    """How many calls of rejax's `train_iteration` make the round."""

    def options(self, device: str) -> dict[str, Any]:
        """The keywords of `tandemrl.train`."""
        runs = {"seeds": range(self.members), "vmap": self.members} if self.members > 1 else {"whole_rounds": True}
        return self.ours | runs | {"jit": True, "device": device, "track": False}


def _ppo(envs: int, steps: int, minibatches: int, width: int, members: int = 1) -> Work:
    shared = {"total_timesteps": 10_000_000, "num_envs": envs, "num_steps": steps, "num_minibatches": minibatches}
    ours = shared | {"preset": "none", "update_epochs": 4, "hidden_sizes": (width, width)}
    rejax = shared | {
        "num_epochs": 4,
        "agent_kwargs": {"activation": "tanh", "hidden_layer_sizes": (width, width)},
        "normalize_observations": True,
        "normalize_rewards": True,
        "max_grad_norm": 0.5,
        "ent_coef": 0.0,
    }
    seeds = f"{members} seeds of " * (members > 1)
    description = (
        f"CartPole, {seeds}{envs:,} envs × {steps} steps, 4 epochs of {minibatches} minibatches, two layers of {width}"
    )
    return Work(description, "ppo", CARTPOLE, ours, rejax, members)


_SAC = {"total_timesteps": 1_000_000, "num_envs": 128, "batch_size": 512, "buffer_size": 100_000}

WORKS = {
    "ppo": _ppo(envs=32, steps=64, minibatches=4, width=64),
    "ppo-256": _ppo(envs=32, steps=64, minibatches=4, width=64, members=256),
    "ppo-large": _ppo(envs=4096, steps=32, minibatches=8, width=256),
    "dqn": Work(
        "CartPole, 10 envs × 10 steps, 50 updates on 100 samples, two layers of 64",
        "dqn",
        CARTPOLE,
        OUR_REJAX_DQN | {"num_steps": 10},
        REJAX_DQN,
        iterations=10,
    ),
    "sac": Work(
        "Pendulum, 128 envs × 1 step, 8 updates on 512 samples, two layers of 256",
        "sac",
        PENDULUM,
        _SAC
        | {"preset": "none", "num_steps": 1, "train_frequency": 128, "gradient_steps": 8, "hidden_sizes": (256, 256)},
        _SAC | {"num_epochs": 8, "hidden_layer_sizes": (256, 256)},
    ),
}
