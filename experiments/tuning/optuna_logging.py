"""Keeping Optuna's own messages off while a study runs, since the study prints its progress itself."""

import contextlib
import threading
import warnings
from collections.abc import Iterator

import optuna

_lock = threading.Lock()
_studies: list[object] = []
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def quiet_optuna() -> Iterator[None]:
    """Lets Optuna log only errors. The setting is the whole process's, so the last study to end puts it back."""
    with _lock:
        if not _studies:
            _undo.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
            optuna.logging.set_verbosity(optuna.logging.ERROR)
            _undo.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        _studies.append(None)
    try:
        yield
    finally:
        with _lock:
            _studies.pop()
            if not _studies:
                _undo.close()
