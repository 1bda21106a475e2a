"""Finds an agent's file, options and presets. Only `Agent.module` imports torch."""

import dataclasses
import importlib
import importlib.util
import os
import sys
import sysconfig
import tomllib
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import tandemrl.agents
from tandemrl._errors import InputError, unknown
from tandemrl.experiments.config.options import Option, options_in_class, options_in_source

BUILTIN_AGENTS = {
    "dqn": ("Discrete",),
    "pqn": ("Discrete",),
    "ppo": ("Discrete", "Box"),
    "ddpg": ("Box",),
    "td3": ("Box",),
    "sac": ("Box",),
}
"""The kinds of action space that each agent takes."""
_FOLDERS = "jaxenvs", "bridge", "agents", "experiments"


@dataclass(frozen=True)
class Agent:
    """A built-in agent or a user's file."""

    name: str
    path: Path
    builtin: bool
    origin: str | None = None
    """Where the user's file is, if `path` is a copy of it."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process reads the file for itself, or its own installed agent."""
        return (find_agent, (self.name,)) if self.builtin else (Agent, (self.name, self.path, False, self.origin))

    @property
    def reference(self) -> str:
        """What `find_agent` takes to find it again."""
        return self.name if self.builtin else self.origin or str(self.path)

    @cached_property
    def options(self) -> dict[str, Option]:
        try:
            options = options_in_source(self.path.read_bytes())
        except SyntaxError as error:
            raise InputError(f"{self.path}, line {error.lineno}: {error.msg}.") from None
        options = options or options_in_class(self.module.Config)
        missing = [name for name in ("seed", "total_timesteps", "num_envs") if name not in options]
        if missing:
            raise InputError(f"The Config in {self.path} lacks {', '.join(missing)}.")
        return options

    @cached_property
    def presets(self) -> dict[str, dict[str, Any]]:
        path = self.path.parent / "presets" / f"{self.name}.toml"
        return read_toml(path) if path.is_file() else {}

    @cached_property
    def module(self) -> ModuleType:
        module = importlib.import_module(f"tandemrl.agents.{self.name}") if self.builtin else _run_file(self.path)
        if not (dataclasses.is_dataclass(getattr(module, "Config", None)) and hasattr(module, "train")):
            raise InputError(f"{self.path} must define a dataclass Config and train(config, envs, state=None).")
        return module


def find_agent(reference: str | os.PathLike[str]) -> Agent:
    """The agent with this name, or in this file."""
    text = os.fspath(reference)
    if text.lower() in BUILTIN_AGENTS:
        return Agent(text.lower(), Path(tandemrl.agents.__file__).with_name(f"{text.lower()}.py"), builtin=True)
    if not text.endswith(".py"):
        raise InputError(f"{unknown('agent', text, BUILTIN_AGENTS)} Or give the path of a .py file.")
    path = Path(text).expanduser().absolute()
    if not path.is_file():
        raise InputError(f"There is no agent file {text}.")
    return Agent(path.stem, path, builtin=False)


def agents_for(action_space: object) -> list[str]:
    """The built-in agents that take this action space."""
    return [name for name, kinds in BUILTIN_AGENTS.items() if type(action_space).__name__ in kinds]


def allow_imports_from(folder: Path) -> None:
    """Makes the user's modules in `folder` importable. They come last, so they hide no installed package."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def read_toml(path: Path) -> dict[str, Any]:
    """The contents of a TOML file in UTF-8, or in UTF-16 with a byte order mark."""
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def is_users_file(path: str | None) -> bool:
    """Whether a module's file is the user's own, and not Python's, tandemrl's or an installed package's."""
    if not path or {"site-packages", "dist-packages"} & set(Path(path).parts):
        return False
    ours = (Path(tandemrl.__file__).parent, *(Path(tandemrl.agents.__file__).parents[1] / name for name in _FOLDERS))
    return not any(Path(path).is_relative_to(folder) for folder in (Path(sysconfig.get_path("stdlib")), *ours))


def _run_file(path: Path) -> ModuleType:
    name = f"_tandemrl_agent_{zlib.crc32(os.fsencode(path)):08x}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    allow_imports_from(path.parent)
    # Cached bytecode is matched by whole seconds and size, so it can hide an edit to one digit.
    exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    return module
