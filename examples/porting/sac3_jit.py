"""SAC at rung 3: a round's updates become one compiled scan, and `alpha` stays a tensor."""

import copy

import torch
import torch.nn.functional as F
from replay_parts import Log
from sac_parts import Actor, Critics, descend, move_towards, parse

import tandemrl

torch.set_num_threads(1)  # torch has little left to do, and its idle threads would spin on JAX's cores
args = parse()
envs = tandemrl.make_vec(args.env_id, 4, device="cpu")
actor = Actor(envs, args.width)
critics = Critics(envs, args.width)
targets = copy.deepcopy(critics)
target_entropy = -envs.single_action_space.shape[0]
log_alpha = torch.zeros(1, requires_grad=True)
alpha = log_alpha.detach().exp()
q_optimizer = torch.optim.Adam(critics.parameters(), lr=args.q_lr)
actor_optimizer = torch.optim.Adam(actor.parameters(), lr=args.policy_lr)
a_optimizer = torch.optim.Adam([log_alpha], lr=args.q_lr)
rb = tandemrl.ReplayBuffer(args.buffer_size)
log = Log()


def update_critics(data):
    with torch.no_grad():
        next_action, next_log_pi = actor(data["next_obs"])
        next_value = torch.min(*targets(data["next_obs"], next_action)) - alpha * next_log_pi
        td_target = data["reward"] + args.gamma * next_value * ~data["terminated"]
    q1, q2 = critics(data["obs"], data["action"])
    descend(q_optimizer, F.mse_loss(q1, td_target) + F.mse_loss(q2, td_target))
    move_towards(targets, critics, args.tau)


def update_actor(obs):
    action, log_pi = actor(obs)
    descend(actor_optimizer, (alpha * log_pi - torch.min(*critics(obs, action))).mean())
    with torch.no_grad():
        _, log_pi = actor(obs)
    descend(a_optimizer, (-log_alpha.exp() * (log_pi + target_entropy)).mean())
    alpha.copy_(log_alpha.detach().exp())


@tandemrl.jit
def update(batches):
    for data in batches:
        update_critics(data)
    for _ in range(args.policy_frequency):
        update_actor(data["obs"])


def policy(obs, warming_up):
    action, _ = actor(obs)
    uniform = actor.action_bias + actor.action_scale * (2 * torch.rand_like(action) - 1)
    return torch.where(warming_up, uniform, action)


round_size = 100
collector = tandemrl.Collector(envs, policy, steps=round_size // envs.num_envs, seed=args.seed)
for global_step in range(0, args.total_timesteps, round_size):
    warming_up = global_step < args.learning_starts
    rollout = collector.collect(warming_up=warming_up)
    log.episodes(global_step, rollout["episode_return"][rollout["terminated"] | rollout["truncated"]])
    rb.add(rollout.select("obs", "next_obs", "action", "reward", "terminated"))
    if not warming_up:
        update.scan(rb.sample((round_size // args.policy_frequency, args.policy_frequency, args.batch_size)))
log.speed(args.total_timesteps)
