"""A policy on named arrays, as MLflow's `predict` calls it.

Each MLflow model carries a copy of this file, so it imports nothing of tandemrl's.
"""

import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def named(tree: Any, name: str) -> dict[str, Any]:
    """The leaves of nested dicts and tuples by their dotted paths, which begin with `name` unless that is empty."""
    if not (hasattr(tree, "items") or isinstance(tree, tuple | list)):
        return {name: tree}
    parts = tree.items() if hasattr(tree, "items") else enumerate(tree)
    leaves = [leaf for key, part in parts for leaf in named(part, _joined(name, key)).items()]
    if len(dict(leaves)) < len(leaves):
        raise ValueError(f"Two of the inputs {[path for path, _ in leaves]} have one name. Rename a key with a dot.")
    return dict(leaves)


def nested(like: Any, name: str, leaves: Mapping[str, Any]) -> Any:
    """The inverse of `named`: `leaves` in the structure of `like`."""
    if hasattr(like, "items"):
        return {key: nested(part, _joined(name, key), leaves) for key, part in like.items()}
    if isinstance(like, tuple | list):
        parts = [nested(part, _joined(name, index), leaves) for index, part in enumerate(like)]
        return getattr(like, "_make", type(like))(parts)
    return leaves[name]


def act(policy: nn.Module, obs: Any, carry: Any = None) -> Any:
    """The policy's actions without any extras or, if it is given a carry, a dict of "action" and the next "carry"."""
    if carry is not None:
        output = policy(obs, carry=carry)
        return {"action": output["action"], "carry": output["carry"]}
    output = policy(obs)
    return output["action"] if hasattr(output, "items") else output


def named_outputs(output: Any) -> dict[str, Tensor]:
    """What `act` returned, by the names that a deployed policy gives it."""
    if isinstance(output, dict):
        return {"action": output["action"], **named(output["carry"], "next_carry")}
    return {"action": torch.as_tensor(output)}


class ServedPolicy:
    """The object behind MLflow's `pyfunc` model.

    Args:
        interface: Has the observation's structure under "obs", and the start of its arrays' names under "obs_name".
    """

    def __init__(self, policy: Any, interface: dict[str, Any]) -> None:
        self._policy = policy
        self._interface = interface

    def get_raw_model(self) -> nn.Module:
        """The policy itself."""
        return self._policy

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        """The actions for an array of observations or a dict of named arrays. With memory, a dict of the outputs."""
        arrays = model_input if isinstance(model_input, Mapping) else {"obs": model_input}
        tensors = {name: torch.tensor(np.asarray(array)) for name, array in arrays.items()}
        obs = nested(self._interface["obs"], self._interface["obs_name"], tensors)
        carry = None
        if "initial_carry" in self._interface:
            carry = nested(self._policy.initial_carry(1), "carry", tensors)
        with torch.no_grad():
            outputs = {name: x.numpy(force=True) for name, x in named_outputs(act(self._policy, obs, carry)).items()}
        return outputs["action"] if carry is None else outputs


def _joined(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def _load_pyfunc(data_path: str) -> ServedPolicy:
    """MLflow calls this to load the model."""
    folder = Path(data_path)
    policy = pickle.loads((folder / "policy.pkl").read_bytes())
    return ServedPolicy(policy, json.loads((folder / "interface.json").read_bytes()))
