"""Rung 2: the loop over steps, and its storage, become one `Collector`."""

from common import NUM_STEPS, Agent, Log, parse, rows

import tandemrl

args = parse()
envs = tandemrl.make_vec(args.env_id, args.num_envs)
agent = Agent(envs.single_observation_space.shape[0], envs.single_action_space.n, envs.device)
log = Log(args.num_envs)
collector = tandemrl.Collector(envs, agent.act, NUM_STEPS, seed=args.seed)

for iteration in range(args.iterations):
    agent.anneal(iteration / args.iterations)
    rollout = collector.collect()
    for batch in rows(agent.minibatches(rollout)):
        agent.update(batch)
    log.report(rollout["episode_return"][rollout["terminated"] | rollout["truncated"]].tolist())
