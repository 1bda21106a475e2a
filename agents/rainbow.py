"""Rainbow. Hessel et al., "Rainbow: combining improvements in deep reinforcement learning", 2018.

It is DQN with six additions, each of which can be turned off. With only the first, it is C51.

Distributional: the network gives the return's probabilities p_i on evenly spaced atoms z_i. Bellemare et al., 2017.

    Q(s, a) = Σ_i p_i(s, a) z_i                                                                   (1)
    m = p'(s', a*) on the returns r + γ (1 - terminated) z_i, each shared between the nearest atoms   (2)
    L = -Σ_i m_i log p_i(s, a)                                                                    (3)

Here p' comes from a trailing copy of the network. An end of the atoms moves outwards when returns lie beyond it.

    double        a* = argmax_a Q(s', a), by the online network and not by the copy.                  (4)
    dueling       The logits of p(s, a) are V(s) + A(s, a) - mean_a A(s, a).                          (5)
    noisy         A weight is μ + σ f(ε_out) f(ε_in), with f(x) = sign(x) √|x| and ε ~ N(0, 1).       (6)
    prioritised   A transition is drawn with a chance P ∝ KL(m, p)^α, and its loss counts P^-β times.  (7)
    n_step        r becomes the discounted sum of the next n rewards, s' the state after them, and γ becomes γⁿ.

A time limit is not a terminal state, so (2) bootstraps through `truncated`. With an action mask, every argmax is over
the legal actions, and so is exploration. In self-play, γ has a minus sign where the other player moves next.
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
from tandemrl.agents.networks import (
    Atoms,
    Choices,
    Greedy,
    Observation,
    encoder,
    mlp,
    observe_all,
    only_legal,
    random_legal,
)
from tandemrl.agents.spec import AgentSpec, EnvSpaces, Sizes, VectorEnv, check_options, check_order, discrete_actions


@dataclass(frozen=True, kw_only=True)
class Config:
    """Rainbow's options. Each field is a flag, and the docstring under it is the flag's help."""

    seed: int = 1
    """The seed of the initial weights, the envs and the exploration."""
    total_timesteps: int = 500_000
    """The number of transitions to collect, summed over envs."""
    schedule_timesteps: int | None = None
    """The run's length as the schedules of epsilon, beta and the learning rate see it (default: total_timesteps)."""
    num_envs: int = 32
    """The number of envs that step together."""
    num_steps: int = 16
    """The number of steps that each env takes in one rollout."""
    jit: bool = False
    """Compile each round, with its rollout and updates, by tandemrl.jit."""
    network: str | None = None
    """Your own observation encoder, as "module:Class". It is built as Class(observation_space)."""
    hidden_sizes: tuple[int, ...] = (128,)
    """The widths of the hidden layers after the encoder."""
    activation: Literal["relu", "tanh", "silu"] = "relu"
    """The activation function of the hidden layers."""
    layer_norm: bool = False
    """Put a LayerNorm before the activation of each hidden layer."""
    scale_obs: bool = False
    """Map each value of a vector observation that has finite bounds to [-1, 1]."""
    normalize_obs: bool = False
    """Standardise float observations by running statistics, which are saved with the policy."""
    distributional: bool = True
    """Learn the distribution of the return. Otherwise learn its mean, with the Huber loss."""
    n_atoms: int = 51
    """The number of returns to which the network gives a probability."""
    v_min: float = -10.0
    """The lowest of those returns at the start. It falls if the agent meets lower ones."""
    v_max: float = 10.0
    """The highest of those returns at the start. It rises if the agent meets higher ones."""
    widen: bool = True
    """Let v_min and v_max move outwards. Otherwise returns beyond them are clipped, as in the papers."""
    noisy: bool = True
    """Explore by learned noise on the weights of the layers after the encoder, as well as by epsilon."""
    noisy_std: float = 0.5
    """A weight's noise starts at this scale, divided by the root of its layer's inputs."""
    dueling: bool = True
    """Use a dueling network, which splits Q into a state value and an advantage for each action."""
    double: bool = True
    """Use double Q-learning: the online network chooses the next action, and the target network values it."""
    n_step: int = 3
    """The number of rewards that a TD target sums before it bootstraps."""
    prioritized_replay_alpha: float = 0.5
    """Transitions are replayed in proportion to their priorities to this power; 0 replays them uniformly."""
    prioritized_replay_beta: float = 0.4
    """The exponent of the importance weights at the start. It rises linearly to 1 over the run."""
    prioritized_replay_eps: float = 1e-6
    """What is added to each priority."""
    gamma: float = 0.99
    """The discount factor."""
    learning_rate: float = 1e-3
    """Adam's learning rate."""
    adam_eps: float = 1.5e-4
    """Adam's epsilon."""
    anneal_lr: bool = False
    """Lower the learning rate linearly to 0 over the run."""
    max_grad_norm: float = 0.0
    """Clip the gradient to this norm; 0 turns clipping off."""
    buffer_size: int = 100_000
    """The number of transitions that the replay memory holds."""
    batch_size: int = 64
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
    end_e: float = 0.01
    """Epsilon, the chance of a random action, once it has finished falling."""
    exploration_fraction: float = 0.1
    """The share of the run over which epsilon falls from start_e to end_e."""

    def __post_init__(self) -> None:
        check_options(
            self,
            positive="total_timesteps schedule_timesteps num_envs num_steps hidden_sizes n_step learning_rate adam_eps "
            "buffer_size batch_size train_frequency gradient_steps target_network_frequency tau",
            non_negative="seed noisy_std prioritized_replay_alpha prioritized_replay_eps max_grad_norm learning_starts",
            fraction="gamma tau prioritized_replay_beta start_e end_e exploration_fraction",
            two_or_more="n_atoms",
            finite="v_min v_max",
        )
        check_order(self, "v_min", "v_max", may_be_equal=False)


