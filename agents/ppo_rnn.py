"""PPO with memory, for envs that do not show their whole state. The losses are those of `ppo.py`.

The actor and the critic each keep a memory h, which a GRU (Cho et al., 2014) or an LSTM (Gers et al., 2000) updates:

    h_t = cell(x_t, h_t-1),  where x_t are the features of o_t, and h is 0 before an episode's first step       (1)
    π(·|s_t) and V(s_t) are read from x_t and h_t                                                               (2)

A minibatch is the whole rollout of a few envs. An update plays (1) again from the memory that the rollout began with,
so gradients flow back through `num_steps` steps, but not past the start of an episode.

Where a time limit or the rollout's end cuts an episode off, the critic values its last observation with its memory:

    V(s_t+1) from cell(x_t+1, h_t),  where x_t+1 and h_t are both from before any reset                         (3)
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

from tandemrl import Collector, Progress, scan
from tandemrl.agents import learning
from tandemrl.agents.learning import Metrics, Round, as_floats, episodes
from tandemrl.agents.networks import Observation, ObservationNormalizer, RewardScaler, StochasticActor, encoder, mlp
from tandemrl.agents.ppo import advantages, clipped_policy_loss, critic_loss, explained_variance
from tandemrl.agents.spec import AgentSpec, EnvSpaces, Sizes, VectorEnv, check_options, check_sequences


@dataclass(frozen=True, kw_only=True)
class Config:
    """Recurrent PPO's options. Each field is a flag, and the docstring under it is the flag's help."""

    seed: int = 1
    """The seed of the initial weights, the envs and the exploration."""
    total_timesteps: int = 1_000_000
    """The number of transitions to collect, summed over envs."""
    schedule_timesteps: int | None = None
    """The number of transitions over which the learning rate anneals (default: total_timesteps)."""
    num_envs: int = 64
    """The number of envs that step together."""
    num_steps: int = 32
    """The number of steps that each env takes in one rollout, which is as far back as gradients flow."""
    jit: bool = False
    """Compile each round, with its rollout and updates, by tandemrl.jit."""
    network: str | None = None
    """Your own observation encoder, as "module:Class". It is built as Class(observation_space)."""
    cell: Literal["gru", "lstm"] = "gru"
    """The kind of recurrent cell."""
    memory_size: int = 64
    """The number of units in the cell, and in the layer that feeds it."""
    hidden_sizes: tuple[int, ...] = (64,)
    """The widths of the hidden layers after the cell, in both the actor and the critic."""
    activation: Literal["relu", "tanh", "silu"] = "tanh"
    """The activation function of the layers before and after the cell."""
    normalize_obs: bool = True
    """Standardise float observations by running statistics, which are saved with the policy."""
    normalize_reward: bool = True
    """Divide rewards by the running standard deviation of the discounted return."""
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
    num_minibatches: int = 4
    """The number of groups that the envs of a rollout are cut into. Each gives one update."""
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
            positive="total_timesteps schedule_timesteps num_envs num_steps memory_size hidden_sizes learning_rate "
            "num_minibatches update_epochs clip_coef target_kl",
            non_negative="seed max_grad_norm ent_coef vf_coef",
            fraction="gamma gae_lambda",
        )
        check_sequences(self, smallest=2 if self.norm_adv else 1)


class GRU(nn.Module):
    """`nn.GRUCell` in two parts, so that the input's share of the gates can be made for all steps at once."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.memory_width = size
        self.from_input = nn.Linear(size, 3 * size)
        self.from_memory = nn.Linear(size, 3 * size)

    def forward(self, gates: Tensor, memory: Tensor) -> Tensor:
        """The next memory, from `from_input` of this step's features and the previous memory."""
        x_reset, x_keep, x_new = gates.chunk(3, 1)
        h_reset, h_keep, h_new = self.from_memory(memory).chunk(3, 1)
        new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
        return new + (x_keep + h_keep).sigmoid() * (memory - new)


class LSTM(nn.Module):
    """`nn.LSTMCell` in the same two parts. Its memory is the output and then the cell state, side by side."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.memory_width = 2 * size
        self.from_input = nn.Linear(size, 4 * size)
        self.from_memory = nn.Linear(size, 4 * size)

    def forward(self, gates: Tensor, memory: Tensor) -> Tensor:
        """The next memory, from `from_input` of this step's features and the previous memory."""
        output, state = memory.chunk(2, 1)
        write, keep, new, read = (gates + self.from_memory(output)).chunk(4, 1)
        state = keep.sigmoid() * state + write.sigmoid() * new.tanh()
        return torch.cat([read.sigmoid() * state.tanh(), state], 1)


