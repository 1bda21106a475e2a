"""TD3+BC (Fujimoto and Gu, 2021): learn offline from a saved run's play, and then go on online in the same memory.

tandemrl train sac --env-id Pendulum-v1 --jit --run-dir runs/teacher
python examples/td3_bc.py runs/teacher
"""

import argparse
import tomllib
from pathlib import Path

import torch
import torch.nn.functional as F

import tandemrl
from tandemrl.agents import learning, td3
from tandemrl.agents.networks import TwinCritics

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("run_dir", type=Path, help="a run on an env with bounded Box actions, and with no wrappers")
parser.add_argument("--rounds", type=int, default=60, help="of 100 updates, offline and then again online")
args = parser.parse_args()
stored = tomllib.loads((args.run_dir / "config.toml").read_text(encoding="utf-8"))
env = tandemrl.make(stored["env_id"], **stored["env_kwargs"])

torch.manual_seed(0)
envs = tandemrl.make_vec(env, num_envs=4)
config = td3.Config(hidden_sizes=(64, 64))
actor = td3.build_policy(config, envs).to(envs.device)
critics = TwinCritics(config, env.observation_space, actor.range.size, actions=env.action_space).to(envs.device)
targets = learning.Target(critics)
actor_optimizer = torch.optim.Adam(actor.parameters(), 1e-3)
critic_optimizer = torch.optim.Adam(critics.parameters(), 1e-3)


def with_noise(policy, obs, scale):
    """The policy's action, with Gaussian noise as a share of half the action range."""
    unit = actor.range.to_unit(policy(obs))
    return actor.range((unit + scale * torch.randn_like(unit)).clamp(-1, 1))


@tandemrl.jit
def update(batch):
    with torch.no_grad():
        later = torch.minimum(*targets(batch["next_obs"], with_noise(actor, batch["next_obs"], 0.1)))
        y = batch["reward"] + batch["discount"] * ~batch["terminated"] * later
    critic_loss = sum(F.mse_loss(value, y) for value in critics(batch["obs"], batch["action"]))
    learning.descend(critic_optimizer, critic_loss, list(critics.parameters()))

    # The actor raises Q, and is held near the data's actions. Dividing by Q's size keeps the two in balance.
    action = actor(batch["obs"])
    value, _ = critics(batch["obs"], action)
    distance = F.mse_loss(actor.range.to_unit(action), actor.range.to_unit(batch["action"]))
    actor_loss = distance - 0.5 * value.mean() / value.detach().abs().mean()
    learning.descend(actor_optimizer, actor_loss, list(actor.parameters()))
    targets.follow(0.01)


# The data set is 64 envs wide, and the online rollouts 4. No 3-step return reaches from the one into the other.
teacher = tandemrl.load(args.run_dir, device=envs.device)
data = tandemrl.Collector(tandemrl.make_vec(env, 64), lambda obs: with_noise(teacher, obs, 0.6), 400, seed=0).collect()
replay = tandemrl.ReplayBuffer(100_000, n_step=3, gamma=0.98)
replay.add(learning.transitions(data))
print(f"Teacher: {tandemrl.evaluate(teacher, env, episodes=100).mean:.0f}")

for _ in range(args.rounds):
    update.scan(replay.sample((100, 256)))
print(f"Offline: {tandemrl.evaluate(actor, env, episodes=100).mean:.0f}")

collector = tandemrl.Collector(envs, lambda obs: with_noise(actor, obs, 0.1), 25, seed=1)
for _ in range(args.rounds):
    replay.add(learning.transitions(collector.collect()))
    update.scan(replay.sample((100, 256)))
print(f"Online: {tandemrl.evaluate(actor, env, episodes=100).mean:.0f}")
