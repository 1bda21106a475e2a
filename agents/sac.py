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
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from gymnasium.spaces import Box
from tensordict import TensorDict
from torch import Tensor, nn

from tandemrl import Collector, Progress, ReplayBuffer
from tandemrl.agents import learning
from tandemrl.agents.learning import Count, Metrics, Round, episodes, twin_metrics
from tandemrl.agents.networks import ActionRange, Observation, TwinCritics, encoder, mlp, observe_all
from tandemrl.agents.spec import AgentSpec, EnvSpaces, Sizes, VectorEnv, bounded_actions, check_options

LOG_STD_RANGE = -5.0, 2.0


@dataclass(frozen=True, kw_only=True)
class Config:
    """SAC's options. Each field is a flag, and the docstring under it is the flag's help."""

    seed: int = 1
    """The seed of the initial weights, the envs and the exploration."""
    total_timesteps: int = 1_000_000
    """The number of transitions to collect, summed over envs."""
    schedule_timesteps: int | None = None
    """The number of transitions over which the learning rate anneals (default: total_timesteps)."""
    num_envs: int = 4
    """The number of envs that step together."""
    num_steps: int = 16
    """The number of steps that each env takes in one rollout."""
    jit: bool = False
    """Compile each round, with its rollout and updates, by tandemrl.jit."""
    network: str | None = None
    """Your own observation encoder, as "module:Class". It is built as Class(observation_space)."""
    hidden_sizes: tuple[int, ...] = (256, 256)
    """The widths of the actor's hidden layers."""
    critic_hidden_sizes: tuple[int, ...] | None = None
    """The widths of each critic's hidden layers (default: hidden_sizes)."""
    critic_layer_norm: bool = False
    """Put a LayerNorm before each activation of the critics."""
    activation: Literal["relu", "tanh", "silu"] = "relu"
    """The activation function of the hidden layers."""
    scale_obs: bool = False
    """Map each value of a vector observation that has finite bounds to [-1, 1]."""
    normalize_obs: bool = False
    """Standardise float observations by running statistics, which are saved with the policy."""
    reward_scale: float = 1.0
    """Multiply the rewards that the agent learns from by this. Reported returns stay the env's."""
    n_step: int = 1
    """The number of rewards that a TD target sums before it bootstraps."""
    gamma: float = 0.99
    """The discount factor."""
    tau: float = 0.005
    """The share of the way that a target network moves to its online network at each target update."""
    policy_lr: float = 3e-4
    """Adam's learning rate for the actor."""
    q_lr: float = 1e-3
    """Adam's learning rate for the critics and for the entropy weight alpha."""
    anneal_lr: bool = False
    """Lower the learning rates of the actor and the critics linearly to 0 over the run."""
    max_grad_norm: float = 0.0
    """Clip the gradient to this norm; 0 turns clipping off."""
    buffer_size: int = 1_000_000
    """The number of transitions that the replay memory holds."""
    batch_size: int = 256
    """The number of transitions that one update samples from the replay memory."""
    learning_starts: int = 5_000
    """The number of transitions to collect before the first update."""
    random_warmup: bool = True
    """Play at random before the first update, and not by the policy. --init-from turns it off."""
    train_frequency: int = 1
    """The number of transitions between one round of updates and the next."""
    gradient_steps: int = 1
    """The number of critic updates in each round of updates."""
    policy_frequency: int = 1
    """The number of critic updates that the actor waits for. It then makes as many updates of its own."""
    target_network_frequency: int = 1
    """The number of critic updates between updates of the target networks."""
    autotune: bool = True
    """Learn the entropy weight alpha, starting from 1, so that the policy keeps to the target entropy."""
    alpha: float = 0.2
    """The weight of the entropy bonus when autotune is off."""
    warmup_repeat: float = 0.0
    """The chance that random play repeats its last action, for envs that need a sustained push."""

    def __post_init__(self) -> None:
        check_options(
            self,
            positive="total_timesteps schedule_timesteps num_envs num_steps hidden_sizes critic_hidden_sizes n_step "
            "reward_scale tau policy_lr q_lr buffer_size batch_size train_frequency gradient_steps policy_frequency "
            "target_network_frequency",
            non_negative="seed max_grad_norm learning_starts alpha",
            fraction="gamma tau warmup_repeat",
        )


