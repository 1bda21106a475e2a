"""A whole DQN in plain PyTorch, with its rollouts fused and its update compiled."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import tandemrl

ROUNDS = 150
GAMMA = 0.99

torch.manual_seed(0)
envs = tandemrl.make_vec("CartPole-v1", num_envs=32)
q = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)).to(envs.device)
target = copy.deepcopy(q)
optimizer = torch.optim.Adam(q.parameters(), lr=3e-3)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, ROUNDS)


def policy(obs, epsilon):
    greedy = q(obs).argmax(-1)
    explore = torch.rand(greedy.shape, device=obs.device) < epsilon
    return torch.where(explore, torch.randint_like(greedy, 2), greedy)


@tandemrl.jit
def update(batch):
    with torch.no_grad():
        next_value = target(batch["next_obs"]).amax(-1)
        y = batch["reward"] + batch["discount"] * ~batch["terminated"] * next_value
    loss = F.huber_loss(q(batch["obs"]).gather(1, batch["action"][:, None])[:, 0], y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


collector = tandemrl.Collector(envs, policy, steps=32, seed=0)
replay = tandemrl.ReplayBuffer(200_000, n_step=10, gamma=GAMMA)
for index in range(ROUNDS):
    replay.add(collector.collect(epsilon=max(0.05, 1 - index / 40)))
    losses = update.scan(replay.sample((64, 128)))  # 64 updates of 128 samples, in one call
    scheduler.step()
    target.load_state_dict(q.state_dict())

scores = tandemrl.evaluate(lambda obs: q(obs).argmax(-1), "CartPole-v1", episodes=100)
print(f"Mean return: {scores.mean:.0f}")
