"""A small DQN whose whole round is one plain function, as a user would write it."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import tandemrl


class Learner:
    def __init__(self, seed, env="CartPole-v1", device="cpu", gamma=0.9, lr=0.01, capacity=50, n_step=1, width=8):
        torch.manual_seed(seed)
        self.envs = tandemrl.make_vec(env, 4, device=device)
        inputs = self.envs.single_observation_space.shape[0]
        self.q = nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, 2)).to(device)
        self.target = copy.deepcopy(self.q).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.q.parameters(), lr)
        self.collector = tandemrl.Collector(self.envs, self.act, 3, seed=seed)
        self.replay = tandemrl.ReplayBuffer(capacity, n_step=n_step, gamma=gamma)
        self.gamma = gamma
        self.learn = tandemrl.jit(self.update)

    def act(self, obs, epsilon):
        best = self.q(obs).argmax(1)
        explore = torch.rand(best.shape, device=best.device) < epsilon
        return torch.where(explore, torch.randint_like(best, 2), best)

    def update(self, batch):
        with torch.no_grad():
            discount = batch.get("discount", self.gamma) * ~batch["terminated"]
            y = batch["reward"] + discount * self.target(batch["next_obs"]).amax(1)
        loss = F.mse_loss(self.q(batch["obs"]).gather(1, batch["action"][:, None])[:, 0], y)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        with torch.no_grad():
            for trailing, weight in zip(self.target.parameters(), self.q.parameters(), strict=True):
                trailing.lerp_(weight, 0.5)
        return loss

    def round(self, epsilon):
        rollout = self.collector.collect(epsilon=epsilon)
        self.replay.add(rollout)
        return {"obs": rollout["obs"], "losses": self.learn.scan(self.replay.sample((5, 16)))}

    def state(self):
        collector = self.collector.state_dict()
        return {
            "q": self.q.state_dict(),
            "grads": [weight.grad for weight in self.q.parameters()],
            "target": self.target.state_dict(),
            "optimizer": self.optimizer.state_dict()["state"],
            "envs": [tensor.double() for tensor in collector["envs"]["arrays"]],
            "replay": self.replay.state_dict(),
        }


def assert_near(first, second):
    torch.testing.assert_close(first, second, rtol=2e-3, atol=2e-4)
