"""The switches behind `--legacy-spaces` and `--shapes-only`, with which a run that lacks them keeps its networks.

They are a context and no fields of each `Config`, so that they also reach the networks of a user's copy of an agent.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_enabled = ContextVar("legacy_spaces", default=(False, False))


@contextmanager
def legacy_spaces(enabled: bool = True, shapes_only: bool = False) -> Iterator[None]:
    """Networks that are built in this context read their spaces by the older rules, which docs/spaces.md lists."""
    token = _enabled.set((enabled, shapes_only))
    try:
        yield
    finally:
        _enabled.reset(token)


def is_legacy() -> bool:
    """Whether networks are being built inside `legacy_spaces`."""
    return _enabled.get()[0]


def guesses_frames() -> bool:
    """Whether they are to tell stacked frames by their shape alone."""
    return _enabled.get()[1]
