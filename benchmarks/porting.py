"""Time the porting guide's rungs beside CleanRL's own scripts, and write the tables of docs/porting.md."""

import argparse
import ast
import os
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import process
from cases import ROUNDS, SEEDS
from measure import machine
from overlays import overlay
from pages import fill, table
from report import NOTHING, spread, verdict
from venvs import ROOT

EXAMPLES = ROOT / "examples" / "porting"
PPO_STEPS = 128


@dataclass(frozen=True)
class Work:
    script: str
    num_envs: int
    steps: int
    examples: tuple[str, ...] = ()


WORKS = [
    Work("dqn.py", 1, 60_000),
    Work("ppo.py", 1, 20_480),
    Work("ppo.py", 64, 1_048_576, ("rung1_envs.py", "rung2_collector.py", "rung3_jit.py")),
]
ORIGINAL, SWAPPED = "CleanRL on Gymnasium", "The same, with `make_cleanrl_vec`"


def swapped(source: str, arguments: str = "args.env_id, args.num_envs") -> str:
    """The script, with its `envs = ...` statement replaced."""
    assignments = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Assign))
    [old] = (ast.get_source_segment(source, node) for node in assignments if ast.unparse(node.targets[0]) == "envs")
    return "import tandemrl\n" + source.replace(str(old), f"envs = tandemrl.make_cleanrl_vec({arguments})")


def run(source: str, path: list[Path], work: Work, seed: int) -> tuple[float, float]:
    """The seconds of the whole process, and those of its loop after PPO's first rollout, which compiles."""
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    env["PYTHONPATH"] = os.pathsep.join([*map(str, path), *filter(None, [env.get("PYTHONPATH")])])
    with tempfile.TemporaryDirectory(prefix="tandemrl-porting-") as folder:
        script, log = Path(folder, "script.py"), Path(folder, "log")
        script.write_text(source)
        flags = ["--num-envs", work.num_envs, "--total-timesteps", work.steps, "--seed", seed]
        usage = process.run([sys.executable, str(script), *map(str, flags)], cwd=Path(folder), env=env, log=log)
        rates = [int(rate) for rate in re.findall(r"SPS: (\d+)", log.read_text())]  # each since the loop began
    first = PPO_STEPS * work.num_envs / rates[0] if work.script == "ppo.py" else 0.0
    return usage.wall, work.steps / rates[-1] - first


def compare(work: Work, checkout: Path) -> list[list[str]]:
    source = (checkout / "cleanrl" / work.script).read_text()
    sides = {ORIGINAL: (source, [overlay("gymnasium029"), overlay("cleanrl"), checkout])}
    if not work.examples:
        sides[SWAPPED] = swapped(source), [overlay("cleanrl"), checkout]
    sides |= {f"`{name}`": ((EXAMPLES / name).read_text(), [EXAMPLES]) for name in work.examples}
    times: dict[str, list[tuple[float, float]]] = {side: [] for side in sides}
    for seed in SEEDS[:ROUNDS]:
        for side, (text, path) in sides.items():
            times[side].append(run(text, path, work, seed))
            print(work, side, seed, times[side][-1], flush=True)

    rows, theirs = [], [median(column) for column in zip(*times[ORIGINAL], strict=True)]
    for side, pairs in times.items():
        whole, loop = zip(*pairs, strict=True)
        gains = theirs[0] / median(whole), theirs[1] / median(loop)
        target = 0.8 if side == SWAPPED else 8 if "rung3" in side else None
        result = f"{target:g}×, {verdict(gains[0] >= target, False)}" if target else NOTHING
        title = f"`{work.script}`, {work.num_envs} × {work.steps // work.num_envs:,}"
        rows.append([title, side, spread(whole), f"{gains[0]:.2f}×", spread(loop), f"{gains[1]:.2f}×", result])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="your clone of CleanRL")
    checkout = parser.parse_args().checkout.absolute()
    if not (checkout / "cleanrl" / "ppo.py").is_file():
        parser.error(f"{checkout} has no cleanrl/ppo.py")
    rows = [row for work in WORKS for row in compare(work, checkout)]
    header = ["Work: envs × steps", "Side", "Whole process, s", "Speed", "Loop, s", "Speed", "Target, whole process"]
    fill(ROOT / "docs" / "porting.md", "speed", f"{table(header, rows)}\n\nMeasured on {machine()}, with no GPU.")


if __name__ == "__main__":
    main()
