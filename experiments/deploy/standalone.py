"""A pickle of a policy that loads without tandemrl or JAX.

The classes of the policy go in with their code. That code names much that acting never uses: the spaces that built it,
the checks of training, `scan`. Each such thing is replaced by an empty class, and the pickle is then tried out.
"""

import contextlib
import io
import pickle
import sys
from contextvars import ContextVar
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from torch import nn

from tandemrl.experiments.config.user_modules import is_users_file
from tandemrl.experiments.deploy.interface import Inputs
from tandemrl.experiments.storage.policy_pickle import by_value

_ALWAYS_THERE = {"torch", "numpy", "cloudpickle", *sys.stdlib_module_names}
_NEVER_THERE = {"tandemrl", "jax", "jaxlib"}
_OUR_CODE = "tandemrl.agents.", "tandemrl._errors"
_reduced_functions: dict[FunctionType, Any] = {}
"""Our own, which never change. For each one cloudpickle searches all loaded modules, which adds up over many seeds."""


def standalone_pickle(policy: nn.Module, example: Inputs) -> tuple[bytes, set[str]]:
    """The pickle, and the packages that it imports. It raises if the policy cannot act without tandemrl."""
    with contextlib.suppress(Exception):
        return _tried(policy, example, other_packages=False)
    return _tried(policy, example, other_packages=True)


def _tried(policy: nn.Module, example: Inputs, other_packages: bool) -> tuple[bytes, set[str]]:
    file = io.BytesIO()
    with contextlib.ExitStack() as registrations:
        pickler = _Pickler(file, other_packages, registrations)
        pickler.dump(policy)
    file.seek(0)
    loaded = _Unpickler(file).load()
    torch.testing.assert_close(example.outputs_of(loaded), example.outputs_of(policy), equal_nan=True)
    return file.getvalue(), pickler.packages - sys.stdlib_module_names


class _Pickler(cloudpickle.Pickler):
    """Pickles the code of our agents and of the user's files, refers to packages, and leaves the rest out.

    Args:
        other_packages: Whether it refers to any package, and not only to torch and NumPy.
    """

    def __init__(self, file: io.BytesIO, other_packages: bool, registrations: contextlib.ExitStack) -> None:
        super().__init__(file)
        self.packages = {"torch", "numpy", "cloudpickle"}
        self._other_packages = other_packages
        self._registrations = registrations

    def reducer_override(self, obj: Any) -> Any:
        is_module = isinstance(obj, ModuleType)
        owner = obj if isinstance(obj, type | FunctionType) else type(obj)
        home = obj.__name__ if is_module else str(owner.__module__)
        package = home.partition(".")[0]
        module = sys.modules.get(home)
        if (home.startswith(_OUR_CODE) and not is_module) or _is_users(home, package):
            if module is not None and home != "__main__":
                self._registrations.enter_context(by_value(module))
        elif isinstance(obj, ContextVar):  # It switches how networks are built, and cannot be pickled.
            return type, ("Absent", (), {})
        elif package in _ALWAYS_THERE or (self._other_packages and package not in _NEVER_THERE):
            self.packages.add(package)
        else:
            return type, ("Absent", (), {})
        if isinstance(obj, FunctionType) and home.startswith(_OUR_CODE) and "<" not in obj.__qualname__:
            if obj not in _reduced_functions:
                _reduced_functions[obj] = super().reducer_override(obj)
            return _reduced_functions[obj]
        reduced = super().reducer_override(obj)
        return _untracked(reduced) if isinstance(obj, type) and reduced is not NotImplemented else reduced


def _is_users(home: str, package: str) -> bool:
    if package in _NEVER_THERE or package in _ALWAYS_THERE:
        return False
    return home == "__main__" or home not in sys.modules or is_users_file(getattr(sys.modules[home], "__file__", None))


def _untracked(reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """Takes out the id, the last argument but one, by which cloudpickle knows a class that it has pickled.

    With it, loading in this process would put the stripped methods on the original class.
    """
    make, arguments, *rest = reduced
    if len(arguments) > 2 and isinstance(arguments[-2], str):
        arguments = (*arguments[:-2], None, arguments[-1])
    return make, arguments, *rest


class _Unpickler(pickle.Unpickler):
    """Loads as a machine would that has neither tandemrl nor the user's files."""

    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]
        if package in _NEVER_THERE or _is_users(module, package):
            raise ImportError(f"It needs {module}.{name}")
        return super().find_class(module, name)
