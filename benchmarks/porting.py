"""Time the porting guide's rungs beside CleanRL's own scripts, record the results, and rewrite docs/porting.md."""

import argparse
import ast
import os
import re
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean, median
from typing import Any

import process
from cases import CARTPOLE, PENDULUM, ROUNDS, SEEDS
from measure import flags, origin
from overlays import overlay
from records import Entry, Records, from_runs, spread
from rung_diffs import EXAMPLES
from tables import publish

PPO_STEPS = 128
LAST_EPISODES = 10
PRINT_COMPILE_TIME = """
from tandemrl.bridge.interop import clock
print("Compiling:", clock.totals()["compile"])
"""


@dataclass(frozen=True)
class Work:
    """One of CleanRL's scripts at one size, and the examples that do the same work.

    Attributes:
        num_envs: The envs of every side. With None, each side steps as many as it does by default.
        examples: Without any, the other side is the script with its envs swapped.
        learning_starts: None leaves each side's default, which is CleanRL's.
    """

    script: str
    num_envs: int | None
    steps: int
    examples: tuple[str, ...] = ()
    env_id: str = CARTPOLE
    table: str = "porting"
    learning_starts: int | None = None

    @property
    def title(self) -> str:
        """Its label in the table."""
        size = f"{self.num_envs} × {self.steps // self.num_envs:,}" if self.num_envs else f"{self.steps:,}"
        return f"`{self.script}`, {size}"

    def tiny(self) -> "Work":
        """The same work, at a size that only shows that it runs."""
        if self.script == "ppo.py":
            return replace(self, steps=2 * PPO_STEPS * (self.num_envs or 1))
        return replace(self, steps=1_000, learning_starts=500 if self.script == "dqn.py" else 800)


WORKS = {
    "dqn": Work("dqn.py", 1, 60_000),
    "ppo": Work("ppo.py", 1, 20_480),
    "rungs": Work("ppo.py", 64, 1_048_576, ("rung1_envs.py", "rung2_collector.py", "rung3_jit.py")),
    "ported-dqn": Work("dqn.py", None, 500_000, ("dqn3_jit.py",), table="ported"),
    "ported-sac": Work("sac_continuous_action.py", None, 10_000, ("sac3_jit.py",), PENDULUM, "ported"),
}
ORIGINAL = "CleanRL on Gymnasium"
SWAPPED = "The same, with `make_cleanrl_vec`"


def swapped(source: str, arguments: str = "args.env_id, args.num_envs") -> str:
    """The script, with its `envs = ...` statement replaced."""
    assignments = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Assign))
    [old] = (ast.get_source_segment(source, node) for node in assignments if ast.unparse(node.targets[0]) == "envs")
    return "import tandemrl\n" + source.replace(str(old), f"envs = tandemrl.make_cleanrl_vec({arguments})")


def run(source: str, path: list[Path], work: Work, seed: int) -> dict[str, float]:
    """The seconds of the "whole" process, and the figures in its output."""
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    env["PYTHONPATH"] = os.pathsep.join([*map(str, path), *filter(None, [env.get("PYTHONPATH")])])
    settings = {"env_id": work.env_id, "total_timesteps": work.steps, "seed": seed}
    settings |= {"num_envs": work.num_envs, "learning_starts": work.learning_starts}
    given = flags({name: value for name, value in settings.items() if value is not None})
    with tempfile.TemporaryDirectory(prefix="tandemrl-porting-") as folder:
        script = Path(folder, "script.py")
        log = Path(folder, "log")
        script.write_text(source)
        usage = process.run([sys.executable, str(script), *given], cwd=Path(folder), env=env, log=log)
        return {"whole": usage.wall, **read_output(log.read_text(), work)}


def read_output(output: str, work: Work) -> dict[str, float]:
    """A script's last "return", the seconds of its "loop" without PPO's first rollout, and ours to "compile"."""
    rates = [int(rate) for rate in re.findall(r"SPS: (\d+)", output)]  # each since the loop began
    returns = [float(value) for value in re.findall(r"episodic_return=\[?(-?[\d.]+)", output)]
    first = PPO_STEPS * (work.num_envs or 1) / rates[0] if work.script == "ppo.py" else 0.0
    figures = {"loop": work.steps / rates[-1] - first, "return": mean(returns[-LAST_EPISODES:])}
    if compiling := re.search(r"Compiling: (\S+)", output):
        figures["compile"] = float(compiling[1])
    return figures


def compare(work: Work, checkout: Path, rounds: int) -> list[Entry]:
    """The rows of one work. All its sides run together, so that their ratios come from one machine."""
    source = (checkout / "cleanrl" / work.script).read_text()
    sides = {ORIGINAL: (source, [overlay("gymnasium029"), overlay("cleanrl"), checkout])}
    if not work.examples:
        sides[SWAPPED] = swapped(source), [overlay("cleanrl"), checkout]
    sides |= {f"`{name}`": ((EXAMPLES / name).read_text() + PRINT_COMPILE_TIME, [EXAMPLES]) for name in work.examples}
    runs: dict[str, list[dict[str, Any]]] = {side: [] for side in sides}
    for seed in SEEDS[:rounds]:
        for side, (text, path) in sides.items():
            result = run(text, path, work, seed)
            shown = ", ".join(f"{name} {value:.1f}" for name, value in result.items())
            print(f"{work.title}, {side}, seed {seed}: {shown}", flush=True)
            runs[side].append({"seed": seed, **result, **origin()})

    entries = []
    for side, results in runs.items():
        reported = [name for name in ("whole", "loop", "compile", "return") if name in results[0]]
        figures: dict[str, Any] = {name: spread([result[name] for result in results]) for name in reported}
        for part in ("whole", "loop"):
            figures[f"{part}_speed"] = median(result[part] for result in runs[ORIGINAL]) / figures[part]["median"]
        entries.append(from_runs(work.table, {"work": work.title, "side": side}, figures, results))
    return entries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="your clone of CleanRL")
    parser.add_argument("--only", nargs="+", choices=WORKS, default=list(WORKS), help="the work to time")
    parser.add_argument("--rounds", type=int, choices=range(1, len(SEEDS) + 1), default=ROUNDS, help="runs of a side")
    parser.add_argument("--smoke", action="store_true", help="run each side once at a tiny size, and record nothing")
    args = parser.parse_args()
    checkout = args.checkout.absolute()
    for script in {WORKS[name].script for name in args.only}:
        if not (checkout / "cleanrl" / script).is_file():
            parser.error(f"{checkout} has no cleanrl/{script}")
    for name in args.only:
        if args.smoke:
            compare(WORKS[name].tiny(), checkout, 1)
        else:
            entries = compare(WORKS[name], checkout, args.rounds)
            records = Records()
            records.put(entries)
            publish(records)


if __name__ == "__main__":
    main()
