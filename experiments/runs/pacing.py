"""How many rounds a run plays in one block."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from tandemrl.agents.directing import Director
from tandemrl.bridge.interop import clock
from tandemrl.bridge.lowering.running.function import Library
from tandemrl.bridge.lowering.running.teams import Block
from tandemrl.experiments.runs.divergence import RolloutCheck

_SECONDS = 0.5
"""How long a block should take. Ctrl-C and the progress bar wait for its end."""
_SECONDS_FOR_A_MEMBER = 0.005
"""A large population's block takes longer, so that the host's work between blocks stays a small share."""
_GROWTH = 8
_MOST_ROUNDS = 4096


class Pace:
    """Finds how many rounds fit into a block, from the time that the earlier blocks took."""

    def __init__(self) -> None:
        self.rounds = 1

    @contextmanager
    def timing(self, rounds: int, members: int = 1) -> Iterator[None]:
        """A context in which a block of so many rounds is played."""
        start = time.perf_counter() - clock.totals()["compile"]
        yield
        seconds = time.perf_counter() - clock.totals()["compile"] - start
        aim = max(_SECONDS, members * _SECONDS_FOR_A_MEMBER)
        fitting = max(int(rounds * aim / max(seconds, 1e-6)), 1)
        self.rounds = fitting if seconds > aim else max(self.rounds, min(fitting, _GROWTH * rounds, _MOST_ROUNDS))


class RunDirector(Director):
    """Directs the rounds of a run.

    Attributes:
        check: Sees the run's faulty rollouts.
        stop: The step after which the run next has to look at its agent.
    """

    def __init__(self, library: Library | None = None, pace: Pace | None = None) -> None:
        super().__init__(library=library)
        self.check = RolloutCheck(0)
        self.stop: float = 0
        self._pace = pace or Pace()
        self._planned = 0, 0
        self._earlier: list[tuple[int, dict[str, float]]] = []

    def block_length(self, step: int, size: int, is_new_work: bool) -> int:
        self._planned = step, size
        if is_new_work:
            self._pace.rounds = 1
        return max(math.ceil(min((self.stop - step) / size, self._pace.rounds)), 1)

    def play(self, block: Block) -> list[Tensor]:
        with self._pace.timing(len(block.keys)):
            outputs = super().play(block)
            outputs[0].cpu()  # A GPU is still at work until then.
        return outputs

    def log_earlier_rounds(self, rounds: list[dict[str, float]]) -> None:
        step, size = self._planned
        self._earlier += [(step + number * size, metrics) for number, metrics in enumerate(rounds, 1)]

    def take_earlier_rounds(self) -> list[tuple[int, dict[str, float]]]:
        """What `log_earlier_rounds` has had since the previous call, each with the step at which its round ended."""
        earlier, self._earlier = self._earlier, []
        return earlier

    def at_round(self, number: int) -> None:
        if number:
            step, size = self._planned
            self.check.step = step + number * size
