"""`tandemrl sync`: gives MLflow whatever it lacks of a run folder or study."""

import logging
import os
from pathlib import Path

from tandemrl._errors import InputError, RunError
from tandemrl.experiments.storage import atomic, run_folder, study_folder, versioned
from tandemrl.experiments.tracking import store


def sync(folder: Path) -> str:
    """Returns the MLflow run's id. It runs nothing that the folder names."""
    if (folder / study_folder.DEFINITION).is_file():
        last = study_folder.SUMMARY
    elif (folder / run_folder.CONFIG).is_file():
        last = run_folder.RESULT
    else:
        raise InputError(f"{folder} is neither a run folder nor a study.")
    with atomic.locked(folder):
        os.environ.update(store.client_environment())
        from tandemrl.experiments.tracking.mirrors import mirror_of

        for name in ("mlflow", "alembic", "urllib3"):
            logging.getLogger(name).setLevel(logging.ERROR)
        mirror = mirror_of(folder.absolute())
        try:
            mirror.update("FINISHED" if (folder / last).is_file() else "STOPPED")
        except InputError:
            raise
        except Exception as error:
            raise RunError(f"MLflow did not get everything ({store.describe(error)}). Try again later.") from None
        assert mirror.run_id is not None
        versioned.amend_json(folder / last, mlflow_run_id=mirror.run_id)
    return mirror.run_id
