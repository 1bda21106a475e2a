"""Scores a policy on whole episodes."""

import contextlib
import copy
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tandemrl._errors import InputError, LoweringError
from tandemrl.bridge.envs.actions import Actions
from tandemrl.bridge.envs.base import Hooks, VectorEnv
from tandemrl.bridge.envs.host_envs import HostBatch, HostVectorEnv
from tandemrl.bridge.envs.jax_envs import JaxVectorEnv
from tandemrl.bridge.envs.program import EnvProgram
from tandemrl.bridge.interop import trees
from tandemrl.bridge.interop.devices import default_generator
from tandemrl.bridge.interop.free_memory import free_memory, in_words
from tandemrl.bridge.lowering.running.function import Library, is_enabled
from tandemrl.bridge.rollout import stepwise
from tandemrl.bridge.rollout.fused import FusedRollouts
from tandemrl.bridge.rollout.policy import Memory, Policy
from tandemrl.experiments.evaluation import media
from tandemrl.experiments.evaluation.infos import InfoTally
from tandemrl.experiments.evaluation.matches import Opponent, Refereed, from_the_policys_side, on_the_board
from tandemrl.experiments.evaluation.policies import (
    RandomActions,
    epsilon_greedy,
    evaluating,
    initial_carry,
    masked_choices,
    may_compile,
    without_extras,
)
from tandemrl.experiments.evaluation.scoreboard import BYTES_PER_EPISODE, Scoreboard
from tandemrl.jaxenvs.adapters.host import HostEnv
from tandemrl.jaxenvs.core import Env
from tandemrl.jaxenvs.keys import seed_data
from tandemrl.jaxenvs.parameters import integer
from tandemrl.jaxenvs.wrappers.base import can_render
from tandemrl.jaxenvs.wrappers.multiplayer import batch_of
from tandemrl.jaxenvs.wrappers.players import has_turns

_MAX_ENVS = 1024
_MAX_HOST_ENVS = 10
_FALLBACK_STEP_LIMIT = 10_000
_GIF_FRAMES = 60
_GIF_STEPS = 240
# Compiling a policy costs about what fusing saves over this many steps. So an evaluation is fused only once it has
# lasted this long, and only if it may last as long again.
_STEPS_BEFORE_FUSING = 1024
_FEWEST_TOGETHER = 8
_STEPS_TOGETHER = 10_000
_FUSED_STEPS = 64
_SCORED_ENTRIES = ("terminated", "truncated", "episode_return", "episode_length", "info")


@dataclass(frozen=True, kw_only=True, eq=False)
class Scores:
    """The result of an evaluation, with one entry for each episode in each array.

    Attributes:
        returns: The sum of the episode's rewards. A team's is the mean over its agents.
        lengths: Its number of steps.
        terminated: Whether it reached a true end, rather than a time limit.
        info: One figure for each scalar entry of the env's info. For a number it is the mean over all steps. For a
            flag, such as `is_success`, it is the share of the episodes in which it was ever true.
    """

    returns: np.ndarray
    lengths: np.ndarray
    terminated: np.ndarray
    info: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, board: Scoreboard, infos: InfoTally) -> "Scores":
        """Those of an evaluation that has ended."""
        info = {name: mean.value for name, mean in infos.take().items()}
        return cls(returns=board.returns, lengths=board.lengths, terminated=board.terminated, info=info)

    @property
    def mean(self) -> float:
        """The mean return."""
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        """The standard deviation of the returns."""
        return float(self.returns.std())

    def __repr__(self) -> str:
        return f"Scores(episodes={len(self.returns)}, mean={self.mean:.6g}, std={self.std:.6g})"


