"""SAC at rung 1: a CleanRL-style loop in which only the line that makes `envs` has changed."""

import copy

import torch
import torch.nn.functional as F
from replay_parts import Log, NumpyReplay
from sac_parts import Actor, Critics, descend, move_towards, parse

import tandemrl

args = parse()
envs = tandemrl.make_cleanrl_vec(args.env_id, 1)
actor = Actor(envs, args.width)
critics = Critics(envs, args.width)
targets = copy.deepcopy(critics)
target_entropy = -envs.single_action_space.shape[0]
log_alpha = torch.zeros(1, requires_grad=True)
alpha = log_alpha.exp().item()
q_optimizer = torch.optim.Adam(critics.parameters(), lr=args.q_lr)
actor_optimizer = torch.optim.Adam(actor.parameters(), lr=args.policy_lr)
a_optimizer = torch.optim.Adam([log_alpha], lr=args.q_lr)
rb = NumpyReplay(args.buffer_size, envs)
log = Log()


def update_critics(data):
    with torch.no_grad():
        next_action, next_log_pi = actor(data.next_observations)
        next_value = torch.min(*targets(data.next_observations, next_action)) - alpha * next_log_pi
        td_target = data.rewards.flatten() + args.gamma * next_value * (1 - data.dones.flatten())
    q1, q2 = critics(data.observations, data.actions)
    descend(q_optimizer, F.mse_loss(q1, td_target) + F.mse_loss(q2, td_target))
    move_towards(targets, critics, args.tau)


def update_actor(obs):
    global alpha
    action, log_pi = actor(obs)
    descend(actor_optimizer, (alpha * log_pi - torch.min(*critics(obs, action))).mean())
    with torch.no_grad():
        _, log_pi = actor(obs)
    descend(a_optimizer, (-log_alpha.exp() * (log_pi + target_entropy)).mean())
    alpha = log_alpha.exp().item()


envs.action_space.seed(args.seed)
obs, _ = envs.reset(seed=args.seed)
for global_step in range(args.total_timesteps):
    warming_up = global_step < args.learning_starts
    actions = envs.action_space.sample() if warming_up else actor(torch.Tensor(obs))[0].detach().numpy()
    next_obs, rewards, terminations, truncations, infos = envs.step(actions)
    log.episodes(global_step, [info["episode"]["r"] for info in infos.get("final_info", ())])
    rb.add(obs, infos.get("final_observation", next_obs), actions, rewards, terminations)
    obs = next_obs
    if not warming_up:
        data = rb.sample(args.batch_size)
        update_critics(data)
        if global_step % args.policy_frequency == 0:
            for _ in range(args.policy_frequency):
                update_actor(data.observations)
log.speed(args.total_timesteps)
