"""Your own nn.Module, acting in 1,024 envs inside one compiled rollout."""

from torch import nn

import tandemrl

envs = tandemrl.make_vec("CartPole-v1", num_envs=1024)
net = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2)).to(envs.device)
collector = tandemrl.Collector(envs, lambda obs: net(obs).argmax(-1), steps=64, seed=0)

batch = collector.collect()  # one compiled call: a TensorDict of [64, 1024] transitions
ended = batch["terminated"] | batch["truncated"]
print(collector.mode, batch["obs"].shape, batch["episode_return"][ended].mean())
