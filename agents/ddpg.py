"""Deep deterministic policy gradient. Lillicrap et al., "Continuous control with deep reinforcement learning", 2016.

Over continuous actions DQN's max cannot be taken, so an actor μ(s) learns to supply it. Q' and μ' trail Q and μ.

    y = r + γ (1 - terminated) Q'(s', μ'(s'))                                                     (1)
    critic loss = mean of (Q(s, a) - y)²                                                          (2)
    actor loss = -mean of Q(s, μ(s))                                                              (3)

The gradient of (3) is ∇_a Q(s, a) ∇_θ μ(s), the deterministic policy gradient of Silver et al., 2014.

The actor explores by added noise x: Gaussian, or an Ornstein-Uhlenbeck process, which pushes one way for a while:

    x ← (1 - θ) x + σ N(0, 1)                                                                     (4)

A time limit is not a terminal state, so (1) bootstraps through `truncated`.
"""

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
from tandemrl.agents.learning import Count, Metrics, Round, episodes
from tandemrl.agents.networks import ActionRange, Critic, Observation, encoder, mlp, observe_all
from tandemrl.agents.spec import AgentSpec, EnvSpaces, Sizes, VectorEnv, bounded_actions, check_options


@dataclass(frozen=True, kw_only=True)
class Config:
    """DDPG's options. Each field is a flag, and the docstring under it is the flag's help."""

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
    """The widths of the hidden layers, in both the actor and the critic."""
    activation: Literal["relu", "tanh", "silu"] = "relu"
    """The activation function of the hidden layers."""
    scale_obs: bool = False
    """Map each value of a vector observation that has finite bounds to [-1, 1]."""
    normalize_obs: bool = False
    """Standardise float observations by running statistics, which are saved with the policy."""
    n_step: int = 1
    """The number of rewards that a TD target sums before it bootstraps."""
    gamma: float = 0.99
    """The discount factor."""
    tau: float = 0.005
    """The share of the way that a target network moves to its online network at each target update."""
    learning_rate: float = 3e-4
    """Adam's learning rate, for both the actor and the critic."""
    anneal_lr: bool = False
    """Lower the learning rates of the actor and the critic linearly to 0 over the run."""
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
    policy_frequency: int = 2
    """The number of critic updates for each update of the actor and the target networks."""
    noise: Literal["gaussian", "ou"] = "gaussian"
    """The kind of exploration noise: independent at each step, or an Ornstein-Uhlenbeck process."""
    exploration_noise: float = 0.1
    """The standard deviation of each draw of exploration noise, as a share of half the action range."""
    ou_theta: float = 0.15
    """The share of Ornstein-Uhlenbeck noise that decays at each step."""

    def __post_init__(self) -> None:
        check_options(
            self,
            positive="total_timesteps schedule_timesteps num_envs num_steps hidden_sizes n_step tau learning_rate "
            "buffer_size batch_size train_frequency gradient_steps policy_frequency",
            non_negative="seed max_grad_norm learning_starts exploration_noise",
            fraction="gamma tau ou_theta",
        )


class Actor(nn.Module):
    """The deterministic policy μ: observations in, actions in the env's units out."""

    def __init__(self, config: Config, envs: EnvSpaces | VectorEnv) -> None:
        super().__init__()
        self.range = ActionRange(bounded_actions("DDPG", envs.single_action_space))
        self.encoder, features = encoder(
            envs.single_observation_space,
            config.network,
            config.scale_obs,
            normalize=config.normalize_obs,
            for_policy=True,
        )
        self.head = mlp(features, config.hidden_sizes, self.range.size, config.activation)

    def unit(self, obs: Observation) -> Tensor:
        """μ(s) before it is mapped to the env's range: values in [-1, 1], of shape [batch, action values]."""
        return self.head(self.encoder(obs)).tanh()

    def forward(self, obs: Observation) -> Tensor:
        return self.range(self.unit(obs))


@torch.no_grad()
def td_target(target_actor: nn.Module, target_critic: nn.Module, batch: TensorDict) -> Tensor:
    """The target y of (1), of shape [batch].

    Args:
        target_actor: μ'.
        target_critic: Q'.
        batch: Transitions whose "discount" is γ (1 - terminated).
    """
    next_action = target_actor(batch["next_obs"])
    next_value = target_critic(batch["next_obs"], next_action)
    return torch.addcmul(batch["reward"], batch["discount"], next_value)  # (1)


def build_policy(config: Config, spaces: EnvSpaces | VectorEnv) -> Actor:
    """The untrained policy: observations in, greedy actions out."""
    return Actor(config, spaces)


