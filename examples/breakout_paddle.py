"""Plays MinAtar's Breakout with a scripted paddle, which heads for where the ball's path meets the floor."""

import torch

import tandemrl

PADDLE, BALL, TRAIL = range(3)
NOOP, LEFT, RIGHT = range(3)


def position(obs, channel):
    cell = obs[..., channel].flatten(1).float().argmax(1)
    return cell % 10, cell // 10


def paddle(obs):
    (here, _), (x, y), (last_x, last_y) = (position(obs, channel) for channel in (PADDLE, BALL, TRAIL))
    dx = torch.where(x == last_x, torch.where(x == 0, 1, -1), x - last_x)  # at a wall, it waits a step and turns
    unfolded = (x + dx * (8 - y)) % 20
    landing = torch.minimum(unfolded, 19 - unfolded)
    goal = torch.where((y >= last_y) & (y < 8), landing, x)
    return torch.where(goal < here, LEFT, torch.where(goal > here, RIGHT, NOOP))


scores = tandemrl.evaluate(paddle, "MinAtar/Breakout-v1", episodes=100, max_steps=2000)
print(f"Scripted paddle: {scores.mean:.1f} ± {scores.std:.1f} bricks")
