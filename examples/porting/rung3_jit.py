"""Rung 3: the loop over minibatches becomes one compiled scan of the same `update`."""

import torch
from common import NUM_STEPS, Agent, Log, parse

import tandemrl

torch.set_num_threads(1)  # torch has little left to do, and its idle threads would spin on JAX's cores
args = parse()
envs = tandemrl.make_vec(args.env_id, args.num_envs)
agent = Agent(envs.single_observation_space.shape[0], envs.single_action_space.n, envs.device)
log = Log(args.num_envs)
collector = tandemrl.Collector(envs, agent.act, NUM_STEPS, seed=args.seed)
update = tandemrl.jit(agent.update)

for iteration in range(args.iterations):
    agent.anneal(iteration / args.iterations)
    rollout = collector.collect()
    update.scan(agent.minibatches(rollout))
    log.report(rollout["episode_return"][rollout["terminated"] | rollout["truncated"]].tolist())
