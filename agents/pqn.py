"""Parallelised Q-network. Gallici et al., "Simplifying deep temporal difference learning", 2025.

Q-learning with no replay memory and no target network. Many envs make the samples varied, and LayerNorm keeps the
bootstrap stable. Each rollout is fitted to its own λ-returns (Peng and Williams, 1996), then thrown away:

    V(s) = max_a Q(s, a), over the actions that any mask allows
    G_t = r_t + γ (1 - terminated_t) ((1 - λ) V(s_t+1) + λ G_t+1)                                 (1)
    L = mean of (Q(s_t, a_t) - G_t)²                                                              (2)

Where an episode meets its time limit, or the rollout ends, there is no G_t+1, and V(s_t+1) takes its place.
In self-play, γ has a minus sign where the other player moves next.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from gymnasium.spaces import Discrete
from tensordict import TensorDict
from torch import Tensor, nn

from tandemrl import Collector, Progress
from tandemrl.agents import learning
from tandemrl.agents.learning import Metrics, Round, discounted_sums, episodes
from tandemrl.agents.networks import Choices, Greedy, Observation, encoder, mlp, observe_all, only_legal, random_legal
from tandemrl.agents.spec import (
    AgentSpec,
    EnvSpaces,
    Sizes,
    VectorEnv,
    check_minibatches,
    check_options,
    discrete_actions,
)


@dataclass(frozen=True, kw_only=True)
class Config:
    """PQN's options. Each field is a flag, and the docstring under it is the flag's help."""

    seed: int = 1
    """The seed of the initial weights, the envs and the exploration."""
    total_timesteps: int = 500_000
    """The number of transitions to collect, summed over envs."""
    schedule_timesteps: int | None = None
    """The run's length as the epsilon and learning rate schedules see it (default: total_timesteps)."""
    num_envs: int = 32
    """The number of envs that step together."""
    num_steps: int = 32
    """The number of steps that each env takes in one rollout."""
    jit: bool = False
    """Compile each round, with its rollout and updates, by tandemrl.jit."""
    network: str | None = None
    """Your own observation encoder, as "module:Class". It is built as Class(observation_space)."""
    hidden_sizes: tuple[int, ...] = (120, 84)
    """The widths of the hidden layers between the encoder and the Q-values."""
    activation: Literal["relu", "tanh", "silu"] = "relu"
    """The activation function of the hidden layers. A LayerNorm comes before each."""
    scale_obs: bool = False
    """Map each value of a vector observation that has finite bounds to [-1, 1]."""
    normalize_obs: bool = False
    """Standardise float observations by running statistics, which are saved with the policy."""
    gamma: float = 0.99
    """The discount factor."""
    q_lambda: float = 0.65
    """The λ of the λ-returns: 0 gives one-step targets, and 1 sums the rewards to the end of the rollout."""
    learning_rate: float = 5e-4
    """Adam's learning rate."""
    anneal_lr: bool = True
    """Lower the learning rate linearly to 0 over the run."""
    max_grad_norm: float = 10.0
    """Clip the gradient to this norm; 0 turns clipping off."""
    num_minibatches: int = 8
    """The number of minibatches that a rollout is cut into. Each gives one update."""
    update_epochs: int = 4
    """The number of passes over each rollout."""
    start_e: float = 1.0
    """Epsilon, the chance of a random action, at the start of the run."""
    end_e: float = 0.05
    """Epsilon, the chance of a random action, once it has finished falling."""
    exploration_fraction: float = 0.2
    """The share of the run over which epsilon falls from start_e to end_e."""

    def __post_init__(self) -> None:
        check_options(
            self,
            positive="total_timesteps schedule_timesteps num_envs num_steps hidden_sizes learning_rate "
            "num_minibatches update_epochs",
            non_negative="seed max_grad_norm",
            fraction="gamma q_lambda start_e end_e exploration_fraction",
        )
        check_minibatches(self)


@torch.no_grad()
def lambda_returns(q: nn.Module, rollout: TensorDict, gamma: float, q_lambda: float) -> Tensor:
    """The λ-returns G of (1), of shape [steps, envs].

    Args:
        q: The Q-network.
        rollout: Transitions of shape [steps, envs], whose "value" is V of their "obs".
        gamma: The discount γ.
        q_lambda: λ.
    """
    # V(s_t+1) is the next row's value, except where a time limit or the rollout's end cuts the episode off.
    cut = rollout["truncated"].clone()
    cut[-1] = True
    next_value = rollout["value"].roll(-1, 0)
    next_value = learning.replace_where(
        cut, next_value, lambda obs: only_legal(q(obs), obs).amax(1), rollout["next_obs"]
    )

    discount = learning.discounts(rollout, gamma)
    trace = q_lambda * discount * ~cut  # the weight of G_t+1
    return discounted_sums(rollout["reward"] + (discount - trace) * next_value, trace)  # (1)


