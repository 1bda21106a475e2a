"""The env program: the pure functions that a vector env, a fused rollout and an evaluation compile."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tandemrl.bridge.envs.actions import Actions
from tandemrl.bridge.interop import stock
from tandemrl.bridge.interop.fingerprint import fingerprint
from tandemrl.bridge.interop.packing import TreePacking
from tandemrl.jaxenvs.wrappers.batched import Batched, BatchedState, Transition


class ProgramState(NamedTuple):
    """The whole state of an `EnvProgram`. Checkpoints store its leaves in this order."""

    batched: BatchedState
    obs: Any
    """The latest observations."""
    episode_counts: jax.Array
    """How many episodes each env has begun."""
    invalid_action: jax.Array
    """An invalid action that has not been reported yet, or 0; see `Actions.find_invalid`."""


Shelf = tuple[Sequence[jax.Array], Any]
"""A stock of starts, and the member whose envs these are."""


class EnvProgram:
    """A batch of envs that takes actions from torch, as pure functions of a `ProgramState`.

    To the stepping of `Batched` it adds what a collector needs between calls: the latest observations, a count of
    episodes, and a note of any invalid action, since compiled code cannot raise. If resets are costly, a step takes
    its new episodes' starts from a `Shelf`, which `reset` has filled ahead.

    Attributes:
        identity: Is equal for two programs that compute the same, so that they can share compiled code.
    """

    def __init__(self, batched: Batched) -> None:
        self.batched = batched
        self.actions = Actions(batched.env.action_space, batched.num_envs)
        self.identity: Hashable = (ByIdentity(batched.env), batched.num_envs, batched.max_episode_steps)
        self._reset = jax.jit(batched.reset, inline=True)  # traced once, for its shapes and for its program
        self._step = jax.jit(self._step_from, inline=True)

    def __eq__(self, other: object) -> bool:
        """Whether two programs step alike. For two env objects, that takes a trace of each."""
        return isinstance(other, EnvProgram) and (self.identity == other.identity or self._steps == other._steps)

    def __hash__(self) -> int:
        return self.batched.num_envs

    @functools.cached_property
    def _steps(self) -> Any:
        return fingerprint(self.step, *self._step_arguments)

    @property
    def _step_arguments(self) -> tuple[Any, ...]:
        """The shapes and dtypes of some arguments for `step`."""
        actions = jax.ShapeDtypeStruct(self.actions.shape, jnp.float32)
        if not self.batched.hints.costly_reset:
            return self.state_structs, actions
        return self.state_structs, actions, (stock.structs(self.start_packing.carriers, 1, 1), 0)

    @functools.cached_property
    def state_structs(self) -> ProgramState:
        """The shape and dtype of each array in the state."""
        return jax.eval_shape(self.reset, np.zeros(2, np.uint32), np.zeros(self.batched.num_envs, np.int32))

    @functools.cached_property
    def transition_structs(self) -> Transition:
        """The shape and dtype of each array that a step gives."""
        return jax.eval_shape(self.step_untallied, *self._step_arguments)[1]

    @functools.cached_property
    def packing(self) -> TreePacking:
        """How the state lies in the few arrays that are kept between calls."""
        return TreePacking(self.state_structs)

    @functools.cached_property
    def start_packing(self) -> TreePacking:
        """How one env's first state and observation lie in a stock."""
        start = self.state_structs.batched.episodes.env_state, self.state_structs.obs
        return TreePacking(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), start))

    def as_starts(self, state: ProgramState) -> list[jax.Array]:
        """What `reset` has returned, as items for a stock. Their numbers count on from its `stream`."""
        return jax.vmap(self.start_packing.pack_tree)((state.batched.episodes.env_state, state.obs))

    def reset(self, stream: jax.Array, episode_counts: jax.Array) -> ProgramState:
        """Starts a new episode in every env.

        Args:
            stream: The random stream, uint32 of shape `[2]`.
            episode_counts: How many episodes each env had begun before, int32 of shape `[num_envs]`.
        """
        batched, obs = self._reset(stream)
        return ProgramState(batched, obs, episode_counts + 1, jnp.zeros((), jnp.float32))

    def step(
        self, state: ProgramState, actions: jax.Array, shelf: Shelf | None = None
    ) -> tuple[ProgramState, Transition]:
        """Steps every env by its row of `actions`, and starts a new episode wherever one ends."""
        state, transition = self.step_untallied(state, actions, shelf)
        return self.tally(state, actions, transition.ended), transition

    def step_untallied(
        self, state: ProgramState, actions: jax.Array, shelf: Shelf | None = None
    ) -> tuple[ProgramState, Transition]:
        """`step` without its `tally`, which a loop does more cheaply once, for all its steps."""
        batched, transition = self._step(state.batched, self.actions.cast(actions), shelf)
        return state._replace(batched=batched, obs=transition.obs), transition

    def tally(self, state: ProgramState, actions: jax.Array, ended: jax.Array) -> ProgramState:
        """Counts the episodes that ended, and notes an invalid action. Both arrays may have a leading axis of steps."""
        restarts = ended.reshape(-1, self.batched.num_envs).sum(0, dtype=jnp.int32)
        invalid = jnp.where(state.invalid_action == 0, self.actions.find_invalid(actions), state.invalid_action)
        return state._replace(episode_counts=state.episode_counts + restarts, invalid_action=invalid)

    def _step_from(self, state: BatchedState, actions: Any, shelf: Shelf | None) -> tuple[BatchedState, Transition]:
        if shelf is None:
            return self.batched.step(state, actions)
        unpack = jax.vmap(self.start_packing.unpack_tree)
        return self.batched.step(state, actions, lambda counts: unpack(stock.take(*shelf, counts[:, 1])))


class ByIdentity:
    """A key that is equal for the same object, which need not be hashable itself."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other.value is self.value