class Evaluator:
    """Scores policies on one env, with the collector's rollouts. It keeps its compiled envs from one to the next.

    An evaluation starts stepwise. If it runs long and its policy can be compiled, the rest is fused. That depends
    on step counts alone, so a seed always gives the same scores.

    Args:
        env: The env to play.
        episodes: How many episodes an evaluation scores.
        device: Where the policy's observations arrive.
        max_steps: Cuts episodes off earlier than the env's own limit.
        most_open: Of Gymnasium's own envs, the most to open at once. The same episodes are then played in waves.
        compile_users_code: Whether a module of the user's own may be fused. A run's may, as in the run's collector.
        opponent: Whom the policy plays if the env is a game with turns. By default, random play.
    """

    def __init__(
        self,
        env: Env,
        episodes: int,
        device: torch.device,
        max_steps: int | None = None,
        *,
        most_open: int | None = None,
        compile_users_code: bool = True,
        opponent: Opponent | None = None,
    ) -> None:
        self._opponent = (opponent or Opponent()) if has_turns(env) else None
        env = Refereed(env) if self._opponent else env
        self._compiles_users_code = compile_users_code
        self._env = env
        self.device = device
        self._episodes = integer("episodes", episodes, minimum=1)
        _check_room(self._episodes)
        most_open = _MAX_ENVS if most_open is None else integer("num_envs", most_open, minimum=1)
        self._lanes = self._num_envs = min(self._episodes, _MAX_HOST_ENVS if isinstance(env, HostEnv) else _MAX_ENVS)
        if isinstance(env, HostEnv):
            self._num_envs = min(self._lanes, most_open)
        self._actions = Actions(env.action_space, self._rows)
        max_steps = None if max_steps is None else integer("max_steps", max_steps, minimum=1)
        limits = [limit for limit in (env.max_episode_steps, max_steps) if limit is not None]
        self._limit = min(limits, default=_FALLBACK_STEP_LIMIT)
        self._jax_envs = None
        if not isinstance(env, HostEnv):
            self._jax_envs = JaxVectorEnv(EnvProgram(batch_of(env, self._num_envs, self._limit)), device)
        self._choices = None
        with contextlib.suppress(InputError):  # A mask in a layout of the user's own is for their policy to read.
            self._choices = masked_choices(env, device)
        self._snapshots: list[Any] = []
        self._compiling = threading.Lock()
        self.is_costly = env.__tandemrl_hints__().costly_reset
        """Whether the env is one like a physics engine, whose own step takes most of the time, and compiles slowly."""
        self.library = Library()
        """For the evaluations of a population."""

    @property
    def _rows(self) -> int:
        return self._num_envs * self._env.num_agents

    def compile(self) -> None:
        """Compiles the envs ahead of the first `run`. It draws no random numbers, and runs no program.

        Another thread may call this, and a `run` then waits for it.
        """
        if self._jax_envs is not None:
            with self._compiling:
                self._jax_envs.compile()

    def run(self, policy: Callable[..., Any], seed: int, epsilon: float = 0.0, *, film: bool = False) -> Scores:
        """Scores `policy`, as `evaluate` describes. With `film`, keeps the first episode's start for `write_gif`."""
        if not 0 <= epsilon <= 1:
            raise InputError(f"epsilon must be between 0 and 1, not {epsilon}.")
        scores = Scores.of(*self._run(policy, seed, epsilon, film, to_the_end=True))
        return replace(scores, returns=from_the_policys_side(scores.returns)) if self._opponent else scores

    def film(self, policy: Callable[..., Any], seed: int) -> None:
        """Plays only as much of an evaluation as `write_gif` shows."""
        self._run(policy, seed, 0.0, film=True, to_the_end=False)

    def _run(
        self, policy: Callable[..., Any], seed: int, epsilon: float, film: bool, to_the_end: bool
    ) -> tuple[Scoreboard, InfoTally]:
        board = Scoreboard(self._episodes, self._lanes, self._env.num_agents)
        self._snapshots = []
        opponent = self._opponent
        theirs = evaluating(opponent.policy, seed, self.device) if opponent else contextlib.nullcontext()
        with self._opened(film) as batch, theirs, evaluating(policy, seed, self.device):
            act = on_the_board(policy) if opponent else without_extras(policy)
            if epsilon:
                act = epsilon_greedy(act, float(epsilon), self._random_actions(seed), self._actions)
            if opponent:
                act = opponent.against(act, self._random_actions(seed + 1))
            infos = InfoTally(self._rows)
            player = Policy(act, self._actions, initial_carry(policy, self._rows), self.device)
            fuses = not opponent and may_compile(policy, self._compiles_users_code)
            for first_lane in range(0, self._lanes, self._num_envs):
                infos.restart(quotas=board.begin(first_lane, self._num_envs))
                envs = self._start(batch, seed, Hooks(infos=infos), first_lane)
                self._play(envs, player, board, fuses, self._camera(batch) if film else None, to_the_end)
        return board, infos

    def pays_to_fuse(self, policies: int) -> bool:
        """Whether one program for so many policies may take less time to compile than it saves."""
        if self._opponent or (self.is_costly and self.device.type == "cpu"):
            return False
        return policies >= _FEWEST_TOGETHER and policies * self._limit >= _STEPS_TOGETHER

    def begin_fused(self, policy: Callable[..., Any], seed: int) -> tuple[Scoreboard, InfoTally, FusedRollouts]:
        """The start of an evaluation on JAX envs of its own, whose rollouts the caller plays and gives to `enter`."""
        assert self._jax_envs is not None
        board, infos = Scoreboard(self._episodes, self._lanes, self._env.num_agents), InfoTally(self._rows)
        infos.restart(quotas=board.begin(0, self._num_envs))
        envs = JaxVectorEnv(self._jax_envs.program, self.device)
        self._reset(envs, seed, Hooks(infos=infos))
        player = Policy(without_extras(policy), self._actions, initial_carry(policy, self._rows), self.device)
        return board, infos, self._fused(envs, player, Memory(player.initial_carry, envs.episode_counts()))

    def enter(self, rows: Mapping[str, Any], board: Scoreboard) -> None:
        """Checks one step or a rollout, and enters the episodes that ended in it."""
        if self._choices is not None:
            self._choices.check({"obs": trees.map_tensors(lambda x: x.to(self.device), rows["obs"])})
        board.add(rows)

    def capped(self, scores: Scores) -> int:
        """How many episodes were cut off by a limit that is not the env's own."""
        if self._limit == self._env.max_episode_steps:
            return 0
        return int((~scores.terminated & (scores.lengths == self._limit)).sum())

    def summarize(self, scores: Scores, seed: int, epsilon: float = 0.0) -> dict[str, Any]:
        """The `eval` object of result.json."""
        finite = {name: value if math.isfinite(value) else None for name, value in scores.info.items()}
        return {
            "episodes": len(scores.returns),
            "mean": scores.mean,
            "std": scores.std,
            "mean_length": float(scores.lengths.mean()),
            "reward_per_step": float(scores.returns.sum() / scores.lengths.sum()),
            "terminated": float(scores.terminated.mean()),
            "capped": self.capped(scores),
            "max_steps": self._limit,
            "epsilon": epsilon,
            "seed": seed,
            **({"info": finite} if finite else {}),
            **(self._opponent.summarize(scores.returns) if self._opponent else {}),
        }

    def play_randomly(self, seed: int, *, film: bool = False) -> Scores:
        """Scores uniformly random actions, among those that any action mask allows."""
        if isinstance(self._env, HostEnv):
            self.try_out()  # It settles how many envs the actions are for.
        return self.run(self._random_actions(seed), seed, film=film)

    @property
    def renders(self) -> bool:
        """Whether the env can be filmed."""
        return self._env.renders if isinstance(self._env, HostEnv) else can_render(self._env)

    def try_out(self, film: bool = False) -> None:
        """Opens and resets the envs, and may draw one frame, so that an error in that shows before a long run."""
        with self._opened(film) as batch:
            self._start(batch, 0, Hooks())
            if film:
                self._frame(self._camera(batch)())

    def write_gif(self, path: Path) -> None:
        """Saves what the last `run` filmed as an animation."""
        every_step = self._env.__tandemrl_hints__().film_every_step
        stride = 1 if every_step else math.ceil(len(self._snapshots) / _GIF_FRAMES)
        media.write_gif(path, map(self._frame, self._snapshots[::stride]))

    def _play(
        self,
        envs: VectorEnv,
        player: Policy,
        board: Scoreboard,
        fuses: bool,
        camera: Callable[[], Any] | None,
        to_the_end: bool,
    ) -> None:
        """Plays the episodes that the envs owe to `board`."""
        first_carry = [tensor.clone() for tensor in player.initial_carry]  # the policy may write into its carry
        steps = stepwise.play(envs, player, first_carry, {}, copies=False)
        taken = 0
        while board.remaining:
            if camera and board.playing[0] == 0 and taken < _GIF_STEPS:
                self._snapshots.append(camera())
            elif not to_the_end:
                break
            row, carry = next(steps)
            self.enter(row, board)
            taken += 1
            if taken == _STEPS_BEFORE_FUSING and fuses:
                carry = self._finish_fused(player, carry, board)
                steps = stepwise.play(envs, player, carry, {}, copies=False)  # for any episodes that it has left
        envs.check_actions()

    def _finish_fused(self, player: Policy, carry: list[Tensor], board: Scoreboard) -> list[Tensor]:
        """Plays the remaining episodes in fused rollouts, unless that cannot pay or be done. Returns the carry."""
        most_steps = self._limit * math.ceil(self._episodes / self._num_envs)
        if self._jax_envs is None or self.is_costly or not board.remaining or most_steps < 2 * _STEPS_BEFORE_FUSING:
            return carry
        memory = Memory(carry, self._jax_envs.episode_counts())
        rollouts = self._fused(self._jax_envs, player, memory)
        with contextlib.suppress(LoweringError):
            while board.remaining and is_enabled():
                self.enter(rollouts.run({}), board)
        return memory.carry

    def _fused(self, envs: JaxVectorEnv, player: Policy, memory: Memory) -> FusedRollouts:
        names = _SCORED_ENTRIES if self._choices is None else (*_SCORED_ENTRIES, "obs")
        return FusedRollouts(envs, player, _FUSED_STEPS, memory, default_generator(self.device), names)

    def _random_actions(self, seed: int) -> RandomActions:
        # The policy's own draws start from `seed` itself, and these must not repeat them.
        generator = torch.Generator(self.device).manual_seed(int(seed_data(seed)[1]))
        return RandomActions(self._env, self._actions, generator)

    @contextlib.contextmanager
    def _opened(self, film: bool) -> Iterator[HostBatch | None]:
        """Gymnasium's own envs, for one evaluation: a single one, if a simulator refuses more. A JAX env needs none."""
        if not isinstance(self._env, HostEnv):
            yield None
            return
        try:
            batch = HostBatch(self._env, self._num_envs, self._limit, filmed=film)
        except Exception:
            if self._num_envs == 1:
                raise
            self._num_envs, self._actions = 1, Actions(self._env.action_space, 1)
            batch = HostBatch(self._env, 1, self._limit, filmed=film)
        with contextlib.closing(batch):
            yield batch

    def _start(self, batch: HostBatch | None, seed: int, hooks: Hooks, first_lane: int = 0) -> VectorEnv:
        """The envs, at the start of the first episodes of their lanes."""
        envs: VectorEnv | None = self._jax_envs
        if batch is not None:
            batch.first_index = first_lane
            envs = HostVectorEnv(batch, self.device)
        assert envs is not None
        self._reset(envs, seed, hooks)
        return envs

    def _reset(self, envs: VectorEnv, seed: int, hooks: Hooks) -> None:
        envs.hooks = hooks
        # A reset seeds this space, which belongs to the caller's env, and from which the caller may be sampling.
        envs.single_action_space = copy.deepcopy(envs.single_action_space)
        with self._compiling:
            envs.reset(seed=seed)

    def _camera(self, batch: HostBatch | None) -> Callable[[], Any]:
        """A function that takes a snapshot of the first env, for `_frame`."""
        if batch is not None:
            return lambda: batch.render([0])[0].copy()
        envs = self._jax_envs
        assert envs is not None
        return lambda: envs.env_states([0])[0]

    def _frame(self, snapshot: Any) -> np.ndarray:
        """A snapshot's picture. That of a JAX env is its state, so that only the frames in the GIF are drawn."""
        return snapshot if isinstance(self._env, HostEnv) else np.asarray(self._env.render(snapshot))


def _check_room(episodes: int) -> None:
    need = BYTES_PER_EPISODE * episodes
    if need > (free := free_memory(torch.device("cpu"))):
        problem = f"The scores of {episodes:,} episodes need {in_words(need)}, but {in_words(free)} is free."
        raise InputError(f"{problem} Evaluate on fewer episodes.")
