"""A policy as a pickle: for MLflow's model, and for its way back from a worker process."""

import contextlib
import copy
import io
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import cloudpickle
import torch
from torch import nn

from tandemrl.experiments.config.user_modules import is_users_file
from tandemrl.experiments.storage.atomic import replacing


def pickle_policy(policy: nn.Module, path: Path) -> bool:
    """Writes the policy's pickle for MLflow, and returns whether it could. If not, it warns."""
    try:
        contents = pickled(policy)
    except Exception as error:
        warnings.warn(f"The policy cannot be pickled, so MLflow gets no model: {error}", stacklevel=2)
        return False
    with replacing(path) as scratch:
        scratch.write_bytes(contents)
    return True


def pickled(policy: nn.Module) -> bytes:
    """A CPU copy of the policy, for `torch.load`.

    Classes from the user's own files go in with their code, so that it loads without those files.
    """
    names = {type(module).__module__ for module in policy.modules()}
    pickle_module = ModuleType("cloudpickle")  # torch.save wants a module with a `Pickler`
    vars(pickle_module)["Pickler"] = cloudpickle.CloudPickler
    file = io.BytesIO()
    with contextlib.ExitStack() as stack:
        for name in names - {"__main__"}:
            module = sys.modules.get(name)
            if module and is_users_file(getattr(module, "__file__", None)):
                stack.enter_context(by_value(module))
        torch.save(copy.deepcopy(policy).cpu(), file, pickle_module=pickle_module)
    return file.getvalue()


@contextlib.contextmanager
def by_value(module: ModuleType) -> Iterator[None]:
    """A context in which cloudpickle takes the code of this module's classes and functions along."""
    with contextlib.ExitStack() as stack:
        if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
