"""Parallelised Q-network. Gallici et al., "Simplifying deep temporal difference learning", 2025.

Q-learning with no replay memory and no target network. Many envs make the samples varied, and LayerNorm keeps the
bootstrap stable. Each rollout is fitted to its own λ-returns (Peng and Williams, 1996), then thrown away:

    V(s) = max_a Q(s, a)
    G_t = r_t + γ (1 - terminated_t) ((1 - λ) V(s_t+1) + λ G_t+1)                                 (1)
    L = mean of (Q(s_t, a_t) - G_t)²                                                              (2)

Where an episode meets its time limit, or the rollout ends, there is no G_t+1, and V(s_t+1) takes its place.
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
from tandemrl.agents.checks import check_minibatches, check_options, discrete_actions
from tandemrl.agents.networks import Greedy, encoder, mlp
from tandemrl.agents.progress import Progress, episode_metrics
from tandemrl.agents.spec import AgentSpec, EnvSpaces, Sizes
from tandemrl.bridge.collector import Collector
from tandemrl.bridge.vector import VectorEnv


@dataclass(frozen=True, kw_only=True)
class Config:
    seed: int = 1
    """Seeds the network, the envs and the exploration."""
    total_timesteps: int = 500_000
    """Transitions to collect, summed over envs."""
    schedule_timesteps: int | None = None
    """Transitions over which the schedules run (default: total_timesteps)."""
    num_envs: int = 32
    """Envs that step together."""
    num_steps: int = 32
    """Steps of each env in one rollout."""
    jit: bool = False
    """Compile the update with tandemrl.jit."""
    network: str | None = None
    """module:Class of your own feature network, built as Class(observation_space)."""
    hidden_sizes: tuple[int, ...] = (120, 84)
    """Widths of the layers between the features and the Q-values."""
    activation: Literal["relu", "tanh", "silu"] = "relu"
    """The hidden layers' activation, which follows a LayerNorm."""
    scale_obs: bool = False
    """Map bounded observations to [-1, 1]."""
    gamma: float = 0.99
    """The discount."""
    q_lambda: float = 0.65
    """λ: 0 gives one-step targets, and 1 sums the rewards to the end of the rollout."""
    learning_rate: float = 5e-4
    """Adam's step size."""
    anneal_lr: bool = True
    """Lower the learning rate linearly to 0 over the run."""
    max_grad_norm: float = 10.0
    """Clip the gradient to this norm; 0 is off."""
    num_minibatches: int = 8
    """Updates in one pass over a rollout."""
    update_epochs: int = 4
    """Passes over each rollout."""
    start_e: float = 1.0
    """The share of random actions at the start."""
    end_e: float = 0.05
    """The share of random actions at the end."""
    exploration_fraction: float = 0.2
    """The share of the run over which it falls."""

    def __post_init__(self) -> None:
        check_options(
            self,
            positive="total_timesteps schedule_timesteps num_envs num_steps hidden_sizes learning_rate "
            "num_minibatches update_epochs",
            non_negative="seed max_grad_norm",
            fraction="gamma q_lambda start_e end_e exploration_fraction",
        )
        check_minibatches(self)


@torch.no_grad()
def lambda_returns(q: nn.Module, rollout: TensorDict, gamma: float, q_lambda: float) -> Tensor:
    """(1), for every step of a rollout whose "value" is V of its "obs"."""
    cut = rollout["truncated"].clone()
    cut[-1] = True
    next_value = rollout["value"].roll(-1, 0)
    next_value[cut] = q(rollout["next_obs"][cut]).amax(1)  # no later row starts from these observations
    discount = gamma * ~rollout["terminated"]
    trace = q_lambda * discount * ~cut
    returns = rollout["reward"] + (discount - trace) * next_value
    for t in reversed(range(len(returns) - 1)):
        returns[t].addcmul_(trace[t], returns[t + 1])
    return returns


def build_policy(config: Config, spaces: EnvSpaces | VectorEnv) -> Greedy:
    """The untrained policy: observations in, greedy actions out."""
    space = discrete_actions("PQN", spaces.single_action_space)
    features, size = encoder(spaces.single_observation_space, config.network, config.scale_obs)
    head = mlp(size, config.hidden_sizes, int(space.n), config.activation, layer_norm=True)
    return Greedy(nn.Sequential(features, head), int(space.start))


def train(config: Config, envs: VectorEnv, state: dict[str, Any] | None = None) -> Iterator[Progress]:
    space = discrete_actions("PQN", envs.single_action_space)
    actions, first_action, device = int(space.n), int(space.start), envs.device
    torch.manual_seed(config.seed)
    greedy = build_policy(config, envs).to(device)
    q = greedy.q
    parameters = learning.trainable(q)
    optimizer = torch.optim.Adam(parameters, config.learning_rate, fused=True)

    def policy(obs: Any, epsilon: Tensor) -> dict[str, Tensor]:
        values = q(obs)
        best = values.argmax(1)
        explore = torch.rand(best.shape, device=device) < epsilon
        action = torch.where(explore, torch.randint_like(best, actions), best)
        return {"action": action + first_action, "value": values.amax(1)}

    def update(batch: TensorDict) -> dict[str, Tensor]:
        value = q(batch["obs"]).gather(1, batch["action"].unsqueeze(1) - first_action).squeeze(1)
        loss = F.mse_loss(value, batch["return"])  # (2)
        learning.descend(optimizer, loss, parameters, config.max_grad_norm)
        return {"losses/td_loss": loss.detach(), "losses/q_values": value.detach().mean()}

    learn = learning.learner(update, config.jit)
    collector = Collector(envs, policy, config.num_steps, seed=config.seed)
    parts = {"q": q, "optimizer": optimizer, "collector": collector}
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
        rollout["return"] = lambda_returns(q, rollout, config.gamma, config.q_lambda)
        q.train()
        samples = rollout.select("obs", "action", "return")
        batches = learning.shuffled_batches(samples, config.update_epochs, config.num_minibatches)
        metrics = episode_metrics(rollout) | {"charts/epsilon": epsilon} | learn(batches)
        step, updates = step + rollout.numel(), updates + len(batches)
        yield Progress(step=step, updates=updates, metrics=metrics, policy=greedy, state_dict=state_dict)


def sizes(config: Config) -> Sizes:
    """How many transitions the agent handles at a time."""
    rollout = config.num_envs * config.num_steps
    return Sizes(rollout=rollout, batch=rollout // config.num_minibatches)


SPEC = AgentSpec(action_spaces=(Discrete,), build_policy=build_policy, sizes=sizes)