@dataclass(frozen=True, kw_only=True)
class DDPG:
    """The pieces that `build` makes and `train` drives."""

    policy: Actor
    actor_optimizer: torch.optim.Optimizer
    critic_optimizer: torch.optim.Optimizer
    collector: Collector
    """Plays μ with noise, or at random if its `collect` is given `warming_up=True`."""
    replay: ReplayBuffer
    update: Callable[[TensorDict], dict[str, Tensor]]
    """Takes `policy_frequency` batches, and updates the critic on each and the actor on the last."""
    parts: dict[str, Any]
    """All that has a state to save, by its key in a checkpoint."""


def build(config: Config, envs: VectorEnv) -> DDPG:
    """Seeds torch, and makes the networks, optimizers, memory and functions. It neither collects nor learns."""
    torch.manual_seed(config.seed)
    actor = build_policy(config, envs).to(envs.device)
    critic = Critic(
        config,
        envs.single_observation_space,
        actor.range.size,
        normalize=config.normalize_obs,
        actions=envs.single_action_space,
    ).to(envs.device)
    target_actor = learning.Target(actor)
    target_critic = learning.Target(critic)
    actor_parameters = learning.trainable(actor)
    critic_parameters = learning.trainable(critic)
    actor_optimizer = torch.optim.Adam(actor_parameters, config.learning_rate, fused=True)
    critic_optimizer = torch.optim.Adam(critic_parameters, config.learning_rate, fused=True)
    noise_kept = 1 - config.ou_theta if config.noise == "ou" else 0.0

    def act(obs: Observation, carry: Tensor, warming_up: Tensor) -> dict[str, Tensor]:
        """Explores. The carry is the previous step's noise."""
        noise = noise_kept * carry + config.exploration_noise * torch.randn_like(carry)  # (4)
        # Uniform actions cancel out from step to step, so a warm-up with Ornstein-Uhlenbeck noise plays the noise.
        warmup_action = noise if config.noise == "ou" else 2 * torch.rand_like(noise) - 1
        action = torch.where(warming_up, warmup_action, actor.unit(obs) + noise).clamp(-1, 1)
        return {"action": actor.range(action), "carry": noise}

    def update_critic(batch: TensorDict) -> tuple[Tensor, Tensor]:
        y = td_target(target_actor, target_critic, batch)
        value = critic(batch["obs"], batch["action"])
        loss = F.mse_loss(value, y)  # (2)
        learning.descend(critic_optimizer, loss, critic_parameters, config.max_grad_norm)
        return value, loss

    def update_actor(batch: TensorDict) -> Tensor:
        loss = -critic(batch["obs"], actor(batch["obs"])).mean()  # (3)
        learning.descend(actor_optimizer, loss, actor_parameters, config.max_grad_norm)
        return loss

    def update(group: TensorDict) -> dict[str, Tensor]:
        batches = group.unbind(0)
        for batch in batches:
            value, critic_loss = update_critic(batch)
        actor_loss = update_actor(batches[-1])
        target_actor.follow(config.tau)
        target_critic.follow(config.tau)
        return {
            "losses/qf1_loss": critic_loss.detach(),
            "losses/qf1_values": value.detach().mean(),
            "losses/actor_loss": actor_loss.detach(),
        }

    no_noise = torch.zeros(envs.num_envs, actor.range.size)
    collector = Collector(envs, act, config.num_steps, seed=config.seed, carry=no_noise)
    replay = ReplayBuffer(config.buffer_size, n_step=config.n_step, gamma=config.gamma)
    parts = {
        "actor": actor,
        "critic": critic,
        "target_actor": target_actor,
        "target_critic": target_critic,
        "actor_optimizer": actor_optimizer,
        "critic_optimizer": critic_optimizer,
        "collector": collector,
        "replay": replay,
    }
    return DDPG(
        policy=actor,
        actor_optimizer=actor_optimizer,
        critic_optimizer=critic_optimizer,
        collector=collector,
        replay=replay,
        update=update,
        parts=parts,
    )


def play_round(config: Config, agent: DDPG, learn: Callable[..., Metrics], warming_up: bool, groups: Count) -> Metrics:
    """Collects a rollout and learns. With --jit this can be one compiled program, whose numbers come as 0-d tensors.

    Args:
        learn: Calls `agent.update` on each of some groups of batches.
        warming_up: Whether to play at random.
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
            learning_rate = config.learning_rate * learning.share_left(config, steps)
            play.set_learning_rate(agent.actor_optimizer, learning_rate)
            play.set_learning_rate(agent.critic_optimizer, learning_rate)
        groups = learning.due(config, steps + rollout_size, updates, rollout_size, group=config.policy_frequency)
        metrics = play(config.random_warmup & (steps < config.learning_starts), groups)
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
