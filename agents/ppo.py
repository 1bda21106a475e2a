"""Proximal policy optimisation. Schulman et al., "Proximal policy optimization algorithms", 2017.

Each rollout is used for a few passes of updates. The advantages are GAE's (Schulman et al., 2016):

    δ_t = r_t + γ (1 - terminated_t) V(s_t+1) - V(s_t)                                            (1)
    A_t = δ_t + γ λ (1 - ended_t) A_t+1                                                           (2)

With ρ = π(a|s) / π_old(a|s), the clip takes away any gain from moving far from the policy that made the rollout:

    policy loss = -mean of min(ρ A, clip(ρ, 1 - ε, 1 + ε) A)                                      (3)
    value loss = ½ mean of (V(s) - (A + V_old(s)))²                                               (4)
    L = policy loss + c_v value loss - c_e entropy                                                (5)

s_t+1 is the observation before any reset. So at a time limit (1) bootstraps from the true last state, while (2) stops.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from gymnasium.spaces import Box, Discrete
from tensordict import TensorDict
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

from tandemrl._errors import ActionSpaceError
from tandemrl.agents import learning
from tandemrl.agents.checks import check_minibatches, check_options
from tandemrl.agents.networks import encoder, mlp
from tandemrl.agents.normalizers import ObservationNormalizer, RewardScaler
from tandemrl.agents.progress import Progress, episode_metrics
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
    num_envs: int = 32
    """Envs that step together."""
    num_steps: int = 64
    """Steps of each env in one rollout."""
    jit: bool = False
    """Compile the update with tandemrl.jit."""
    network: str | None = None
    """module:Class of your own feature network, built as Class(observation_space)."""
    hidden_sizes: tuple[int, ...] = (64, 64)
    """Widths of the hidden layers, in actor and critic."""
    activation: Literal["relu", "tanh", "silu"] = "tanh"
    """The hidden layers' activation."""
    normalize_obs: bool = True
    """Standardise float observations by running statistics, which are saved with the policy."""
    normalize_reward: bool = True
    """Divide rewards by the running deviation of the discounted return."""
    gamma: float = 0.99
    """The discount."""
    gae_lambda: float = 0.95
    """λ: 0 gives one-step advantages, and 1 sums the rewards to the end of the rollout."""
    learning_rate: float = 1e-3
    """Adam's step size."""
    anneal_lr: bool = True
    """Lower the learning rate linearly to 0 over the run."""
    max_grad_norm: float = 0.5
    """Clip the gradient to this norm; 0 is off."""
    num_minibatches: int = 8
    """Updates in one pass over a rollout."""
    update_epochs: int = 4
    """Passes over each rollout."""
    norm_adv: bool = True
    """Standardise the advantages of each minibatch."""
    clip_coef: float = 0.2
    """ε: how far the probability ratio may leave 1."""
    clip_vloss: bool = False
    """Clip the change of each value to ε as well."""
    ent_coef: float = 0.0
    """The weight of the entropy bonus."""
    vf_coef: float = 0.5
    """The weight of the value loss."""
    target_kl: float | None = None
    """Skip a rollout's remaining passes once the policy has moved by more than this KL divergence."""

    def __post_init__(self) -> None:
        check_options(
            self,
            positive="total_timesteps schedule_timesteps num_envs num_steps hidden_sizes learning_rate "
            "num_minibatches update_epochs clip_coef target_kl",
            non_negative="seed max_grad_norm ent_coef vf_coef",
            fraction="gamma gae_lambda",
        )
        check_minibatches(self, smallest=2 if self.norm_adv else 1)


def network(config: Config, envs: EnvSpaces | VectorEnv, outputs: int, last_gain: float) -> nn.Module:
    """Orthogonal weights. A small last gain starts the policy near uniform."""
    features, size = encoder(envs.single_observation_space, config.network)
    head = mlp(size, config.hidden_sizes, outputs, config.activation)
    for layer in head:
        if isinstance(layer, nn.Linear):
            nn.init.orthogonal_(layer.weight, last_gain if layer is head[-1] else math.sqrt(2))
            nn.init.zeros_(layer.bias)
    return nn.Sequential(features, head)


class Actor(nn.Module):
    """A softmax over discrete actions, or a Gaussian whose deviation does not depend on the state."""

    low: Tensor
    high: Tensor

    def __init__(self, config: Config, envs: EnvSpaces | VectorEnv) -> None:
        super().__init__()
        space = envs.single_action_space
        self.log_std: nn.Parameter | None = None
        if isinstance(space, Discrete):
            size, self.first_action = int(space.n), int(space.start)
        elif isinstance(space, Box) and space.low.dtype.kind == "f":
            size = math.prod(space.shape)
            self.log_std = nn.Parameter(torch.zeros(size))
            self.register_buffer("low", torch.tensor(space.low, dtype=torch.float32))
            self.register_buffer("high", torch.tensor(space.high, dtype=torch.float32))
        else:
            raise ActionSpaceError(f"PPO needs a Discrete or continuous (Box) action space, but the env's is {space}.")
        self.normalizer = ObservationNormalizer(envs.single_observation_space, config.normalize_obs)
        self.network = network(config, envs, size, last_gain=0.01)

    def distribution(self, normalized: Any) -> Distribution:
        output = self.network(normalized)
        if self.log_std is None:
            return Categorical(logits=output, validate_args=False)
        return Independent(Normal(output, self.log_std.exp(), validate_args=False), 1, validate_args=False)

    def playable(self, sample: Tensor) -> Tensor:
        """The env's action for a sample. Probabilities stay those of the unclipped sample."""
        if self.log_std is None:
            return sample + self.first_action
        return sample.reshape(-1, *self.low.shape).clamp(self.low, self.high)

    def forward(self, obs: Any) -> Tensor:
        output = self.network(self.normalizer(obs))
        return self.playable(output.argmax(1) if self.log_std is None else output)


