"""Deep Q-learning. Mnih et al., "Human-level control through deep reinforcement learning", 2015.

Q(s, a) is fitted to a target from a trailing copy Q' of itself, over transitions drawn from a replay memory:

    y = r + γ (1 - terminated) max_a' Q'(s', a')                                                  (1)
    L = mean of (Q(s, a) - y)², or its Huber form                                                 (2)

Options:
    double    y takes Q'(s', argmax_a' Q(s', a')), which overestimates less. Van Hasselt et al., 2016.      (3)
    dueling   Q(s, a) = V(s) + A(s, a) - mean_a A(s, a). Wang et al., 2016.                                 (4)
    n_step    r becomes the discounted sum of the next n rewards, s' the state after them, and γ becomes γⁿ.

A time limit is not a terminal state, so (1) bootstraps through `truncated`. With an action mask, every max and
argmax is over the legal actions, and so is exploration.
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

from tandemrl import Collector, Progress, ReplayBuffer
from tandemrl.agents import learning
from tandemrl.agents.learning import Count, Metrics, Round, episodes
from tandemrl.agents.networks import Choices, Greedy, Observation, encoder, mlp, observe_all, only_legal, random_legal
from tandemrl.agents.spec import AgentSpec, EnvSpaces, Sizes, VectorEnv, check_options, discrete_actions


@dataclass(frozen=True, kw_only=True)
class Config:
    """DQN's options. Each field is a flag, and the docstring under it is the flag's help."""

    seed: int = 1
    """The seed of the initial weights, the envs and the exploration."""
    total_timesteps: int = 500_000
    """The number of transitions to collect, summed over envs."""
    schedule_timesteps: int | None = None
    """The run's length as the epsilon and learning rate schedules see it (default: total_timesteps)."""
    num_envs: int = 32
    """The number of envs that step together."""
    num_steps: int = 16
    """The number of steps that each env takes in one rollout."""
    jit: bool = False
    """Compile each round, with its rollout and updates, by tandemrl.jit."""
    network: str | None = None
    """Your own observation encoder, as "module:Class". It is built as Class(observation_space)."""
    hidden_sizes: tuple[int, ...] = (120, 84)
    """The widths of the hidden layers between the encoder and the Q-values."""
    activation: Literal["relu", "tanh", "silu"] = "relu"
    """The activation function of the hidden layers."""
    layer_norm: bool = False
    """Put a LayerNorm before the activation of each hidden layer."""
    scale_obs: bool = False
    """Map each value of a vector observation that has finite bounds to [-1, 1]."""
    normalize_obs: bool = False
    """Standardise float observations by running statistics, which are saved with the policy."""
    dueling: bool = False
    """Use a dueling network, which splits Q into a state value and an advantage for each action."""
    double: bool = False
    """Use double Q-learning: the online network chooses the next action, and the target network values it."""
    n_step: int = 1
    """The number of rewards that a TD target sums before it bootstraps."""
    gamma: float = 0.99
    """The discount factor."""
    loss: Literal["mse", "huber"] = "mse"
    """The loss function applied to the TD error."""
    optimizer: Literal["adam", "rmsprop"] = "adam"
    """The optimizer. RMSprop has the original DQN's settings: centred, with decay 0.95 and epsilon 0.01."""
    learning_rate: float = 2.5e-4
    """The optimizer's learning rate."""
    anneal_lr: bool = False
    """Lower the learning rate linearly to 0 over the run."""
    max_grad_norm: float = 0.0
    """Clip the gradient to this norm; 0 turns clipping off."""
    buffer_size: int = 100_000
    """The number of transitions that the replay memory holds."""
    batch_size: int = 128
    """The number of transitions that one update samples from the replay memory."""
    learning_starts: int = 10_000
    """The number of transitions to collect before the first update."""
    train_frequency: int = 10
    """The number of transitions between one round of updates and the next."""
    gradient_steps: int = 1
    """The number of updates in each round of updates."""
    target_network_frequency: int = 500
    """The number of transitions between updates of the target network."""
    tau: float = 1.0
    """The share of the way that a target update moves the target network to the online one; 1 copies it."""
    start_e: float = 1.0
    """Epsilon, the chance of a random action, at the start of the run."""
    end_e: float = 0.05
    """Epsilon, the chance of a random action, once it has finished falling."""
    exploration_fraction: float = 0.5
    """The share of the run over which epsilon falls from start_e to end_e."""

    def __post_init__(self) -> None:
        check_options(
            self,
            positive="total_timesteps schedule_timesteps num_envs num_steps hidden_sizes n_step learning_rate "
            "buffer_size batch_size train_frequency gradient_steps target_network_frequency tau",
            non_negative="seed max_grad_norm learning_starts",
            fraction="gamma tau start_e end_e exploration_fraction",
        )


