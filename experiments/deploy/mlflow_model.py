"""Leaves a finished run's policy in its folder, from where the sidecar takes it to MLflow."""

import copy
import importlib.metadata
import json
import warnings
import zipfile
from pathlib import Path
from typing import Any

import gymnasium
import jax
import numpy as np
import torch
from torch import nn

from tandemrl.agents.observations import MASK
from tandemrl.experiments.deploy.interface import Inputs, describe
from tandemrl.experiments.deploy.standalone import standalone_pickle
from tandemrl.experiments.evaluation.policies import initial_carry
from tandemrl.experiments.storage import atomic, run_folder
from tandemrl.experiments.storage.policy_pickle import pickle_policy
from tandemrl.jaxenvs.spaces import space_structs

_ROWS = 3
_LARGEST_SAMPLE = 1000


def stage_model(policy: nn.Module, observation_space: gymnasium.Space, folder: Path) -> None:
    """Writes the files from which MLflow's model is made: one for its PyTorch flavour, and one for serving."""
    for name in run_folder.MODEL_FILES:  # An extended run may have those of its earlier end.
        (folder / name).unlink(missing_ok=True)
    if not pickle_policy(policy, folder / run_folder.MODEL):
        return
    try:
        policy = copy.deepcopy(policy).cpu()
        example = Inputs(_samples(observation_space), initial_carry(policy, _ROWS)).needed_by(policy)
        pickled, packages = standalone_pickle(policy, example)
        interface = describe(policy, example) | {"requirements": _distributions(packages)}
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        warnings.warn(f"MLflow's model will need tandemrl to be served, and has no signature ({reason}).", stacklevel=2)
        return
    with atomic.replacing(folder / run_folder.SERVED_MODEL) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        archive.writestr("policy.pkl", pickled)
        archive.writestr("interface.json", json.dumps(interface))


def _samples(space: gymnasium.Space) -> Any:
    """A few observations in the dtypes that a policy gets, with every action legal."""
    space = copy.deepcopy(space)
    space.seed(0)

    def batch(struct: Any, *rows: Any) -> torch.Tensor:
        values = np.stack(rows)
        if values.dtype.kind == "f":
            values = np.nan_to_num(values).clip(-_LARGEST_SAMPLE, _LARGEST_SAMPLE)
        return torch.from_numpy(values.astype(struct.dtype))

    obs = jax.tree.map(batch, space_structs(space), *(space.sample() for _ in range(_ROWS)))
    if isinstance(obs, dict) and isinstance(obs.get(MASK), torch.Tensor):
        obs[MASK].fill_(1)
    return obs


def _distributions(packages: set[str]) -> list[str]:
    """The names under which pip knows these packages. Looking that up is slow, so it is done only for the user's."""
    usual = packages & {"torch", "numpy", "cloudpickle"}
    known = importlib.metadata.packages_distributions() if packages != usual else {}
    return sorted(usual | {name for package in packages - usual for name in known.get(package, ())})
