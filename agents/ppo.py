"""Proximal policy optimisation. Schulman et al., "Proximal policy optimization algorithms", 2017.

Each rollout is used for a few passes of updates. The advantages are GAE's (Schulman et al., 2016):

    δ_t = r_t + γ (1 - terminated_t) V(s_t+1) - V(s_t)                                            (1)
    A_t = δ_t + γ λ (1 - ended_t) A_t+1                                                           (2)

With ρ = π(a|s) / π_old(a|s), the clip takes away any gain from moving far from the policy that made the rollout:

    policy loss = -mean of min(ρ A, clip(ρ, 1 - ε, 1 + ε) A)                                      (3)
    value loss = ½ mean of (V(s) - (A + V_old(s)))²                                               (4)
    L = policy loss + c_v value loss - c_e entropy                                                (5)

s_t+1 is the observation before any reset. So at a time limit (1) bootstraps from the true last state, while (2) stops.
With an action mask, π gives illegal actions no probability, so they count in neither ρ nor the entropy.
In self-play, γ has a minus sign where the other player moves next.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from tensordict import TensorDict
from torch import Tensor, nn
from torch.distributions import Distribution

from tandemrl import Collector, Progress
from tandemrl.agents import learning
from tandemrl.agents.learning import Metrics, Round, as_floats, discounted_sums, episodes
from tandemrl.agents.networks import Observation, ObservationNormalizer, RewardScaler, StochasticActor, encoder, mlp
from tandemrl.agents.spec import AgentSpec, EnvSpaces, Sizes, VectorEnv, check_minibatches, check_options


@dataclass(frozen=True, kw_only=True)
class Config:
    """PPO's options. Each field is a flag, and the docstring under it is the flag's help."""

    seed: int = 1
    """The seed of the initial weights, the envs and the exploration."""
    total_timesteps: int = 1_000_000
    """The number of transitions to collect, summed over envs."""
    schedule_timesteps: int | None = None
    """The number of transitions over which the learning rate anneals (default: total_timesteps)."""
    num_envs: int = 32
    """The number of envs that step together."""
    num_steps: int = 64
    """The number of steps that each env takes in one rollout."""
    jit: bool = False
    """Compile each round, with its rollout and updates, by tandemrl.jit."""
    network: str | None = None
    """Your own observation encoder, as "module:Class". It is built as Class(observation_space)."""
    hidden_sizes: tuple[int, ...] = (64, 64)
    """The widths of the actor's hidden layers."""
    critic_hidden_sizes: tuple[int, ...] | None = None
    """The widths of the critic's hidden layers (default: hidden_sizes)."""
    activation: Literal["relu", "tanh", "silu"] = "tanh"
    """The activation function of the hidden layers."""
    squash_actions: bool = False
    """Bring continuous actions into their bounds by tanh, and not by clipping them."""
    normalize_obs: bool = True
    """Standardise float observations by running statistics, which are saved with the policy."""
    normalize_reward: bool = True
    """Divide rewards by the running standard deviation of the discounted return."""
    reward_scale: float = 1.0
    """Then multiply the rewards by this. Reported returns stay the env's."""
    gamma: float = 0.99
    """The discount factor."""
    gae_lambda: float = 0.95
    """The λ of GAE: 0 gives one-step advantages, and 1 sums the rewards to the end of the rollout."""
    learning_rate: float = 1e-3
    """Adam's learning rate."""
    anneal_lr: bool = True
    """Lower the learning rate linearly to 0 over the run."""
    max_grad_norm: float = 0.5
    """Clip the gradient to this norm; 0 turns clipping off."""
    num_minibatches: int = 8
    """The number of minibatches that a rollout is cut into. Each gives one update."""
    update_epochs: int = 4
    """The number of passes over each rollout."""
    norm_adv: bool = True
    """Standardise the advantages of each minibatch."""
    clip_coef: float = 0.2
    """The clipping range ε: the policy gains nothing from a probability ratio further than this from 1."""
    clip_vloss: bool = False
    """Clip the value loss too, so that the critic gains nothing from moving a value by more than clip_coef."""
    ent_coef: float = 0.0
    """The weight of the entropy bonus in the loss."""
    vf_coef: float = 0.5
    """The weight of the value loss in the total loss."""
    target_kl: float | None = None
    """Skip a rollout's remaining passes once the policy has moved by more than this KL divergence."""

    def __post_init__(self) -> None:
        check_options(
            self,
            positive="total_timesteps schedule_timesteps num_envs num_steps hidden_sizes critic_hidden_sizes "
            "reward_scale learning_rate num_minibatches update_epochs clip_coef target_kl",
            non_negative="seed max_grad_norm ent_coef vf_coef",
            fraction="gamma gae_lambda",
        )
        check_minibatches(self, smallest=2 if self.norm_adv else 1)


