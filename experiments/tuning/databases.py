"""Keeping Optuna and MLflow in databases of their own.

Each notes the version of its tables in one named `alembic_version`. Whichever comes second adds its own tables, finds
a version that it does not know, and fails. This module imports neither of them, and writes nothing.
"""

import contextlib
import re
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote, urlsplit

import sqlalchemy

from tandemrl._errors import InputError, without_password
from tandemrl.jaxenvs.adapters.extras import install_command

_OPTUNAS_VERSION = re.compile(r"v\d+\.")
"""Optuna names a version after its release, as in v3.2.0.a. MLflow's are hashes."""
_MLFLOWS_TABLES = {"experiments", "runs"}
_THIS_MACHINE = None, "localhost", "127.0.0.1", "::1"
_DEFAULT_PORTS = {"postgresql": 5432, "mysql": 3306}
_ADVICE = "Optuna and MLflow cannot share a database."


def storage_url(text: str) -> sqlalchemy.URL:
    """The value of `--storage` as a URL. PostgreSQL's gets the driver that is installed."""
    url = _parsed(text)
    if url is None:
        raise InputError("--storage takes a URL, such as postgresql://user@host/name.")
    if url.drivername != "postgresql":
        return url
    driver = next(filter(find_spec, ("psycopg", "psycopg2")), None)
    if driver is None:
        raise InputError(f"PostgreSQL needs a driver. Run: {install_command('postgres')}")
    return url.set(drivername=f"postgresql+{driver}")


def file_url(path: Path) -> str:
    """The URL of an SQLite file. SQLite gets a URI, since SQLAlchemy before 2.1 would end a plain path at a "?"."""
    return sqlalchemy.URL.create("sqlite", database=path.absolute().as_uri(), query={"uri": "true"}).render_as_string()


def check_storage(url: sqlalchemy.URL, shown: str) -> None:
    """Refuses a database in which another program keeps its tables.

    Args:
        shown: What to call the database in a message.
    """
    tables, versions = _contents(url)
    if any(map(_OPTUNAS_VERSION.match, versions)):
        return
    if tables >= _MLFLOWS_TABLES:
        raise InputError(
            f"The storage {shown} is MLflow's database. {_ADVICE} Give --storage another, or leave it out."
        )
    if versions:
        raise InputError(f"The storage {shown} holds another program's tables. Give --storage a database of its own.")


def check_tracking(tracking_uri: str, storage: str) -> None:
    """Refuses to track a study in its own storage, even an empty one, or in an SQLite file that holds other studies."""
    tracking = _parsed(tracking_uri)
    if tracking is None:
        return
    shown = without_password(tracking_uri, tracking_uri)
    if _place(tracking) == _place(storage_url(storage)):
        raise InputError(
            f"The study's storage is where MLflow logs too: {shown}. {_ADVICE} "
            "Give --storage or MLFLOW_TRACKING_URI another."
        )
    # A server is not asked: it may be down, and a study never waits for MLflow.
    if tracking.get_backend_name() == "sqlite" and Path(tracking.database or "").is_file():
        with contextlib.suppress(sqlalchemy.exc.SQLAlchemyError):  # Tracking reports a store that it cannot read.
            _, versions = _contents(tracking)
            if any(map(_OPTUNAS_VERSION.match, versions)):
                raise InputError(
                    f"MLflow would log to {shown}, which is Optuna's database. {_ADVICE} "
                    "Set MLFLOW_TRACKING_URI to another, or give --no-track."
                )


def _parsed(text: str) -> sqlalchemy.URL | None:
    try:
        return sqlalchemy.make_url(re.sub("^postgres://", "postgresql://", text))
    except (sqlalchemy.exc.ArgumentError, ValueError):
        return None


def _place(url: sqlalchemy.URL) -> tuple[object, ...]:
    """What two URLs of one database have in common, whatever their drivers and users."""
    backend = url.get_backend_name()
    if backend == "sqlite":
        name = url.database or ""
        return backend, Path(unquote(urlsplit(name).path) if "uri" in url.query else name).resolve()
    host = None if url.host in _THIS_MACHINE else url.host
    # `host` in the query names a socket, and `options` may choose one of PostgreSQL's schemas.
    in_query = url.query.get("host"), url.query.get("options")
    return backend, host, url.port or _DEFAULT_PORTS.get(backend), url.database, *in_query


def _contents(url: sqlalchemy.URL) -> tuple[set[str], list[str]]:
    """The names of the database's tables, and the versions in its `alembic_version`."""
    with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).connect() as connection:
        tables = set(sqlalchemy.inspect(connection).get_table_names())
        if "alembic_version" not in tables:
            return tables, []
        return tables, list(connection.scalars(sqlalchemy.text("SELECT version_num FROM alembic_version")))
