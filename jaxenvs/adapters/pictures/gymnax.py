"""Pictures of envs in gymnax's style. gymnax's own need pyplot, or the old Gym and a display."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tandemrl.jaxenvs import drawing
from tandemrl.jaxenvs.adapters.pictures import cells, craftax
from tandemrl.jaxenvs.classic.acrobot import Acrobot, AcrobotState
from tandemrl.jaxenvs.classic.cartpole import CartPole, CartPoleState
from tandemrl.jaxenvs.classic.mountain_car import MountainCar, MountainCarState
from tandemrl.jaxenvs.classic.mountain_car_continuous import MountainCarContinuous
from tandemrl.jaxenvs.classic.pendulum import Pendulum, PendulumState

Draw = Callable[[Any, Any, Any], np.ndarray]
"""A function from an env, its params and a state to a picture."""


def find(env: Any, params: Any, state: Any, obs: Any) -> Draw | None:
    """A function that draws a state of `env`, if there is one. `state` and `obs` give only shapes and dtypes."""
    for cls in type(env).__mro__:
        package = cls.__module__.partition(".")[0]
        if package == "craftax" and hasattr(state, "player_position"):
            return _craftax
        # A subclass with a state of its own may no longer be what its base class was.
        if package == "gymnax" and cls.__name__ in _DRAWINGS and type(state).__module__ == cls.__module__:
            return _DRAWINGS[cls.__name__]
    shape: tuple[int, ...] = getattr(obs, "shape", ())
    if len(shape) == 3 and shape[-1] == 3 and obs.dtype == np.uint8 and _can_observe(env, params, state, obs):
        return _pixels
    return None


def _get_obs(env: Any, params: Any, state: Any) -> jax.Array:
    """The observation of `state`. `get_obs` has no one signature."""
    names = inspect.signature(env.get_obs).parameters
    extras = {"params": params, "key": jax.random.key(0)}
    return env.get_obs(state, **{name: value for name, value in extras.items() if name in names})


def _can_observe(env: Any, params: Any, state: Any, obs: Any) -> bool:
    try:
        return jax.eval_shape(functools.partial(_get_obs, env, params), state).shape == obs.shape
    except (AttributeError, NotImplementedError, TypeError):  # `get_obs` is optional
        return False


def _observation(env: Any, params: Any, state: Any) -> np.ndarray:
    return np.asarray(_get_obs(env, params, jax.tree.map(jnp.asarray, state)))


def _pixels(env: Any, params: Any, state: Any) -> np.ndarray:
    return cells.enlarged(_observation(env, params, state).astype(np.uint8))


def _board(env: Any, params: Any, state: Any) -> np.ndarray:
    return cells.channels(_observation(env, params, state))


def _craftax(env: Any, params: Any, state: Any) -> np.ndarray:
    return craftax.draw(state)


def _maze(env: Any, params: Any, state: Any) -> np.ndarray:
    ids = np.array(env.occupied_map, int)
    ids[tuple(state.goal)] = 2
    ids[tuple(state.pos)] = 3
    return cells.cells(ids, (drawing.PAPER, drawing.INK, drawing.GREEN, drawing.BLUE))


def _point_robot(env: Any, params: Any, state: Any) -> np.ndarray:
    canvas = drawing.Canvas((256, 256), span=3 * params.circle_radius)
    canvas.disc(tuple(state.goal), params.goal_radius, drawing.GREEN)
    canvas.disc(tuple(state.pos), 0.05, drawing.BLUE)
    return canvas.pixels()


def _acrobot(env: Any, params: Any, state: Any) -> np.ndarray:
    return Acrobot().render(AcrobotState(state.joint_angle1, state.joint_angle2, state.velocity_1, state.velocity_2))


def _cartpole(env: Any, params: Any, state: Any) -> np.ndarray:
    return CartPole().render(CartPoleState(state.x, state.x_dot, state.theta, state.theta_dot))


def _mountain_car(env: Any, params: Any, state: Any) -> np.ndarray:
    ours = MountainCarContinuous() if hasattr(params, "power") else MountainCar()
    return ours.render(MountainCarState(state.position.squeeze(), state.velocity.squeeze()))


def _pendulum(env: Any, params: Any, state: Any) -> np.ndarray:
    return Pendulum().render(PendulumState(state.theta.squeeze(), state.theta_dot.squeeze()))


_BOARDS = ("MinAsterix", "MinBreakout", "MinFreeway", "MinSeaquest", "MinSpaceInvaders", "Catch", "DeepSea", "Pong")
_DRAWINGS = {
    "Acrobot": _acrobot,
    "CartPole": _cartpole,
    "ContinuousMountainCar": _mountain_car,
    "FourRooms": _maze,
    "MetaMaze": _maze,
    "MountainCar": _mountain_car,
    "Pendulum": _pendulum,
    "PointRobot": _point_robot,
    **dict.fromkeys(_BOARDS, _board),
}
"""How to draw each of gymnax's classes."""
