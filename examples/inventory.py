"""Inventory control, with a `Dict` observation, an action mask and `MultiDiscrete` actions.

Run this file to compare PPO with a hand-written ordering rule. Or train on it from this folder with:
tandemrl train ppo --env-id inventory:Shop --jit
"""

import functools
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from torch import Tensor

import tandemrl

PRODUCTS = 3
SHELF = 40  # units of each product, in stock and on order together
CASE = 4  # units
SIZES = 8  # An order is for 0 to 7 cases.
VISITORS = 16  # a day, each of whom may buy one unit of each product
DEMAND = np.array([2.0, 3.0, 4.0])  # units of each product on an average day
WEEK = np.array([0.6, 0.6, 0.7, 0.9, 1.4, 1.9, 0.9])  # each weekday's demand, against the average
MARGIN = np.array([3.0, 2.0, 1.5])  # profit on a unit sold

State = dict[str, jax.Array]


class Shop(tandemrl.Env):
    """Order three products each morning, for delivery the next. Demand that meets an empty shelf is lost.

    The reward is the day's margin on sales, less a cost for each unit kept overnight, and one fee for any delivery.
    """

    observation_space = spaces.Dict(
        stock=spaces.Box(0, SHELF, (PRODUCTS,)),
        weekday=spaces.Discrete(7),
        action_mask=spaces.MultiBinary((PRODUCTS, SIZES)),  # one row for each part of the action
    )
    action_space = spaces.MultiDiscrete([SIZES] * PRODUCTS)
    max_episode_steps = 91

    def __init__(self, holding_cost: float = 0.15, delivery_fee: float = 12.0) -> None:
        self.holding_cost = holding_cost
        self.delivery_fee = delivery_fee

    def reset(self, key: jax.Array) -> tuple[State, State]:
        state = {"stock": jax.random.randint(key, (PRODUCTS,), 0, SHELF // 2), "weekday": jnp.int32(0)}
        return state, observe(state)

    def step(self, key: jax.Array, state: State, action: jax.Array) -> tandemrl.Step:
        chance = DEMAND * jnp.asarray(WEEK)[state["weekday"]] / VISITORS
        demand = jax.random.bernoulli(key, chance, (VISITORS, PRODUCTS)).sum(0)
        sold = jnp.minimum(demand, state["stock"])
        left = state["stock"] - sold
        profit = MARGIN @ sold - self.holding_cost * left.sum() - self.delivery_fee * action.any()
        state = {"stock": left + CASE * action, "weekday": (state["weekday"] + 1) % 7}
        return tandemrl.Step(state=state, obs=observe(state), reward=profit, terminated=False)


def observe(state: State) -> State:
    """The state, with a mask of the orders that would still fit on the shelf if nothing were sold."""
    fits = state["stock"][:, None] + CASE * jnp.arange(SIZES) <= SHELF
    return state | {"action_mask": fits}


def reorder_rule(obs: dict[str, Tensor], reorder_at: Tensor | float, fill_to: Tensor | float) -> Tensor:
    """The textbook (s, S) policy, with both levels in days of average demand.

    Once any product is down to `reorder_at`, all are filled up to `fill_to`, so that they share the delivery fee.
    """
    stock = obs["stock"]
    daily = stock.new_tensor(DEMAND)
    is_due = (stock <= reorder_at * daily).any(1, keepdim=True)
    cases = ((fill_to * daily - stock) / CASE).round().clamp(min=0).long()
    most = obs["action_mask"].sum(2) - 1
    return cases.minimum(most) * is_due


def best_levels() -> dict[str, float]:
    """The rule's most profitable levels on a grid. Each pair plays one episode in each of 512 shops."""
    collector = tandemrl.Collector(tandemrl.make_vec(Shop(), 512), reorder_rule, Shop.max_episode_steps, seed=0)
    grid = [{"reorder_at": low / 4, "fill_to": high / 2} for low in range(13) for high in range(8, 19)]
    return max(grid, key=lambda levels: float(collector.collect(**levels)["reward"].mean()))


def compare(seed: int = 1, total_timesteps: int = 2_000_000) -> dict[str, float]:
    """The mean profit over 13 weeks of the best rule and of PPO, both on the same fresh episodes."""
    rule = functools.partial(reorder_rule, **best_levels())

    tandemrl.register("Shop-v0", Shop)
    options = {"num_envs": 256, "num_steps": 16, "gamma": 0.95, "gae_lambda": 0.8, "learning_rate": 0.003}
    with tempfile.TemporaryDirectory() as folder:
        run = {"seed": seed, "total_timesteps": total_timesteps, "run_dir": Path(folder) / "run", "track": False}
        agent = tandemrl.train("ppo", "Shop-v0", jit=True, **run, **options).policy

    policies = {"The rule": rule, "PPO": agent}
    return {name: tandemrl.evaluate(policy, Shop(), episodes=1000, seed=1).mean for name, policy in policies.items()}


if __name__ == "__main__":
    tandemrl.check_env(Shop())
    for name, profit in compare().items():
        print(f"{name} earns {profit:.0f}.")
