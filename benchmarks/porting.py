"""Time the porting guide's rungs beside CleanRL's own scripts, record the results, and rewrite docs/porting.md."""

import argparse
import ast
import os
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import process
from cases import ROUNDS, SEEDS
from measure import origin
from overlays import overlay
from records import Entry, Records, from_runs, spread
from tables import publish
from venvs import ROOT

EXAMPLES = ROOT / "examples" / "porting"
PPO_STEPS = 128


@dataclass(frozen=True)
class Work:
    """One of CleanRL's scripts at one size, and the examples that do the same work. Without examples, the other
    side is the script with its envs swapped."""

    script: str
    num_envs: int
    steps: int
    examples: tuple[str, ...] = ()


WORKS = {
    "dqn": Work("dqn.py", 1, 60_000),
    "ppo": Work("ppo.py", 1, 20_480),
    "rungs": Work("ppo.py", 64, 1_048_576, ("rung1_envs.py", "rung2_collector.py", "rung3_jit.py")),
}
ORIGINAL = "CleanRL on Gymnasium"
SWAPPED = "The same, with `make_cleanrl_vec`"


def swapped(source: str, arguments: str = "args.env_id, args.num_envs") -> str:
    """The script, with its `envs = ...` statement replaced."""
    assignments = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Assign))
    [old] = (ast.get_source_segment(source, node) for node in assignments if ast.unparse(node.targets[0]) == "envs")
    return "import tandemrl\n" + source.replace(str(old), f"envs = tandemrl.make_cleanrl_vec({arguments})")


def run(source: str, path: list[Path], work: Work, seed: int) -> dict[str, float]:
    """The seconds of the "whole" process, and of its "loop" without PPO's first rollout, which compiles."""
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    env["PYTHONPATH"] = os.pathsep.join([*map(str, path), *filter(None, [env.get("PYTHONPATH")])])
    with tempfile.TemporaryDirectory(prefix="tandemrl-porting-") as folder:
        script = Path(folder, "script.py")
        log = Path(folder, "log")
        script.write_text(source)
        flags = ["--num-envs", work.num_envs, "--total-timesteps", work.steps, "--seed", seed]
        usage = process.run([sys.executable, str(script), *map(str, flags)], cwd=Path(folder), env=env, log=log)
        rates = [int(rate) for rate in re.findall(r"SPS: (\d+)", log.read_text())]  # each since the loop began
    first = PPO_STEPS * work.num_envs / rates[0] if work.script == "ppo.py" else 0.0
    return {"whole": usage.wall, "loop": work.steps / rates[-1] - first}


def compare(work: Work, checkout: Path) -> list[Entry]:
    """The rows of one work. All its sides run together, so that their ratios come from one machine."""
    source = (checkout / "cleanrl" / work.script).read_text()
    sides = {ORIGINAL: (source, [overlay("gymnasium029"), overlay("cleanrl"), checkout])}
    if not work.examples:
        sides[SWAPPED] = swapped(source), [overlay("cleanrl"), checkout]
    sides |= {f"`{name}`": ((EXAMPLES / name).read_text(), [EXAMPLES]) for name in work.examples}
    runs: dict[str, list[dict[str, Any]]] = {side: [] for side in sides}
    for seed in SEEDS[:ROUNDS]:
        for side, (text, path) in sides.items():
            seconds = run(text, path, work, seed)
            print(work, side, seed, seconds, flush=True)
            runs[side].append({"seed": seed, **seconds, **origin()})

    title = f"`{work.script}`, {work.num_envs} × {work.steps // work.num_envs:,}"
    entries = []
    for side in sides:
        figures = {}
        for part in ("whole", "loop"):
            times = [result[part] for result in runs[side]]
            figures[part] = spread(times)
            figures[f"{part}_speed"] = median(result[part] for result in runs[ORIGINAL]) / median(times)
        entries.append(from_runs("porting", {"work": title, "side": side}, figures, runs[side]))
    return entries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="your clone of CleanRL")
    parser.add_argument("--only", nargs="+", choices=WORKS, default=list(WORKS), help="the work to time")
    args = parser.parse_args()
    checkout = args.checkout.absolute()
    if not (checkout / "cleanrl" / "ppo.py").is_file():
        parser.error(f"{checkout} has no cleanrl/ppo.py")
    records = Records()
    for name in args.only:
        records.put(compare(WORKS[name], checkout))
        publish(records)


if __name__ == "__main__":
    main()
