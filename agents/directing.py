"""The seam between an agent's `Round` and whoever runs the agent."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

from tandemrl.bridge.lowering.running import teams
from tandemrl.bridge.lowering.running.function import Library


class Director:
    """Decides how an agent's rounds are played. This one, for a `train` that is called by hand, plays one at a time.

    Attributes:
        whole: Whether a round may be compiled whole.
        allows_parts: Whether one that cannot be may run in parts.
        knows_loop: Whether the agent's loop is known to do nothing between blocks that depends on where they end.
    """

    whole = True
    allows_parts = True
    knows_loop = False

    def __init__(self, library: Library | None = None) -> None:
        self.library = library or Library()

    def enlist(self, can_compile: bool) -> None:
        """Hears that the agent has made a `Round`."""

    def block_length(self, step: int, size: int, is_new_work: bool) -> int:
        """The most rounds of `size` transitions that a block from `step` on may have.

        Args:
            is_new_work: Whether these rounds may take far longer than the earlier ones.
        """
        return 1

    def play(self, block: teams.Block) -> list[Tensor]:
        """Plays a block, and returns its graph's outputs."""
        [outputs] = teams.play_blocks([block], self.library)
        if isinstance(outputs, Exception):
            raise outputs
        return outputs

    def log_earlier_rounds(self, rounds: list[dict[str, float]]) -> None:
        """Takes the metrics of all but the last round of a block, which the agent does not see."""

    def at_round(self, number: int) -> None:
        """Hears which of a block's rounds the next check is about, counted from 0."""

    @contextmanager
    def directing(self) -> Iterator[None]:
        """A context whose new `Round`s have this director."""
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)


_CURRENT: ContextVar[Director | None] = ContextVar("director", default=None)


def current() -> Director:
    """The director for a `Round` that is made now."""
    return _CURRENT.get() or Director()
