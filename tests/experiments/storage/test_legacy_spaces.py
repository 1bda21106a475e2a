"""Runs of format version 1 on spaces that are read differently today keep their networks and their actions."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
import torch
from probes import Awkward

import tandemrl

FIXTURES = Path(__file__).parents[2] / "fixtures"
RUNS = FIXTURES / "format-1-spaces"
EXPECTED = json.loads((RUNS / "expected.json").read_text())

pytestmark = [pytest.mark.usefixtures("inline_workers", "no_pictures"), pytest.mark.filterwarnings("ignore:.*too few")]


@pytest.fixture(scope="module")
def obs():
    return tandemrl.make_vec(Awkward(), 3, device="cpu").reset(seed=0)[0]


def check(policy, obs, agent, key="actions"):
    torch.testing.assert_close(policy(obs), torch.tensor(EXPECTED[agent][key]), rtol=1e-4, atol=0)


@pytest.mark.parametrize("agent", EXPECTED)
def test_a_stored_policy_acts_as_it_did(agent, obs):
    check(tandemrl.load(RUNS / agent, device="cpu", trust_code=True), obs, agent)


def test_so_does_its_pickle(obs):
    check(torch.load(RUNS / "ppo.pth", weights_only=False), obs, "ppo")


@pytest.mark.parametrize("agent", EXPECTED)
@pytest.mark.slow
def test_a_stored_run_goes_on_and_repeats_as_it_did(agent, obs):
    folder = shutil.copytree(RUNS / agent, "run")
    tandemrl.resume(folder, total_timesteps=48, trust_code=True)
    check(tandemrl.load(folder, trust_code=True), obs, agent, "actions_at_48")
    check(tandemrl.train(agent, config=RUNS / agent).policy, obs, agent)


@pytest.mark.slow
def test_a_copy_of_a_released_agent_repeats_its_run_too(obs):
    mine = shutil.copy(FIXTURES / "released-1" / "agents" / "sac.py", "mine.py")
    check(tandemrl.train(mine, config=RUNS / "sac").policy, obs, "sac")


@pytest.mark.slow
def test_a_new_run_reads_the_spaces_in_todays_way_and_says_how(obs, capsys):
    result = tandemrl.train("ppo", config=RUNS / "ppo", legacy_spaces=False)
    assert (result.policy(obs) - 15).abs().max() < 1
    encoder = json.loads((result.run_dir / "result.json").read_text())["encoder"]
    assert f"Encoder: {encoder}\n" in capsys.readouterr().out
    assert "planes: image of 3x3 with 5 channels first" in encoder and "privileged" not in encoder
    assert tomllib.loads((result.run_dir / "config.toml").read_text())["legacy_spaces"] is False
    assert torch.equal(tandemrl.train("ppo", config=result.run_dir).policy(obs), result.policy(obs))
