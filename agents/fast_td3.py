"""FastTD3. Seo et al., "FastTD3: simple, fast, and capable reinforcement learning for humanoid control", 2025.

It is TD3 for many envs at once: few updates, each on a large batch. A critic gives the distribution of the return
(Bellemare et al., 2017), as probabilities p_i on evenly spaced atoms z_i. Its value is Q = Σ_i p_i z_i.

    a' = clip(μ(s') + clip(σ' N(0, 1), -c, c), -1, 1)                                             (1)
    p' = the distribution of the target critic with the lower Q(s', a')                           (2)
    b_i = (clip(r + γ (1 - terminated) z_i, z_first, z_last) - z_first) / (the atoms' spacing)    (3)
    m_j = Σ_i p'_i max(0, 1 - |b_i - j|)                                                          (4)
    critic loss = Σ over both critics of the mean of -Σ_j m_j log p_j(s, a)                       (5)
    actor loss = -mean of the lower Q(s, μ(s))                                                    (6)

(3) moves each atom by the Bellman equation, and (4) shares its probability between the two atoms that it lands between.
Where (3) clips, that end of the atoms moves outwards by the mean amount cut off. So they come to span the returns.
There is no target actor. Each env explores with Gaussian noise of a scale of its own, which it draws for each episode.
Actions and noise are in units of half the action range. A time limit is no terminal state, so (3) bootstraps there.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from torch import Tensor, nn

from tandemrl import Collector, Progress, ReplayBuffer
from tandemrl.agents import learning
from tandemrl.agents.learning import Count, Metrics, Round, episodes, twin_metrics
from tandemrl.agents.networks import ActionRange, Atoms, Observation, TwinCritics, encoder, mlp, observe_all
from tandemrl.agents.spec import AgentSpec, EnvSpaces, Sizes, VectorEnv, bounded_actions, check_options, check_order


@dataclass(frozen=True, kw_only=True)
class Config:
    """FastTD3's options. Each field is a flag, and the docstring under it is the flag's help."""

    seed: int = 1
    """The seed of the initial weights, the envs and the exploration."""
    total_timesteps: int = 1_000_000
    """The number of transitions to collect, summed over envs."""
    schedule_timesteps: int | None = None
    """The number of transitions over which the learning rate anneals (default: total_timesteps)."""
    num_envs: int = 64
    """The number of envs that step together."""
    num_steps: int = 4
    """The number of steps that each env takes in one rollout."""
    jit: bool = False
    """Compile each round, with its rollout and updates, by tandemrl.jit."""
    network: str | None = None
    """Your own observation encoder, as "module:Class". It is built as Class(observation_space)."""
    hidden_sizes: tuple[int, ...] = (128, 128)
    """The widths of the actor's hidden layers."""
    critic_hidden_sizes: tuple[int, ...] | None = None
    """The widths of each critic's hidden layers (default: hidden_sizes)."""
    critic_layer_norm: bool = False
    """Put a LayerNorm before each activation of the critics."""
    activation: Literal["relu", "tanh", "silu"] = "relu"
    """The activation function of the hidden layers."""
    scale_obs: bool = False
    """Map each value of a vector observation that has finite bounds to [-1, 1]."""
    normalize_obs: bool = True
    """Standardise float observations by running statistics, which are saved with the policy."""
    reward_scale: float = 1.0
    """Multiply the rewards that the agent learns from by this. Reported returns stay the env's."""
    num_atoms: int = 101
    """The number of returns to which a critic gives a probability."""
    v_min: float = -250.0
    """The lowest of those returns at the start. It falls if the agent meets lower ones."""
    v_max: float = 250.0
    """The highest of those returns at the start. It rises if the agent meets higher ones."""
    bfloat16: bool | None = None
    """Compute the networks' updates in bfloat16, with float32 weights (default: on a GPU)."""
    n_step: int = 3
    """The number of rewards that a TD target sums before it bootstraps."""
    gamma: float = 0.99
    """The discount factor."""
    tau: float = 0.1
    """The share of the way that the target critics move to the critics after each update."""
    learning_rate: float = 1e-3
    """AdamW's learning rate, for the actor and the critics."""
    weight_decay: float = 0.1
    """AdamW's weight decay."""
    anneal_lr: bool = False
    """Lower the learning rates of the actor and the critics linearly to 0 over the run."""
    max_grad_norm: float = 0.0
    """Clip the gradient to this norm; 0 turns clipping off."""
    buffer_size: int = 1_000_000
    """The number of transitions that the replay memory holds."""
    batch_size: int = 512
    """The number of transitions that one update samples from the replay memory."""
    learning_starts: int = 2_048
    """The number of transitions to collect before the first update."""
    random_warmup: bool = True
    """Play at random before the first update, and not by the policy. --init-from turns it off."""
    train_frequency: int = 32
    """The number of transitions between one round of updates and the next."""
    gradient_steps: int = 1
    """The number of critic updates in each round of updates."""
    policy_frequency: int = 2
    """The number of critic updates for each update of the actor."""
    policy_noise: float = 0.001
    """The standard deviation of the noise on the TD target's action, as a share of half the action range."""
    noise_clip: float = 0.5
    """The bound on the noise on the TD target's action, as a share of half the action range."""
    std_min: float = 0.1
    """The lowest standard deviation of exploration noise that an env may draw, as a share of half the action range."""
    std_max: float = 0.4
    """The highest such standard deviation."""

    def __post_init__(self) -> None:
        check_options(
            self,
            positive="total_timesteps schedule_timesteps num_envs num_steps hidden_sizes critic_hidden_sizes n_step "
            "reward_scale tau learning_rate buffer_size batch_size train_frequency gradient_steps policy_frequency",
            non_negative="seed weight_decay max_grad_norm learning_starts policy_noise noise_clip std_min std_max",
            fraction="gamma tau",
            two_or_more="num_atoms",
            finite="v_min v_max",
        )
        check_order(self, "v_min", "v_max", may_be_equal=False)
        check_order(self, "std_min", "std_max", may_be_equal=True)


