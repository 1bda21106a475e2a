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
from tandemrl.agents.networks import ActionRange, Critic, encoder, mlp
from tandemrl.agents.progress import Progress, episode_metrics
from tandemrl.agents.replay import ReplayBuffer
from tandemrl.agents.spec import AgentSpec, EnvSpaces, Sizes
from tandemrl.bridge.collector import Collector
from tandemrl.bridge.vector import VectorEnv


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
    learning_rate: float = 3e-4
    """Adam's step size, for actor and critic."""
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
    policy_frequency: int = 2
    """Critic updates for each update of the actor and the targets."""
    noise: Literal["gaussian", "ou"] = "gaussian"
    """The exploration noise: independent at each step, or Ornstein-Uhlenbeck."""
    exploration_noise: float = 0.1
    """The noise's sigma, as a share of half the action range."""
    ou_theta: float = 0.15
    """How fast Ornstein-Uhlenbeck noise returns to 0."""

    def __post_init__(self) -> None:
        check_options(
            self,
            positive="total_timesteps schedule_timesteps num_envs num_steps hidden_sizes n_step tau learning_rate "
            "buffer_size batch_size train_frequency gradient_steps policy_frequency",
            non_negative="seed max_grad_norm learning_starts exploration_noise",
            fraction="gamma tau ou_theta",
        )


class Actor(nn.Module):
    def __init__(self, config: Config, envs: EnvSpaces | VectorEnv) -> None:
        super().__init__()
        self.range = ActionRange(bounded_actions("DDPG", envs.single_action_space))
        self.encoder, features = encoder(envs.single_observation_space, config.network, config.scale_obs)
        self.head = mlp(features, config.hidden_sizes, self.range.size, config.activation)

    def unit(self, obs: Any) -> Tensor:
        """μ(s), in [-1, 1]."""
        return self.head(self.encoder(obs)).tanh()

    def forward(self, obs: Any) -> Tensor:
        return self.range(self.unit(obs))


def build_policy(config: Config, spaces: EnvSpaces | VectorEnv) -> Actor:
    """The untrained policy: observations in, greedy actions out."""
    return Actor(config, spaces)


def train(config: Config, envs: VectorEnv, state: dict[str, Any] | None = None) -> Iterator[Progress]:
    device = envs.device
    torch.manual_seed(config.seed)
    actor = build_policy(config, envs).to(device)
    critic = Critic(config, envs.single_observation_space, actor.range.size).to(device)
    target_actor, target_critic = learning.Target(actor), learning.Target(critic)
    actor_parameters, critic_parameters = learning.trainable(actor), learning.trainable(critic)
    actor_optimizer = torch.optim.Adam(actor_parameters, config.learning_rate, fused=True)
    critic_optimizer = torch.optim.Adam(critic_parameters, config.learning_rate, fused=True)
    persistence = 1 - config.ou_theta if config.noise == "ou" else 0.0

    def policy(obs: Any, carry: Tensor, warming_up: Tensor) -> dict[str, Tensor]:
        noise = persistence * carry + config.exploration_noise * torch.randn_like(carry)  # (4)
        # Uniform actions cancel out from step to step, so a warm-up with Ornstein-Uhlenbeck noise plays the noise.
        aimless = noise if config.noise == "ou" else 2 * torch.rand_like(noise) - 1
        unit = torch.where(warming_up, aimless, actor.unit(obs) + noise).clamp(-1, 1)
        return {"action": actor.range(unit), "carry": noise}

    def update(batches: TensorDict) -> dict[str, Tensor]:
        """A critic update on each of `policy_frequency` batches, then an actor update on the last."""
        for batch in batches.unbind(0):
            with torch.no_grad():
                next_value = target_critic(batch["next_obs"], target_actor(batch["next_obs"]))
                y = torch.addcmul(batch["reward"], batch["discount"], next_value)  # (1)
            value = critic(batch["obs"], batch["action"])
            critic_loss = F.mse_loss(value, y)  # (2)
            learning.descend(critic_optimizer, critic_loss, critic_parameters, config.max_grad_norm)
        actor_loss = -critic(batch["obs"], actor(batch["obs"])).mean()  # (3)
        learning.descend(actor_optimizer, actor_loss, actor_parameters, config.max_grad_norm)
        target_actor.follow(config.tau)
        target_critic.follow(config.tau)
        return {
            "losses/qf1_loss": critic_loss.detach(),
            "losses/qf1_values": value.detach().mean(),
            "losses/actor_loss": actor_loss.detach(),
        }

    learn = learning.learner(update, config.jit)
    collector = Collector(
        envs, policy, config.num_steps, seed=config.seed, carry=torch.zeros(envs.num_envs, actor.range.size)
    )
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
    step = updates = 0
    if state is not None:
        learning.load_parts(parts, device, state)
        step, updates = state["step"], state["updates"]

    def state_dict() -> dict[str, Any]:
        return learning.save_parts(parts, device, step=step, updates=updates)

    yield Progress(step=step, updates=updates, metrics={}, policy=actor, state_dict=state_dict)
    while step < config.total_timesteps:
        if config.anneal_lr:
            for optimizer in (actor_optimizer, critic_optimizer):
                learning.set_learning_rate(optimizer, config.learning_rate * learning.share_left(config, step))
        actor.eval()
        rollout = collector.collect(warming_up=step < config.learning_starts)
        actor.train()
        replay.add(learning.transitions(rollout))
        step += rollout.numel()
        metrics = episode_metrics(rollout)

        if (rows := (learning.updates_due(config, step) - updates) // config.policy_frequency) > 0:
            metrics |= learn(
                learning.draw_batches(replay, (rows, config.policy_frequency, config.batch_size), config.gamma)
            )
            updates += rows * config.policy_frequency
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
