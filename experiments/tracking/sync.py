"""Bringing MLflow up to date with a run folder or study afterwards. Importing this module imports MLflow."""

import logging
from pathlib import Path

from tandemrl._errors import InputError, RunError
from tandemrl.experiments.storage import atomic, run_folder, study_folder, versioned
from tandemrl.experiments.tracking import destinations, store
from tandemrl.experiments.tracking.mirrors import mirror_of


def sync(folder: Path) -> str:
    """Sends what MLflow is missing of the folder, and returns the MLflow run's id. No code of the folder's is run."""
    if (folder / study_folder.DEFINITION).is_file():
        result_file = study_folder.SUMMARY
    elif (folder / run_folder.CONFIG).is_file():
        result_file = run_folder.RESULT
    else:
        raise InputError(f"{folder} is neither a run folder nor a study.")
    with atomic.locked(folder):
        for name in ("mlflow", "alembic", "urllib3"):
            logging.getLogger(name).setLevel(logging.ERROR)
        mirror = mirror_of(folder.absolute(), store.users_destination())
        try:
            mirror.update("FINISHED" if (folder / result_file).is_file() else "STOPPED")
        except InputError:
            raise
        except Exception as error:
            if lasting := destinations.as_lasting(error):
                raise RunError(f"MLflow refused {folder}. {lasting}. Then run this again.") from None
            raise RunError(f"MLflow did not get everything ({store.describe(error)}). Try again later.") from None
        finally:
            mirror.release()
        assert mirror.run_id is not None
        versioned.amend_json(folder / result_file, mlflow_run_id=mirror.run_id)
    return mirror.run_id
