"""Rung 1: a CleanRL-style loop in which only the line that makes `envs` has changed."""

import torch
from common import NUM_STEPS, Agent, Log, parse, rows

import tandemrl

args = parse()
envs = tandemrl.make_cleanrl_vec(args.env_id, args.num_envs)
agent = Agent(envs.single_observation_space.shape[0], envs.single_action_space.n)
log = Log(args.num_envs)
obs = torch.from_numpy(envs.reset(seed=args.seed)[0])

for iteration in range(args.iterations):
    agent.anneal(iteration / args.iterations)
    steps = []
    returns = []
    for _ in range(NUM_STEPS):
        with torch.no_grad():
            step = {"obs": obs, **agent.act(obs)}
        *arrays, infos = envs.step(step["action"].numpy())
        obs, reward, terminated, truncated = map(torch.from_numpy, arrays)
        steps.append(
            step | {"next_obs": obs, "reward": reward.float(), "terminated": terminated, "truncated": truncated}
        )
        returns += [float(info["episode"]["r"]) for info in infos.get("final_info", ()) if info]
    rollout = {name: torch.stack([step[name] for step in steps]) for name in steps[0]}

    for batch in rows(agent.minibatches(rollout)):
        agent.update(batch)
    log.report(returns)
