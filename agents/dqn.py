"""Deep Q-learning. Mnih et al., "Human-level control through deep reinforcement learning", 2015.

Q(s, a) is fitted to a target from a trailing copy Q' of itself, over transitions drawn from a replay memory:

    y = r + γ (1 - terminated) max_a' Q'(s', a')                                                  (1)
    L = mean of (Q(s, a) - y)², or its Huber form                                                 (2)

Options:
    double    y takes Q'(s', argmax_a' Q(s', a')), which overestimates less. Van Hasselt et al., 2016.      (3)
    dueling   Q(s, a) = V(s) + A(s, a) - mean_a A(s, a). Wang et al., 2016.                                 (4)
    n_step    r becomes the discounted sum of the next n rewards, s' the state after them, and γ becomes γⁿ.

A time limit is not a terminal state, so (1) bootstraps through `truncated`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from gymnasium.spaces import Discrete
from tensordict import TensorDict
from torch import Tensor, nn

from tandemrl.agents import learning
from tandemrl.agents.checks import check_options, discrete_actions
from tandemrl.agents.networks import Greedy, encoder, mlp
from tandemrl.agents.progress import Progress, episode_metrics
from tandemrl.agents.replay import ReplayBuffer
from tandemrl.agents.spec import AgentSpec, EnvSpaces, Sizes
from tandemrl.bridge.collector import Collector
from tandemrl.bridge.vector import VectorEnv


@dataclass(frozen=True, kw_only=True)
class Config:
    seed: int = 1
    """Seeds the networks, the envs and the exploration."""
    total_timesteps: int = 500_000
    """Transitions to collect, summed over envs."""
    schedule_timesteps: int | None = None
    """Transitions over which the schedules run (default: total_timesteps)."""
    num_envs: int = 32
    """Envs that step together."""
    num_steps: int = 16
    """Steps of each env in one rollout."""
    jit: bool = False
    """Compile the update with tandemrl.jit."""
    network: str | None = None
    """module:Class of your own feature network, built as Class(observation_space)."""
    hidden_sizes: tuple[int, ...] = (120, 84)
    """Widths of the layers between the features and the Q-values."""
    activation: Literal["relu", "tanh", "silu"] = "relu"
    """The hidden layers' activation."""
    layer_norm: bool = False
    """Put a LayerNorm before each of those activations."""
    scale_obs: bool = False
    """Map bounded observations to [-1, 1]."""
    dueling: bool = False
    """Split Q into a value and advantages."""
    double: bool = False
    """Choose the next action with the online network."""
    n_step: int = 1
    """Rewards summed before bootstrapping."""
    gamma: float = 0.99
    """The discount."""
    loss: Literal["mse", "huber"] = "mse"
    """The loss on the TD error."""
    optimizer: Literal["adam", "rmsprop"] = "adam"
    """RMSprop is the original DQN's: centred, with decay 0.95 and epsilon 0.01."""
    learning_rate: float = 2.5e-4
    """The optimizer's step size."""
    anneal_lr: bool = False
    """Lower the learning rate linearly to 0 over the run."""
    max_grad_norm: float = 0.0
    """Clip the gradient to this norm; 0 is off."""
    buffer_size: int = 100_000
    """Transitions in the replay memory."""
    batch_size: int = 128
    """Transitions in one update."""
    learning_starts: int = 10_000
    """Transitions before the first update."""
    train_frequency: int = 10
    """Transitions between rounds of updates."""
    gradient_steps: int = 1
    """Updates in one round."""
    target_network_frequency: int = 500
    """Transitions between updates of the target network."""
    tau: float = 1.0
    """How far the target network moves each time; 1 copies."""
    start_e: float = 1.0
    """The share of random actions at the start."""
    end_e: float = 0.05
    """The share of random actions at the end."""
    exploration_fraction: float = 0.5
    """The share of the run over which it falls."""

    def __post_init__(self) -> None:
        check_options(
            self,
            positive="total_timesteps schedule_timesteps num_envs num_steps hidden_sizes n_step learning_rate "
            "buffer_size batch_size train_frequency gradient_steps target_network_frequency tau",
            non_negative="seed max_grad_norm learning_starts",
            fraction="gamma tau start_e end_e exploration_fraction",
        )


class QNetwork(nn.Module):
    def __init__(self, config: Config, envs: EnvSpaces | VectorEnv, actions: int) -> None:
        super().__init__()
        self.dueling = config.dueling
        self.encoder, features = encoder(envs.single_observation_space, config.network, config.scale_obs)
        self.head = mlp(features, config.hidden_sizes, actions + config.dueling, config.activation, config.layer_norm)

    def forward(self, obs: Any) -> Tensor:
        output = self.head(self.encoder(obs))
        if not self.dueling:
            return output
        value, advantage = output[:, :1], output[:, 1:]
        return value + advantage - advantage.mean(1, keepdim=True)  # (4)