def network(
    config: Config, envs: EnvSpaces | VectorEnv, outputs: int, last_gain: float, for_policy: bool = False
) -> nn.Module:
    """An encoder and an MLP with orthogonal weights. A small `last_gain` starts the outputs near 0."""
    body, features = encoder(
        envs.single_observation_space,
        config.network,
        standardized=config.normalize_obs,
        for_policy=for_policy,
        masked=True,
    )
    widths = config.hidden_sizes if for_policy or config.critic_hidden_sizes is None else config.critic_hidden_sizes
    head = mlp(features, widths, outputs, config.activation)
    for layer in head:
        if isinstance(layer, nn.Linear):
            nn.init.orthogonal_(layer.weight, last_gain if layer is head[-1] else math.sqrt(2))
            nn.init.zeros_(layer.bias)
    return nn.Sequential(body, head)


class Actor(StochasticActor):
    """The policy π: softmaxes over the legal choices, or a Gaussian. Calling it gives the most likely action."""

    def __init__(self, config: Config, envs: EnvSpaces | VectorEnv) -> None:
        super().__init__("PPO", envs, config.squash_actions)
        self.normalizer = ObservationNormalizer(envs.single_observation_space, config.normalize_obs)
        self.network = network(config, envs, self.size, last_gain=0.01, for_policy=True)

    def distribution(self, normalized: Observation) -> Distribution:
        """π(·|s), for observations that have been through `normalizer`."""
        return self.distribution_from(self.network(normalized), normalized)

    def forward(self, obs: Observation) -> Tensor:
        return self.most_likely(self.network(self.normalizer(obs)), obs)


def advantages(rollout: TensorDict, next_value: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """The advantages A of (2), of shape [steps, envs].

    Args:
        rollout: Transitions of shape [steps, envs], whose "value" is V of their "obs".
        next_value: V of their "next_obs", of shape [steps, envs].
        gamma: The discount γ.
        gae_lambda: λ.
    """
    discount = learning.discounts(rollout, gamma)
    delta = rollout["reward"] + discount * next_value - rollout["value"]  # (1)
    trace = learning.discounts(rollout, gamma * gae_lambda) * ~rollout["truncated"]
    return discounted_sums(delta, trace)  # (2)


def clipped_policy_loss(ratio: Tensor, advantage: Tensor, clip_coef: float) -> tuple[Tensor, Tensor]:
    """The policy loss of (3), and which of the ratios it clipped.

    Args:
        ratio: ρ, of shape [batch].
        advantage: A, of shape [batch].
        clip_coef: ε.
    """
    clipped = ratio.clamp(1 - clip_coef, 1 + clip_coef)
    loss = -torch.minimum(ratio * advantage, clipped * advantage).mean()  # (3)
    return loss, clipped != ratio


def critic_loss(value: Tensor, old_value: Tensor, returns: Tensor, clip_coef: float | None) -> Tensor:
    """The value loss of (4).

    Args:
        value: V(s), of shape [batch].
        old_value: V_old(s), which is V(s) as it was during the rollout, of shape [batch].
        returns: A + V_old(s), of shape [batch].
        clip_coef: If given, a value gains nothing from moving further than this from its old one.
    """
    error = (value - returns).square()
    if clip_coef is not None:
        clipped = old_value + (value - old_value).clamp(-clip_coef, clip_coef)
        error = torch.maximum(error, (clipped - returns).square())
    return error.mean() / 2  # (4)


def explained_variance(advantage: Tensor, value: Tensor) -> Tensor:
    """The share of the returns' variance that the values account for. The returns are `advantage + value`."""
    return 1 - advantage.var(correction=0) / (advantage + value).var(correction=0)


def build_policy(config: Config, spaces: EnvSpaces | VectorEnv) -> Actor:
    """The untrained policy: observations in, greedy actions out."""
    return Actor(config, spaces)


@dataclass(frozen=True, kw_only=True)
class PPO:
    """The pieces that `build` makes and `train` drives."""

    policy: Actor
    critic: nn.Module
    """V(s), of shape [batch, 1], for observations that have been through the policy's `normalizer`."""
    scaler: RewardScaler
    optimizer: torch.optim.Optimizer
    collector: Collector
    """Samples from π, and records each action's unclipped "sample" and "log_prob", and each observation's "value"."""
    update: Callable[[TensorDict], dict[str, Tensor]]
    """Makes one gradient step on a minibatch, and returns its metrics."""
    parts: dict[str, Any]
    """All that has a state to save, by its key in a checkpoint."""


def build(config: Config, envs: VectorEnv) -> PPO:
    """Seeds torch, and makes the networks, optimizer and functions. It neither collects nor learns."""
    torch.manual_seed(config.seed)
    actor = build_policy(config, envs).to(envs.device)
    critic = network(config, envs, 1, last_gain=1.0).to(envs.device)
    scaler = RewardScaler(envs.num_envs, config.gamma).to(envs.device)
    parameters = learning.trainable(nn.ModuleList([actor, critic]))  # A weight that they share is listed once.
    optimizer = torch.optim.Adam(parameters, config.learning_rate, eps=1e-5, fused=True)

    def act(obs: Observation) -> dict[str, Tensor]:
        normalized = actor.normalizer(obs)
        distribution = actor.distribution(normalized)
        sample = distribution.sample()
        log_prob = distribution.log_prob(sample)
        value = critic(normalized).squeeze(1)
        return {"action": actor.playable(sample), "sample": sample, "log_prob": log_prob, "value": value}

    def update(batch: TensorDict) -> dict[str, Tensor]:
        normalized = actor.normalizer(batch["obs"])
        distribution = actor.distribution(normalized)
        value = critic(normalized).squeeze(1)
        log_ratio = distribution.log_prob(batch["sample"]) - batch["log_prob"]
        ratio = log_ratio.exp()

        advantage = batch["advantage"]
        returns = advantage + batch["value"]
        if config.norm_adv:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)

        policy_loss, was_clipped = clipped_policy_loss(ratio, advantage, config.clip_coef)
        value_loss = critic_loss(value, batch["value"], returns, config.clip_coef if config.clip_vloss else None)
        entropy = distribution.entropy().mean()
        loss = policy_loss + config.vf_coef * value_loss - config.ent_coef * entropy  # (5)
        learning.descend(optimizer, loss, parameters, config.max_grad_norm)
        return {
            "losses/policy_loss": policy_loss.detach(),
            "losses/value_loss": value_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/old_approx_kl": -log_ratio.detach().mean(),
            "losses/approx_kl": (ratio - 1 - log_ratio).detach().mean(),
            "losses/clipfrac": was_clipped.float().mean(),
        }

    collector = Collector(envs, act, config.num_steps, seed=config.seed)
    parts = {"actor": actor, "critic": critic, "scaler": scaler, "optimizer": optimizer, "collector": collector}
    return PPO(
        policy=actor, critic=critic, scaler=scaler, optimizer=optimizer, collector=collector, update=update, parts=parts
    )