class Actor(nn.Module):
    """The deterministic policy μ: observations in, actions in the env's units out."""

    def __init__(self, config: Config, envs: EnvSpaces | VectorEnv) -> None:
        super().__init__()
        self.range = ActionRange(bounded_actions("FastTD3", envs.single_action_space))
        self.encoder, features = encoder(
            envs.single_observation_space,
            config.network,
            config.scale_obs,
            normalize=config.normalize_obs,
            for_policy=True,
        )
        self.head = mlp(features, config.hidden_sizes, self.range.size, config.activation)
        weight, bias = self.head[-1].parameters()  # The first actions are near 0, where tanh has its gradient.
        nn.init.normal_(weight, std=0.01)
        nn.init.zeros_(bias)

    def unit(self, obs: Observation) -> Tensor:
        """μ(s) before it is mapped to the env's range: values in [-1, 1], of shape [batch, action values]."""
        return self.head(self.encoder(obs)).float().tanh()

    def forward(self, obs: Observation) -> Tensor:
        return self.range(self.unit(obs))


def value(logits: Tensor, z: Tensor) -> Tensor:
    """Q, of shape [batch], from a critic's output of shape [batch, atoms]."""
    return (logits.float().softmax(1) * z).sum(1)


@torch.no_grad()
def td_target(config: Config, actor: Actor, targets: nn.Module, z: Tensor, batch: TensorDict) -> tuple[Tensor, Tensor]:
    """The distribution p' of (2), and the returns to which (3) moves its atoms. Both have the shape [batch, atoms].

    Args:
        config: Gives σ' as `policy_noise`, and c as `noise_clip`.
        actor: μ.
        targets: Both target critics.
        z: The atoms.
        batch: Transitions whose "discount" is γ (1 - terminated).
    """
    action = actor.unit(batch["next_obs"])
    noise = (config.policy_noise * torch.randn_like(action)).clamp(-config.noise_clip, config.noise_clip)
    first, second = targets(batch["next_obs"], actor.range((action + noise).clamp(-1, 1)))  # (1)
    lower = torch.where((value(first, z) < value(second, z))[:, None], first, second)  # (2)
    returns = config.reward_scale * batch["reward"][:, None] + batch["discount"][:, None] * z
    return lower.float().softmax(1), returns


def build_policy(config: Config, spaces: EnvSpaces | VectorEnv) -> Actor:
    """The untrained policy: observations in, greedy actions out."""
    return Actor(config, spaces)


