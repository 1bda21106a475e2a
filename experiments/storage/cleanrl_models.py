"""Reading and writing CleanRL's `.cleanrl_model` files, for DQN, DDPG and TD3.

DQN's is one state dict, of a `Sequential` named `network`. The others are tuples of state dicts: the actor's, with
the buffers `action_scale` and `action_bias`, then each critic's.
"""

from pathlib import Path
from typing import Any

import gymnasium
import torch
from gymnasium import spaces
from torch import Tensor, nn

from tandemrl._errors import InputError, unknown
from tandemrl.agents.networks import ActionRange, Greedy, Vector, mlp
from tandemrl.experiments.storage.atomic import replacing
from tandemrl.jaxenvs.core import Env

SUFFIX = ".cleanrl_model"
_AGENTS = ("dqn", "ddpg", "td3")
_ACTOR_LAYERS = ("fc1", "fc2", "fc_mu")
_CRITIC_LAYERS = ("fc1", "fc2", "fc3")

Weights = dict[str, Tensor]


def read(path: Path, agent: str, env: Env) -> nn.Module:
    """The greedy policy in a file that CleanRL's `agent` saved, checked against the spaces of `env`."""
    agent = agent.lower().removesuffix("_continuous_action")
    if agent not in _AGENTS:
        raise unknown("agent for a CleanRL model", agent, _AGENTS)
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise InputError(f"{path} is damaged, or holds something other than tensors.") from error
    try:
        weights = saved if agent == "dqn" else saved[0]
        names = [key.removesuffix(".weight") for key in weights if key.endswith(".weight")]
        shapes = [(weights[f"{name}.weight"].shape) for name in names]
        head = mlp(shapes[0][1], [rows for rows, _ in shapes[:-1]], shapes[-1][0], "relu")
        expected = [f"network.{2 * index}" for index in range(len(names))] if agent == "dqn" else _ACTOR_LAYERS
        head.load_state_dict(
            {
                f"{2 * i}.{kind}": weights[f"{name}.{kind}"]
                for i, name in enumerate(expected)
                for kind in ("weight", "bias")
            }
        )
        bounds = [] if agent == "dqn" else [weights[name].flatten() for name in ("action_bias", "action_scale")]
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        raise InputError(f"{path} does not hold the networks of CleanRL's {agent.upper()}. Check --agent.") from None

    space = env.action_space
    sizes = shapes[0][1], shapes[-1][0]
    kind = spaces.Discrete if agent == "dqn" else spaces.Box
    inputs = env.observation_space.shape
    if not isinstance(space, kind) or inputs is None or (torch.Size(inputs).numel(), spaces.flatdim(space)) != sizes:
        raise InputError(
            f"The model in {path} maps {sizes[0]} inputs to {sizes[1]} outputs for a {kind.__name__}, "
            f"but the env has observations of shape {inputs} and the actions {space}. Check --env-id."
        )
    if isinstance(space, spaces.Discrete):
        return Greedy(nn.Sequential(Vector(None), head), int(space.start)).eval()
    assert isinstance(space, spaces.Box)
    scaled = ActionRange(space)
    scaled.centre, scaled.radius = (bound.reshape(space.shape) for bound in bounds)
    return nn.Sequential(Vector(None), head, nn.Tanh(), scaled).eval()


def obstacle(agent: str, values: dict[str, Any], observation_space: gymnasium.Space) -> str | None:
    """The reason why a run with these options cannot be saved in CleanRL's layout, or None if it can."""
    if agent not in _AGENTS:
        return "CleanRL's model file is written for DQN, DDPG and TD3 only"
    plain = values["activation"] == "relu" and (agent == "dqn" or len(values["hidden_sizes"]) == 2)
    if not plain or any(
        values.get(name) for name in ("network", "dueling", "layer_norm", "scale_obs", "normalize_obs")
    ):
        return "These networks differ from those of --preset cleanrl"
    if not isinstance(observation_space, spaces.Box) or len(observation_space.shape) != 1:
        return "CleanRL's networks take vectors"
    return None


def write(path: Path, agent: str, state: dict[str, Any]) -> None:
    """Saves the networks in `state`, which is the agent's `Progress.state_dict()`, under CleanRL's names."""
    saved: Weights | tuple[Weights, ...]
    if agent == "dqn":
        q = _in_the_envs_units(state["q"], "")
        saved = {key.replace("head", "network"): value.cpu() for key, value in q.items() if key.startswith("head")}
    else:
        actor = _renamed(state["actor"], "", _ACTOR_LAYERS)
        for theirs, ours in (("action_scale", "radius"), ("action_bias", "centre")):
            bound = state["actor"][f"range.{ours}"].cpu()
            actor[theirs] = bound[None] if agent == "ddpg" else bound  # its DDPG reads the batched action space
        critics = [("critic", "")] if agent == "ddpg" else [("critics", "first."), ("critics", "second.")]
        saved = actor, *(_renamed(state[part], prefix, _CRITIC_LAYERS) for part, prefix in critics)
    with replacing(path) as scratch, scratch.open("wb") as file:
        torch.save(saved, file)


def _renamed(weights: Weights, prefix: str, layers: tuple[str, ...]) -> Weights:
    weights = _in_the_envs_units(weights, prefix, takes_actions=layers is _CRITIC_LAYERS)
    return {
        f"{name}.{kind}": weights[f"{prefix}head.{2 * index}.{kind}"].cpu()
        for index, name in enumerate(layers)
        for kind in ("weight", "bias")
    }


def _in_the_envs_units(weights: Weights, prefix: str, takes_actions: bool = False) -> Weights:
    """One network's weights, with any rescaling of its inputs folded into its first layer, since CleanRL's has none."""
    weight, bias = weights[f"{prefix}head.0.weight"], weights[f"{prefix}head.0.bias"]
    gain, shift = torch.ones_like(weight[0]), torch.zeros_like(weight[0])
    if (obs_gain := weights.get(f"{prefix}encoder.gain")) is not None:
        gain[: len(obs_gain)] = obs_gain
        shift[: len(obs_gain)] = weights[f"{prefix}encoder.shift"]
    if takes_actions and (radius := weights.get(f"{prefix}range.radius")) is not None:
        gain[-radius.numel() :] = 1 / radius.flatten()
        shift[-radius.numel() :] = -(weights[f"{prefix}range.centre"] / radius).flatten()
    return weights | {f"{prefix}head.0.weight": weight * gain, f"{prefix}head.0.bias": bias + weight @ shift}
