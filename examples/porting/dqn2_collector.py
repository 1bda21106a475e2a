"""DQN at rung 2: a `Collector` steps 10 envs for a round, and the round's updates follow it."""

import copy

import torch
import torch.nn.functional as F
from dqn_parts import epsilon_at, make_q_network, parse
from replay_parts import Log

import tandemrl

args = parse()
envs = tandemrl.make_vec(args.env_id, 10, device="cpu")
q_network = make_q_network(envs)
target_network = copy.deepcopy(q_network)
optimizer = torch.optim.Adam(q_network.parameters(), lr=args.learning_rate)
rb = tandemrl.ReplayBuffer(args.buffer_size)
log = Log()


def update(data):
    with torch.no_grad():
        target_max = target_network(data["next_obs"]).amax(1)
        td_target = data["reward"] + args.gamma * target_max * ~data["terminated"]
    loss = F.mse_loss(q_network(data["obs"]).gather(1, data["action"][:, None]).squeeze(1), td_target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def policy(obs, epsilon):
    greedy = q_network(obs).argmax(1)
    explore = torch.rand(len(obs), device=obs.device) < epsilon
    return torch.where(explore, torch.randint_like(greedy, envs.single_action_space.n), greedy)


round_size = args.target_network_frequency
collector = tandemrl.Collector(envs, policy, steps=round_size // envs.num_envs, seed=args.seed)
for global_step in range(0, args.total_timesteps, round_size):
    epsilon = epsilon_at(global_step / args.total_timesteps)
    rollout = collector.collect(epsilon=epsilon)
    log.episodes(global_step, rollout["episode_return"][rollout["terminated"] | rollout["truncated"]])
    rb.add(rollout.select("obs", "next_obs", "action", "reward", "terminated"))
    if global_step >= args.learning_starts:
        for data in rb.sample((round_size // args.train_frequency, args.batch_size)):
            update(data)
        target_network.load_state_dict(q_network.state_dict())
log.speed(args.total_timesteps)
