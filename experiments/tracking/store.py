"""Where MLflow keeps its data, and the settings that it must see before it is imported."""

import os
import sys
from pathlib import Path
from typing import TypedDict

from tandemrl._errors import without_password

_SQLITE = "sqlite:///"


class Destination(TypedDict, total=False):
    """Where in a store the user wants runs to go. The first entry that is there decides."""

    run: str
    """The id of a run to log in."""
    parent: str
    """The id of a run to log under."""
    experiment_id: str
    experiment: str
    """An experiment's name."""


def users_destination(*, several_runs: bool = False) -> Destination:
    """What the user has chosen, by MLflow's own functions in this thread or by its environment variables."""
    mlflow = sys.modules.get("mlflow")  # Without the import there can be no active run.
    if active := mlflow and mlflow.active_run():
        return {"parent": active.info.run_id}
    if run_id := os.environ.get("MLFLOW_RUN_ID"):
        return {"parent": run_id} if several_runs else {"run": run_id}
    destination = Destination()
    if experiment_id := os.environ.get("MLFLOW_EXPERIMENT_ID"):  # `mlflow.set_experiment` sets it too.
        destination["experiment_id"] = experiment_id
    if name := os.environ.get("MLFLOW_EXPERIMENT_NAME"):
        destination["experiment"] = name
    return destination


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
    """An error as one short line, without the store's password."""
    return " ".join(without_password(f"{type(error).__name__}: {error}", tracking_uri()).split())[:300].rstrip(".")
