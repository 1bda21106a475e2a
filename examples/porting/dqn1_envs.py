"""DQN at rung 1: a CleanRL-style loop in which only the line that makes `envs` has changed."""

import copy
import random

import torch
import torch.nn.functional as F
from dqn_parts import epsilon_at, make_q_network, parse
from replay_parts import Log, NumpyReplay

import tandemrl

args = parse()
envs = tandemrl.make_cleanrl_vec(args.env_id, 1)
q_network = make_q_network(envs)
target_network = copy.deepcopy(q_network)
optimizer = torch.optim.Adam(q_network.parameters(), lr=args.learning_rate)
rb = NumpyReplay(args.buffer_size, envs)
log = Log()


def update(data):
    with torch.no_grad():
        target_max = target_network(data.next_observations).amax(1)
        td_target = data.rewards.flatten() + args.gamma * target_max * (1 - data.dones.flatten())
    loss = F.mse_loss(q_network(data.observations).gather(1, data.actions).squeeze(1), td_target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


envs.action_space.seed(args.seed)
obs, _ = envs.reset(seed=args.seed)
for global_step in range(args.total_timesteps):
    epsilon = epsilon_at(global_step / args.total_timesteps)
    explore = random.random() < epsilon
    actions = envs.action_space.sample() if explore else q_network(torch.Tensor(obs)).argmax(1).numpy()
    next_obs, rewards, terminations, truncations, infos = envs.step(actions)
    log.episodes(global_step, [info["episode"]["r"] for info in infos.get("final_info", ())])
    rb.add(obs, infos.get("final_observation", next_obs), actions, rewards, terminations)
    obs = next_obs
    if global_step >= args.learning_starts:
        if global_step % args.train_frequency == 0:
            update(rb.sample(args.batch_size))
        if global_step % args.target_network_frequency == 0:
            target_network.load_state_dict(q_network.state_dict())
log.speed(args.total_timesteps)