def build_policy(config: Config, spaces: EnvSpaces | VectorEnv) -> Greedy:
    """The untrained policy: observations in, greedy actions out."""
    space = discrete_actions("PQN", spaces.single_action_space)
    body, features = encoder(
        spaces.single_observation_space,
        config.network,
        config.scale_obs,
        normalize=config.normalize_obs,
        for_policy=True,
        masked=True,
    )
    head = mlp(features, config.hidden_sizes, int(space.n), config.activation, layer_norm=True)
    return Greedy(nn.Sequential(body, head), int(space.start))


@dataclass(frozen=True, kw_only=True)
class PQN:
    """The pieces that `build` makes and `train` drives."""

    policy: Greedy
    optimizer: torch.optim.Optimizer
    collector: Collector
    """Plays ε-greedily, and records each observation's "value". Its `collect` takes `epsilon`."""
    update: Callable[[TensorDict], dict[str, Tensor]]
    """Makes one gradient step on a minibatch, and returns its metrics."""
    choices: Choices
    """Its `check` finds a state in which the env's action mask allows nothing."""
    parts: dict[str, Any]
    """All that has a state to save, by its key in a checkpoint."""


def build(config: Config, envs: VectorEnv) -> PQN:
    """Seeds torch, and makes the network, optimizer and functions. It neither collects nor learns."""
    torch.manual_seed(config.seed)
    greedy = build_policy(config, envs).to(envs.device)
    q = greedy.q
    parameters = learning.trainable(q)
    optimizer = torch.optim.Adam(parameters, config.learning_rate, fused=True)
    choices = Choices(envs.single_observation_space, envs.single_action_space).to(envs.device)

    def act(obs: Observation, epsilon: Tensor) -> dict[str, Tensor]:
        values = only_legal(q(obs), obs)
        best = values.argmax(1)
        explore = torch.rand(best.shape, device=best.device) < epsilon
        chosen = torch.where(explore, random_legal(obs, best, choices.size), best)
        return {"action": chosen + greedy.first_action, "value": values.amax(1)}

    def update(batch: TensorDict) -> dict[str, Tensor]:
        values = q(batch["obs"])
        value = values.gather(1, batch["action"].unsqueeze(1) - greedy.first_action).squeeze(1)
        loss = F.mse_loss(value, batch["return"])  # (2)
        learning.descend(optimizer, loss, parameters, config.max_grad_norm)
        return {"losses/td_loss": loss.detach(), "losses/q_values": value.detach().mean()}

    collector = Collector(envs, act, config.num_steps, seed=config.seed)
    parts = {"q": q, "optimizer": optimizer, "collector": collector}
    return PQN(policy=greedy, optimizer=optimizer, collector=collector, update=update, choices=choices, parts=parts)


def play_round(config: Config, agent: PQN, learn: Callable[..., Metrics], epsilon: float) -> Metrics:
    """Collects a rollout and learns. With --jit this can be one compiled program, whose numbers come as 0-d tensors.

    Args:
        learn: Calls `agent.update` on each of some minibatches.
        epsilon: The chance of a random action.
    """
    agent.policy.eval()
    rollout = agent.collector.collect(epsilon=epsilon)
    agent.choices.check(rollout)
    rollout["return"] = lambda_returns(agent.policy.q, rollout, config.gamma, config.q_lambda)
    agent.policy.train()

    samples = rollout.select("obs", "action", "return")
    losses = learn(learning.shuffled_batches(samples, config.update_epochs, config.num_minibatches))
    if config.normalize_obs:
        observe_all(agent.parts.values(), rollout["obs"])
    return episodes(rollout) | losses


def train(config: Config, envs: VectorEnv, state: dict[str, Any] | None = None) -> Iterator[Progress]:
    """The training loop. It yields at first and after each block of rounds, and continues from `state` if given one."""
    agent = build(config, envs)
    learn = learning.updater(agent.update, config.jit)
    play = Round(partial(play_round, config, agent, learn), envs, config.jit, config.total_timesteps)
    rollout_size = config.num_steps * envs.num_envs
    step = 0
    updates = 0
    if state is not None:
        learning.load_parts(agent.parts, envs.device, state)
        step = state["step"]
        updates = state["updates"]

    def state_dict() -> dict[str, Any]:
        return learning.save_parts(agent.parts, envs.device, step=step, updates=updates)

    yield Progress(step=step, updates=updates, metrics={}, policy=agent.policy, state_dict=state_dict)
    while step < config.total_timesteps:
        steps = play.plan(step, rollout_size)  # the next block: each round's first step
        epsilon = learning.epsilon_at(config, steps)
        if config.anneal_lr:
            play.set_learning_rate(agent.optimizer, config.learning_rate * learning.share_left(config, steps))
        metrics = play(epsilon) | {"charts/epsilon": epsilon}
        step += len(steps) * rollout_size
        updates += len(steps) * config.update_epochs * config.num_minibatches
        yield Progress(step=step, updates=updates, metrics=metrics, policy=agent.policy, state_dict=state_dict)


def sizes(config: Config) -> Sizes:
    """How many transitions the agent handles at a time."""
    rollout = config.num_envs * config.num_steps
    return Sizes(rollout=rollout, drawn=config.update_epochs * rollout)


SPEC = AgentSpec(action_spaces=(Discrete,), build_policy=build_policy, sizes=sizes, self_play=True)
