"""Leaves a finished run's policy in its folder, from where the sidecar takes it to MLflow."""

from pathlib import Path

from torch import nn

from tandemrl.agents.spec import EnvSpaces
from tandemrl.experiments.storage import run_folder
from tandemrl.experiments.storage.policy_pickle import pickle_policy


def stage_model(policy: nn.Module, spaces: EnvSpaces, folder: Path) -> None:
    """Writes the policy into the run's `folder`, as the file from which MLflow's model is made."""
    pickle_policy(policy, folder / run_folder.MODEL)