class QNetwork(nn.Module):
    """Q(s, a) for every action: observations in, values of shape [batch, actions] out."""

    def __init__(self, config: Config, envs: EnvSpaces | VectorEnv, actions: int) -> None:
        super().__init__()
        self.dueling = config.dueling
        self.encoder, features = encoder(
            envs.single_observation_space,
            config.network,
            config.scale_obs,
            normalize=config.normalize_obs,
            for_policy=True,
            masked=True,
        )
        outputs = 1 + actions if config.dueling else actions
        self.head = mlp(features, config.hidden_sizes, outputs, config.activation, config.layer_norm)

    def forward(self, obs: Observation) -> Tensor:
        output = self.head(self.encoder(obs))
        if not self.dueling:
            return output
        value = output[:, :1]
        advantage = output[:, 1:]
        return value + advantage - advantage.mean(1, keepdim=True)  # (4)


@torch.no_grad()
def td_target(q: nn.Module, target: nn.Module, batch: TensorDict, double: bool) -> Tensor:
    """The target y of (1), of shape [batch].

    Args:
        q: The online network Q.
        target: The target network Q'.
        batch: Transitions whose "discount" is γ (1 - terminated).
        double: Whether Q chooses the next action, as in (3).
    """
    next_q = target(batch["next_obs"])
    if double:
        next_action = only_legal(q(batch["next_obs"]), batch["next_obs"]).argmax(1, keepdim=True)
        next_value = next_q.gather(1, next_action).squeeze(1)  # (3)
    else:
        next_value = only_legal(next_q, batch["next_obs"]).amax(1)
    return torch.addcmul(batch["reward"], batch["discount"], next_value)  # (1)


def build_policy(config: Config, spaces: EnvSpaces | VectorEnv) -> Greedy:
    """The untrained policy: observations in, greedy actions out."""
    space = discrete_actions("DQN", spaces.single_action_space)
    return Greedy(QNetwork(config, spaces, int(space.n)), int(space.start))


@dataclass(frozen=True, kw_only=True)
class DQN:
    """The pieces that `build` makes and `train` drives."""

    policy: Greedy
    optimizer: torch.optim.Optimizer
    collector: Collector
    """Plays ε-greedily. Its `collect` takes `epsilon`."""
    replay: ReplayBuffer
    update: Callable[[TensorDict], dict[str, Tensor]]
    """Makes one gradient step on a batch, and returns its metrics."""
    choices: Choices
    """Its `check` finds a state in which the env's action mask allows nothing."""
    parts: dict[str, Any]
    """All that has a state to save, by its key in a checkpoint."""


