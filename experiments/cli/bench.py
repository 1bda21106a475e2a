"""`tandemrl bench`: env steps a second against env count, for Gymnasium and for each of our paths."""

import argparse
import json
import sys
from pathlib import Path

from tandemrl._errors import InputError

ENV_IDS = ("CartPole-v1", "Doors-v0")
ENV_COUNTS = tuple(4**power for power in range(8))
QUICK_ENV_COUNTS = (4, 256)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--env-id", nargs="+", choices=ENV_IDS, default=ENV_IDS, help="default: both")
    parser.add_argument("--num-envs", nargs="+", type=int, metavar="N", help="env counts (default: 1, 4, 16 ... 16384)")
    parser.add_argument("--device", help="cpu or cuda:N (default: a GPU if there is one)")
    parser.add_argument(
        "--out", type=Path, default=Path("runs/bench"), metavar="DIR", help="for bench.json and throughput.png"
    )
    parser.add_argument("--quick", action="store_true", help="two env counts and short timings, for a rough look")


def run(args: argparse.Namespace) -> None:
    counts = sorted(set(args.num_envs or (QUICK_ENV_COUNTS if args.quick else ENV_COUNTS)))
    if counts[0] < 1:
        raise InputError(f"--num-envs must be at least 1, not {counts[0]}.")

    from tandemrl.bridge.interop.devices import resolve_device
    from tandemrl.experiments.bench import report as bench_report
    from tandemrl.experiments.bench import timing as bench_timing

    device = resolve_device(args.device)
    out = Path(args.out)
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out {out} cannot be used as a folder: {error.strerror}.") from error

    points = []
    for env_id in dict.fromkeys(args.env_id):
        for num_envs in counts:
            print(f"Measuring {num_envs:,} × {env_id}", file=sys.stderr, flush=True)
            points += bench_timing.measure(env_id, num_envs, device, quick=args.quick)
    results = {"setup": bench_timing.setup(device), "points": points, "ratios": bench_report.ratios(points)}

    (out / "bench.json").write_text(json.dumps(results, indent=1) + "\n")
    bench_report.plot(results, out / "throughput.png")
    print(f"{bench_report.tables(results)}\n\nWrote bench.json and throughput.png in {out}")
