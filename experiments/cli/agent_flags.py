"""Reading the command line of `train` and `tune`, whose flags depend on the agent."""

import argparse
import contextlib
from typing import Any

from tandemrl._errors import InputError
from tandemrl.experiments.cli.parser import Parser
from tandemrl.experiments.config.agent_files import AgentFile, find_agent
from tandemrl.experiments.config.settings import RUN_OPTIONS, all_options
from tandemrl.experiments.config.user_modules import BUILTIN_AGENTS


def read_with_agent(parser: Parser, arguments: list[str]) -> tuple[AgentFile, dict[str, Any]]:
    """Takes the agent out of `arguments`, adds its options as flags, and returns it with the flags that are given."""
    choices = f"{', '.join(BUILTIN_AGENTS)} or a .py file"
    parser.usage = "%(prog)s AGENT --env-id ID [flags]"
    parser.epilog = f"AGENT is {choices}. `%(prog)s AGENT --help` also lists that agent's own flags."
    place = _agent_place(parser, arguments)
    if place is None:
        if {"-h", "--help"} & set(arguments):
            parser.read(["--help"])
        parser.error(f"name an agent: {choices}")
    agent = find_agent(arguments.pop(place))
    all_options(agent)  # refuses a Config whose fields clash with the run's options
    parser.epilog = f"Presets: {', '.join(agent.presets) or 'none'}."
    precedence = "A preset overrides these defaults, a config file overrides the preset, and flags override both."
    try:
        parser.add_options(agent.name, agent.options.values(), precedence)
    except argparse.ArgumentError as error:
        raise InputError(
            f"The Config in {agent.path} has a field that tandemrl needs: {error.argument_name}."
        ) from None
    return agent, vars(parser.read(arguments))


def _agent_place(parser: Parser, arguments: list[str]) -> int | None:
    """Where the agent is: first or, if that is a flag, the first word like an agent that is no flag's value."""
    if arguments and not arguments[0].startswith("-"):
        return 0
    for place, word in enumerate(arguments):
        looks_like_one = word.lower() in BUILTIN_AGENTS or (word.endswith(".py") and "=" not in word)
        if looks_like_one and not _takes_value(parser, arguments[place - 1], word):
            return place
    return None


def _takes_value(parser: Parser, flag: str, agent: str) -> bool:
    """Whether `flag` is one that needs a value, among the command's and those of `agent`."""
    if not flag.startswith("--") or "=" in flag:
        return False
    name = flag[2:].replace("-", "_")
    options = dict(RUN_OPTIONS)
    with contextlib.suppress(InputError):
        options |= find_agent(agent).options
    return options[name].kind != "bool" if name in options else parser.takes_value(name)
