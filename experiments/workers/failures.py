"""The two ways in which a job goes wrong: its run fails, or its worker is lost. `pool` says what follows from each."""

import contextlib
import traceback
from collections.abc import Iterator

from tandemrl._errors import InputError, LoweringError, RunError
from tandemrl.experiments.config.user_modules import users_traceback

RUN_FAILURES = RunError, InputError, LoweringError
"""The errors that a failed run reaches the driver as."""


class WorkerLostError(Exception):
    """The worker's process or machine is gone."""


@contextlib.contextmanager
def as_run_failures() -> Iterator[None]:
    """Turns any other error, such as a bug in the user's agent, into a `RunError` that carries its traceback."""
    try:
        yield
    except RUN_FAILURES:
        raise
    except Exception as error:
        raise _described(error, RunError) from None


@contextlib.contextmanager
def as_bad_options() -> Iterator[None]:
    """Turns a `ValueError`, which is how the user's own agent or env refuses an option, into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except ValueError as error:
        raise _described(error, InputError) from None


def _described(error: Exception, kind: type[Exception]) -> Exception:
    """An error of this kind with the traceback as a note. Unlike the original, it can always be pickled."""
    described = kind(f"{type(error).__name__}: {error}")
    described.add_note(users_traceback(error) or "".join(traceback.format_exception(error)).rstrip())
    traceback.clear_frames(error.__traceback__)  # Or the failed run's replay memory would live as long as its error.
    return described