class NoisyLinear(nn.Linear):
    """A linear layer whose `weight` and `bias` are the means μ of (6). Fortunato et al., 2018."""

    def __init__(self, inputs: int, outputs: int, std: float) -> None:
        super().__init__(inputs, outputs)
        self.weight_std = nn.Parameter(torch.full_like(self.weight, std / inputs**0.5))
        self.bias_std = nn.Parameter(torch.full_like(self.bias, std / inputs**0.5))

    def with_noise(self, x: Tensor) -> Tensor:
        """The layer's output under one draw of its weights."""
        noise = torch.randn(self.in_features + self.out_features, device=x.device)
        shaped = noise * noise.abs().clamp(min=1e-12).rsqrt()  # f(ε). With `sign`, XLA's loops are six times as slow.
        inner, outer = shaped.split([self.in_features, self.out_features])
        weight = self.weight + self.weight_std * outer[:, None] * inner  # (6)
        return F.linear(x, weight, self.bias + self.bias_std * outer)


class QNetwork(nn.Module):
    """Q(s, a) for every action: observations in, values of shape [batch, actions] out."""

    def __init__(self, config: Config, envs: EnvSpaces | VectorEnv, actions: int) -> None:
        super().__init__()
        self.dueling = config.dueling
        self.atoms = Atoms(config.v_min, config.v_max, config.n_atoms) if config.distributional else None
        self.shape = actions + config.dueling, config.n_atoms if config.distributional else 1
        self.encoder, features = encoder(
            envs.single_observation_space,
            config.network,
            config.scale_obs,
            normalize=config.normalize_obs,
            for_policy=True,
            masked=True,
        )
        linear = partial(NoisyLinear, std=config.noisy_std) if config.noisy else nn.Linear
        outputs = self.shape[0] * self.shape[1]
        self.head = mlp(features, config.hidden_sizes, outputs, config.activation, config.layer_norm, linear)

    def outputs(self, obs: Observation, noisy: bool) -> Tensor:
        """The logits of p, of shape [batch, actions, atoms]. Without atoms, the last axis holds only Q."""
        x = self.encoder(obs)
        for layer in self.head:
            x = layer.with_noise(x) if noisy and isinstance(layer, NoisyLinear) else layer(x)
        x = x.unflatten(1, self.shape)
        if not self.dueling:
            return x
        value, advantage = x[:, :1], x[:, 1:]
        return value + advantage - advantage.mean(1, keepdim=True)  # (5)

    def value(self, outputs: Tensor) -> Tensor:
        """Q, from the last axis of `outputs`."""
        return outputs[..., 0] if self.atoms is None else (outputs.softmax(-1) * self.atoms.z).sum(-1)  # (1)

    def forward(self, obs: Observation, noisy: bool = False) -> Tensor:
        return self.value(self.outputs(obs, noisy))


def of_action(outputs: Tensor, action: Tensor) -> Tensor:
    """Each row's outputs for its action, of shape [batch, atoms]."""
    return outputs.gather(1, action[:, None, None].expand(-1, 1, outputs.shape[2])).squeeze(1)


@torch.no_grad()
def td_target(config: Config, q: QNetwork, target: QNetwork, batch: TensorDict) -> Tensor:
    """The target m of (2), of shape [batch, atoms], or without atoms that of Q. It widens the atoms of `q`.

    Args:
        q: The online network.
        target: Its trailing copy.
        batch: Transitions whose "discount" is γ (1 - terminated).
    """
    next_obs = batch["next_obs"]
    outputs = target.outputs(next_obs, noisy=True)
    next_q = q(next_obs, noisy=True) if config.double else target.value(outputs)  # (4)
    later = of_action(outputs, only_legal(next_q, next_obs).argmax(1))
    reward, discount = batch["reward"][:, None], batch["discount"][:, None]
    if q.atoms is None or target.atoms is None:
        return reward + discount * later
    probabilities, returns = later.softmax(1), reward + discount * target.atoms.z
    if config.widen:
        q.atoms.widen(probabilities, returns)
    return q.atoms.project(probabilities, returns)  # (2)


