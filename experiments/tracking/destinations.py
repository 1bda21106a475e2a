"""Finding the store and the place in it where a run is to go, and telling lasting failures from passing ones."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import mlflow
from filelock import FileLock
from mlflow.entities import Run
from mlflow.exceptions import MlflowException

from tandemrl._errors import without_password
from tandemrl.experiments.tracking import store
from tandemrl.experiments.tracking.store import Destination

_TRAINING = {"mlflow.experimentKind": "custom_model_development"}
"""Without it, MLflow's pages open on their view for language models."""
_ANOTHER_STORE = "Set MLFLOW_TRACKING_URI to another store, such as sqlite:///mlflow.db"
_ANOTHER_EXPERIMENT = "MLFLOW_EXPERIMENT_NAME to the name of another experiment"


class LastingError(Exception):
    """MLflow will go on refusing until the user changes something. The text says what, and leaves the sentence open."""


class Place(NamedTuple):
    """A `Destination` as it was found in the store."""

    experiment_id: str
    run: Run | None = None
    parent: str | None = None


def connect(uri: str) -> mlflow.MlflowClient:
    """A client for the store. A new SQLite store appears whole or not at all, even if processes race or are killed."""
    path = store.sqlite_file(uri)
    if path is not None and not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                scratch = Path(f"{path}.new")
                scratch.unlink(missing_ok=True)
                mlflow.MlflowClient(f"sqlite:///{scratch}").search_experiments(max_results=1)
                scratch.replace(path)
    elif path is not None and _is_optunas(path):  # MLflow would add its tables before it failed.
        raise LastingError(f"{path} is Optuna's database, which MLflow cannot share. {_ANOTHER_STORE}")
    return mlflow.MlflowClient(uri)


def check_name(uri: str, destination: Destination) -> None:
    """Refuses, without asking it, an experiment's name that Databricks would."""
    by_name = uri.startswith("databricks") and list(destination) == ["experiment"]
    if by_name and not (name := destination["experiment"]).startswith("/"):
        raise LastingError(
            f"On Databricks an experiment's name is a path in the workspace, which {name!r} is not. "
            "Set MLFLOW_EXPERIMENT_NAME to one such as /Shared/tandemrl"
        )


def find(client: mlflow.MlflowClient, destination: Destination) -> Place:
    """Where `destination` is in the store. An experiment that is given by its name is created if need be."""
    if run_id := destination.get("run") or destination.get("parent"):
        with _if_it_exists():
            run = client.get_run(run_id)
            if run.info.lifecycle_stage == "active":
                return Place(run.info.experiment_id, *((run, None) if "run" in destination else (None, run_id)))
        raise LastingError(f"The run {run_id} is deleted, or is not in this store. Unset MLFLOW_RUN_ID if it is set")
    if experiment_id := destination.get("experiment_id"):
        with _if_it_exists():
            if client.get_experiment(experiment_id).lifecycle_stage == "active":
                return Place(experiment_id)
        if "experiment" not in destination:
            raise LastingError(
                f"The experiment with the id {experiment_id} is deleted or absent. Set {_ANOTHER_EXPERIMENT}"
            )
    return Place(_named(client, destination["experiment"]))


def as_lasting(error: Exception) -> LastingError | None:
    """The error with advice, if trying again would not help."""
    if isinstance(error, LastingError):
        return error
    uri = store.tracking_uri()
    code = error.error_code if isinstance(error, MlflowException) else None
    text = str(error)
    if "MLFLOW_ALLOW_FILE_STORE" in text:
        problem = f"{without_password(uri)} is a file store, which MLflow has turned off"
        return LastingError(f"{problem}. {_ANOTHER_STORE}, or set MLFLOW_ALLOW_FILE_STORE=true")
    if code in ("UNAUTHENTICATED", "PERMISSION_DENIED") or "password authentication failed" in text:
        advice = "Correct the credentials, in MLFLOW_TRACKING_URI or in MLflow's variables for them"
    elif isinstance(error, ImportError):
        advice = "Install that package"
    elif "mlflow db upgrade" in text:
        advice = "Back the store up and run `mlflow db upgrade` on it, or set MLFLOW_TRACKING_URI to another"
    elif code == "ENDPOINT_NOT_FOUND" or any(
        words in text for words in ("unsupported URI", "not a database", "revision")
    ):
        advice = _ANOTHER_STORE
    else:
        return None
    return LastingError(f"{store.describe(error)}. {advice}")


def _named(client: mlflow.MlflowClient, name: str) -> str:
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        try:
            return client.create_experiment(name, tags=_TRAINING)
        except MlflowException as error:
            # Another run may have created it in between.
            if (experiment := client.get_experiment_by_name(name)) is None:
                if error.error_code in ("INVALID_PARAMETER_VALUE", "RESOURCE_DOES_NOT_EXIST"):
                    raise LastingError(f"{store.describe(error)}. Set {_ANOTHER_EXPERIMENT}") from None
                raise
    if experiment.lifecycle_stage != "active":
        restore = f"mlflow experiments restore --experiment-id {experiment.experiment_id}"
        raise LastingError(f"The experiment {name!r} is deleted. Run `{restore}`, or set {_ANOTHER_EXPERIMENT}")
    return experiment.experiment_id


@contextlib.contextmanager
def _if_it_exists() -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            raise


def _is_optunas(path: Path) -> bool:
    with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(path)) as database:
        return bool(database.execute("SELECT 1 FROM alembic_version WHERE version_num LIKE 'v%.%'").fetchone())
    return False
