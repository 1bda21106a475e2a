import json
import shutil
from pathlib import Path

import pytest
import torch
from training import RELEASED_AGENTS

import tandemrl
from tandemrl.bridge.vector import VectorEnv
from tandemrl.experiments.config.agent_files import find_agent

FIXTURES = Path(__file__).parents[2] / "fixtures"
EXPECTED = json.loads((FIXTURES / "format-1" / "expected.json").read_text())


def run_of_file(tmp_path, source):
    """The stored DQN run, as if an agent file with this source had made it."""
    folder = shutil.copytree(FIXTURES / "format-1" / "run", tmp_path / "run")
    config = folder / "config.toml"
    config.write_text(config.read_text().replace('agent = "dqn"', 'agent = "mine.py"'))
    (folder / "agent.py").write_text(source)
    return folder


def acts_as_it_did(policy, name):
    torch.testing.assert_close(policy(torch.tensor(EXPECTED[name]["obs"])), torch.tensor(EXPECTED[name]["actions"]))


@pytest.fixture
def nothing_but_networks(monkeypatch):
    for kind in (VectorEnv, tandemrl.Collector, tandemrl.ReplayBuffer, torch.optim.Optimizer):
        monkeypatch.setattr(kind, "__init__", lambda self, *_, **__: pytest.fail(f"built a {type(self).__name__}"))


@pytest.mark.parametrize("agent", RELEASED_AGENTS)
def test_load_builds_the_policy_alone_and_draws_no_random_number(agent, nothing_but_networks):
    stream = torch.get_rng_state()
    acts_as_it_did(tandemrl.load(FIXTURES / "format-1" / "stopped" / agent, device="cpu"), f"stopped/{agent}")
    assert torch.equal(torch.get_rng_state(), stream)


def test_so_it_does_for_a_copy_of_an_agent_file(tmp_path, nothing_but_networks):
    folder = run_of_file(tmp_path, find_agent("dqn").path.read_text())
    acts_as_it_did(tandemrl.load(folder, device="cpu", trust_code=True), "run")


def test_a_files_own_use_of_the_same_names_is_not_taken_for_a_spec(tmp_path):
    own = "\nSPEC = {'note': 1}\nbuild = build_policy = sizes = lambda: 1 / 0\n"
    folder = run_of_file(tmp_path, (FIXTURES / "released-1" / "agents" / "dqn.py").read_text() + own)
    acts_as_it_did(tandemrl.load(folder, device="cpu", trust_code=True), "run")


def test_a_spec_that_came_with_another_agents_names_is_not_taken_for_the_files_own(tmp_path):
    own = (FIXTURES / "released-1" / "agents" / "dqn.py").read_text()
    folder = run_of_file(tmp_path, f"from tandemrl.agents.sac import *\n{own}")
    acts_as_it_did(tandemrl.load(folder, device="cpu", trust_code=True), "run")
