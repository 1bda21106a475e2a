"""Doors against a plain-Python model and breadth-first search."""

import itertools
import math

import jax
import numpy as np
import pytest

import tandemrl
from tandemrl.jaxenvs.classic.doors import DoorsState
from tandemrl.jaxenvs.keys import seed_data
from tandemrl.jaxenvs.wrappers.batched import Batched

MOVES = [(0, 0), (0, 1), (1, 0), (0, -1), (-1, 0)]


def every_step(env, free):
    """The env's step from each (row, column, goal column, action)."""
    cases = [(*cell, goal, action) for cell in sorted(free) for goal in range(env.size) for action in range(5)]
    *state, action = np.array(cases, np.int32).T
    step = jax.jit(jax.vmap(env.step, (None, 0, 0)))(jax.random.key(0), DoorsState(*state), action)
    return cases, jax.device_get(step)


def free_cells(size, doors):
    return {(r, c) for r, c in itertools.product(range(size), repeat=2) if r != size // 2 or c in doors}


@pytest.mark.parametrize(
    ("kwargs", "size", "doors"),
    [({}, 15, [0, 5, 10]), ({"size": 6, "doors": 2}, 6, [0, 3]), ({"size": 3, "doors": [2]}, 3, [2])],
)
def test_every_step_equals_the_model(kwargs, size, doors):
    free = free_cells(size, doors)
    cases, step = every_step(tandemrl.make("Doors-v0", **kwargs), free)
    empty = np.array([[0 if (r, c) in free else 2 for c in range(size)] for r in range(size)], np.uint8)
    assert step.obs.dtype == np.uint8
    for i, (row, column, goal, action) in enumerate(cases):
        target = (row + MOVES[action][0], column + MOVES[action][1])
        cell = target if target in free else (row, column)
        grid = empty.copy()
        grid[0, goal] = 3
        grid[cell] = 1
        reward = math.dist((row, column), (0, goal)) - math.dist(cell, (0, goal))
        assert (step.obs[i] == grid.ravel()).all()
        assert abs(step.reward[i] - reward) <= (1e-5 if reward else 0)
        assert step.terminated[i] == (cell == (0, goal))


def test_shortest_paths_have_the_known_length_and_reward():
    cases, step = every_step(tandemrl.make("Doors-v0"), free_cells(15, [0, 5, 10]))
    index = {case: i for i, case in enumerate(cases)}

    def search(start, goal):
        queue, seen = [((14, start), 0, 0.0)], set()
        for cell, length, total in queue:
            for action in range(5):
                i = index[*cell, goal, action]
                if step.terminated[i]:
                    return length + 1, total + step.reward[i]
                reached = (int(step.state.row[i]), int(step.state.column[i]))
                if reached not in seen:
                    seen.add(reached)
                    queue.append((reached, length + 1, total + step.reward[i]))

    lengths, returns = np.array([search(start, goal) for start in range(15) for goal in range(15)]).T
    assert lengths.mean() == pytest.approx(19.6, abs=0.05)
    assert returns.sum() / lengths.sum() == pytest.approx(0.776, abs=0.0005)
    assert lengths.max() <= tandemrl.make("Doors-v0").max_episode_steps == 35


def test_start_and_goal_are_uniform_and_independent():
    _, obs = jax.jit(Batched(tandemrl.make("Doors-v0"), 225 * 40).reset)(seed_data(0))
    agent, goal = np.argmax(np.asarray(obs) == 1, 1), np.argmax(np.asarray(obs) == 3, 1)
    assert (agent // 15 == 14).all() and (goal // 15 == 0).all()
    counts = np.bincount(agent % 15 * 15 + goal, minlength=225)
    assert 150 < ((counts - 40) ** 2 / 40).sum() < 310  # chi-squared with 224 degrees of freedom