def build(config: Config, envs: VectorEnv) -> DQN:
    """Seeds torch, and makes the networks, optimizer, memory and functions. It neither collects nor learns."""
    torch.manual_seed(config.seed)
    greedy = build_policy(config, envs).to(envs.device)
    q = greedy.q
    target = learning.Target(q)
    parameters = learning.trainable(q)
    optimizer: torch.optim.Optimizer
    if config.optimizer == "adam":
        optimizer = torch.optim.Adam(parameters, config.learning_rate, fused=True)
    else:
        optimizer = torch.optim.RMSprop(
            parameters, config.learning_rate, alpha=0.95, eps=0.01, centered=True, foreach=True
        )
    choices = Choices(envs.single_observation_space, envs.single_action_space).to(envs.device)

    def act(obs: Observation, epsilon: Tensor) -> Tensor:
        best = greedy(obs)
        explore = torch.rand(best.shape, device=best.device) < epsilon
        random_action = random_legal(obs, best, choices.size) + greedy.first_action
        return torch.where(explore, random_action, best)

    def update(batch: TensorDict) -> dict[str, Tensor]:
        y = td_target(q, target, batch, config.double)
        value = q(batch["obs"]).gather(1, batch["action"].unsqueeze(1)).squeeze(1)
        loss = F.huber_loss(value, y) if config.loss == "huber" else F.mse_loss(value, y)  # (2)
        learning.descend(optimizer, loss, parameters, config.max_grad_norm)
        target.follow(batch["tau"])
        return {"losses/td_loss": loss.detach(), "losses/q_values": value.detach().mean()}

    collector = Collector(envs, act, config.num_steps, seed=config.seed)
    replay = ReplayBuffer(config.buffer_size, n_step=config.n_step, gamma=config.gamma)
    parts = {"q": q, "target": target, "optimizer": optimizer, "collector": collector, "replay": replay}
    return DQN(
        policy=greedy,
        optimizer=optimizer,
        collector=collector,
        replay=replay,
        update=update,
        choices=choices,
        parts=parts,
    )


def play_round(
    config: Config, agent: DQN, learn: Callable[..., Metrics], epsilon: float, updates: int, due: Count
) -> Metrics:
    """Collects a rollout and learns. With --jit this can be one compiled program, whose numbers come as 0-d tensors.

    Args:
        learn: Calls `agent.update` on each of some batches.
        epsilon: The chance of a random action.
        updates: The number of updates so far.
        due: The number to make.
    """
    agent.policy.eval()
    rollout = agent.collector.collect(epsilon=epsilon)
    agent.policy.train()
    agent.choices.check(rollout)
    agent.replay.add(learning.transitions(rollout))
    if config.normalize_obs:
        observe_all(agent.parts.values(), rollout["obs"])
    metrics = episodes(rollout)

    if due.rows:
        batches = learning.draw_batches(agent.replay, (due, config.batch_size), config.gamma)
        batches["action"] -= agent.policy.first_action  # from the env's action to its column of Q
        batches["tau"] = learning.target_rates(config, updates, due.rows, rollout.device)
        metrics |= learn(batches, due)
    return metrics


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
        steps = play.plan(step, rollout_size, warmup=config.learning_starts)  # the next block: each round's first step
        epsilon = learning.epsilon_at(config, steps)
        if config.anneal_lr:
            play.set_learning_rate(agent.optimizer, config.learning_rate * learning.share_left(config, steps))
        due = learning.due(config, steps + rollout_size, updates, rollout_size)
        metrics = play(epsilon, learning.made_before(due, updates), due) | {"charts/epsilon": epsilon}
        step += len(steps) * rollout_size
        updates += int(due.value.sum())
        yield Progress(step=step, updates=updates, metrics=metrics, policy=agent.policy, state_dict=state_dict)


def sizes(config: Config) -> Sizes:
    """How many transitions the agent handles at a time."""
    return Sizes(
        rollout=config.num_envs * config.num_steps,
        batch=config.batch_size,
        drawn=config.batch_size * learning.updates_in_a_round(config, config.num_envs * config.num_steps),
        replay=config.buffer_size,
        warmup=config.learning_starts,
    )


SPEC = AgentSpec(action_spaces=(Discrete,), build_policy=build_policy, sizes=sizes, self_play=True)
