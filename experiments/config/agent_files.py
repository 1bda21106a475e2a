"""Agent files: finding one, and reading its options and presets without running it."""

import ast
import dataclasses
import importlib
import importlib.util
import itertools
import os
import sys
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import tandemrl.agents
from tandemrl._errors import InputError, unknown
from tandemrl.experiments.config.options import Option, options_in_class, options_in_source
from tandemrl.experiments.config.toml_files import read_toml
from tandemrl.experiments.config.user_modules import BUILTIN_AGENTS, allow_imports_from

AGENT_COPY = "agent.py"
"""The name of the user's agent file in a run's folder."""
_REQUIRED_OPTIONS = "seed", "total_timesteps", "num_envs"
_NUMBERS = itertools.count(1)


@dataclass(frozen=True)
class AgentFile:
    """The Python file of an agent, built in or the user's. It defines `Config` and `train`."""

    name: str
    path: Path
    builtin: bool
    origin: str | None = None
    """Where the user's file is, if `path` is a copy of it."""
    number: int = 0
    """Tells apart the modules that one process has made of the file."""

    def afresh(self) -> "AgentFile":
        """The same file, whose `module` has variables of its own. A built-in agent's never change, so it needs none."""
        if self.builtin:
            return self
        other = dataclasses.replace(self, number=next(_NUMBERS))
        vars(other).update(source=self.source, options=self.options, has_builtin_loop=self.has_builtin_loop)
        return other

    def unload(self) -> None:
        """Lets go of a module from `afresh`. Objects of its classes can then be pickled only with their code."""
        if self.number and "module" in vars(self):
            sys.modules.pop(self.module.__name__, None)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the location alone, so that another process reads the file, or its own built-in agent, itself."""
        if self.builtin:
            return find_agent, (self.name,)
        return AgentFile, (self.name, self.path, False, self.origin)

    @property
    def reference(self) -> str:
        """The name or path that `find_agent` takes to find this agent again."""
        return self.name if self.builtin else self.origin or str(self.path)

    @cached_property
    def source(self) -> bytes:
        """The file's contents. They are read once, so a run's copy is the code that ran, whatever is edited later."""
        return self.path.read_bytes()

    def differs_from(self, other: Path) -> bool:
        """Whether `other` is a file with other code than this one."""
        return other.is_file() and other.read_bytes().splitlines() != self.source.splitlines()

    @cached_property
    def options(self) -> dict[str, Option]:
        """The fields of the file's `Config`. They are read from the source if possible, which keeps `--help` quick."""
        try:
            options = options_in_source(self.source)
        except SyntaxError as error:
            raise InputError(f"{self.path}, line {error.lineno}: {error.msg}.") from None
        options = options or options_in_class(self.module.Config)
        missing = [name for name in _REQUIRED_OPTIONS if name not in options]
        if missing:
            raise InputError(f"The Config in {self.path} lacks {', '.join(missing)}.")
        return options

    @cached_property
    def has_builtin_loop(self) -> bool:
        """Whether the file's `train` is the code of a built-in agent's."""
        return self.builtin or _loop_in(self.source) in (_loop_in(find_agent(name).source) for name in BUILTIN_AGENTS)

    @cached_property
    def presets(self) -> dict[str, dict[str, Any]]:
        """The named sets of options in `presets/NAME.toml` beside the file."""
        path = self.path.parent / "presets" / f"{self.name}.toml"
        return read_toml(path) if path.is_file() else {}

    @cached_property
    def module(self) -> ModuleType:
        """The file as a module. Asking for it runs the file, which imports torch."""
        module = importlib.import_module(f"tandemrl.agents.{self.name}") if self.builtin else _run_file(self)
        if not (dataclasses.is_dataclass(getattr(module, "Config", None)) and hasattr(module, "train")):
            raise InputError(f"{self.path} must define a dataclass Config and train(config, envs, state=None).")
        return module


def find_agent(reference: str | os.PathLike[str]) -> AgentFile:
    """The built-in agent with this name, or the agent in this file."""
    text = os.fspath(reference)
    name = text.lower()
    if name in BUILTIN_AGENTS:
        return AgentFile(name, Path(tandemrl.agents.__file__).with_name(f"{name}.py"), builtin=True)
    if not text.endswith(".py"):
        if os.path.isfile(os.path.expanduser(f"{text}.py")):
            raise InputError(f"Unknown agent {text!r}. Did you mean the file {text}.py?")
        if name in ("ppo_lstm", "ppo_gru"):
            raise InputError(f"Unknown agent {text!r}. Use ppo_rnn with --cell {name.removeprefix('ppo_')}.")
        raise InputError(f"{unknown('agent', text, BUILTIN_AGENTS)} Or give the path of a .py file.")
    path = Path(text).expanduser().absolute()
    if not path.is_file():
        raise InputError(f"There is no agent file {text}.")
    return AgentFile(path.stem, path, builtin=False)


def _loop_in(source: bytes) -> list[str]:
    """Each statement of a module that defines or uses `train`, without its comments and its layout."""
    statements = ((node, ast.walk(node)) for node in ast.parse(source).body)
    names = ((node, {getattr(part, "name", getattr(part, "id", None)) for part in parts}) for node, parts in statements)
    return [ast.dump(node) for node, used in names if "train" in used]


def _run_file(agent: AgentFile) -> ModuleType:
    path = agent.path
    name = f"_tandemrl_agent_{zlib.crc32(os.fsencode(path)):08x}" + (f"_{agent.number}" if agent.number else "")
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    allow_imports_from(path.parent)
    # Cached bytecode is matched by whole seconds and size, so it can hide an edit to one digit.
    exec(compile(agent.source, path, "exec"), module.__dict__)
    return module
