"""Every run of the comparison: which library does what work, with which settings, for which tables."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from typing import Any

SEEDS = (101, 102, 103, 104, 105)
ROUNDS = 3
EVAL_EPISODES = 100
CARTPOLE = "CartPole-v1"
PENDULUM = "Pendulum-v1"
CARTPOLE_NO_VEL = "CartPoleNoVel-v1"
SOLVED = {CARTPOLE: 475, PENDULUM: -200, CARTPOLE_NO_VEL: 475}
CLASSIC = (CARTPOLE, "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0", PENDULUM)
MINATAR = tuple(f"MinAtar/{game}-v0" for game in ("Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders"))

# What the tables call the sides. These names also identify rows in the records.
JIT = "tandemrl `--jit`"
PLAIN = "tandemrl, plain PyTorch"
STEPPING = "tandemrl"
BASE = "Base"
LIBRARIES = {
    "tandemrl": STEPPING,
    "sb3": "SB3",
    "sb3-contrib": "sb3-contrib",
    "sbx": "SBX",
    "rejax": "rejax",
    "rltools": "RLtools",
    "gymnax": "gymnax",
    "envpool": "EnvPool",
    "gymnasium": "Gymnasium NumPy",
    "minatar": "MinAtar in Python",
}

# Our env count and rollout length where a peer's settings fix the work.
DQN_ROLLOUT = {"num_envs": 10, "num_steps": 50}
SAC_ROLLOUT = {"num_envs": 4, "num_steps": 16}


@dataclass(frozen=True)
class Case:
    """One library's run of some work, repeated with a new seed in each round.

    Attributes:
        name: Its name in the journal and on the command line.
        library: A key of LIBRARIES.
        job: An agent's name, "envs" or "throughput".
        tables: The tables that use its runs, each with the number of rounds that it needs.
        env_id: The env to train on.
        settings: In the library's own names. Ours become command-line flags. "seeds" is a number of seeds.
        label: What the tables call it, if the library's name does not say enough.
        warm_from: The case whose compilation cache this one starts with.
        device: "cpu" or "cuda".
    """

    name: str
    library: str
    job: str
    tables: dict[str, int]
    env_id: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    label: str | None = None
    warm_from: str | None = None
    device: str = "cpu"

    @property
    def ours(self) -> bool:
        """Whether tandemrl does the work, and not a peer."""
        return self.library == "tandemrl"

    @property
    def side(self) -> str:
        """Its name in a table's "Side" column."""
        if self.label:
            return self.label
        return JIT if self.ours and self.settings.get("jit") else LIBRARIES[self.library]

    @property
    def fingerprint(self) -> str:
        """A digest of the work, so that a journalled run with other settings is never taken for this case."""
        work = json.dumps([self.library, self.job, self.env_id, self.settings], sort_keys=True)
        return hashlib.sha256(work.encode()).hexdigest()[:12]


