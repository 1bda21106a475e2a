"""Time the porting guide's rungs beside CleanRL's own ppo.py, record the results, and rewrite docs/porting.md."""

import argparse
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import process
from cases import CARTPOLE, ROUNDS, SEEDS
from measure import flags, origin
from overlays import overlay
from records import Entry, Records, from_runs, spread
from rung_diffs import EXAMPLES
from tables import publish

NUM_ENVS = 64
ROLLOUT = 128 * NUM_ENVS
STEPS = 128 * ROLLOUT
RUNGS = "rung1_envs.py", "rung2_collector.py", "rung3_jit.py"


def run(script: Path, path: list[Path], steps: int, seed: int) -> dict[str, float]:
    """The seconds of the whole process, and of its "loop" without the first rollout and its updates."""
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    env["PYTHONPATH"] = os.pathsep.join([*map(str, path), *filter(None, [env.get("PYTHONPATH")])])
    given = flags({"env_id": CARTPOLE, "total_timesteps": steps, "seed": seed, "num_envs": NUM_ENVS})
    with tempfile.TemporaryDirectory(prefix="tandemrl-porting-") as folder:
        log = Path(folder, "log")
        usage = process.run([sys.executable, str(script), *given], cwd=Path(folder), env=env, log=log)
        rates = [int(rate) for rate in re.findall(r"SPS: (\d+)", log.read_text())]  # each since the loop began
    return {"wall": usage.wall, "loop": steps / rates[-1] - ROLLOUT / rates[0]}


def compare(checkout: Path, steps: int, rounds: int) -> list[Entry]:
    """The table's rows, from sides that take turns."""
    sides = {"CleanRL": (checkout / "cleanrl" / "ppo.py", [overlay("gymnasium029"), overlay("cleanrl"), checkout])}
    sides |= {f"`{name}`": (EXAMPLES / name, []) for name in RUNGS}
    runs: dict[str, list[dict[str, Any]]] = {side: [] for side in sides}
    for seed in SEEDS[:rounds]:
        for side, (script, path) in sides.items():
            result = run(script, path, steps, seed)
            print(f"{side}, seed {seed}: {result['wall']:.1f} s, {result['loop']:.1f} s in the loop", flush=True)
            runs[side].append({"seed": seed, **result, **origin()})
    return [
        from_runs("porting", {"side": side}, {key: spread([run[key] for run in own]) for key in ("wall", "loop")}, own)
        for side, own in runs.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="your clone of CleanRL")
    parser.add_argument("--smoke", action="store_true", help="run each side once at a tiny size, and record nothing")
    args = parser.parse_args()
    checkout = args.checkout.absolute()
    if not (checkout / "cleanrl" / "ppo.py").is_file():
        parser.error(f"{checkout} has no cleanrl/ppo.py")
    if args.smoke:
        compare(checkout, 2 * ROLLOUT, 1)
        return
    records = Records()
    records.replace(compare(checkout, STEPS, ROUNDS))
    publish(records)


if __name__ == "__main__":
    main()
