"""Users' copies of the released agent files, and their pickles, keep working. See tests/fixtures/README.md."""

import json
import pickle
import re
import runpy
import shutil
import sys
from pathlib import Path

import gymnasium
import pytest
import torch
from training import RELEASED_AGENTS

import tandemrl
from tandemrl.agents import learning

FIXTURES = Path(__file__).with_name("fixtures")
AGENTS = FIXTURES / "released-1" / "agents"
PICKLES = FIXTURES / "released-1" / "pickles"
EXPECTED = json.loads((FIXTURES / "format-1" / "expected.json").read_text())

pytestmark = pytest.mark.usefixtures("inline_workers", "no_pictures")


@pytest.mark.parametrize("jit", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("agent", RELEASED_AGENTS)
def test_a_copy_of_a_released_agent_trains_to_the_weights_of_todays(agent, jit):
    options = {"config": FIXTURES / "format-1" / "stopped" / agent / "config.toml", "jit": jit, "track": False}
    ours = tandemrl.train(agent, **options)
    copied = tandemrl.train(shutil.copy(AGENTS / f"{agent}.py", "mine.py"), **options)
    loaded = tandemrl.load(copied.run_dir, trust_code=True)
    torch.testing.assert_close(loaded.state_dict(), ours.policy.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("released-*/agents/*.py")), ids=lambda path: "/".join(path.parts[-3:])
)
def test_all_that_a_released_agent_file_imports_is_there(path):
    runpy.run_path(str(path))
    assert [name for name in re.findall(r"\blearning\.(\w+)", path.read_text()) if not hasattr(learning, name)] == []


@pytest.mark.parametrize("name", ["frame_stack", "eval_every", "vmap", "callback"])
def test_an_option_with_one_of_our_names_is_refused_for_a_new_run_and_kept_in_a_stored_one(name, capsys):
    folder = shutil.copytree(FIXTURES / "format-1" / "stopped" / "dqn", Path("stored"))
    source = (AGENTS / "dqn.py").read_text().replace("    seed: int = 1\n", f"    seed: int = 1\n    {name}: int = 2\n")
    source = source.replace("    torch.manual_seed(", f"    print('mine is', config.{name})\n    torch.manual_seed(")
    for path in (folder / "agent.py", Path("mine.py")):
        path.write_text(source)
    config = (folder / "config.toml").read_text().replace('agent = "dqn"', f'agent = "mine.py"\n{name} = 3')
    (folder / "config.toml").write_text(config)

    with pytest.raises(ValueError, match=f"tandemrl sets itself: {name}. Rename them"):
        tandemrl.train("mine.py", "CartPole-v1", track=False)
    result = tandemrl.resume(folder, trust_code=True)
    assert "mine is 3" in capsys.readouterr().out and not (folder / "best.pt").exists()
    assert tandemrl.load(result.run_dir, trust_code=True)(torch.zeros(1, 4)).shape == (1,)


def test_a_copy_of_a_released_agent_is_still_checked_for_size_and_action_space():
    with pytest.raises(ValueError, match="Lower --buffer-size"):
        tandemrl.train(AGENTS / "dqn.py", "CartPole-v1", buffer_size=1e12, track=False)
    copy = shutil.copy(AGENTS / "dqn.py", "mine.py")
    with pytest.raises(ValueError, match="Agents that fit Pendulum-v1: ppo, ppo_rnn, ddpg, td3, sac"):
        tandemrl.train(copy, "Pendulum-v1", track=False)


@pytest.mark.parametrize(
    ("file", "agent"),
    [
        *((f"{agent}.pth", agent) for agent in RELEASED_AGENTS),
        pytest.param(
            "sac-copy-python311.pth",
            "sac",
            marks=pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="It holds Python 3.11's bytecode."),
        ),
    ],
)
def test_an_mlflow_models_pickle_acts_as_it_did(file, agent):
    expected = EXPECTED[f"stopped/{agent}"]
    policy = torch.load(PICKLES / file, weights_only=False)
    torch.testing.assert_close(policy(torch.tensor(expected["obs"])), torch.tensor(expected["actions"]))


def test_pickled_public_names_are_todays_objects():
    stored = pickle.loads((PICKLES / "public.pkl").read_bytes())
    assert stored["names"] == {name: getattr(tandemrl, name) for name in stored["names"]}
    assert stored["result"].eval.lengths.tolist() == [5, 5]


@pytest.mark.slow
def test_pickled_envs_play_as_new_ones_do():
    for env_id, stored in pickle.loads((PICKLES / "envs.pkl").read_bytes()).items():
        played = []
        for env in (stored, env_id):
            envs = tandemrl.make_vec(env, 2, device="cpu")
            envs.reset(seed=0)
            played.append(envs.step(envs.action_space.sample())[:4])
        torch.testing.assert_close(*played, rtol=0, atol=0)


def test_a_stored_gymnasium_spec_makes_its_envs():
    spec = gymnasium.envs.registration.EnvSpec.from_json((PICKLES / "gymnasium-spec.json").read_text())
    assert gymnasium.make(spec).reset(seed=0)[0].shape == (4,)
    assert gymnasium.make_vec(spec, 3).reset(seed=0)[0].shape == (3, 4)
