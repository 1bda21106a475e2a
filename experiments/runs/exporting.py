"""`export`: a saved run's policy as a file that runs without tandemrl."""

import contextlib
import os
from pathlib import Path
from typing import Any

import torch

from tandemrl._errors import InputError
from tandemrl.bridge.rollout import stepwise
from tandemrl.bridge.rollout.policy import Policy
from tandemrl.bridge.vector import make_vec
from tandemrl.experiments.deploy import formats
from tandemrl.experiments.deploy.interface import Inputs, describe
from tandemrl.experiments.evaluation.policies import evaluating, initial_carry, without_extras
from tandemrl.experiments.runs.loading import SavedRun, open_run
from tandemrl.experiments.storage import atomic

CHECKED_STATES = 256
_MOST_ENVS = 8
_WRITERS = {".onnx": formats.write_onnx, ".pt2": formats.write_pt2}


def export(
    run_dir: str | os.PathLike[str], file: str | os.PathLike[str], *, best: bool = False, trust_code: bool = False
) -> Path:
    """Writes a run's policy as a file that needs neither tandemrl nor JAX, and takes any batch size.

    The file holds the policy's normalisers, masking and memory. It is checked against the policy, on states that the
    policy reaches in its env, before it takes the place of any file of that name.

    Args:
        run_dir: The run's folder.
        file: Its suffix chooses the format: ".onnx", or ".pt2" for a `torch.export` program.
        best: Exports the policy that scored best under `eval_every`, not the last one.
        trust_code: Allows the code that the run names to be run, as in `load`.

    Returns:
        The file's path.

    Raises:
        RunError: The policy cannot be exported, or the file does not act as it does. Nothing has been written.
    """
    path = Path(file).expanduser()
    write_policy(Path(run_dir).expanduser(), path, best, trust_code)
    return path


def write_policy(folder: Path, path: Path, best: bool, trust_code: bool) -> dict[str, Any]:
    """Does what `export` says, and returns the file's interface, with the run's `frame_stack` and `action_repeat`."""
    write = _WRITERS.get(path.suffix.lower())
    if write is None:
        raise InputError(f"The file's suffix chooses the format, so it must be .onnx or .pt2, not {path.name!r}.")
    if path.is_dir():
        raise InputError(f"{path} is a folder.")
    if write is formats.write_onnx:
        formats.require_onnx()
    saved = open_run(folder, "cpu", trust_code, best)
    played = _played(saved).needed_by(saved.policy)
    options = saved.settings.run
    interface = describe(saved.policy, played)
    interface |= {"env_id": options.env_id, "frame_stack": options.frame_stack, "action_repeat": options.action_repeat}
    metadata = {name: value for name, value in interface.items() if name not in ("obs", "obs_name")}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic.replacing(path) as scratch:
            formats.check(write(saved.policy, played, metadata, scratch), saved.policy, played)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    return interface


def _played(saved: SavedRun) -> Inputs:
    """The policy's inputs in the first steps of some episodes, as one batch."""
    count = min(saved.settings.num_envs, _MOST_ENVS)
    seen: list[Inputs] = []
    act = without_extras(saved.policy)

    def noting(obs: Any, **memory: Any) -> dict[str, Any]:
        seen.append(Inputs(obs, memory.get("carry")).first(count))
        return act(obs, **memory)

    with contextlib.closing(make_vec(saved.env, count, device="cpu")) as envs, evaluating(saved.policy, 0, envs.device):
        envs.reset(seed=0)
        player = Policy(noting, envs.actions, initial_carry(saved.policy, envs.num_envs), envs.device)
        steps = stepwise.play(envs, player, player.initial_carry, {})
        while len(seen) * count < CHECKED_STATES:
            next(steps)
    rows = [inputs.named() for inputs in reversed(seen)]  # The smaller batches are then of states with a history.
    return seen[0].like({name: torch.cat([row[name] for row in rows]) for name in rows[0]}).first(CHECKED_STATES)