@dataclass(frozen=True, kw_only=True)
class FastTD3:
    """The pieces that `build` makes and `train` drives."""

    policy: Actor
    actor_optimizer: torch.optim.Optimizer
    critic_optimizer: torch.optim.Optimizer
    collector: Collector
    """Plays μ with noise, or at random if its `collect` is given `warming_up=True`."""
    replay: ReplayBuffer
    update: Callable[[TensorDict], dict[str, Tensor]]
    """Takes `policy_frequency` batches, and updates the critics on each and the actor on the last."""
    parts: dict[str, Any]
    """All that has a state to save, by its key in a checkpoint."""


def build(config: Config, envs: VectorEnv) -> FastTD3:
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
        outputs=config.num_atoms,
    ).to(envs.device)
    targets = learning.Target(critics)
    atoms = Atoms(config.v_min, config.v_max, config.num_atoms).to(envs.device)
    z = atoms.z
    actor_parameters = learning.trainable(actor)
    critic_parameters = learning.trainable(critics)
    adamw = partial(torch.optim.AdamW, lr=config.learning_rate, weight_decay=config.weight_decay, fused=True)
    actor_optimizer = adamw(actor_parameters)
    critic_optimizer = adamw(critic_parameters)
    in_bfloat16 = envs.device.type == "cuda" if config.bfloat16 is None else config.bfloat16
    autocast = partial(torch.autocast, envs.device.type, torch.bfloat16, enabled=in_bfloat16)

    def act(obs: Observation, carry: Tensor, warming_up: Tensor) -> dict[str, Tensor]:
        """Explores. The carry is the scale of each env's noise, or -1 at the start of an episode."""
        drawn = config.std_min + (config.std_max - config.std_min) * torch.rand_like(carry)
        scale = torch.where(carry < 0, drawn, carry)
        greedy = actor.unit(obs)
        action = torch.where(warming_up, 2 * torch.rand_like(greedy) - 1, greedy + scale * torch.randn_like(greedy))
        return {"action": actor.range(action.clamp(-1, 1)), "carry": scale}

    def update_critics(batch: TensorDict) -> dict[str, Tensor]:
        with autocast():
            probabilities, returns = td_target(config, actor, targets, z, batch)
            outputs = critics(batch["obs"], batch["action"])
        atoms.widen(probabilities, returns)
        m = atoms.project(probabilities, returns)  # (3), (4)
        losses = [-(m * logits.float().log_softmax(1)).sum(1).mean() for logits in outputs]
        learning.descend(critic_optimizer, losses[0] + losses[1], critic_parameters, config.max_grad_norm)  # (5)
        targets.follow(config.tau)
        values = [value(logits.detach(), z) for logits in outputs]
        return twin_metrics(values, losses) | {"charts/v_min": z[0].clone(), "charts/v_max": z[-1].clone()}

    def update_actor(batch: TensorDict) -> dict[str, Tensor]:
        with autocast():
            first, second = critics(batch["obs"], actor(batch["obs"]))
        loss = -torch.minimum(value(first, z), value(second, z)).mean()  # (6)
        learning.descend(actor_optimizer, loss, actor_parameters, config.max_grad_norm)
        return {"losses/actor_loss": loss.detach()}

    def update(group: TensorDict) -> dict[str, Tensor]:
        batches = group.unbind(0)
        for batch in batches:
            metrics = update_critics(batch)
        return metrics | update_actor(batches[-1])

    no_scale = torch.full((envs.num_envs, 1), -1.0)
    collector = Collector(envs, act, config.num_steps, seed=config.seed, carry=no_scale)
    replay = ReplayBuffer(config.buffer_size, n_step=config.n_step, gamma=config.gamma)
    parts = {
        "actor": actor,
        "critics": critics,
        "targets": targets,
        "atoms": atoms,
        "actor_optimizer": actor_optimizer,
        "critic_optimizer": critic_optimizer,
        "collector": collector,
        "replay": replay,
    }
    return FastTD3(
        policy=actor,
        actor_optimizer=actor_optimizer,
        critic_optimizer=critic_optimizer,
        collector=collector,
        replay=replay,
        update=update,
        parts=parts,
    )


def play_round(
    config: Config, agent: FastTD3, learn: Callable[..., Metrics], warming_up: bool, groups: Count
) -> Metrics:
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
