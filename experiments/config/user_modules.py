"""The user's own code: making it importable, telling it from libraries, and finding it in a config or traceback."""

import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tandemrl.agents
from tandemrl.jaxenvs.registry import is_builtin, names_code

BUILTIN_AGENTS = "dqn", "rainbow", "pqn", "ppo", "ppo_rnn", "ddpg", "td3", "sac", "fast_td3"
"""Any other agent is a file of the user's."""
_OUR_FOLDERS = "jaxenvs", "bridge", "agents", "experiments"


def allow_imports_from(folder: Path) -> None:
    """Makes the user's modules in `folder` importable. They come last, so they hide no installed package."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def is_users_file(path: str | None) -> bool:
    """Whether a module's file is the user's own, and not Python's, tandemrl's or an installed package's."""
    if not path or path.startswith("<") or {"site-packages", "dist-packages"} & set(Path(path).parts):
        return False
    root = Path(tandemrl.agents.__file__).parents[1]  # the checkout, in an editable install
    libraries = [Path(sysconfig.get_path("stdlib")), Path(tandemrl.__file__).parent]
    libraries += [root / name for name in _OUR_FOLDERS]
    return not any(Path(path).is_relative_to(folder) for folder in libraries)


def users_traceback(error: BaseException) -> str | None:
    """The error's traceback without the library frames that lead to the user's code, or None if it has no such code."""
    report = traceback.TracebackException.from_exception(error)
    found = False
    link: traceback.TracebackException | None = report
    while link is not None:
        users = [index for index, frame in enumerate(link.stack) if is_users_file(frame.filename)]
        if is_users_file(getattr(link, "filename", None)):  # A SyntaxError shows its own line.
            link.stack.clear()
            found = True
        elif users:
            link.stack[: users[-1]] = [link.stack[index] for index in users[:-1]]
            found = True
        link = link.__cause__ or link.__context__
    return "".join(report.format()).rstrip() if found else None


def code_named(config: dict[str, Any]) -> str | None:
    """Words for the code that opening a run with this config would execute, or None if there is none.

    tandemrl itself and installed env packages do not count.
    """
    agent = str(config["agent"])
    if agent not in BUILTIN_AGENTS:
        return f"its agent file, a copy of {agent}"
    if str(config.get("network", "none")).lower() != "none":
        return f"the network {config['network']}"
    env_ids = [str(config[name]) for name in ("env_id", "eval_env_id") if str(config.get(name)).lower() != "none"]
    if env_id := next(filter(names_code, env_ids), None):
        return f"the env {env_id}"
    if not all(map(is_builtin, env_ids)):  # Some envs import what an argument names, as our own in Gymnasium do.
        for text in _strings([config.get("env_kwargs"), config.get("eval_env_kwargs")]):
            if ":" in text:
                return f"any code that its env's argument {text!r} names"
    return None


def _strings(value: object) -> Iterator[str]:
    """Every string in nested dicts and lists."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _strings(part)
