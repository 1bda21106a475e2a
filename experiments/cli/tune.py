"""`tandemrl tune`."""

from tandemrl.experiments.cli.agent_flags import read_with_agent
from tandemrl.experiments.cli.parser import Parser
from tandemrl.experiments.config.settings import RUN_OPTIONS
from tandemrl.experiments.runs import torchrun
from tandemrl.experiments.tuning.options import TUNE_OPTIONS


def run(parser: Parser, arguments: list[str]) -> None:
    """Search for an agent's best options, and score them on held-out seeds."""
    parser.add_options("the study", TUNE_OPTIONS.values())
    parser.add_options("each run", (option for name, option in RUN_OPTIONS.items() if name != "run_dir"))
    agent, flags = read_with_agent(parser, arguments)
    torchrun.refuse("A study")

    from tandemrl.experiments.tuning.study import run_study

    run_study(agent, flags)
