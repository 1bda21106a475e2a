"""`tandemrl bench`."""

import json
import sys
from pathlib import Path

from tandemrl._errors import InputError
from tandemrl.experiments.cli.parser import Parser

ENV_IDS = ("CartPole-v1", "Doors-v0")
ENV_COUNTS = tuple(4**power for power in range(8))
QUICK_ENV_COUNTS = (4, 256)


def run(parser: Parser, arguments: list[str]) -> None:
    """Measure env steps a second at several env counts, beside Gymnasium."""
    add = parser.add_argument
    add("--env-id", nargs="+", choices=ENV_IDS, default=ENV_IDS, help="The envs to measure (default: both).")
    add("--num-envs", nargs="+", type=int, metavar="N", help="The env counts (default: 1, 4, 16 ... 16384).")
    add("--device", help="Where to run: cpu or cuda:N (default: a GPU if there is one).")
    add("--out", type=Path, default=Path("runs/bench"), metavar="DIR", help="The folder for the results and the plot.")
    add("--quick", action="store_true", help="Take a rough look, with two env counts and short timings.")
    args = parser.read(arguments)
    counts = sorted(set(args.num_envs or (QUICK_ENV_COUNTS if args.quick else ENV_COUNTS)))
    if counts[0] < 1:
        raise InputError(f"--num-envs must be at least 1, not {counts[0]}.")

    from tandemrl.bridge.interop.devices import resolve_device
    from tandemrl.experiments.bench import report, timing

    device = resolve_device(args.device)
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out {args.out} cannot be used as a folder: {error.strerror}.") from error

    points = []
    for env_id in dict.fromkeys(args.env_id):
        for num_envs in counts:
            print(f"Measuring {num_envs:,} × {env_id}", file=sys.stderr, flush=True)
            points += timing.measure(env_id, num_envs, device, quick=args.quick)
    results = {"setup": timing.setup(device), "points": points, "ratios": report.ratios(points)}

    (args.out / "bench.json").write_text(json.dumps(results, indent=1) + "\n")
    report.plot(results, args.out / "throughput.png")
    print(f"{report.tables(results)}\n\nWrote bench.json and throughput.png in {args.out}")