def losses_and_errors(config: Config, outputs: Tensor, m: Tensor) -> tuple[Tensor, Tensor]:
    """Each transition's loss, and the error that becomes its priority: KL(m, p), or without atoms the TD error."""
    if not config.distributional:
        return F.huber_loss(outputs, m, reduction="none").squeeze(1), (outputs.detach() - m).abs().squeeze(1)
    losses = -(m * outputs.log_softmax(1)).sum(1)  # (3)
    entropy = -(m * m.clamp(min=1e-30).log()).sum(1)
    return losses, (losses.detach() - entropy).clamp(min=0)


def build_policy(config: Config, spaces: EnvSpaces | VectorEnv) -> Greedy:
    """The untrained policy: observations in, greedy actions out. It has no noise."""
    space = discrete_actions("Rainbow", spaces.single_action_space)
    return Greedy(QNetwork(config, spaces, int(space.n)), int(space.start))


@dataclass(frozen=True, kw_only=True)
class Rainbow:
    """The pieces that `build` makes and `train` drives."""

    policy: Greedy
    optimizer: torch.optim.Optimizer
    collector: Collector
    """Plays ε-greedily, with noisy weights. Its `collect` takes `epsilon`."""
    replay: ReplayBuffer
    update: Callable[[TensorDict], dict[str, Tensor]]
    """Takes a "beta" and a "tau". It draws a batch, makes one gradient step, and writes the priorities back."""
    choices: Choices
    """Its `check` finds a state in which the env's action mask allows nothing."""
    parts: dict[str, Any]
    """All that has a state to save, by its key in a checkpoint."""


def build(config: Config, envs: VectorEnv) -> Rainbow:
    """Seeds torch, and makes the networks, optimizer, memory and functions. It neither collects nor learns."""
    torch.manual_seed(config.seed)
    greedy = build_policy(config, envs).to(envs.device)
    q = greedy.q
    assert isinstance(q, QNetwork)
    target = learning.Target(q)
    parameters = learning.trainable(q)
    optimizer = torch.optim.Adam(parameters, config.learning_rate, eps=config.adam_eps, fused=True)
    choices = Choices(envs.single_observation_space, envs.single_action_space).to(envs.device)
    alpha = config.prioritized_replay_alpha
    replay = ReplayBuffer(config.buffer_size, n_step=config.n_step, gamma=config.gamma, prioritized=alpha)

    def act(obs: Observation, epsilon: Tensor) -> Tensor:
        best = only_legal(q(obs, noisy=True), obs).argmax(1)
        explore = torch.rand(best.shape, device=best.device) < epsilon
        return torch.where(explore, random_legal(obs, best, choices.size), best) + greedy.first_action

    def update(schedule: TensorDict) -> dict[str, Tensor]:
        batch = replay.sample(config.batch_size, beta=schedule["beta"])
        batch["discount"] = learning.discounts(batch, config.gamma)
        m = td_target(config, q, target.network, batch)
        outputs = of_action(q.outputs(batch["obs"], noisy=True), batch["action"] - greedy.first_action)
        losses, errors = losses_and_errors(config, outputs, m)
        loss = (batch["weight"] * losses).mean()  # (7)
        learning.descend(optimizer, loss, parameters, config.max_grad_norm)
        # If training diverges, the loss says so.
        replay.set_priority(batch["index"], errors.nan_to_num(0, 0) + config.prioritized_replay_eps)
        target.follow(schedule["tau"])
        return {"losses/td_loss": loss.detach(), "losses/q_values": q.value(outputs.detach()).mean()}

    collector = Collector(envs, act, config.num_steps, seed=config.seed)
    parts = {"q": q, "target": target, "optimizer": optimizer, "collector": collector, "replay": replay}
    return Rainbow(
        policy=greedy,
        optimizer=optimizer,
        collector=collector,
        replay=replay,
        update=update,
        choices=choices,
        parts=parts,
    )


def play_round(
    config: Config, agent: Rainbow, learn: Callable[..., Metrics], epsilon: float, beta: float, updates: int, due: Count
) -> Metrics:
    """Collects a rollout and learns. With --jit this can be one compiled program, whose numbers come as 0-d tensors.

    Args:
        learn: Calls `agent.update` on each row of a schedule.
        epsilon: The chance of a random action.
        beta: The exponent of the importance weights.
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
        tau = learning.target_rates(config, updates, due.rows, rollout.device)
        schedule = TensorDict({"tau": tau, "beta": beta * torch.ones_like(tau)}, due.rows, device=rollout.device)
        metrics |= learn(schedule, due)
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
        beta = 1 - (1 - config.prioritized_replay_beta) * learning.share_left(config, steps)
        metrics = play(epsilon, beta, learning.made_before(due, updates), due) | {"charts/epsilon": epsilon}
        step += len(steps) * rollout_size
        updates += int(due.value.sum())
        yield Progress(step=step, updates=updates, metrics=metrics, policy=agent.policy, state_dict=state_dict)


def sizes(config: Config) -> Sizes:
    """How many transitions the agent handles at a time."""
    return Sizes(
        rollout=config.num_envs * config.num_steps,
        batch=config.batch_size,
        replay=config.buffer_size,
        warmup=config.learning_starts,
    )


SPEC = AgentSpec(action_spaces=(Discrete,), build_policy=build_policy, sizes=sizes, self_play=True)
