"""The switch behind `--legacy-spaces`, with which a run that was stored without that option keeps its networks.

It is a context and not a field of each `Config`, so that it also reaches the networks of a user's copy of an agent.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_enabled = ContextVar("legacy_spaces", default=False)


@contextmanager
def legacy_spaces(enabled: bool = True) -> Iterator[None]:
    """Networks that are built in this context read their spaces by the older rules, which docs/spaces.md lists."""
    token = _enabled.set(enabled)
    try:
        yield
    finally:
        _enabled.reset(token)


def is_legacy() -> bool:
    """Whether networks are being built inside `legacy_spaces`."""
    return _enabled.get()
