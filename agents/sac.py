"""Soft actor-critic. Haarnoja et al., "Soft actor-critic algorithms and applications", 2018.

The actor π maximises return plus α times its entropy. Two critics, each with a trailing copy Q', curb overestimation.

    a = tanh(u),  u = mean(s) + std(s) N(0, 1),  log π(a|s) = log N(u) - Σ log(1 - tanh(u)²)      (1)
    y = r + γ (1 - terminated) (min_i Q'_i(s', a') - α log π(a'|s')),  a' ~ π(s')                 (2)
    critic loss = Σ_i mean of (Q_i(s, a) - y)²                                                    (3)
    actor loss = mean of α log π(a|s) - min_i Q_i(s, a),  a ~ π(s)                                (4)
    α loss = -α mean of (log π(a|s) + H),  with the target entropy H = -(number of action values) (5)

Densities are those of actions scaled to [-1, 1], so H does not depend on the env's units. A time limit is not a
terminal state, so (2) bootstraps through `truncated`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from gymnasium.spaces import Box
from tensordict import TensorDict
from torch import Tensor, nn

from tandemrl.agents import learning
from tandemrl.agents.checks import bounded_actions, check_options
from tandemrl.agents.networks import ActionRange, TwinCritics, encoder, mlp
from tandemrl.agents.progress import Progress, episode_metrics, twin_metrics
from tandemrl.agents.replay import ReplayBuffer
from tandemrl.agents.spec import AgentSpec, EnvSpaces, Sizes
from tandemrl.bridge.collector import Collector
from tandemrl.bridge.vector import VectorEnv

LOG_STD_RANGE = -5.0, 2.0


@dataclass(frozen=True, kw_only=True)
class Config:
    seed: int = 1
    """Seeds the networks, the envs and the exploration."""
    total_timesteps: int = 1_000_000
    """Transitions to collect, summed over envs."""
    schedule_timesteps: int | None = None
    """Transitions over which the schedules run (default: total_timesteps)."""
    num_envs: int = 4
    """Envs that step together."""
    num_steps: int = 16
    """Steps of each env in one rollout."""
    jit: bool = False
    """Compile the update with tandemrl.jit."""
    network: str | None = None
    """module:Class of your own feature network, built as Class(observation_space)."""
    hidden_sizes: tuple[int, ...] = (256, 256)
    """Widths of the hidden layers, in actor and critic."""
    activation: Literal["relu", "tanh", "silu"] = "relu"
    """The hidden layers' activation."""
    scale_obs: bool = False
    """Map bounded observations to [-1, 1]."""
    n_step: int = 1
    """Rewards summed before bootstrapping."""
    gamma: float = 0.99
    """The discount."""
    tau: float = 0.005
    """How far a target network moves each time."""
    policy_lr: float = 3e-4
    """Adam's step size for the actor."""
    q_lr: float = 1e-3
    """Adam's step size for the critics and for alpha."""
    anneal_lr: bool = False
    """Lower learning rates linearly to 0 over the run."""
    max_grad_norm: float = 0.0
    """Clip gradients to this norm; 0 is off."""
    buffer_size: int = 1_000_000
    """Transitions in the replay memory."""
    batch_size: int = 256
    """Transitions in one update."""
    learning_starts: int = 5_000
    """Transitions of random play before the first update."""
    train_frequency: int = 1
    """Transitions between rounds of updates."""
    gradient_steps: int = 1
    """Critic updates in one round."""
    policy_frequency: int = 1
    """The actor waits for this many critic updates, then makes as many of its own."""
    target_network_frequency: int = 1
    """Critic updates between updates of the target networks."""
    autotune: bool = True
    """Tune alpha towards the target entropy, starting from 1."""
    alpha: float = 0.2
    """The weight of the entropy when it is not tuned."""
    warmup_repeat: float = 0.0
    """The chance that a random action before learning starts is played again, for envs that need a sustained push."""

    def __post_init__(self) -> None:
        check_options(
            self,
            positive="total_timesteps schedule_timesteps num_envs num_steps hidden_sizes n_step tau policy_lr q_lr "
            "buffer_size batch_size train_frequency gradient_steps policy_frequency target_network_frequency",
            non_negative="seed max_grad_norm learning_starts alpha",
            fraction="gamma tau warmup_repeat",
        )


class Actor(nn.Module):
    def __init__(self, config: Config, envs: EnvSpaces | VectorEnv) -> None:
        super().__init__()
        self.range = ActionRange(bounded_actions("SAC", envs.single_action_space))
        self.encoder, features = encoder(envs.single_observation_space, config.network, config.scale_obs)
        self.head = mlp(features, config.hidden_sizes, 2 * self.range.size, config.activation)

    def sample(self, obs: Any) -> tuple[Tensor, Tensor]:
        """Actions and their log densities, by (1)."""
        mean, spread = self.head(self.encoder(obs)).chunk(2, 1)
        log_std = spread.clamp(*LOG_STD_RANGE)
        noise = torch.randn(mean.shape, device=mean.device)
        u = torch.addcmul(mean, log_std.exp(), noise)
        log_normal = -0.5 * noise.square() - 0.5 * math.log(2 * math.pi) - log_std
        log_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log(1 - tanh(u)²), without the cancellation
        return self.range(u.tanh()), (log_normal - log_slope).sum(1)

    def forward(self, obs: Any) -> Tensor:
        return self.range(self.head(self.encoder(obs))[:, : self.range.size].tanh())


def build_policy(config: Config, spaces: EnvSpaces | VectorEnv) -> Actor:
    """The untrained policy: observations in, greedy actions out."""
    return Actor(config, spaces)


