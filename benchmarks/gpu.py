"""Measure tandemrl beside its peers on an NVIDIA GPU, and write the tables and plot of docs/benchmarks-gpu.md."""

import argparse
import shutil
import sys
from dataclasses import replace
from statistics import median

import cases
import report
from cases import CARTPOLE, MINATAR, PENDULUM, ROUNDS, Case
from compare import run_stages
from journal import Records
from pages import fill, table
from venvs import PEERS, ROOT

ROWS = ("dqn", "sac", "pqn", "throughput", "envs")
STORE, PAGE = PEERS / "gpu", ROOT / "docs" / "benchmarks-gpu.md"

DQN_WORK = {"total_timesteps": 20_000, "learning_starts": 1_000}
SAC_WORK = {"total_timesteps": 1_024}
OUR_DQN = cases.OUR_CLEANRL_DQN | DQN_WORK
ENV_STEPS = {"env_ids": (CARTPOLE, *MINATAR), "num_envs": 4096, "steps": 64, "seconds": 0.3}
THROUGHPUT = {"env_id": CARTPOLE, "num_envs": [256, 4096, 65536]}

STAGES = [
    [replace(case, device="cuda") for case in stage]
    for stage in (
        [
            Case("dqn-jit", "tandemrl", "dqn", {"dqn": ROUNDS}, CARTPOLE, OUR_DQN | {"jit": True}),
            Case("dqn-sb3", "sb3", "dqn", {"dqn": ROUNDS}, CARTPOLE, cases.SB3_CLEANRL_DQN | DQN_WORK),
            Case("dqn-eager", "tandemrl", "dqn", {"dqn": 1}, CARTPOLE, OUR_DQN),
            Case("sac-jit", "tandemrl", "sac", {"sac": ROUNDS}, PENDULUM, cases.OUR_ZOO_SAC | SAC_WORK),
            Case("sac-sb3", "sb3", "sac", {"sac": ROUNDS}, PENDULUM, cases.ZOO_SAC | SAC_WORK),
        ],
        [Case("pqn", "tandemrl", "pqn", {"pqn": ROUNDS}, "MinAtar/Breakout-v0", {"jit": True})],
        [Case("throughput", "tandemrl", "throughput", {"throughput": 1}, settings=THROUGHPUT)],
        [
            Case(f"envs-{library}", library, "envs", {"envs": 1}, settings=ENV_STEPS)
            for library in ("tandemrl", "gymnax")
        ],
    )
]


def summary(records: Records) -> str:
    rows = []
    for row, work in (("dqn", "DQN CartPole"), ("sac", "SAC Pendulum 256-256")):
        ours, theirs = records.runs(f"{row}-jit"), records.runs(f"{row}-sb3")
        for key, part in (("train", "running"), ("wall", "whole process")) if ours and theirs else ():
            ratio = median(report.column(theirs, key)) / median(report.column(ours, key))
            rows.append([f"{work}, `--jit`, {part}", "SB3", f"{ratio:.2f}×"])
    for env_id in ENV_STEPS["env_ids"]:
        ours, theirs = (report.env_values(records, f"envs-{library}", env_id) for library in ("tandemrl", "gymnax"))
        if ours and theirs:
            rows.append([f"Env steps, {env_id}", "gymnax", f"{median(ours) / median(theirs):.2f}×"])
    return table(["Work", "Against", "Times faster"], rows)


def write(records: Records) -> None:
    times = {"train": "Running, s", "compile": "Compile, s", "wall": "Whole process, s"}
    regions = {
        "summary": summary(records),
        "setup": report.setup(records, PAGE),
        **{row: report.same_work_table(records, row, times) for row in ("pqn", "dqn", "sac")},
        "envs": report.envs_table(records, "envs", ENV_STEPS["env_ids"], 1),
        "throughput": report.throughput(records, PAGE, "throughput-gpu.png"),
    }
    for region, text in regions.items():
        fill(PAGE, region, text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS, metavar="ROW", help=f"of {', '.join(ROWS)}")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--resume", action="store_true", help="skip the runs that are already recorded")
    mode.add_argument("--report", action="store_true", help="run nothing; write the tables from the records")
    args = parser.parse_args()
    if not args.report and not shutil.which("nvidia-smi"):
        parser.error("this needs an NVIDIA GPU; `make bench` measures the CPU")

    records = Records(STORE / "results.jsonl", (case for stage in STAGES for case in stage))
    failed = [] if args.report else run_stages(STAGES, args.only, records, STORE, resume=args.resume)
    write(records)
    print(f"Wrote {PAGE}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
