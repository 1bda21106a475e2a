"""`--init-from`: putting another run's networks and normalisers into a new agent's state."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from tandemrl._errors import InputError
from tandemrl.agents.action_ranges import RESCALES, real_bounds
from tandemrl.experiments.config.settings import RunOptions, Settings
from tandemrl.experiments.storage import run_folder, study_folder
from tandemrl.experiments.storage.checkpoints import read_checkpoint
from tandemrl.jaxenvs.adapters.host import HostEnv
from tandemrl.jaxenvs.core import Env

_OF_THE_ENV = {"centre", "radius", "low", "high", "action_scale", "action_bias", "discounted"}
"""Buffers that the new run keeps: its env's action bounds, under our names and CleanRL's, and its episodes' returns."""

Weights = Mapping[str, Tensor]
"""A module's state dict."""
_Range = tuple[Tensor, Tensor]
"""A centre and a radius."""


class WarmStart:
    """The saved run that a new one starts from. Reading it runs none of the code that it names."""

    def __init__(self, settings: Settings) -> None:
        path = self._path = Path(str(settings.run.init_from))
        if not path.exists():
            raise InputError(f"--init-from names {path}, which does not exist.")
        study_folder.refuse_as_run(path)
        folder, name = (path.parent, path.name) if path.is_file() else (path, run_folder.CHECKPOINT)
        config = run_folder.read_config(folder)
        if path.is_file() and path.suffix != ".pt":
            raise InputError(f"--init-from takes a run's folder or its {run_folder.BEST}, not {path}.")
        self._checkpoint = read_checkpoint(folder, name)
        self._env_id = config.get("env_id")
        self._advice = f"To take that run's options too, add --config {folder / run_folder.CONFIG}."
        self._config = {"squash_actions": False} | config
        for name in ("activation", "squash_actions"):  # The weights would fit, and compute something else.
            theirs, ours = self._config.get(name), settings.values.get(name)
            if None not in (theirs, ours) and theirs != ours:
                flag = f"--{name.replace('_', '-')}"
                raise InputError(f"{path} was trained with {flag} {theirs}, not {ours}. {self._advice}")

    def with_its_rules(self, options: RunOptions, env: Env) -> RunOptions:
        """The new run's options, with any older rules by which the saved networks were built. No mask is ignored."""
        has_mask = isinstance(env, HostEnv) and env.mask_space is not None
        return replace(
            options,
            legacy_spaces=options.legacy_spaces or bool(self._config["legacy_spaces"]),
            shapes_only=options.shapes_only or (bool(self._config["shapes_only"]) and not has_mask),
        )

    def policy(self, untrained: Weights) -> Weights:
        """The saved policy's state dict, for the policy that has `untrained`."""
        return self._fitted(untrained, self._checkpoint["policy"], "policy", untrained)

    def state(self, untrained: dict[str, Any], untrained_policy: Weights) -> dict[str, Any] | None:
        """A new agent's state with the saved networks in it, or None if there are none to put there.

        A network takes the saved one of its name. Failing that, a copy of the policy, such as a target network, takes
        the saved policy. Any other stays untrained, as a critic does when the policy alone was saved.
        """
        policy = self.policy(untrained_policy)
        saved = dict(_networks(self._checkpoint.get("state", {})))
        changed = False
        for path, network in _networks(untrained):
            if path in saved:
                weights = self._fitted(network, saved[path], path, untrained_policy)
            else:
                weights = {name: policy[twin] for name, twin in _twins(network, untrained_policy).items()}
            network.update(weights)
            changed |= bool(weights)
        return untrained if changed else None

    def _fitted(self, untrained: Weights, saved: Weights, owner: str, untrained_policy: Weights) -> Weights:
        own = {name: value for name, value in untrained.items() if name.rpartition(".")[2] in _OF_THE_ENV}
        for name in (*untrained, *saved):
            if name.rpartition(".")[2] in _OF_THE_ENV:
                continue
            ours, theirs = (_described(weights, name) for weights in (untrained, saved))
            if ours != theirs:
                raise InputError(
                    f"The networks in {self._path} do not fit this run's: {owner}.{name} {theirs} there, and {ours} "
                    f"here. The spaces must be those of {self._env_id}, and the networks' options alike. {self._advice}"
                )
        fitted = {name: own[name] if name in own else saved[name] for name in untrained}
        old, new = map(_bounds, (self._checkpoint["policy"], untrained_policy))
        for path, notes in getattr(untrained, "_metadata", {}).items():
            if old and new and notes.get(RESCALES):
                names = [f"{path}.range.{name}".lstrip(".") for name in ("centre", "radius")]
                moved = _moved(saved.get(names[0], 0), saved.get(names[1], 1), old, new)
                if names[0] in untrained or (moved[0] != 0).any() or (moved[1] != 1).any():
                    fitted |= zip(names, moved, strict=True)
        return fitted


