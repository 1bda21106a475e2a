"""One run's part in a population: the round that it waits with, and the way back to its state.

The agent's `train` runs in a greenlet, which pauses inside its call of a `Round`. So its code runs in the same order
as it would alone, and gets that round's metrics.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from greenlet import getcurrent, greenlet

from tandemrl._errors import InputError
from tandemrl.agents.progress import Progress
from tandemrl.agents.rounds import Round
from tandemrl.bridge.lowering.running.function import is_enabled
from tandemrl.bridge.population.ensemble import Ensemble
from tandemrl.bridge.population.watch import Watch
from tandemrl.experiments.config.settings import Settings
from tandemrl.jaxenvs.adapters.host import HostEnv
from tandemrl.jaxenvs.core import Env


class Member:
    """A run whose rounds are played by an `Ensemble`, which holds its state meanwhile.

    Attributes:
        number: What the ensemble knows it by.
        round: The agent's, once its `train` has begun.
        waiting: The arguments of the round that the agent waits for, if it does.
        outcome: That round's metrics once it has been played, or the error of one of its checks.
        ensemble: None while the run's own tensors hold its state.
    """

    def __init__(self, number: int) -> None:
        self.number = number
        self.round: Round | None = None
        self.waiting: list[Any] | None = None
        self.outcome: dict[str, float] | Exception = {}
        self.ensemble: Ensemble | None = None
        self._agent: greenlet | None = None

    def enlist(self, agents_round: Round) -> Callable[[list[Any]], dict[str, float]]:
        """Takes the `Round` that the agent has made, and returns the function that plays it."""
        self.round = agents_round
        return functools.partial(self._wait_for, agents_round)

    def next_report(self, reports: Iterator[Progress]) -> Progress | None:
        """Runs the agent from where it is. Returns None if it has ended, or if it is `waiting`."""
        if not self._agent:
            self._agent = greenlet(lambda: next(reports, None))
            self._agent.gr_context = getcurrent().gr_context
        self.waiting = None
        return self._agent.switch()

    def stop_waiting(self) -> None:
        """Ends the agent's `train`, if it is in the middle of a round."""
        self.waiting = None
        if self._agent:
            self._agent.throw()

    def check(self, settings: Settings, env: Env) -> None:
        """Refuses a run that cannot be a member. Call it once the agent has been built."""
        if isinstance(env, HostEnv):
            raise InputError(f"--vmap needs an env in JAX, and {settings.run.env_id} runs on the host. Use --jobs.")
        if not is_enabled():
            raise InputError("--vmap compiles the agent, which TANDEMRL_JIT=0 has turned off.")
        if self.round is None:
            raise InputError(
                f"--vmap needs an agent whose train() plays a `Round`, and {settings.agent.path} makes none before its "
                "first Progress. Start from a copy of a built-in agent, or use --jobs."
            )
        if not self.round.can_compile:
            cause = "--target-kl" if settings.values.get("target_kl") else "its options or 2³¹ steps or more"
            raise InputError(f"--vmap needs a round that is compiled whole, which {cause} rules out. Use --jobs.")

    def fetch(self, replay: bool) -> None:
        """Gives the run's torch objects their present values. Without `replay`, its memory's rows are left."""
        if self.ensemble is not None:
            self.ensemble.store([self.number], replay)

    def leave(self) -> None:
        """Takes the state back for good."""
        if self.ensemble is not None:
            self.ensemble.leave([self.number])
            self.ensemble = None

    def between_rounds(self) -> AbstractContextManager[Any]:
        """A context for the agent's or the user's code, in which the state is fetched once a torch op uses it."""
        return nullcontext() if self.ensemble is None else Watch(self.ensemble.on_use)

    def _wait_for(self, agents_round: Round, arguments: list[Any]) -> dict[str, float]:
        if getcurrent() is not self._agent or agents_round is not self.round:
            raise InputError("Under --vmap, train() makes one `Round`, and plays it only after its first Progress.")
        self.waiting = arguments
        getcurrent().parent.switch(None)
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome
