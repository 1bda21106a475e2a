"""The parts of a CleanRL-style PPO that stay the same on every rung, with the settings of CleanRL's ppo.py."""

import argparse
import time

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

NUM_STEPS, EPOCHS, MINIBATCHES = 128, 4, 4
LEARNING_RATE, GAMMA, GAE_LAMBDA, CLIP = 2.5e-4, 0.99, 0.95, 0.2

Batch = dict[str, Tensor]


def parse() -> argparse.Namespace:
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
    layers = nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)
    for layer, gain in zip(layers, (2**0.5, 2**0.5, last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Agent(nn.Module):
    def __init__(self, inputs: int, actions: int, device: torch.device | str = "cpu") -> None:
        super().__init__()
        self.actor, self.critic = network(inputs, actions, 0.01).to(device), network(inputs, 1, 1.0).to(device)
        self.optimizer = torch.optim.Adam(self.parameters(), LEARNING_RATE, eps=1e-5)

    def act(self, obs: Tensor) -> Batch:
        distribution = Categorical(logits=self.actor(obs))
        action = distribution.sample()
        return {"action": action, "log_prob": distribution.log_prob(action), "value": self.critic(obs)[:, 0]}

    def update(self, batch: Batch) -> Tensor:
        distribution, value = Categorical(logits=self.actor(batch["obs"])), self.critic(batch["obs"])[:, 0]
        ratio = (distribution.log_prob(batch["action"]) - batch["log_prob"]).exp()
        target = batch["advantage"] + batch["value"]
        advantage = (batch["advantage"] - batch["advantage"].mean()) / (batch["advantage"].std() + 1e-8)
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
        near = batch["value"] + (value - batch["value"]).clamp(-CLIP, CLIP)
        error = torch.maximum((value - target) ** 2, (near - target) ** 2)
        loss = (0.25 * error - gain - 0.01 * distribution.entropy()).mean()
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters(), 0.5)
        self.optimizer.step()
        return loss.detach()

    def anneal(self, share_done: float) -> None:
        self.optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - share_done)

    @torch.no_grad()
    def minibatches(self, rollout: Batch) -> Batch:
        """One row for each update. As in CleanRL, every end of an episode counts as terminal."""
        advantage, following = torch.zeros_like(rollout["value"]), torch.zeros_like(rollout["value"][0])
        next_value = self.critic(rollout["next_obs"][-1])[:, 0]
        discounts = GAMMA * ~(rollout["terminated"] | rollout["truncated"])
        for t in reversed(range(NUM_STEPS)):
            following = (
                rollout["reward"][t] + discounts[t] * (next_value + GAE_LAMBDA * following) - rollout["value"][t]
            )
            advantage[t], next_value = following, rollout["value"][t]
        samples = {name: rollout[name] for name in ("obs", "action", "log_prob", "value")} | {"advantage": advantage}
        order = torch.cat([torch.randperm(advantage.numel()) for _ in range(EPOCHS)]).view(EPOCHS * MINIBATCHES, -1)
        return {name: values.flatten(0, 1)[order] for name, values in samples.items()}


def rows(batches: Batch) -> list[Batch]:
    return [dict(zip(batches, row, strict=True)) for row in zip(*batches.values(), strict=True)]


class Log:
    def __init__(self, num_envs: int) -> None:
        self.returns: list[float] = []
        self._rollout, self._step, self._start = num_envs * NUM_STEPS, 0, time.perf_counter()

    def report(self, returns: list[float]) -> None:
        self.returns += returns
        self._step += self._rollout
        if returns:
            print(f"global_step={self._step}, episodic_return={sum(returns) / len(returns):.1f}")
        print("SPS:", int(self._step / (time.perf_counter() - self._start)))
