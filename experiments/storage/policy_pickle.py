"""Pickles a policy, for MLflow and for the way back from a worker."""

import contextlib
import copy
import io
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from tandemrl.experiments.config.user_modules import is_users_file
from tandemrl.experiments.storage.atomic import replacing

if TYPE_CHECKING:
    from torch import nn


def pickle_policy(policy: "nn.Module", path: Path) -> None:
    try:
        contents = pickled(policy)
    except Exception as error:
        warnings.warn(f"The policy cannot be pickled, so MLflow gets no model: {error}", stacklevel=2)
        return
    with replacing(path) as scratch:
        scratch.write_bytes(contents)


def pickled(policy: "nn.Module") -> bytes:
    """A CPU copy. Classes from the user's own files go in whole, so that it loads without those files."""
    import cloudpickle
    import torch

    names = {type(module).__module__ for module in policy.modules()} - cloudpickle.list_registry_pickle_by_value()
    modules = (sys.modules.get(name) for name in names - {"__main__"})
    pickler, file = ModuleType("cloudpickle"), io.BytesIO()
    pickler.__dict__["Pickler"] = cloudpickle.CloudPickler
    with contextlib.ExitStack() as stack:
        for module in modules:
            if module and is_users_file(getattr(module, "__file__", None)):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        torch.save(copy.deepcopy(policy).cpu(), file, pickle_module=pickler)
    return file.getvalue()
