"""What programs are written against. A line may be added to public.txt, but none may change or go."""

import ast
import dataclasses
import inspect
import pkgutil
from pathlib import Path

import pytest

import tandemrl
from tandemrl.bridge.jit import Jitted
from tandemrl.experiments.cli import dispatch as cli
from tandemrl.experiments.cli.parser import Parser
from tandemrl.experiments.config.agent_files import find_agent
from tandemrl.experiments.config.user_modules import BUILTIN_AGENTS
from tandemrl.experiments.evaluation.evaluator import Scores
from tandemrl.experiments.runs.result import Result
from tandemrl.experiments.tuning.study import Study
from tandemrl.jaxenvs.registry import env_ids, is_builtin

PINNED = Path(__file__).with_name("public.txt")


def parameters(name, function):
    """One line for each, so that a new keyword changes no old line."""
    yield name
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        if p.name != "self":
            position = f" at {place}" if p.kind == p.POSITIONAL_OR_KEYWORD else ""
            yield f"{name}({p.replace(annotation=p.empty)}){position}"


def members(name, value):
    if value is None:
        yield name
    elif not inspect.isclass(value):
        yield from parameters(name, value)
    elif issubclass(value, Exception):
        yield f"{name} is a {value.__base__.__name__}"
    else:
        yield from parameters(name, value) if name in tandemrl.__all__ or "." in name else ()
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
        for key, member in vars(value).items():
            if key[0] != "_" and isinstance(member, property):
                yield f"{name}.{key}"
            elif key[0] != "_" and inspect.isfunction(member):
                yield from parameters(f"{name}.{key}", member)


def used_by_agents():
    """Users' copies of the agents' files import these."""
    for agent in map(find_agent, BUILTIN_AGENTS):
        for node in ast.walk(ast.parse(agent.path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("tandemrl."):
                names = [f"{node.module}.{alias.name}" for alias in node.names if alias.name != "learning"]
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "learning":
                names = [f"tandemrl.agents.learning.{node.attr}"]
            else:
                continue
            for name in names:
                value = pkgutil.resolve_name(name)
                if value in [getattr(tandemrl, public) for public in tandemrl.__all__] or not callable(value):
                    value = None  # Only its place is new.
                yield name.removeprefix("tandemrl."), value


def flags(words, monkeypatch):
    def stop(parser, arguments):
        raise StopIteration([flag for action in parser._actions for flag in action.option_strings])

    monkeypatch.setattr(Parser, "read", stop)
    with pytest.raises(StopIteration) as stopped:
        cli.dispatch(words)
    return {flag for flag in stopped.value.value if flag not in ("-h", "--help") and not flag.startswith("--no-")}


def offered(monkeypatch):
    for name in tandemrl.__all__:
        yield from members(name, getattr(tandemrl, name))
    for value in (Jitted, Result, Scores, Study):
        yield from members(value.__name__, value)
    for name, value in used_by_agents():
        yield from members(name, value)
    yield from (f"env {env_id}" for env_id in env_ids() if is_builtin(env_id))
    own = {option.flag for option in find_agent("dqn").options.values()}
    for command in cli.COMMANDS:
        yield f"tandemrl {command}"
        found = flags([command, "dqn"], monkeypatch) - (own if command in ("train", "tune") else set())
        yield from (f"tandemrl {command} {flag}" for flag in found)
    for agent in map(find_agent, BUILTIN_AGENTS):
        yield from parameters(f"agents.{agent.name}.train", agent.module.train)
        yield from (f"{agent.name} {option.flag} {option.default!r}" for option in agent.options.values())
        yield from (f"{agent.name} --preset {preset}" for preset in agent.presets)


def test_the_public_names_and_flags_are_the_pinned_ones(monkeypatch):
    found, pinned = set(offered(monkeypatch)), set(PINNED.read_text().splitlines())
    assert sorted(pinned - found) == [], "Programs rely on these."
    assert sorted(found - pinned) == [], "If these are to be kept for good, add them to public.txt."