def play_round(config: Config, agent: PPO, learn: Callable[..., Metrics]) -> Metrics:
    """Collects a rollout and learns from it. With --jit this can be one compiled program.

    Args:
        learn: Calls `agent.update` on each of some minibatches.
    """
    agent.policy.eval()
    agent.critic.eval()
    rollout = agent.collector.collect()
    agent.policy.check(rollout)
    metrics = episodes(rollout)
    if config.normalize_reward:
        agent.scaler.observe(rollout["reward"], rollout["terminated"] | rollout["truncated"])
        rollout["reward"] = agent.scaler(rollout["reward"])
    rollout["reward"] = config.reward_scale * rollout["reward"]
    with torch.no_grad():
        next_obs = agent.policy.normalizer(rollout["next_obs"].flatten(0, 1))
        next_value = agent.critic(next_obs).view(rollout.shape)
    rollout["advantage"] = advantages(rollout, next_value, config.gamma, config.gae_lambda)
    metrics["losses/explained_variance"] = explained_variance(rollout["advantage"], rollout["value"])

    agent.policy.train()
    agent.critic.train()
    samples = rollout.select("obs", "sample", "log_prob", "value", "advantage")
    if config.target_kl is None:
        metrics |= learn(learning.shuffled_batches(samples, config.update_epochs, config.num_minibatches))
    else:
        for epoch in range(config.update_epochs):
            metrics |= learn(learning.shuffled_batches(samples, 1, config.num_minibatches)) | {"epochs": epoch + 1}
            if as_floats(metrics)["losses/approx_kl"] > config.target_kl:
                break
    # The statistics change only after the updates, so that ρ is 1 in the first of them.
    agent.policy.normalizer.observe(rollout["obs"])
    return metrics


def train(config: Config, envs: VectorEnv, state: dict[str, Any] | None = None) -> Iterator[Progress]:
    """The training loop. It yields at first and after each block of rounds, and continues from `state` if given one."""
    agent = build(config, envs)
    learn = learning.updater(agent.update, config.jit)
    whole = config.jit and config.target_kl is None  # Stopping early is the host's decision.
    play = Round(partial(play_round, config, agent, learn), envs, whole, config.total_timesteps)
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
        learning_rate = np.full(len(steps), config.learning_rate, float)
        if config.anneal_lr:
            learning_rate *= learning.share_left(config, steps)
        play.set_learning_rate(agent.optimizer, learning_rate)
        metrics = play() | {"charts/learning_rate": learning_rate}
        epochs = config.update_epochs if config.target_kl is None else int(metrics.pop("epochs"))
        for _ in steps:
            updates += epochs * config.num_minibatches
            step += rollout_size
        yield Progress(step=step, updates=updates, metrics=metrics, policy=agent.policy, state_dict=state_dict)


def sizes(config: Config) -> Sizes:
    """How many transitions the agent handles at a time."""
    rollout = config.num_envs * config.num_steps
    return Sizes(rollout=rollout, drawn=config.update_epochs * rollout)


SPEC = AgentSpec(
    action_spaces=(Discrete, MultiDiscrete, MultiBinary, Box), build_policy=build_policy, sizes=sizes, self_play=True
)