def target_rates(config: Config, first: int, count: int) -> Tensor:
    """τ after each of `count` updates from number `first` on: 0, unless the target falls due before the next update."""
    rounds = (
        torch.arange(first, first + count + 1) // config.gradient_steps
        + config.learning_starts // config.train_frequency
        + 1
    )
    periods = (rounds * config.train_frequency - 1) // config.target_network_frequency
    return 1 - (1 - config.tau) ** periods.diff()


def build_policy(config: Config, spaces: EnvSpaces | VectorEnv) -> Greedy:
    """The untrained policy: observations in, greedy actions out."""
    space = discrete_actions("DQN", spaces.single_action_space)
    return Greedy(QNetwork(config, spaces, int(space.n)), int(space.start))


def train(config: Config, envs: VectorEnv, state: dict[str, Any] | None = None) -> Iterator[Progress]:
    space = discrete_actions("DQN", envs.single_action_space)
    actions, first_action, device = int(space.n), int(space.start), envs.device
    torch.manual_seed(config.seed)
    greedy = build_policy(config, envs).to(device)
    q = greedy.q
    target, parameters = learning.Target(q), learning.trainable(q)
    optimizer: torch.optim.Optimizer
    if config.optimizer == "adam":
        optimizer = torch.optim.Adam(parameters, config.learning_rate, fused=True)
    else:
        optimizer = torch.optim.RMSprop(
            parameters, config.learning_rate, alpha=0.95, eps=0.01, centered=True, foreach=True
        )

    def policy(obs: Any, epsilon: Tensor) -> Tensor:
        best = greedy(obs)
        explore = torch.rand(best.shape, device=device) < epsilon
        return torch.where(explore, torch.randint_like(best, first_action, first_action + actions), best)

    def update(batch: TensorDict) -> dict[str, Tensor]:
        with torch.no_grad():
            next_q = target(batch["next_obs"])
            if config.double:
                next_value = next_q.gather(1, q(batch["next_obs"]).argmax(1, keepdim=True)).squeeze(1)  # (3)
            else:
                next_value = next_q.amax(1)
            y = torch.addcmul(batch["reward"], batch["discount"], next_value)  # (1)
        value = q(batch["obs"]).gather(1, batch["action"].unsqueeze(1)).squeeze(1)
        loss = F.huber_loss(value, y) if config.loss == "huber" else F.mse_loss(value, y)  # (2)
        learning.descend(optimizer, loss, parameters, config.max_grad_norm)
        target.follow(batch["tau"])
        return {"losses/td_loss": loss.detach(), "losses/q_values": value.detach().mean()}

    learn = learning.learner(update, config.jit)
    collector = Collector(envs, policy, config.num_steps, seed=config.seed)
    replay = ReplayBuffer(config.buffer_size, n_step=config.n_step, gamma=config.gamma)
    parts = {"q": q, "target": target, "optimizer": optimizer, "collector": collector, "replay": replay}
    step = updates = 0
    if state is not None:
        learning.load_parts(parts, device, state)
        step, updates = state["step"], state["updates"]

    def state_dict() -> dict[str, Any]:
        return learning.save_parts(parts, device, step=step, updates=updates)

    yield Progress(step=step, updates=updates, metrics={}, policy=greedy, state_dict=state_dict)
    while step < config.total_timesteps:
        epsilon = learning.epsilon_at(config, step)
        if config.anneal_lr:
            learning.set_learning_rate(optimizer, config.learning_rate * learning.share_left(config, step))
        q.eval()
        rollout = collector.collect(epsilon=epsilon)
        q.train()
        replay.add(learning.transitions(rollout))
        step += rollout.numel()
        metrics = episode_metrics(rollout) | {"charts/epsilon": epsilon}

        if (due := learning.updates_due(config, step) - updates) > 0:
            batches = learning.draw_batches(replay, (due, config.batch_size), config.gamma)
            batches["action"] -= first_action
            batches["tau"] = target_rates(config, updates, due)
            metrics |= learn(batches)
            updates += due
        yield Progress(step=step, updates=updates, metrics=metrics, policy=greedy, state_dict=state_dict)


def sizes(config: Config) -> Sizes:
    """How many transitions the agent handles at a time."""
    return Sizes(
        rollout=config.num_envs * config.num_steps,
        batch=config.batch_size,
        replay=config.buffer_size,
        warmup=config.learning_starts,
    )


SPEC = AgentSpec(action_spaces=(Discrete,), build_policy=build_policy, sizes=sizes)
