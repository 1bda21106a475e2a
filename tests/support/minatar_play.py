"""Plays the MinAtar games well enough to reach their late states, by trying short random plans."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

import tandemrl

PLANS, DEPTH = 24, 8


def _diving(state):
    """Seaquest's reward does not lead to a full load, so this does."""
    divers = state.divers
    to_diver = jnp.where(divers.y > 0, abs(divers.x - state.x) + abs(divers.y - state.y), 12).min()
    surfaces = (state.load == 6) | (state.load < 0) & (state.level < 19) | (state.oxygen < 20)
    held = jnp.where(state.load < 0, 8 + state.level, state.load)
    return 20 * held - jnp.where(surfaces, state.y, to_diver) + 100 * (state.oxygen > 9 + state.y)


def _aiming(state):
    distances = jnp.where(state.aliens[:, None] >> jnp.arange(10) & 1, abs(jnp.arange(10) - state.cannon), 9)
    return -0.1 * distances.min()


PROMISE = {
    "Asterix": lambda state: -0.05 * abs(state.x - 5),
    "Breakout": lambda state: -0.1 * abs(state.paddle - state.x),
    "Freeway": lambda state: -0.1 * state.y,
    "Seaquest": _diving,
    "SpaceInvaders": _aiming,
}


def _plan(name, game, key, state):
    """The first action of the best plan. Plans share their first action evenly, and tend to hold an action."""
    change_key, action_key, draw_key = jax.random.split(key, 3)
    choices = jnp.array(game.minimal_actions)
    changes = jax.random.bernoulli(change_key, 0.4, (PLANS, DEPTH))
    others = jax.random.choice(action_key, choices, (PLANS, DEPTH))
    firsts, draws = jnp.resize(choices, PLANS), game.draw(draw_key)

    def value(first, changes, others):
        def step(carried, inputs):
            state, action, alive, total = carried
            state, reward, over = game.advance(state, action, draws)
            alive &= ~over
            total += alive * (1000 + reward + PROMISE[name](state) / DEPTH)
            return (state, jnp.where(*inputs, action), alive, total), None

        return lax.scan(step, (state, first, True, 0.0), (changes, others))[0][-1]

    return firsts[jax.vmap(value)(firsts, changes, others).argmax()]


@functools.cache
def play(name, envs, steps):
    """Arrays of [envs, steps]: what was played, what the env drew, and what came of it. Later envs play worse."""
    env = tandemrl.make(f"MinAtar/{name}-v0")
    game = env.env

    def episodes(key, carelessness):
        def step(state, key):
            step_key, reset_key, plan_key, slip_key, action_key = jax.random.split(key, 5)
            action = _plan(name, game, plan_key, state.inner)
            slips = jax.random.bernoulli(slip_key, carelessness)
            action = jnp.where(slips, jax.random.randint(action_key, (), 0, 6), action)
            result, (fresh, fresh_obs) = env.step(step_key, state, action), env.reset(reset_key)
            game_key, coin = jax.random.split(step_key)
            row = {
                "action": action,
                "sticks": jax.random.bernoulli(coin, 0.1),
                "draws": game.draw(game_key),
                "obs": result.obs,
                "reward": result.reward,
                "terminated": result.terminated,
                "reset_draws": game.draw(reset_key),
                "reset_obs": fresh_obs,
            }
            return jax.tree.map(lambda new, old: jnp.where(result.terminated, new, old), fresh, result.state), row

        first_key, key = jax.random.split(key)
        return game.draw(first_key), lax.scan(step, env.reset(first_key)[0], jax.random.split(key, steps))[1]

    keys = jax.random.split(jax.random.key(0, impl="philox4x32"), envs)
    return jax.device_get(jax.jit(jax.vmap(episodes))(keys, jnp.linspace(-1, 1, envs).clip(0) ** 3))