class Actor(nn.Module):
    """The policy π: a Gaussian squashed by tanh. Calling it gives the squashed mean, in the env's units."""

    def __init__(self, config: Config, envs: EnvSpaces | VectorEnv) -> None:
        super().__init__()
        self.range = ActionRange(bounded_actions("SAC", envs.single_action_space))
        self.encoder, features = encoder(
            envs.single_observation_space,
            config.network,
            config.scale_obs,
            normalize=config.normalize_obs,
            for_policy=True,
        )
        self.head = mlp(features, config.hidden_sizes, 2 * self.range.size, config.activation)

    def sample(self, obs: Observation) -> tuple[Tensor, Tensor]:
        """Actions drawn from π, in the env's units, and their log densities of shape [batch], by (1)."""
        mean, log_std = self.head(self.encoder(obs)).chunk(2, 1)
        log_std = log_std.clamp(*LOG_STD_RANGE)
        noise = torch.randn(mean.shape, device=mean.device)
        u = torch.addcmul(mean, log_std.exp(), noise)
        log_normal = -0.5 * noise.square() - 0.5 * math.log(2 * math.pi) - log_std
        log_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log(1 - tanh(u)²), without the cancellation
        return self.range(u.tanh()), (log_normal - log_slope).sum(1)

    def forward(self, obs: Observation) -> Tensor:
        mean = self.head(self.encoder(obs))[:, : self.range.size]
        return self.range(mean.tanh())


@torch.no_grad()
def td_target(actor: Actor, targets: nn.Module, alpha: Tensor, batch: TensorDict) -> Tensor:
    """The target y of (2), of shape [batch].

    Args:
        actor: π.
        targets: Q'_1 and Q'_2.
        alpha: The entropy weight α, of shape [].
        batch: Transitions whose "discount" is γ (1 - terminated).
    """
    next_action, next_log_prob = actor.sample(batch["next_obs"])
    next_value = torch.minimum(*targets(batch["next_obs"], next_action)) - alpha * next_log_prob
    return torch.addcmul(batch["reward"], batch["discount"], next_value)  # (2)


def build_policy(config: Config, spaces: EnvSpaces | VectorEnv) -> Actor:
    """The untrained policy: observations in, greedy actions out."""
    return Actor(config, spaces)


@dataclass(frozen=True, kw_only=True)
class SAC:
    """The pieces that `build` makes and `train` drives."""

    policy: Actor
    actor_optimizer: torch.optim.Optimizer
    critic_optimizer: torch.optim.Optimizer
    collector: Collector
    """Plays samples of π, or at random if its `collect` is given `warming_up=True`."""
    replay: ReplayBuffer
    update: Callable[[TensorDict], dict[str, Tensor]]
    """Takes `policy_frequency` batches, and updates the critics on each, then the actor on each."""
    parts: dict[str, Any]
    """All that has a state to save, by its key in a checkpoint."""


