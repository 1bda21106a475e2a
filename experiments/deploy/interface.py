"""What a deployed policy takes and returns, worked out from examples of its inputs."""

import contextlib
import copy
import re
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from tandemrl.agents.observations import PRIVILEGED
from tandemrl.experiments.deploy.serving import act, named, named_outputs, nested
from tandemrl.experiments.evaluation.policies import evaluating, initial_carry

_TAKEN = re.compile(r"|action|(next_)?carry(\..*)?")
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Inputs:
    """A batch of a policy's inputs, on the CPU. `carry` is None for a policy without memory."""

    obs: Any
    carry: Any = None

    @property
    def obs_name(self) -> str:
        """What the observation's names begin with. The parts of a dict go by their keys alone, unless one is taken."""
        return "" if isinstance(self.obs, dict) and not any(map(_TAKEN.fullmatch, self.obs)) else "obs"

    def named(self) -> dict[str, Tensor]:
        """Each tensor by the name of its input."""
        return named(self.obs, self.obs_name) | ({} if self.carry is None else named(self.carry, "carry"))

    def like(self, tensors: dict[str, Tensor]) -> Self:
        """Inputs of the same structure, from what `named` gives."""
        carry = None if self.carry is None else nested(self.carry, "carry", tensors)
        return replace(self, obs=nested(self.obs, self.obs_name, tensors), carry=carry)

    def first(self, rows: int) -> Self:
        """A copy of the first rows."""
        return self.like({name: tensor[:rows].clone() for name, tensor in self.named().items()})

    def outputs_of(self, policy: nn.Module) -> dict[str, Tensor]:
        """What the policy returns for these inputs, by name. It runs on copies, and on a fixed seed."""
        with evaluating(policy, 0, _CPU):
            return named_outputs(act(policy, *copy.deepcopy((self.obs, self.carry))))

    def needed_by(self, policy: nn.Module) -> Self:
        """These inputs without the privileged state, if the policy does not use it."""
        if isinstance(self.obs, dict) and PRIVILEGED in self.obs:
            fewer = replace(self, obs={key: part for key, part in self.obs.items() if key != PRIVILEGED})
            with contextlib.suppress(Exception):  # It may miss the key in any way.
                torch.testing.assert_close(fewer.outputs_of(policy), self.outputs_of(policy), equal_nan=True)
                return fewer
        return self


def describe(policy: nn.Module, example: Inputs) -> dict[str, Any]:
    """The policy's interface, as JSON can hold it. A shape leaves out the batch axis, as does the initial carry."""
    interface = {
        "inputs": _types(example.named()),
        "outputs": _types(example.outputs_of(policy)),
        "obs": nested(example.obs, "obs", dict.fromkeys(named(example.obs, "obs"))),
        "obs_name": example.obs_name,
    }
    if example.carry is not None:
        interface["initial_carry"] = {
            name: x[0].tolist() for name, x in named(initial_carry(policy, 1), "carry").items()
        }
    return interface


def _types(tensors: dict[str, Tensor]) -> dict[str, dict[str, Any]]:
    return {name: {"dtype": x.numpy(force=True).dtype.name, "shape": list(x.shape[1:])} for name, x in tensors.items()}