def train(config: Config, envs: VectorEnv, state: dict[str, Any] | None = None) -> Iterator[Progress]:
    device = envs.device
    torch.manual_seed(config.seed)
    actor = build_policy(config, envs).to(device)
    critics = TwinCritics(config, envs.single_observation_space, actor.range.size).to(device)
    targets, entropy = learning.Target(critics), nn.ParameterDict({"log_alpha": torch.zeros((), device=device)})
    actor_parameters, critic_parameters = learning.trainable(actor), learning.trainable(critics)
    log_alpha = entropy["log_alpha"]
    actor_optimizer = torch.optim.Adam(actor_parameters, config.policy_lr, fused=True)
    critic_optimizer = torch.optim.Adam(critic_parameters, config.q_lr, fused=True)
    alpha_optimizer = torch.optim.Adam([log_alpha], config.q_lr, fused=True)
    fixed_alpha = torch.tensor(config.alpha, device=device)

    def alpha() -> Tensor:
        return log_alpha.detach().exp() if config.autotune else fixed_alpha

    def policy(obs: Any, carry: Tensor, warming_up: Tensor) -> dict[str, Tensor]:
        again = (torch.rand(len(carry), 1, device=device) < config.warmup_repeat) & (carry != 0)  # 0 starts an episode
        aimless = torch.where(again, carry, 2 * torch.rand_like(carry) - 1)
        return {"action": torch.where(warming_up, actor.range(aimless), actor.sample(obs)[0]), "carry": aimless}

    def update_critics(batch: TensorDict) -> dict[str, Tensor]:
        with torch.no_grad():
            next_action, next_log_prob = actor.sample(batch["next_obs"])
            next_value = torch.minimum(*targets(batch["next_obs"], next_action)) - alpha() * next_log_prob
            y = torch.addcmul(batch["reward"], batch["discount"], next_value)  # (2)
        values = critics(batch["obs"], batch["action"])
        losses = [F.mse_loss(value, y) for value in values]  # (3)
        learning.descend(critic_optimizer, losses[0] + losses[1], critic_parameters, config.max_grad_norm)
        targets.follow(batch["tau"])
        return twin_metrics(values, losses)

    def update_actor(batch: TensorDict) -> dict[str, Tensor]:
        action, log_prob = actor.sample(batch["obs"])
        loss = (alpha() * log_prob - torch.minimum(*critics(batch["obs"], action))).mean()  # (4)
        learning.descend(actor_optimizer, loss, actor_parameters, config.max_grad_norm)
        metrics = {"losses/actor_loss": loss.detach()}
        if config.autotune:
            alpha_loss = -log_alpha.exp() * (log_prob.detach().mean() - actor.range.size)  # (5)
            learning.descend(alpha_optimizer, alpha_loss, [log_alpha])
            metrics["losses/alpha_loss"] = alpha_loss.detach()
        return metrics | {"losses/alpha": alpha()}

    def update(batches: TensorDict) -> dict[str, Tensor]:
        """A critic update on each of `policy_frequency` batches, then an actor update on each."""
        losses, rows = {}, batches.unbind(0)
        for improve in (update_critics, update_actor):
            for batch in rows:
                losses.update(improve(batch))
        return losses

    learn = learning.learner(update, config.jit)
    collector = Collector(
        envs, policy, config.num_steps, seed=config.seed, carry=torch.zeros(envs.num_envs, actor.range.size)
    )
    replay = ReplayBuffer(config.buffer_size, n_step=config.n_step, gamma=config.gamma)
    parts = {
        "actor": actor,
        "critics": critics,
        "targets": targets,
        "entropy": entropy,
        "actor_optimizer": actor_optimizer,
        "critic_optimizer": critic_optimizer,
        "alpha_optimizer": alpha_optimizer,
        "collector": collector,
        "replay": replay,
    }
    step = updates = 0
    if state is not None:
        learning.load_parts(parts, device, state)
        step, updates = state["step"], state["updates"]

    def state_dict() -> dict[str, Any]:
        return learning.save_parts(parts, device, step=step, updates=updates)

    yield Progress(step=step, updates=updates, metrics={}, policy=actor, state_dict=state_dict)
    while step < config.total_timesteps:
        if config.anneal_lr:
            left = learning.share_left(config, step)
            learning.set_learning_rate(actor_optimizer, config.policy_lr * left)
            learning.set_learning_rate(critic_optimizer, config.q_lr * left)
        actor.eval()
        rollout = collector.collect(warming_up=step < config.learning_starts)
        actor.train()
        replay.add(learning.transitions(rollout))
        step += rollout.numel()
        metrics = episode_metrics(rollout)

        if (rows := (learning.updates_due(config, step) - updates) // config.policy_frequency) > 0:
            batches = learning.draw_batches(replay, (rows, config.policy_frequency, config.batch_size), config.gamma)
            numbers = updates + 1 + torch.arange(batches.numel()).view(batches.shape)
            batches["tau"] = config.tau * (numbers % config.target_network_frequency == 0)
            metrics |= learn(batches)
            updates += batches.numel()
        yield Progress(step=step, updates=updates, metrics=metrics, policy=actor, state_dict=state_dict)


def sizes(config: Config) -> Sizes:
    """How many transitions the agent handles at a time."""
    return Sizes(
        rollout=config.num_envs * config.num_steps,
        batch=config.batch_size,
        replay=config.buffer_size,
        warmup=config.learning_starts,
    )


SPEC = AgentSpec(action_spaces=(Box,), build_policy=build_policy, sizes=sizes)
