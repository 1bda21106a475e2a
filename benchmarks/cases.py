"""Every comparison with peers: which library does what work, with which settings."""

from dataclasses import dataclass, field, replace
from typing import Any

SEEDS = (101, 102, 103, 104, 105, 106, 107, 108)
ROUNDS = 3
EVAL_EPISODES = 100
CARTPOLE = "CartPole-v1"
PENDULUM = "Pendulum-v1"
MINATAR = tuple(f"MinAtar/{game}-v0" for game in ("Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders"))
OURS = "tandemrl"

# Our env count and rollout length where a peer's settings fix the work.
DQN_ROLLOUT = {"num_envs": 10, "num_steps": 50}
SAC_ROLLOUT = {"num_envs": 4, "num_steps": 16}


@dataclass(frozen=True)
class Case:
    """One library's run of some work, repeated with a new seed in each round.

    Attributes:
        library: A key of `measure.PACKAGES`.
        job: An agent's name, or "envs".
        env_id: The env to train on.
        settings: In the library's own names. Ours become command-line flags. "seeds" is a number of seeds.
        device: "cpu" or "cuda".
        shares_packages: Whether a peer uses our torch and JAX, as it does on a GPU, and not an environment of its own.
    """

    library: str
    job: str
    env_id: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    device: str = "cpu"
    shares_packages: bool = False

    @property
    def ours(self) -> bool:
        """Whether tandemrl does the work, and not a peer."""
        return self.library == OURS


Comparison = dict[str, Case]
"""The sides of one table, by their labels. The first is ours, which the others are compared with."""

ZOO_DQN = {
    "total_timesteps": 50_000,
    "policy_kwargs": {"net_arch": [256, 256]},
    "learning_rate": 2.3e-3,
    "buffer_size": 100_000,
    "learning_starts": 1_000,
    "batch_size": 64,
    "gamma": 0.99,
    "train_freq": 256,
    "gradient_steps": 128,
    "target_update_interval": 10,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
}
ZOO_SAC = {"total_timesteps": 8_000, "learning_rate": 1e-3}
OUR_ZOO_SAC = {
    "preset": "cleanrl",
    "jit": True,
    **SAC_ROLLOUT,
    "total_timesteps": 8_000,
    "hidden_sizes": [256, 256],
    "activation": "relu",
    "policy_lr": 1e-3,
    "q_lr": 1e-3,
    "buffer_size": 1_000_000,
    "learning_starts": 100,
    "batch_size": 256,
    "gamma": 0.99,
    "tau": 0.005,
    "train_frequency": 1,
    "gradient_steps": 1,
    "policy_frequency": 1,
    "target_network_frequency": 1,
    "autotune": True,
}

REJAX_DQN = {
    "total_timesteps": 100_000,
    "num_envs": 10,
    "agent": "DuelingQNetwork",
    "agent_kwargs": {"activation": "swish"},
    "ddqn": True,
    "learning_rate": 1e-3,
    "max_grad_norm": 10,
    "buffer_size": 50_000,
    "fill_buffer": 5_000,
    "batch_size": 100,
    "num_epochs": 5,
    "gamma": 0.99,
    "polyak": 0.98,
    "eps_start": 1,
    "eps_end": 0.05,
    "exploration_fraction": 0.5,
}
OUR_REJAX_DQN = {
    "preset": "cleanrl",
    "jit": True,
    **DQN_ROLLOUT,
    "total_timesteps": 100_000,
    "hidden_sizes": [64, 64],
    "activation": "silu",
    "dueling": True,
    "double": True,
    "learning_rate": 1e-3,
    "max_grad_norm": 10,
    "buffer_size": 50_000,
    "learning_starts": 5_000,
    "batch_size": 100,
    "train_frequency": 10,
    "gradient_steps": 5,
    "gamma": 0.99,
    "tau": 0.02,
    "target_network_frequency": 10,
    "start_e": 1,
    "end_e": 0.05,
    "exploration_fraction": 0.5,
}
REJAX_SAC = {
    "total_timesteps": 10_000,
    "num_envs": 1,
    "agent_kwargs": {"activation": "swish"},
    "normalize_observations": True,
    "learning_rate": 0.01,
    "buffer_size": 10_000,
    "fill_buffer": 256,
    "batch_size": 256,
    "num_epochs": 1,
    "gamma": 0.99,
    "polyak": 0.98,
    "target_entropy_ratio": None,
}
OUR_REJAX_SAC = OUR_ZOO_SAC | {
    "total_timesteps": 10_000,
    "hidden_sizes": [64, 64],
    "activation": "silu",
    "scale_obs": True,
    "policy_lr": 0.01,
    "q_lr": 0.01,
    "buffer_size": 10_000,
    "learning_starts": 256,
    "tau": 0.02,
}

# RLtools' defaults. Its three layers are two hidden ones and the output.
RLTOOLS_SAC = {
    "total_timesteps": 10_000,
    "learning_starts": 100,
    "ACTOR_BATCH_SIZE": 100,
    "CRITIC_BATCH_SIZE": 100,
    "ACTOR_HIDDEN_DIM": 64,
    "CRITIC_HIDDEN_DIM": 64,
    "ACTOR_NUM_LAYERS": 3,
    "CRITIC_NUM_LAYERS": 3,
    "OPTIMIZER_ALPHA": 1e-3,
}
OUR_RLTOOLS_SAC = OUR_ZOO_SAC | {
    "num_steps": 25,
    "total_timesteps": 10_000,
    "hidden_sizes": [64, 64],
    "buffer_size": 10_000,
    "batch_size": 100,
}

