"""One run's part in a population.

A member trains as it would alone, but in a greenlet. Where it would play a block of rounds or score its policy, it
hands that request to its population and waits for the answer. So its code runs in the same order as it would alone.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from greenlet import getcurrent
from torch import Tensor

from tandemrl._errors import InputError
from tandemrl.bridge.interop import reads
from tandemrl.bridge.lowering.running.function import Library, is_enabled
from tandemrl.bridge.lowering.running.teams import Block
from tandemrl.experiments.config.settings import Settings
from tandemrl.experiments.evaluation.evaluator import Evaluator, Scores
from tandemrl.experiments.runs.interrupts import Interrupts
from tandemrl.experiments.runs.isolation import Isolation
from tandemrl.experiments.runs.pacing import Pace, RunDirector
from tandemrl.jaxenvs.adapters.host import HostEnv
from tandemrl.jaxenvs.core import Env


class Commons:
    """What the members of one population have in common."""

    def __init__(self) -> None:
        self.library = Library()
        self.pace = Pace()
        self.interrupts = Interrupts()
        self.is_listening = False
        """Whether the members run in their greenlets. While they are built, they do not."""


class Exam(NamedTuple):
    """A request to score a policy."""

    evaluator: Evaluator
    policy: Callable[..., Any]
    seed: int


class Member(RunDirector):
    """The director of a run whose rounds are played together with other runs'."""

    allows_parts = False

    def __init__(self, commons: Commons, isolation: Isolation) -> None:
        super().__init__(commons.library, commons.pace)
        self.commons = commons
        self._isolation = isolation
        self._can_compile: bool | None = None

    def enlist(self, can_compile: bool) -> None:
        self._can_compile = can_compile and self._can_compile is not False

    def play(self, block: Block) -> list[Tensor]:
        if not self.commons.is_listening:
            raise InputError("Under --vmap, train() plays its `Round` only after its first Progress.")
        return self._ask(block)

    def score(self, exam: Exam) -> Scores | None:
        """The policy's scores, unless it has to be scored alone."""
        return self._ask(exam)

    def refuse_if_unfit(self, settings: Settings, env: Env) -> None:
        """Refuses a run that cannot be a member. Call it once the agent has been built."""
        if isinstance(env, HostEnv):
            raise InputError(f"--vmap needs an env in JAX, and {settings.run.env_id} runs on the host. Use --jobs.")
        if not is_enabled():
            raise InputError("--vmap compiles the agent, which TANDEMRL_JIT=0 has turned off.")
        if self._can_compile is None:
            raise InputError(
                f"--vmap needs an agent whose train() plays a `Round`, and {settings.agent.path} makes none before its "
                "first Progress. Start from a copy of a built-in agent, or use --jobs."
            )
        if not self._can_compile:
            cause = "--target-kl" if settings.values.get("target_kl") else "its options or 2³¹ steps or more"
            raise InputError(f"--vmap needs a round that is compiled whole, which {cause} rules out. Use --jobs.")

    def _ask(self, request: Block | Exam) -> Any:
        population = getcurrent().parent
        if population is None or torch.is_inference_mode_enabled():
            raise InputError("Under --vmap, a `Round` is played in train()'s own thread, and outside inference_mode.")
        with reads.at_once(), self._isolation.paused():
            answer = population.switch(request)
        if isinstance(answer, Exception):
            raise answer
        return answer
