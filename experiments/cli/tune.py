"""`tandemrl tune`."""

from tandemrl.experiments.cli.agent_flags import RUN_FLAGS, read_with_agent
from tandemrl.experiments.cli.parser import Parser
from tandemrl.experiments.runs import torchrun
from tandemrl.experiments.tuning.options import TUNE_OPTIONS


def run(parser: Parser, arguments: list[str]) -> None:
    """Search for an agent's best options, and score them on held-out seeds."""
    parser.add_options("the study", (option for name, option in TUNE_OPTIONS.items() if name != "vmap"))
    parser.add_options("each run", (option for name, option in RUN_FLAGS.items() if name != "run_dir"))
    agent, flags = read_with_agent(parser, arguments, TUNE_OPTIONS["vmap"])
    torchrun.refuse("A study")

    from tandemrl.experiments.tuning.study import run_study

    run_study(agent, flags)