_PPO_WORK = {"seeds": 32, "total_timesteps": 131_072, "num_envs": 32, "num_steps": 64, "num_minibatches": 4}
OUR_PPO_SEEDS = _PPO_WORK | {"update_epochs": 4, "hidden_sizes": [64, 64], "no_track": True}
REJAX_PPO_SEEDS = _PPO_WORK | {
    "num_epochs": 4,
    "agent_kwargs": {"activation": "tanh", "hidden_layer_sizes": [64, 64]},
    "normalize_observations": True,
    "normalize_rewards": True,
    "learning_rate": 2e-3,
    "max_grad_norm": 0.5,
    "ent_coef": 0.0,
}

ENV_STEPS = {"env_ids": (CARTPOLE, "Acrobot-v1", PENDULUM), "num_envs": 1024, "steps": 256, "seconds": 0.5}
GAME_STEPS = ENV_STEPS | {"env_ids": MINATAR, "steps": 16}


def _same_work(job: str, env_id: str, ours: dict[str, Any], **peers: dict[str, Any]) -> Comparison:
    sides = {OURS: Case(OURS, job, env_id, ours)}
    return sides | {label: Case(label.lower(), job, env_id, settings) for label, settings in peers.items()}


ON_A_CPU: dict[str, Comparison] = {
    "seeds": _same_work("ppo", CARTPOLE, OUR_PPO_SEEDS | {"vmap": 32}, rejax=REJAX_PPO_SEEDS)
    | {"tandemrl, `--jobs 2` for `--vmap`": Case(OURS, "ppo", CARTPOLE, OUR_PPO_SEEDS | {"jit": True, "jobs": 2})},
    "solving": _same_work("dqn", CARTPOLE, {"jit": True}, SB3=ZOO_DQN, SBX=ZOO_DQN, rejax=REJAX_DQN),
    "dqn-rejax": _same_work("dqn", CARTPOLE, OUR_REJAX_DQN, rejax=REJAX_DQN),
    "sac-rejax": _same_work("sac", PENDULUM, OUR_REJAX_SAC, rejax=REJAX_SAC),
    "sac-sb3": _same_work("sac", PENDULUM, OUR_ZOO_SAC, SB3=ZOO_SAC, SBX=ZOO_SAC),
    "sac-rltools": _same_work("sac", PENDULUM, OUR_RLTOOLS_SAC, RLtools=RLTOOLS_SAC),
    "envs": _same_work(
        "envs",
        "",
        ENV_STEPS,
        gymnax=ENV_STEPS,
        EnvPool=ENV_STEPS | {"steps": 32},
        Gymnasium=ENV_STEPS | {"env_ids": [CARTPOLE]},
    ),
    "games": _same_work("envs", "", GAME_STEPS, gymnax=GAME_STEPS),
}

_MANY_SEEDS = {"seeds": 256}
_SHORT_SAC = {"total_timesteps": 1_024}
_MANY_ENVS = {"env_ids": (CARTPOLE, *MINATAR), "num_envs": 4096, "steps": 64, "seconds": 0.3}
_FOR_A_GPU = {
    "dqn-rejax": ON_A_CPU["dqn-rejax"],
    "seeds": _same_work(
        "ppo", CARTPOLE, OUR_PPO_SEEDS | _MANY_SEEDS | {"vmap": 256}, rejax=REJAX_PPO_SEEDS | _MANY_SEEDS
    ),
    "sac-rejax": ON_A_CPU["sac-rejax"],
    "sac-sb3": _same_work("sac", PENDULUM, OUR_ZOO_SAC | _SHORT_SAC, SB3=ZOO_SAC | _SHORT_SAC),
    "envs": _same_work("envs", "", _MANY_ENVS, gymnax=_MANY_ENVS),
}
ON_A_GPU: dict[str, Comparison] = {
    f"gpu-{name}": {label: replace(case, device="cuda", shares_packages=True) for label, case in sides.items()}
    for name, sides in _FOR_A_GPU.items()
}
TITLES = {
    "porting": "CleanRL's PPO script, ported",
    "solving": "DQN on CartPole, each with its own settings",
    "seeds": "32 seeds of PPO",
    "dqn-rejax": "DQN with rejax's settings",
    "sac-rejax": "SAC with rejax's settings",
    "sac-sb3": "SAC with 256-256 networks",
    "sac-rltools": "SAC with RLtools' settings",
    "gpu-dqn-rejax": "DQN with rejax's settings",
    "gpu-seeds": "256 seeds of PPO",
    "gpu-sac-rejax": "SAC with rejax's settings",
    "gpu-sac-sb3": "SAC with 256-256 networks, for 1,024 steps",
    "gpu-envs": "Millions of env steps a second, with 4,096 envs",
}


def tiny(case: Case) -> Case:
    """The same case on a CPU, at a size that only shows that it runs."""
    if case.job == "envs":
        small: dict[str, Any] = {"steps": 8, "seconds": 0.01}
    elif case.job == "ppo":
        small = {"total_timesteps": 2_048} | {name: 2 for name in ("seeds", "vmap") if name in case.settings}
    else:
        start = "fill_buffer" if case.library == "rejax" else "learning_starts"
        steps = 2_000 if case.job == "dqn" else 384
        small = {"total_timesteps": steps, start: steps * 3 // 4}
    return replace(case, device="cpu", settings=case.settings | small)
