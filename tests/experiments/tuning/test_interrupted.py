"""A study that is killed and resumed, against one that never stopped."""

import itertools
import shutil
from pathlib import Path

import pytest
from short_runs import SMALL
from studies import QUICK, TOY, X, trial_records

import tandemrl
from tandemrl._errors import InputError
from tandemrl.experiments.tuning.trials import Trials

pytestmark = pytest.mark.usefixtures("inline_workers")


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    monkeypatch.setattr("tandemrl.experiments.tuning.study_page.write_study_page", lambda *_: None)


TOYS = {"agent": TOY, "space": X | {"count": [1, 2]}, "luck": 0.2, "diverges_above": 0.8}
BATCHES = SMALL | {"agent": "ppo", "vmap": 4, "total_timesteps": 192, "num_minibatches": 1, "update_epochs": 1}


def outcome(folder, **options):
    sizes = {"env_id": "probes:Payer", "track": False, "trials": 8, "evaluations": 3, "study_name": "s"}
    study = tandemrl.tune(**QUICK | sizes | options, study_dir=folder)
    records = [record for record in trial_records(folder) if record["state"] != "LOST"]
    trials = sorted([record[key] for key in ("seeds", "params", "state", "curve")] for record in records)
    return trials, study.best_config, study.score


@pytest.mark.parametrize(
    ("options", "moments"),
    [
        (TOYS, [1, 11, 22]),
        pytest.param(TOYS | {"sampler": "grid", "space": {"x": [-1, 0, 0.5, 1]}}, [6, 11], marks=pytest.mark.slow),
        pytest.param(BATCHES | {"pruner": "halving"}, [22], marks=pytest.mark.long),
        pytest.param(BATCHES | {"sampler": "cmaes"}, [3, 11, 15, 22, 28], marks=pytest.mark.long),
    ],
)
def test_it_ends_with_the_same_trials_and_winner(options, moments, monkeypatch):
    """A copy of the folder, made before so many writes of a trial's record, is what a kill at that moment leaves."""
    writes, write = itertools.count(1), Trials._write_record

    def copy_and_write(self, number):
        if (count := next(writes)) in moments:
            shutil.copytree("whole", f"killed-{count}")
        return write(self, number)

    with monkeypatch.context() as patch:
        patch.setattr(Trials, "_write_record", copy_and_write)
        whole = outcome("whole", **options)
    for count in moments:
        assert trial_records(f"killed-{count}") != trial_records("whole") and Path(f"killed-{count}").exists()
        assert outcome(f"killed-{count}", **options) == whole


def test_an_agent_file_that_has_changed_is_refused(tmp_path):
    mine = tmp_path / shutil.copy(TOY, "mine.py")
    outcome("s", **TOYS | {"agent": mine}, trials=2)
    mine.write_text(mine.read_text().replace("x - 0.3", "x - 0.4"))
    with pytest.raises(InputError, match="has changed since the study"):
        outcome("s", **TOYS | {"agent": mine}, trials=3)
