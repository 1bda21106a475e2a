"""Where MLflow keeps its data, and the settings that it must see before it is imported."""

import os
from pathlib import Path

_SQLITE = "sqlite:///"


def tracking_uri() -> str:
    """The store that runs go to: MLFLOW_TRACKING_URI, or else mlflow.db in the working folder."""
    return os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}mlflow.db"


def sqlite_file(uri: str) -> Path | None:
    """The store's file, if it is an SQLite one."""
    return Path(uri.removeprefix(_SQLITE).partition("?")[0]) if uri.startswith(_SQLITE) else None


def is_server(uri: str) -> bool:
    """Whether the store is reached over a network, and so may be slow or down."""
    return uri.startswith("databricks") or ("://" in uri and not uri.startswith(("sqlite:", "file:")))


def mlflow_environment() -> dict[str, str]:
    """The environment variables for a process that imports MLflow, with its telemetry off."""
    return {**os.environ, "MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}


def client_environment() -> dict[str, str]:
    """`mlflow_environment` for a process that logs to MLflow.

    MLflow's own retries would hold one call for minutes, so they are cut short, and the caller tries again itself.
    """
    defaults = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}
    return defaults | mlflow_environment() | {"MLFLOW_ENABLE_ASYNC_LOGGING": "false"}


def describe(error: Exception) -> str:
    """An error as one short line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:300].rstrip(".")
