"""`tandemrl train`."""

import shlex

from tandemrl.experiments import api
from tandemrl.experiments.cli.agent_flags import read_with_agent
from tandemrl.experiments.cli.parser import Parser
from tandemrl.experiments.config import gpus
from tandemrl.experiments.config.settings import RUN_OPTIONS, resolve
from tandemrl.experiments.runs import torchrun
from tandemrl.experiments.runs.console import shown
from tandemrl.experiments.workers import seeds


def run(parser: Parser, arguments: list[str]) -> None:
    """Train an agent, evaluate it, and save the run."""
    parser.add_options("the run", RUN_OPTIONS.values())
    parser.add_options("several seeds", seeds.SEED_OPTIONS.values())
    agent, flags = read_with_agent(parser, arguments)
    many, given = seeds.split(flags)
    if many is None:
        api.run_command(resolve(agent, given))
    else:
        torchrun.refuse("--seeds")
        name = agent.name if agent.builtin else shown(agent.path)
        command = shlex.join(["tandemrl", "train", name, *_without(arguments, "--seeds", "--run-dir")])
        settings = resolve(agent, given)
        with gpus.hidden(settings.run.on_the_cpu):
            seeds.run_all(settings, many, command=command)


def _without(arguments: list[str], *flags: str) -> list[str]:
    """`arguments` without these flags and their values."""
    kept = []
    dropping = False
    for word in arguments:
        if word.startswith("--"):
            dropping = word.partition("=")[0].replace("_", "-") in flags
        if not dropping:
            kept.append(word)
    return kept