class Recurrent(nn.Module):
    """An encoder, a cell and an MLP, with orthogonal weights. A small `last_gain` starts the outputs near 0."""

    def __init__(
        self, config: Config, envs: EnvSpaces | VectorEnv, outputs: int, last_gain: float, for_policy: bool = False
    ) -> None:
        super().__init__()
        self.size = config.memory_size
        self.encoder, features = encoder(
            envs.single_observation_space,
            config.network,
            standardized=config.normalize_obs,
            for_policy=for_policy,
            masked=True,
        )
        self.embed = nn.Sequential(*list(mlp(features, [self.size], 1, config.activation))[:-1])  # a layer, activated
        self.cell = GRU(self.size) if config.cell == "gru" else LSTM(self.size)
        self.head = mlp(2 * self.size, config.hidden_sizes, outputs, config.activation)
        for layer in (*self.embed, *self.head):
            if isinstance(layer, nn.Linear):
                nn.init.orthogonal_(layer.weight, last_gain if layer is self.head[-1] else math.sqrt(2))
                nn.init.zeros_(layer.bias)
        for layer in (self.cell.from_input, self.cell.from_memory):
            for gate in layer.weight.detach().split(self.size):
                nn.init.orthogonal_(gate)
            nn.init.zeros_(layer.bias)
        with torch.no_grad():
            # The second gate of both cells keeps the memory. Its units start with spans of 2 to `num_steps` steps, or
            # a cue from long ago would fade before it gave any gradient (Tallec and Ollivier, 2018).
            spans = torch.logspace(0, math.log10(config.num_steps), self.size)
            self.cell.from_memory.bias[self.size : 2 * self.size] = spans.log()
            if config.cell == "lstm":
                self.cell.from_memory.bias[: self.size] = -spans.log()

    def blank(self, num_envs: int) -> Tensor:
        """The memory before an episode's first step."""
        return self.cell.from_memory.weight.new_zeros(num_envs, self.cell.memory_width)

    def forward(self, obs: Observation, memory: Tensor) -> tuple[Tensor, Tensor]:
        """One step: the outputs, of shape [envs, outputs], and the next memory."""
        features = self.embed(self.encoder(obs))
        memory = self.cell(self.cell.from_input(features), memory)  # (1)
        return self._read(features, memory), memory

    def unroll(self, obs: Observation, memory: Tensor, ended: Tensor) -> Tensor:
        """The outputs for whole sequences, of shape [steps × envs, outputs].

        Args:
            obs: The observations, with the leading axes [steps, envs] flattened into one.
            memory: The memory before the first step, of shape [envs, width].
            ended: Whether each step was the last of its episode, of shape [steps, envs].
        """

        def step(memory: Tensor, row: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            gates, ended = row
            memory = self.cell(gates, memory)  # (1)
            return memory.masked_fill(ended.unsqueeze(1), 0.0), memory

        features = self.embed(self.encoder(obs))
        gates = self.cell.from_input(features).unflatten(0, ended.shape)
        _, memories = scan(step, memory, (gates, ended))
        return self._read(features, memories.flatten(0, 1))

    def _read(self, features: Tensor, memory: Tensor) -> Tensor:
        return self.head(torch.cat([features, memory[:, : self.size]], 1))  # (2)


class Actor(StochasticActor):
    """The policy π. Calling it with a `carry` gives the most likely "action", and the next "carry"."""

    def __init__(self, config: Config, envs: EnvSpaces | VectorEnv) -> None:
        super().__init__("PPO_RNN", envs)
        self.normalizer = ObservationNormalizer(envs.single_observation_space, config.normalize_obs)
        self.network = Recurrent(config, envs, self.size, last_gain=0.01, for_policy=True)

    def initial_carry(self, num_envs: int) -> Tensor:
        """The memory that each episode starts with, with one row for each env."""
        return self.network.blank(num_envs)

    def forward(self, obs: Observation, carry: Tensor) -> dict[str, Tensor]:
        if not isinstance(carry, Tensor):
            raise TypeError('The carry is one tensor: initial_carry(num_envs) at first, and then the last "carry".')
        output, carry = self.network(self.normalizer(obs), carry)
        return {"action": self.most_likely(output, obs), "carry": carry}


@torch.no_grad()
def next_values(actor: Actor, critic: Recurrent, rollout: TensorDict) -> Tensor:
    """V(s_t+1), of shape [steps, envs]. It is the next row's value, except where (3) gives it.

    Args:
        actor: Has the normalizer.
        critic: V.
        rollout: Transitions whose "value" is V of their "obs", and whose "critic_memory" is the critic's h_t.
    """

    def bootstrap(rows: TensorDict) -> Tensor:
        value, _ = critic(actor.normalizer(rows["next_obs"]), rows["critic_memory"])  # (3)
        return value.squeeze(1)

    cut = rollout["truncated"].clone()
    cut[-1] = True
    rows = rollout.select("next_obs", "critic_memory")
    return learning.replace_where(cut, rollout["value"].roll(-1, 0), bootstrap, rows)


def build_policy(config: Config, spaces: EnvSpaces | VectorEnv) -> Actor:
    """The untrained policy: observations and a carry in, greedy actions and the next carry out."""
    return Actor(config, spaces)


@dataclass(frozen=True, kw_only=True)
class RecurrentPPO:
    """The pieces that `build` makes and `train` drives."""

    policy: Actor
    critic: Recurrent
    """V(s), for observations that have been through the policy's `normalizer`."""
    scaler: RewardScaler
    optimizer: torch.optim.Optimizer
    collector: Collector
    """Samples from π. It records "sample", "log_prob", "value", and the memories before each step under "carry"."""
    update: Callable[[TensorDict], dict[str, Tensor]]
    """Makes one gradient step on a minibatch from `learning.shuffled_sequences`, and returns its metrics."""
    parts: dict[str, Any]
    """All that has a state to save, by its key in a checkpoint."""


def build(config: Config, envs: VectorEnv) -> RecurrentPPO:
    """Seeds torch, and makes the networks, optimizer and functions. It neither collects nor learns."""
    torch.manual_seed(config.seed)
    actor = build_policy(config, envs).to(envs.device)
    critic = Recurrent(config, envs, 1, last_gain=1.0).to(envs.device)
    scaler = RewardScaler(envs.num_envs, config.gamma).to(envs.device)
    parameters = learning.trainable(nn.ModuleList([actor, critic]))  # A weight that they share is listed once.
    optimizer = torch.optim.Adam(parameters, config.learning_rate, eps=1e-5, fused=True)

    def act(obs: Observation, carry: dict[str, Tensor]) -> dict[str, Any]:
        normalized = actor.normalizer(obs)
        output, actor_memory = actor.network(normalized, carry["actor"])
        value, critic_memory = critic(normalized, carry["critic"])
        distribution = actor.distribution_from(output, obs)
        sample = distribution.sample()
        return {
            "action": actor.playable(sample),
            "sample": sample,
            "log_prob": distribution.log_prob(sample),
            "value": value.squeeze(1),
            "critic_memory": critic_memory,  # for (3), since an episode's end resets the next row's carry
            "carry": {"actor": actor_memory, "critic": critic_memory},
        }

    def update(batch: TensorDict) -> dict[str, Tensor]:
        ended = batch["ended"].view(config.num_steps, -1)
        normalized = actor.normalizer(batch["obs"])
        output = actor.network.unroll(normalized, batch["carry", "actor"], ended)
        value = critic.unroll(normalized, batch["carry", "critic"], ended).squeeze(1)
        distribution = actor.distribution_from(output, batch["obs"])
        log_ratio = distribution.log_prob(batch["sample"]) - batch["log_prob"]
        ratio = log_ratio.exp()

        advantage = batch["advantage"]
        returns = advantage + batch["value"]
        if config.norm_adv:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)

        policy_loss, was_clipped = clipped_policy_loss(ratio, advantage, config.clip_coef)
        value_loss = critic_loss(value, batch["value"], returns, config.clip_coef if config.clip_vloss else None)
        entropy = distribution.entropy().mean()
        loss = policy_loss + config.vf_coef * value_loss - config.ent_coef * entropy
        learning.descend(optimizer, loss, parameters, config.max_grad_norm)
        return {
            "losses/policy_loss": policy_loss.detach(),
            "losses/value_loss": value_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/old_approx_kl": -log_ratio.detach().mean(),
            "losses/approx_kl": (ratio - 1 - log_ratio).detach().mean(),
            "losses/clipfrac": was_clipped.float().mean(),
        }

    blank = {"actor": actor.initial_carry(envs.num_envs), "critic": critic.blank(envs.num_envs)}
    collector = Collector(envs, act, config.num_steps, seed=config.seed, carry=blank)
    parts = {"actor": actor, "critic": critic, "scaler": scaler, "optimizer": optimizer, "collector": collector}
    return RecurrentPPO(
        policy=actor, critic=critic, scaler=scaler, optimizer=optimizer, collector=collector, update=update, parts=parts
    )