def build(config: Config, envs: VectorEnv) -> SAC:
    """Seeds torch, and makes the networks, optimizers, memory and functions. It neither collects nor learns."""
    torch.manual_seed(config.seed)
    actor = build_policy(config, envs).to(envs.device)
    critics = TwinCritics(
        config,
        envs.single_observation_space,
        actor.range.size,
        normalize=config.normalize_obs,
        actions=envs.single_action_space,
        hidden_sizes=config.critic_hidden_sizes,
        layer_norm=config.critic_layer_norm,
    ).to(envs.device)
    targets = learning.Target(critics)
    entropy = nn.ParameterDict({"log_alpha": torch.zeros((), device=envs.device)})  # a module, so that it is saved
    log_alpha = entropy["log_alpha"]
    fixed_alpha = torch.tensor(config.alpha, device=envs.device)
    target_entropy = -actor.range.size
    actor_parameters = learning.trainable(actor)
    critic_parameters = learning.trainable(critics)
    actor_optimizer = torch.optim.Adam(actor_parameters, config.policy_lr, fused=True)
    critic_optimizer = torch.optim.Adam(critic_parameters, config.q_lr, fused=True)
    alpha_optimizer = torch.optim.Adam([log_alpha], config.q_lr, fused=True)

    def alpha() -> Tensor:
        return log_alpha.detach().exp() if config.autotune else fixed_alpha

    def act(obs: Observation, carry: Tensor, warming_up: Tensor) -> dict[str, Tensor]:
        """Explores. The carry is the previous step's warm-up action, or 0 at the start of an episode."""
        repeat = (torch.rand(len(carry), 1, device=carry.device) < config.warmup_repeat) & (carry != 0)
        warmup_action = torch.where(repeat, carry, 2 * torch.rand_like(carry) - 1)
        sampled_action, _ = actor.sample(obs)
        action = torch.where(warming_up, actor.range(warmup_action), sampled_action)
        return {"action": action, "carry": warmup_action}

    def update_critics(batch: TensorDict) -> dict[str, Tensor]:
        y = td_target(actor, targets, alpha(), batch)
        values = critics(batch["obs"], batch["action"])
        losses = [F.mse_loss(value, y) for value in values]
        learning.descend(critic_optimizer, losses[0] + losses[1], critic_parameters, config.max_grad_norm)  # (3)
        targets.follow(batch["tau"])
        return twin_metrics(values, losses)

    def update_actor(batch: TensorDict) -> dict[str, Tensor]:
        action, log_prob = actor.sample(batch["obs"])
        loss = (alpha() * log_prob - torch.minimum(*critics(batch["obs"], action))).mean()  # (4)
        learning.descend(actor_optimizer, loss, actor_parameters, config.max_grad_norm)
        metrics = {"losses/actor_loss": loss.detach()}
        if config.autotune:
            alpha_loss = -log_alpha.exp() * (log_prob.detach().mean() + target_entropy)  # (5)
            learning.descend(alpha_optimizer, alpha_loss, [log_alpha])
            metrics["losses/alpha_loss"] = alpha_loss.detach()
        return metrics | {"losses/alpha": alpha()}

    def update(group: TensorDict) -> dict[str, Tensor]:
        batches = group.unbind(0)
        metrics: dict[str, Tensor] = {}
        for batch in batches:
            metrics |= update_critics(batch)
        for batch in batches:
            metrics |= update_actor(batch)
        return metrics

    no_action = torch.zeros(envs.num_envs, actor.range.size)
    collector = Collector(envs, act, config.num_steps, seed=config.seed, carry=no_action)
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
    return SAC(
        policy=actor,
        actor_optimizer=actor_optimizer,
        critic_optimizer=critic_optimizer,
        collector=collector,
        replay=replay,
        update=update,
        parts=parts,
    )


def play_round(
    config: Config, agent: SAC, learn: Callable[..., Metrics], warming_up: bool, updates: int, groups: Count
) -> Metrics:
    """Collects a rollout and learns. With --jit this can be one compiled program, whose numbers come as 0-d tensors.

    Args:
        learn: Calls `agent.update` on each of some groups of batches.
        warming_up: Whether to play at random.
        updates: The number of updates so far.
        groups: How many groups of `policy_frequency` updates to make.
    """
    agent.policy.eval()
    rollout = agent.collector.collect(warming_up=warming_up)
    agent.policy.train()
    agent.replay.add(learning.transitions(rollout))
    if config.normalize_obs:
        observe_all(agent.parts.values(), rollout["obs"])
    metrics = episodes(rollout)

    if groups.rows:
        shape = (groups, config.policy_frequency, config.batch_size)
        batches = learning.draw_batches(agent.replay, shape, config.gamma)
        update_numbers = updates + 1 + torch.arange(batches.numel(), device=rollout.device).view(batches.shape)
        target_due = update_numbers % config.target_network_frequency == 0
        batches["tau"] = config.tau * target_due
        batches["reward"] = config.reward_scale * batches["reward"]
        metrics |= learn(batches, groups)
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
        if config.anneal_lr:
            share_left = learning.share_left(config, steps)
            play.set_learning_rate(agent.actor_optimizer, config.policy_lr * share_left)
            play.set_learning_rate(agent.critic_optimizer, config.q_lr * share_left)
        groups = learning.due(config, steps + rollout_size, updates, rollout_size, group=config.policy_frequency)
        made = learning.made_before(groups, updates, group=config.policy_frequency)
        metrics = play(config.random_warmup & (steps < config.learning_starts), made, groups)
        step += len(steps) * rollout_size
        updates += int(groups.value.sum()) * config.policy_frequency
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


SPEC = AgentSpec(action_spaces=(Box,), build_policy=build_policy, sizes=sizes)
