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

_AGENT = "_tandemrl_agent.py"
"""The agent file's name among the sources."""


@dataclass(frozen=True)
class UserCode:
    """All that a worker needs, besides the installed packages, to build the user's runs."""

    agent: AgentFile
    search_path: list[str]
    """For a worker on this machine: the driver's `sys.path`."""
    sources: dict[str, bytes]
    """For a worker without the driver's disk: each module's file, by its path under an import root."""
    registered: bytes
    """The env's factory by its id, if the user registered one. It is pickled apart, as loading it may need the rest."""

    @classmethod
    def of(cls, settings: Settings, networks: Iterable[object] = (), *, shares_disk: bool) -> "UserCode":
        """Gathers the code of runs with these settings.

        Args:
            networks: Further values of the option `network` that a study may try.
            shares_disk: Whether the workers can read the driver's files. If not, the user's code is imported here, to
                find out which modules it needs.
        """
        agent = settings.agent
        env_ids = settings.run.env_id, settings.run.evaluation_env.env_id
        registered = cloudpickle.dumps({name: factory for name in env_ids if (factory := registry.registered(name))})
        if shares_disk:
            return cls(agent, [str(Path(entry).absolute()) for entry in sys.path], {}, registered)
        names = [*networks, settings.values.get("network")]
        names += [env_id.removeprefix("gymnasium:") for env_id in env_ids if registry.names_code(env_id)]
        for name in names:
            if isinstance(name, str) and ":" in name:
                with contextlib.suppress(ImportError):  # The worker meets it too, and says which option is wrong.
                    importlib.import_module(name.partition(":")[0])
        agent_source = {} if agent.builtin else {_AGENT: Path(inspect.getfile(agent.module)).read_bytes()}
        return cls(agent, [], agent_source | _imported_sources(), registered)

    def install(self, scratch: Path | None) -> AgentFile:
        """Makes the code importable in a worker and registers the env. Returns the agent as the worker finds it.

        Args:
            scratch: A folder for the sources, if the worker cannot read the driver's files.
        """
        agent = self.agent
        for entry in self.search_path:
            allow_imports_from(Path(entry))
        if scratch is not None:
            root = scratch / "code"
            for name, source in self.sources.items():
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_bytes(source)
            allow_imports_from(root)
            if not agent.builtin:
                agent = replace(agent, path=root / _AGENT, origin=agent.reference)
        for env_id, factory in cloudpickle.loads(self.registered).items():
            registry.register(env_id, factory)
        return agent


def _imported_sources() -> dict[str, bytes]:
    """The file of each of the user's own modules that this process has imported."""
    sources = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")  # Asking a lazy module for it would load the module.
        if name.startswith(("_", "tandemrl.")) or not (isinstance(file, str) and file.endswith(".py")):
            continue
        if is_users_file(file) and Path(file).is_file():
            ending = "/__init__.py" if Path(file).name == "__init__.py" else ".py"
            sources[name.replace(".", "/") + ending] = Path(file).read_bytes()
    return sources