def _bounds(policy: Weights) -> _Range | None:
    """The range of the actions that a policy plays, if they are continuous."""
    buffers = {name.rpartition(".")[2]: value for name, value in policy.items()}
    if buffers.keys() >= {"low", "high"}:
        low, high = (buffers[name].cpu().double() for name in ("low", "high"))
        return (high + low) / 2, (high - low) / 2
    if buffers.keys() >= {"centre", "radius"}:
        return buffers["centre"].cpu().double(), buffers["radius"].cpu().double()
    return None


def _moved(centre: Any, radius: Any, old: _Range, new: _Range) -> _Range:
    """An `ActionRange` that gives the same share of the new bounds as the given one did of the old ones.

    An action that lacks a bound in either env stays as it was.
    """
    bounded = torch.from_numpy(np.asarray(_is_bounded(*old) & _is_bounded(*new)))
    gain = torch.where(bounded, new[1] / old[1], 1)
    shift = torch.where(bounded, new[0] - gain * old[0], 0)
    return (shift + gain * centre).float(), (gain * radius).float()


def _is_bounded(centre: Tensor, radius: Tensor) -> np.ndarray:
    centre, radius = centre.nan_to_num(0, 0, 0), radius.nan_to_num(0, 0, 0)
    low, high = real_bounds(Box(np.asarray(centre - radius), np.asarray(centre + radius), dtype=np.float64))
    return np.isfinite(high - low) & (high > low)


def _described(weights: Weights, name: str) -> str:
    return f"has shape {list(getattr(weights[name], 'shape', ()))}" if name in weights else "is absent"


def _networks(tree: Any, path: str = "") -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Each module's state dict in an agent's state, with its dotted path. Torch marks those with `_metadata`."""
    if isinstance(tree, dict) and (hasattr(tree, "_metadata") or any(map(_is_weight, tree.items()))):
        yield path, tree
    elif isinstance(tree, dict | list | tuple):
        for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            if key not in ("replay", "collector"):
                yield from _networks(part, f"{path}.{key}" if path else str(key))


def _is_weight(entry: tuple[Any, Any]) -> bool:
    name, value = entry
    return str(name).endswith(".weight") and isinstance(value, Tensor)


def _twins(network: Weights, policy: Weights) -> dict[str, str]:
    """If one of two untrained modules holds a copy of the other, the policy's name for each tensor that they share."""
    for offset in range(abs(len(network) - len(policy)) + 1):
        ours = list(network)[offset if len(network) > len(policy) else 0 :]
        theirs = list(policy)[offset if len(policy) > len(network) else 0 :]
        pairs = dict(zip(ours, theirs, strict=False))
        if all(_same(network[name], policy[twin]) for name, twin in pairs.items()):
            return pairs if any(map(_is_weight, network.items())) else {}
    return {}


def _same(first: object, second: object) -> bool:
    return isinstance(first, Tensor) and isinstance(second, Tensor) and torch.equal(first.cpu(), second.cpu())
