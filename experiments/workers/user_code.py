"""The user's agent file, modules and registered env, in a form that another process or machine can take."""

import contextlib
import importlib
import inspect
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import cloudpickle

from tandemrl.experiments.config.agent_files import AgentFile
from tandemrl.experiments.config.settings import Settings
from tandemrl.experiments.config.user_modules import allow_imports_from, is_users_file
from tandemrl.jaxenvs import registry


@dataclass
class UserCode:
    agent: AgentFile
    search_path: list[str]
    sources: dict[str, bytes]
    """For a machine without the driver's disk: each module's file, by its path under an import root."""
    registered: bytes
    """Pickled apart, since it may need the rest in order to load."""

    @classmethod
    def of(cls, settings: Settings, networks: Iterable[object] = (), *, remote: bool) -> "UserCode":
        """`networks` are those that a study may try."""
        agent, env_id = settings.agent, settings.run.env_id
        registered = cloudpickle.dumps({env_id: factory} if (factory := registry.registered(env_id)) else {})
        if not remote:
            return cls(agent, [str(Path(entry).absolute()) for entry in sys.path], {}, registered)
        names = [*networks, settings.values.get("network")]
        names += [env_id.removeprefix("gymnasium:")] * registry.names_code(env_id)
        for name in names:
            if isinstance(name, str) and ":" in name:
                with contextlib.suppress(ImportError):  # The worker's check names it.
                    importlib.import_module(name.partition(":")[0])
        own = {} if agent.builtin else {_AGENT: Path(inspect.getfile(agent.module)).read_bytes()}
        return cls(agent, [], own | _imported_sources(), registered)

    def install(self, scratch: Path | None) -> None:
        for entry in self.search_path:
            allow_imports_from(Path(entry))
        if scratch is not None:
            for name, source in self.sources.items():
                (scratch / "code" / name).parent.mkdir(parents=True, exist_ok=True)
                (scratch / "code" / name).write_bytes(source)
            allow_imports_from(scratch / "code")
            if not self.agent.builtin:
                self.agent = replace(self.agent, path=scratch / "code" / _AGENT, origin=self.agent.reference)
        for env_id, factory in cloudpickle.loads(self.registered).items():
            registry.register(env_id, factory)


_AGENT = "_tandemrl_agent.py"


def _imported_sources() -> dict[str, bytes]:
    sources = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if name.startswith(("_", "tandemrl.")) or not (isinstance(file, str) and file.endswith(".py")):
            continue
        if is_users_file(file) and Path(file).is_file():
            ending = "/__init__.py" if Path(file).name == "__init__.py" else ".py"
            sources[name.replace(".", "/") + ending] = Path(file).read_bytes()
    return sources
