"""Stacked frames and Gymnasium's masks: new runs know them, and stored ones keep their networks and actions."""

import json
import shutil
from pathlib import Path

import host_probes  # noqa: F401  # registers its envs
import pytest
import torch
from short_runs import short, stored

import tandemrl

RUNS = Path(__file__).parents[2] / "fixtures" / "format-1-shapes"
EXPECTED = json.loads((RUNS / "expected.json").read_text())

pytestmark = [pytest.mark.usefixtures("inline_workers", "no_pictures"), pytest.mark.filterwarnings("ignore:.*too few")]


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_run_acts_repeats_and_goes_on_as_it_did(name):
    folder = shutil.copytree(RUNS / name, "run")
    obs, actions, score = (EXPECTED[name][key] for key in ("obs", "actions", "score"))
    again = tandemrl.train("ppo", config=folder, track=False)
    for policy in (tandemrl.load(folder), again.policy):
        torch.testing.assert_close(policy(torch.tensor(obs)), torch.tensor(actions), rtol=1e-3, atol=1e-6)
    assert again.eval.mean == pytest.approx(score, rel=1e-3)
    assert stored(tandemrl.resume(folder, total_timesteps=48).run_dir)["steps"] == 48


@pytest.mark.parametrize(("name", "options"), [("Levels", {"frame_stack": 12}), ("StackedLevels", {})])
def test_stacked_vectors_are_no_image(name, options):
    assert "image" in stored(RUNS / "stacked")["encoder"]
    assert "image" not in stored(short("ppo", f"gymnasium:{name}-v0", **options).run_dir)["encoder"]
