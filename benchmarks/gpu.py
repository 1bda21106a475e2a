"""Measure tandemrl beside its peers on an NVIDIA GPU, record the results, and rewrite docs/benchmarks-gpu.md."""

import shutil
import sys
from dataclasses import replace

import cases
from cases import CARTPOLE, MINATAR, PENDULUM, PLAIN, ROUNDS, Case
from compare import compare, make_parser
from records import Records
from venvs import PEERS

DQN_WORK = {"total_timesteps": 20_000, "learning_starts": 1_000}
SAC_WORK = {"total_timesteps": 1_024}
OUR_DQN = cases.OUR_CLEANRL_DQN | DQN_WORK
ENV_STEPS = {"env_ids": (CARTPOLE, *MINATAR), "num_envs": 4096, "steps": 64, "seconds": 0.3}
ONE_SEED = cases.OUR_PPO_SEEDS | {"seeds": 1, "jit": True}
MANY_SEEDS = cases.OUR_PPO_SEEDS | {"seeds": 256, "vmap": 256}
THROUGHPUT = {"env_id": CARTPOLE, "num_envs": [256, 4096, 65536]}

_STAGES = [
    [
        Case("cartpole-as-rejax", "tandemrl", "dqn", {"gpu-rejax": ROUNDS}, CARTPOLE, cases.OUR_REJAX_DQN),
        Case("cartpole-rejax", "rejax", "dqn", {"gpu-rejax": ROUNDS}, CARTPOLE, cases.REJAX_DQN),
        Case("pendulum-as-rejax", "tandemrl", "sac", {"gpu-rejax": ROUNDS}, PENDULUM, cases.OUR_REJAX_SAC),
        Case("pendulum-rejax", "rejax", "sac", {"gpu-rejax": ROUNDS}, PENDULUM, cases.REJAX_SAC),
    ],
    [
        Case("population-1", "tandemrl", "ppo", {"gpu-population": 1}, CARTPOLE, ONE_SEED, "One seed, `--jit`"),
        Case("population-256", "tandemrl", "ppo", {"gpu-population": 1}, CARTPOLE, MANY_SEEDS, "`--vmap 256`"),
    ],
    [
        Case("dqn-jit", "tandemrl", "dqn", {"gpu-dqn": ROUNDS}, CARTPOLE, OUR_DQN | {"jit": True}),
        Case("dqn-sb3", "sb3", "dqn", {"gpu-dqn": ROUNDS}, CARTPOLE, cases.SB3_CLEANRL_DQN | DQN_WORK),
        Case("dqn-eager", "tandemrl", "dqn", {"gpu-dqn": 1}, CARTPOLE, OUR_DQN, label=PLAIN),
        Case("sac-jit", "tandemrl", "sac", {"gpu-sac": ROUNDS}, PENDULUM, cases.OUR_ZOO_SAC | SAC_WORK),
        Case("sac-sb3", "sb3", "sac", {"gpu-sac": ROUNDS}, PENDULUM, cases.ZOO_SAC | SAC_WORK),
    ],
    [Case("pqn", "tandemrl", "pqn", {"gpu-pqn": ROUNDS}, "MinAtar/Breakout-v0", {"jit": True})],
    [Case("throughput", "tandemrl", "throughput", {"gpu-throughput": 1}, settings=THROUGHPUT)],
    [
        Case("envs-tandemrl", "tandemrl", "envs", {"gpu-envs": 1}, settings=ENV_STEPS),
        Case("envs-gymnax", "gymnax", "envs", {"gpu-envs": 1}, settings=ENV_STEPS),
    ],
]
STAGES = [[replace(case, device="cuda") for case in stage] for stage in _STAGES]


def main() -> int:
    parser = make_parser(__doc__, STAGES)
    args = parser.parse_args()
    if not shutil.which("nvidia-smi"):
        parser.error("this needs an NVIDIA GPU; `make bench` measures the CPU")
    return compare(STAGES, args, PEERS / "gpu", Records())


if __name__ == "__main__":
    sys.exit(main())
