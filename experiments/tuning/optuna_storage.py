"""Opening the database in which Optuna keeps a study's trials. No message shows its password."""

import contextlib
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

from optuna.exceptions import StorageInternalError
from optuna.storages import RDBStorage
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from tandemrl._errors import InputError, RunError, without_password
from tandemrl.experiments.storage.atomic import replacing
from tandemrl.experiments.tuning import databases

_PAUSES = 0.1, 0.3, 1.0
"""The seconds between tries at making the tables. Of two drivers that start on an empty database, one finds them half
made."""


def open_storage(url: str) -> RDBStorage:
    """Optuna's storage in the database at `url`. One that belongs to another program is refused, and left as it is."""
    parsed = databases.storage_url(url)
    shown = without_password(url, url)
    try:
        databases.check_storage(parsed, shown)
        storage = _with_tables(parsed.render_as_string(hide_password=False))
    except InputError:
        raise
    except Exception as error:  # Each driver has errors of its own for a URL that it cannot use.
        raise InputError(f"Cannot open the storage {shown}: {_reason(error, url)}") from None
    # Optuna never closes its connections, and the study that `tune` returns needs them for as long as it lives.
    weakref.finalize(storage, storage.engine.dispose)
    return storage


def open_file(path: Path) -> RDBStorage:
    """Optuna's storage in an SQLite file. A new file appears whole or not at all."""
    if not path.exists():
        with replacing(path) as scratch:
            open_storage(databases.file_url(scratch)).engine.dispose()
    return open_storage(databases.file_url(path))


@contextlib.contextmanager
def failures_explained(url: str | None) -> Iterator[None]:
    """Turns the error of a database that fails during the study into one message. `url` is that of `--storage`."""
    try:
        yield
    except (SQLAlchemyError, StorageInternalError) as error:
        reason = _reason(error.__cause__ or error, url or "").rstrip(".")
        raise RunError(f"The study's storage has failed: {reason}. The same command resumes the study.") from None


def _with_tables(url: str) -> RDBStorage:
    def connect() -> RDBStorage:
        return RDBStorage(url, engine_kwargs={"pool_pre_ping": True})  # A trial may outlast an idle connection.

    for pause in _PAUSES:
        with contextlib.suppress(DBAPIError):
            return connect()
        time.sleep(pause)
    return connect()


def _reason(error: BaseException, url: str) -> str:
    return " ".join(without_password(str(getattr(error, "orig", error)), url).split())
