"""Keeps module paths importable that users' stored files name, although the code is now elsewhere.

A pickle names each class and function by the module that defined it, and a Gymnasium spec does the same for its entry
points. MLflow's models are such pickles. So a module that defines a public object, or an env, gets a line here when it
moves.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "tandemrl.bridge.base": "tandemrl.bridge.envs.base",
    "tandemrl.bridge.cleanrl": "tandemrl.bridge.envs.cleanrl",
    "tandemrl.bridge.dlpack": "tandemrl.bridge.interop.dlpack",
    "tandemrl.bridge.gymnasium_envs": "tandemrl.bridge.envs.gymnasium_api",
    "tandemrl.experiments.loading": "tandemrl.experiments.runs.loading",
    "tandemrl.experiments.resuming": "tandemrl.experiments.api",
    "tandemrl.experiments.training": "tandemrl.experiments.api",
    "tandemrl.jaxenvs.acrobot": "tandemrl.jaxenvs.classic.acrobot",
    "tandemrl.jaxenvs.cartpole": "tandemrl.jaxenvs.classic.cartpole",
    "tandemrl.jaxenvs.doors": "tandemrl.jaxenvs.classic.doors",
    "tandemrl.jaxenvs.mountain_car": "tandemrl.jaxenvs.classic.mountain_car",
    "tandemrl.jaxenvs.mountain_car_continuous": "tandemrl.jaxenvs.classic.mountain_car_continuous",
    "tandemrl.jaxenvs.pendulum": "tandemrl.jaxenvs.classic.pendulum",
    "tandemrl.jaxenvs.sticky": "tandemrl.jaxenvs.wrappers.sticky",
}


class _Forwarder(MetaPathFinder, Loader):
    """Answers the import of an old path with the module at the new one."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


def forward_moved_modules() -> None:
    """Makes the old paths importable. Nothing is imported until one is asked for."""
    sys.meta_path.append(_Forwarder())
