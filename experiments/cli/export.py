"""`tandemrl export`."""

from pathlib import Path

from tandemrl.experiments.cli.parser import Parser
from tandemrl.experiments.config.resume_options import RESUME_OPTIONS
from tandemrl.experiments.runs.console import columns


def run(parser: Parser, arguments: list[str]) -> None:
    """Write a run's policy as ONNX or as a torch.export program, to run without tandemrl."""
    add = parser.add_argument
    add("run_dir", metavar="DIR", type=Path, help="The run's folder.")
    add("file", metavar="FILE", type=Path, help="The file to write. Its suffix, .onnx or .pt2, chooses the format.")
    add("--best", action="store_true", help="Export the best policy that --eval-every found, not the last one.")
    add("--trust-code", action="store_true", help=RESUME_OPTIONS["trust_code"].help)
    args = parser.read(arguments)

    from tandemrl.experiments.runs.exporting import CHECKED_STATES, write_policy

    interface = write_policy(args.run_dir.expanduser(), args.file.expanduser(), args.best, args.trust_code)
    print(f"Wrote {args.file}. It acts as the policy does in {CHECKED_STATES} states of {interface['env_id']}.")
    rows = [
        [kind, name, array["dtype"], f"[{', '.join(map(str, ['batch', *array['shape']]))}]"]
        for kind, arrays in (("Input", interface["inputs"]), ("Output", interface["outputs"]))
        for name, array in arrays.items()
    ]
    print(columns(rows))
    if "initial_carry" in interface:
        print("Start each episode from the initial_carry in the file's metadata, and pass each next_carry back in.")
    if (frames := interface["frame_stack"]) > 1:
        print(f"Give it the last {frames} observations, the oldest first.")
    if (repeats := interface["action_repeat"]) > 1:
        print(f"Play each action {repeats} times.")