def play_round(config: Config, agent: RecurrentPPO, learn: Callable[..., Metrics]) -> Metrics:
    """Collects a rollout and learns from it. With --jit this can be one compiled program.

    Args:
        learn: Calls `agent.update` on each of some minibatches.
    """
    agent.policy.eval()
    agent.critic.eval()
    rollout = agent.collector.collect()
    agent.policy.check(rollout)
    metrics = episodes(rollout)
    rollout["ended"] = rollout["terminated"] | rollout["truncated"]
    if config.normalize_reward:
        agent.scaler.observe(rollout["reward"], rollout["ended"])
        rollout["reward"] = agent.scaler(rollout["reward"])
    next_value = next_values(agent.policy, agent.critic, rollout)
    rollout["advantage"] = advantages(rollout, next_value, config.gamma, config.gae_lambda)
    metrics["losses/explained_variance"] = explained_variance(rollout["advantage"], rollout["value"])

    agent.policy.train()
    agent.critic.train()
    samples = rollout.select("obs", "sample", "log_prob", "value", "advantage", "ended", "carry")
    if config.target_kl is None:
        metrics |= learn(learning.shuffled_sequences(samples, config.update_epochs, config.num_minibatches))
    else:
        for epoch in range(config.update_epochs):
            metrics |= learn(learning.shuffled_sequences(samples, 1, config.num_minibatches)) | {"epochs": epoch + 1}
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
    return Sizes(rollout=rollout, batch=config.num_envs // config.num_minibatches, drawn=config.update_epochs * rollout)


SPEC = AgentSpec(action_spaces=(Discrete, MultiDiscrete, MultiBinary, Box), build_policy=build_policy, sizes=sizes)
