"""The parts of a CleanRL-style PPO that stay the same on every rung, with the settings of CleanRL's ppo.py."""

import argparse
import time

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

NUM_STEPS = 128
EPOCHS = 4
MINIBATCHES = 4
LEARNING_RATE = 2.5e-4
GAMMA = 0.99
GAE_LAMBDA = 0.95
CLIP = 0.2
VF_COEF = 0.5
ENT_COEF = 0.01
MAX_GRAD_NORM = 0.5

Batch = dict[str, Tensor]


def parse() -> argparse.Namespace:
    """Reads the flags, and seeds torch."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--env-id", default="CartPole-v1")
    parser.add_argument("--num-envs", type=int, default=4)
    parser.add_argument("--total-timesteps", type=int, default=500_000)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    args.iterations = args.total_timesteps // (args.num_envs * NUM_STEPS)
    torch.manual_seed(args.seed)
    return args


def network(inputs: int, outputs: int, last_gain: float) -> nn.Module:
    """Two hidden layers of 64, with orthogonal weights."""
    layers = nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)
    for layer, gain in zip(layers, (2**0.5, 2**0.5, last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Agent(nn.Module):
    """An actor and a critic for discrete actions, with their optimizer."""

    def __init__(self, inputs: int, actions: int, device: torch.device | str = "cpu") -> None:
        super().__init__()
        self.actor = network(inputs, actions, 0.01).to(device)
        self.critic = network(inputs, 1, 1.0).to(device)
        self.optimizer = torch.optim.Adam(self.parameters(), LEARNING_RATE, eps=1e-5)

    def act(self, obs: Tensor) -> Batch:
        """Samples actions, and returns them with their log probabilities and the observations' values."""
        distribution = Categorical(logits=self.actor(obs))
        action = distribution.sample()
        return {"action": action, "log_prob": distribution.log_prob(action), "value": self.critic(obs)[:, 0]}

    def update(self, batch: Batch) -> Tensor:
        """Makes one gradient step on a minibatch, and returns the loss."""
        distribution = Categorical(logits=self.actor(batch["obs"]))
        value = self.critic(batch["obs"])[:, 0]
        ratio = (distribution.log_prob(batch["action"]) - batch["log_prob"]).exp()
        returns = batch["advantage"] + batch["value"]
        advantage = (batch["advantage"] - batch["advantage"].mean()) / (batch["advantage"].std() + 1e-8)
        surrogate = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
        clipped_value = batch["value"] + (value - batch["value"]).clamp(-CLIP, CLIP)
        value_error = torch.maximum((value - returns) ** 2, (clipped_value - returns) ** 2)
        loss = (VF_COEF / 2 * value_error - surrogate - ENT_COEF * distribution.entropy()).mean()
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters(), MAX_GRAD_NORM)
        self.optimizer.step()
        return loss.detach()

    def anneal(self, share_done: float) -> None:
        """Lowers the learning rate linearly, to 0 at the end of the run."""
        self.optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - share_done)

    @torch.no_grad()
    def minibatches(self, rollout: Batch) -> Batch:
        """A rollout with its advantages, shuffled into one row for each update.

        As in CleanRL, every end of an episode counts as terminal.
        """
        advantage = torch.zeros_like(rollout["value"])
        gae = torch.zeros_like(rollout["value"][0])
        next_value = self.critic(rollout["next_obs"][-1])[:, 0]
        discounts = GAMMA * ~(rollout["terminated"] | rollout["truncated"])
        for t in reversed(range(NUM_STEPS)):
            gae = rollout["reward"][t] + discounts[t] * (next_value + GAE_LAMBDA * gae) - rollout["value"][t]
            advantage[t] = gae
            next_value = rollout["value"][t]
        samples = {name: rollout[name] for name in ("obs", "action", "log_prob", "value")} | {"advantage": advantage}
        order = torch.cat([torch.randperm(advantage.numel()) for _ in range(EPOCHS)]).view(EPOCHS * MINIBATCHES, -1)
        return {name: values.flatten(0, 1)[order] for name, values in samples.items()}


def rows(batches: Batch) -> list[Batch]:
    """Splits what `Agent.minibatches` returns into one dict for each update."""
    return [dict(zip(batches, row, strict=True)) for row in zip(*batches.values(), strict=True)]


class Log:
    """Prints the returns and the speed, as CleanRL does."""

    def __init__(self, num_envs: int) -> None:
        self.returns: list[float] = []
        self._rollout_size = num_envs * NUM_STEPS
        self._step = 0
        self._start = time.perf_counter()

    def report(self, returns: list[float]) -> None:
        """Counts one rollout, given the returns of the episodes that ended in it."""
        self.returns += returns
        self._step += self._rollout_size
        if returns:
            print(f"global_step={self._step}, episodic_return={sum(returns) / len(returns):.1f}")
        print("SPS:", int(self._step / (time.perf_counter() - self._start)))