OUR_CLEANRL_DQN = {"preset": "cleanrl"}
SB3_CLEANRL_DQN = {
    "total_timesteps": 500_000,
    "n_envs": 1,
    "threads": 1,
    "policy_kwargs": {"net_arch": [120, 84]},
    "learning_rate": 2.5e-4,
    "buffer_size": 10_000,
    "learning_starts": 10_000,
    "batch_size": 128,
    "gamma": 0.99,
    "train_freq": 10,
    "gradient_steps": 1,
    "target_update_interval": 500,
    "exploration_fraction": 0.5,
    "exploration_final_eps": 0.05,
    "max_grad_norm": None,
}
SB3_CLEANRL_DQN_VECTORISED = SB3_CLEANRL_DQN | {"n_envs": 10, "train_freq": 1}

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
# The Zoo's `ppo_lstm` on CartPoleNoVel-v1. Its learning rate and clip range fall linearly to 0.
ZOO_RECURRENT_PPO = {
    "total_timesteps": 100_000,
    "n_envs": 8,
    "threads": 1,
    "n_steps": 32,
    "batch_size": 256,
    "n_epochs": 20,
    "gamma": 0.98,
    "gae_lambda": 0.8,
    "ent_coef": 0.0,
    "learning_rate": 1e-3,
    "clip_range": 0.2,
    "policy_kwargs": {
        "ortho_init": False,
        "lstm_hidden_size": 64,
        "enable_critic_lstm": True,
        "net_arch": {"pi": [64], "vf": [64]},
    },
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

ENV_STEPS = {"env_ids": CLASSIC, "num_envs": 1024, "steps": 256, "seconds": 0.5}
GAME_STEPS = ENV_STEPS | {"env_ids": MINATAR, "steps": 16}


def _scaled(name: str, label: str, *, steps: int, envs: int) -> Case:
    """A row of the scaling table, with `steps` times the base run's steps and `envs` times its envs."""
    settings = OUR_CLEANRL_DQN | {
        "jit": True,
        "no_track": True,
        "total_timesteps": 30_000 * steps,
        "learning_starts": 1_000 * steps,
        "num_envs": DQN_ROLLOUT["num_envs"] * envs,
    }
    return Case(name, "tandemrl", "dqn", {"scaling": ROUNDS}, CARTPOLE, settings, label)


def _warm(case: Case) -> list[Case]:
    """A stage of one more run of `case`, with the compilation cache that its last run left."""
    once = dict.fromkeys(case.tables, 1)
    return [replace(case, name=f"{case.name}-warm", tables=once, label=f"{case.side}, warm cache", warm_from=case.name)]


_SOLVING = {"solved": len(SEEDS)}
_DQN = Case("dqn-jit", "tandemrl", "dqn", {"dqn": ROUNDS}, CARTPOLE, OUR_CLEANRL_DQN | {"jit": True})
_CARTPOLE = Case("cartpole-tandemrl", "tandemrl", "dqn", _SOLVING, CARTPOLE, {"jit": True})
_PENDULUM = Case("pendulum-tandemrl", "tandemrl", "sac", _SOLVING, PENDULUM, {"jit": True})
_NO_VEL = Case("no-vel-tandemrl", "tandemrl", "ppo_rnn", _SOLVING, CARTPOLE_NO_VEL, {"jit": True})

# The cases of a stage take turns, round by round. Tables that share a peer's runs share a stage.
STAGES = [
    [
        _DQN,
        Case("dqn-sb3", "sb3", "dqn", {"dqn": ROUNDS}, CARTPOLE, SB3_CLEANRL_DQN),
        Case("dqn-eager", "tandemrl", "dqn", {"dqn": ROUNDS}, CARTPOLE, OUR_CLEANRL_DQN, label=PLAIN),
        Case(
            "dqn-sb3-vectorised", "sb3", "dqn", {"dqn": 1}, CARTPOLE, SB3_CLEANRL_DQN_VECTORISED, label="SB3, 10 envs"
        ),
    ],
    _warm(_DQN),
    [
        Case("cartpole-as-rejax", "tandemrl", "dqn", {"rejax": ROUNDS}, CARTPOLE, OUR_REJAX_DQN),
        Case("cartpole-rejax", "rejax", "dqn", {"rejax": ROUNDS, **_SOLVING}, CARTPOLE, REJAX_DQN),
        _CARTPOLE,
        Case("cartpole-sbx", "sbx", "dqn", _SOLVING, CARTPOLE, ZOO_DQN),
        Case("cartpole-sb3", "sb3", "dqn", _SOLVING, CARTPOLE, ZOO_DQN),
    ],
    _warm(_CARTPOLE),
    [
        Case("pendulum-as-rejax", "tandemrl", "sac", {"rejax": ROUNDS}, PENDULUM, OUR_REJAX_SAC),
        Case("pendulum-rejax", "rejax", "sac", {"rejax": ROUNDS, **_SOLVING}, PENDULUM, REJAX_SAC),
        _PENDULUM,
        Case("pendulum-sbx", "sbx", "sac", {"sac": ROUNDS, **_SOLVING}, PENDULUM, ZOO_SAC),
        Case("pendulum-as-zoo", "tandemrl", "sac", {"sac": ROUNDS}, PENDULUM, OUR_ZOO_SAC),
        Case("pendulum-sb3", "sb3", "sac", {"sac": ROUNDS, **_SOLVING}, PENDULUM, ZOO_SAC),
    ],
    _warm(_PENDULUM),
    [
        _NO_VEL,
        Case("no-vel-sb3-contrib", "sb3-contrib", "ppo_rnn", {"solved": ROUNDS}, CARTPOLE_NO_VEL, ZOO_RECURRENT_PPO),
    ],
    _warm(_NO_VEL),
    [
        Case("pendulum-as-rltools", "tandemrl", "sac", {"rltools": ROUNDS}, PENDULUM, OUR_RLTOOLS_SAC),
        Case("pendulum-rltools", "rltools", "sac", {"rltools": ROUNDS}, PENDULUM, RLTOOLS_SAC),
    ],
    [
        Case("envs-tandemrl", "tandemrl", "envs", {"envs": ROUNDS}, settings=ENV_STEPS),
        Case("envs-gymnax", "gymnax", "envs", {"envs": ROUNDS}, settings=ENV_STEPS),
        Case("envs-envpool", "envpool", "envs", {"envs": ROUNDS}, settings=ENV_STEPS | {"steps": 32}),
        Case("envs-gymnasium", "gymnasium", "envs", {"envs": ROUNDS}, settings=ENV_STEPS | {"env_ids": [CARTPOLE]}),
    ],
    [
        Case(f"minatar-{library}", library, "envs", {"minatar": ROUNDS}, settings=GAME_STEPS)
        for library in ("tandemrl", "gymnax", "minatar")
    ],
    [
        _scaled("scaling-base", BASE, steps=1, envs=1),
        _scaled("scaling-steps", "10× the steps", steps=10, envs=1),
        _scaled("scaling-envs", "10× the envs, the same steps for each", steps=10, envs=10),
    ],
    [Case("throughput", "tandemrl", "throughput", {"throughput": 1})],
]


def tiny(case: Case) -> Case:
    """The same case, once and at a size that only shows that it runs."""
    if case.job == "envs":
        small: dict[str, Any] = {"steps": 8, "seconds": 0.01}
    elif case.job == "throughput":
        small = {"quick": True} | ({"num_envs": [4]} if "num_envs" in case.settings else {})
    elif case.job == "ppo_rnn":
        small = {"total_timesteps": 512}
    elif case.job == "ppo":
        small = {"total_timesteps": 2_048} | {name: 2 for name in ("seeds", "vmap") if name in case.settings}
    elif case.job == "pqn":
        small = {"total_timesteps": 1_280, "num_envs": 4}
    else:
        start = "fill_buffer" if case.library == "rejax" else "learning_starts"
        steps = 2_000 if case.job == "dqn" else 384
        small = {"total_timesteps": steps, start: steps * 3 // 4}
    return replace(case, tables=dict.fromkeys(case.tables, 1), settings=case.settings | small)
