"""Plays MinAtar's Breakout with a scripted paddle, which heads for where the ball's path meets the floor."""

import torch

import tandemrl

PADDLE, BALL, TRAIL = range(3)
NOOP, LEFT, RIGHT = range(3)


def position(obs, channel):
    """The column and the row of the one cell that is lit in `channel`, for each env."""
    cell = obs[..., channel].flatten(1).float().argmax(1)
    return cell % 10, cell // 10


def paddle(obs):
    """The policy: move to where a falling ball will land, and otherwise stay under the ball."""
    paddle_x, _ = position(obs, PADDLE)
    x, y = position(obs, BALL)
    last_x, last_y = position(obs, TRAIL)
    dx = torch.where(x == last_x, torch.where(x == 0, 1, -1), x - last_x)  # at a wall, the ball waits a step and turns
    # Follow the ball to row 8 as if there were no walls, then fold that path back into the 10 columns.
    unfolded = (x + dx * (8 - y)) % 20
    landing = torch.minimum(unfolded, 19 - unfolded)
    goal = torch.where((y >= last_y) & (y < 8), landing, x)
    return torch.where(goal < paddle_x, LEFT, torch.where(goal > paddle_x, RIGHT, NOOP))


scores = tandemrl.evaluate(paddle, "MinAtar/Breakout-v1", episodes=100, max_steps=2000)
print(f"Scripted paddle: {scores.mean:.1f} ± {scores.std:.1f} bricks")
