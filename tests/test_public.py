"""What the manual shows, and programs are written against. A line of public.txt may neither change nor go.

Each line is one promise:

    jit                             this name resolves under `tandemrl.`
    Collector(steps=64) at 2        it takes this parameter, with this default, at this position
    RunError is a RuntimeError      it can be caught as this
    env CartPole-v1                 this env is built in
    tandemrl eval --json            this command has this flag
    dqn --gamma 0.99                this agent has this flag, with this default
    dqn --preset cleanrl            and this preset
"""

import ast
import dataclasses
import functools
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import tandemrl
from tandemrl.bridge.jit import Jitted
from tandemrl.bridge.vmap import Population
from tandemrl.experiments.cli import dispatch as cli
from tandemrl.experiments.cli.parser import Parser
from tandemrl.experiments.config.agent_files import find_agent
from tandemrl.experiments.config.user_modules import BUILTIN_AGENTS
from tandemrl.experiments.evaluation.evaluator import Scores
from tandemrl.experiments.runs.result import Result
from tandemrl.experiments.tuning.study import Study
from tandemrl.jaxenvs.registry import env_ids, is_builtin

PINNED = Path(__file__).with_name("public.txt").read_text().splitlines()
AGENT_MODULES = "agents.learning", "agents.networks", "agents.spec"
RETURNED = {kind.__name__: kind for kind in (Jitted, Population, Result, Scores, Study)}
"""Users get these objects from functions, and never import their classes."""


def resolve(name):
    """The object with this dotted name. A dataclass's field has no value on its class, and gives its `Field`."""
    owner, _, last = name.rpartition(".")
    if not owner:
        return RETURNED.get(name) or pkgutil.resolve_name(f"tandemrl.{name}")
    parent = resolve(owner)
    if inspect.ismodule(parent):
        return pkgutil.resolve_name(f"tandemrl.{name}")
    return getattr(parent, "__dataclass_fields__", {}).get(last) or getattr(parent, last)


def parameter_lines(name, function):
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        if p.name != "self":
            position = f" at {place}" if p.kind == p.POSITIONAL_OR_KEYWORD else ""
            yield f"{name}({p.replace(annotation=p.empty)}){position}"


@functools.cache
def flags_of(command, agent="dqn"):
    """What the command's parser really takes."""

    def stop(parser, arguments):
        raise SystemExit([flag for action in parser._actions for flag in action.option_strings])

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stopped:
        patch.setattr(Parser, "read", stop)
        cli.dispatch([command, agent])
    return set(stopped.value.code)


def agent_lines(name):
    agent = find_agent(name)
    taken = flags_of("train", name) & flags_of("tune", name)
    yield from (f"{name} {option.flag} {option.default!r}" for option in agent.options.values() if option.flag in taken)
    yield from (f"{name} --preset {preset}" for preset in agent.presets)


def holds(line):
    first, *rest = line.split(" ")
    if first == "env":
        return rest[0] in env_ids() and is_builtin(rest[0])
    if first == "tandemrl":
        return rest[0] in cli.COMMANDS and set(rest[1:]) <= flags_of(rest[0])
    if first in BUILTIN_AGENTS:
        return line in agent_lines(first)
    name = re.match(r"[\w.]+", line)[0]
    try:
        value = resolve(name)
    except (AttributeError, ImportError):
        return False
    if rest[:2] == ["is", "a"]:
        return rest[2] in [base.__name__ for base in value.__mro__]
    return line == name or line in parameter_lines(name, value)


def test_every_pinned_line_holds():
    assert [line for line in PINNED if not holds(line)] == [], "Programs rely on these."


def lines_for(name, value):
    """The promises that offering `value` under `name` makes."""
    if inspect.isclass(value) and issubclass(value, Exception):
        yield f"{name} is a {value.__base__.__name__}"
        return
    if name not in RETURNED:
        yield name
        if callable(value):
            yield from parameter_lines(name, value)
    if inspect.isclass(value):
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
        for key, member in vars(value).items():
            if key[0] != "_" and (isinstance(member, property) or inspect.isfunction(member)):
                yield from lines_for(f"{name}.{key}", member)


def test_whatever_is_offered_is_pinned():
    offered = {f"env {env_id}" for env_id in env_ids() if is_builtin(env_id)}
    for name in [*tandemrl.__all__, *RETURNED]:
        offered.update(lines_for(name, resolve(name)))
    for module in AGENT_MODULES:
        offered.update(f"{module}.{name}" for name in resolve(module).__all__)
    own = {option.flag for option in find_agent("dqn").options.values()}
    for command in cli.COMMANDS:
        flags = flags_of(command) - {"-h", "--help"} - (own if command in ("train", "tune") else set())
        offered.add(f"tandemrl {command}")
        offered.update(f"tandemrl {command} {flag}" for flag in flags if not flag.startswith("--no-"))
    for agent in BUILTIN_AGENTS:
        offered.update(agent_lines(agent))
    assert sorted(offered - set(PINNED)) == [], "If these are to be kept for good, add them to public.txt."


@pytest.mark.parametrize("agent", BUILTIN_AGENTS)
def test_an_agent_file_imports_only_pinned_names(agent):
    """Users copy these files, so whatever one imports has to last."""
    used = set()
    for node in ast.walk(ast.parse(find_agent(agent).path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tandemrl"):
            used.update(f"{node.module}.{alias.name}".removeprefix("tandemrl.") for alias in node.names)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "learning":
            used.add(f"agents.learning.{node.attr}")
    assert sorted(used - {"agents.learning"} - {line.split(" ")[0] for line in PINNED}) == []