def advantages(rollout: TensorDict, next_value: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """For every step of a rollout whose "value" is V of its "obs"."""
    advantage = rollout["reward"] + gamma * ~rollout["terminated"] * next_value - rollout["value"]  # (1)
    trace = gamma * gae_lambda * ~(rollout["terminated"] | rollout["truncated"])
    for t in reversed(range(len(advantage) - 1)):
        advantage[t].addcmul_(trace[t], advantage[t + 1])  # (2)
    return advantage


def build_policy(config: Config, spaces: EnvSpaces | VectorEnv) -> Actor:
    """The untrained policy: observations in, greedy actions out."""
    return Actor(config, spaces)


def train(config: Config, envs: VectorEnv, state: dict[str, Any] | None = None) -> Iterator[Progress]:
    device = envs.device
    torch.manual_seed(config.seed)
    actor, critic = build_policy(config, envs).to(device), network(config, envs, 1, last_gain=1.0).to(device)
    both, scaler = nn.ModuleList([actor, critic]), RewardScaler(envs.num_envs, config.gamma).to(device)
    parameters = learning.trainable(both)
    optimizer = torch.optim.Adam(parameters, config.learning_rate, eps=1e-5, fused=True)

    def policy(obs: Any) -> dict[str, Any]:
        normalized = actor.normalizer(obs)
        distribution = actor.distribution(normalized)
        sample = distribution.sample()
        recorded = {"sample": sample, "log_prob": distribution.log_prob(sample), "value": critic(normalized).squeeze(1)}
        return {"action": actor.playable(sample), **recorded}

    def update(batch: TensorDict) -> dict[str, Tensor]:
        normalized, advantage = actor.normalizer(batch["obs"]), batch["advantage"]
        distribution, value = actor.distribution(normalized), critic(normalized).squeeze(1)
        log_ratio = distribution.log_prob(batch["sample"]) - batch["log_prob"]
        ratio, target = log_ratio.exp(), advantage + batch["value"]
        if config.norm_adv:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        clipped = ratio.clamp(1 - config.clip_coef, 1 + config.clip_coef)
        policy_loss = -torch.minimum(ratio * advantage, clipped * advantage).mean()  # (3)
        error = (value - target).square()
        if config.clip_vloss:
            near = batch["value"] + (value - batch["value"]).clamp(-config.clip_coef, config.clip_coef)
            error = torch.maximum(error, (near - target).square())
        value_loss, entropy = error.mean() / 2, distribution.entropy().mean()  # (4)
        loss = policy_loss + config.vf_coef * value_loss - config.ent_coef * entropy  # (5)
        learning.descend(optimizer, loss, parameters, config.max_grad_norm)
        return {
            "losses/policy_loss": policy_loss.detach(),
            "losses/value_loss": value_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/old_approx_kl": -log_ratio.detach().mean(),
            "losses/approx_kl": (ratio - 1 - log_ratio).detach().mean(),
            "losses/clipfrac": (clipped != ratio).float().mean(),
        }

    learn = learning.learner(update, config.jit)
    collector = Collector(envs, policy, config.num_steps, seed=config.seed)
    parts = {"actor": actor, "critic": critic, "scaler": scaler, "optimizer": optimizer, "collector": collector}
    step = updates = 0
    if state is not None:
        learning.load_parts(parts, device, state)
        step, updates = state["step"], state["updates"]

    def state_dict() -> dict[str, Any]:
        return learning.save_parts(parts, device, step=step, updates=updates)

    yield Progress(step=step, updates=updates, metrics={}, policy=actor, state_dict=state_dict)
    while step < config.total_timesteps:
        rate = config.learning_rate * (learning.share_left(config, step) if config.anneal_lr else 1)
        learning.set_learning_rate(optimizer, rate)
        both.eval()
        rollout = collector.collect()
        if config.normalize_reward:
            scaler.observe(rollout["reward"], rollout["terminated"] | rollout["truncated"])
            rollout["reward"] = scaler(rollout["reward"])
        with torch.no_grad():
            next_value = critic(actor.normalizer(rollout["next_obs"].flatten(0, 1))).view(rollout.shape)
        advantage = rollout["advantage"] = advantages(rollout, next_value, config.gamma, config.gae_lambda)
        explained = float(1 - advantage.var(correction=0) / (advantage + rollout["value"]).var(correction=0))
        metrics = episode_metrics(rollout) | {"charts/learning_rate": rate, "losses/explained_variance": explained}

        both.train()
        samples = rollout.select("obs", "sample", "log_prob", "value", "advantage")
        together = config.update_epochs if config.target_kl is None else 1  # passes between two looks at the KL
        for _ in range(config.update_epochs // together):
            metrics |= learn(learning.shuffled_batches(samples, together, config.num_minibatches))
            updates += together * config.num_minibatches
            if config.target_kl is not None and metrics["losses/approx_kl"] > config.target_kl:
                break
        actor.normalizer.observe(rollout["obs"])  # only now, so that ρ starts at 1
        step += rollout.numel()
        yield Progress(step=step, updates=updates, metrics=metrics, policy=actor, state_dict=state_dict)


def sizes(config: Config) -> Sizes:
    """How many transitions the agent handles at a time."""
    rollout = config.num_envs * config.num_steps
    return Sizes(rollout=rollout, batch=rollout // config.num_minibatches)


SPEC = AgentSpec(action_spaces=(Discrete, Box), build_policy=build_policy, sizes=sizes)
