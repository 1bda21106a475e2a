"""CleanRL's command lines and model files."""

import json
import shutil
import tomllib

import pytest
import torch
from torch import nn

import tandemrl
from tandemrl.experiments.cli import dispatch as cli
from tandemrl.experiments.config.agent_files import find_agent
from tandemrl.experiments.config.settings import resolve
from tandemrl.experiments.config.user_modules import BUILTIN_AGENTS
from tandemrl.experiments.storage import cleanrl_models

SHORT = "--total_timesteps 600 --learning_starts 5e2 --batch-size 8 --eval-episodes 3 --track False --cuda=False"


class QNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(4, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 2))

    def forward(self, obs):
        return self.network(obs).argmax(1)


class Layers(nn.Module):
    """A module with CleanRL's names: its critic, or with `bounds` its actor."""

    def __init__(self, bounds=None):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(3 if bounds else 4, 256), nn.Linear(256, 256)
        self.add_module("fc_mu" if bounds else "fc3", nn.Linear(256, 1))
        for name, value in ({"action_scale": 2.0, "action_bias": 0.0} if bounds else {}).items():
            self.register_buffer(name, torch.full(bounds, value))

    def forward(self, obs):
        return self.fc_mu(self.fc2(self.fc1(obs).relu()).relu()).tanh() * self.action_scale + self.action_bias


MODELS = {
    "dqn": ("CartPole-v1", lambda: [QNetwork()]),
    "ddpg": ("Pendulum-v1", lambda: [Layers((1, 1)), Layers()]),
    "td3": ("Pendulum-v1", lambda: [Layers((1,)), Layers(), Layers()]),
}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("agent", MODELS)
@pytest.mark.slow
def test_eval_plays_their_file_and_save_model_writes_one(agent, tmp_path, capsys):
    env_id, build = MODELS[agent]
    modules = build()
    weights = tuple(module.state_dict() for module in modules)
    torch.save(weights[0] if agent == "dqn" else weights, "a.cleanrl_model")
    cli.dispatch(f"eval a.cleanrl_model --agent {agent} --env-id {env_id} --episodes 3 --device cpu --json".split())
    expected = tandemrl.evaluate(modules[0], env_id, episodes=3).mean
    assert json.loads(capsys.readouterr().out)["mean"] == pytest.approx(expected, rel=1e-4)

    cli.dispatch(f"train {agent} --preset cleanrl --env_id {env_id} --save-model --exp-name mine {SHORT}".split())
    [path] = tmp_path.glob(f"runs/{env_id}-mine-1-*/mine.cleanrl_model")
    saved = torch.load(path, weights_only=True)
    for module, weights in zip(modules, [saved] if agent == "dqn" else saved, strict=True):
        module.load_state_dict(weights)
    obs = torch.randn(20, 4 if agent == "dqn" else 3)
    torch.testing.assert_close(modules[0](obs), tandemrl.load(path.parent, device="cpu")(obs))


@pytest.mark.parametrize(
    ("contents", "agent", "env_id", "message"),
    [
        (QNetwork().state_dict(), "td3", "Pendulum-v1", "Check --agent"),
        (QNetwork().state_dict(), "dqn", "Acrobot-v1", "Check --env-id"),
        (QNetwork().state_dict(), "sac", "Pendulum-v1", "dqn, ddpg, td3"),
        (nn.ReLU(), "dqn", "CartPole-v1", "something other than tensors"),
    ],
)
def test_a_file_that_does_not_fit_says_why(contents, agent, env_id, message, tmp_path):
    torch.save(contents, "a.cleanrl_model")
    with pytest.raises(ValueError, match=message):
        cleanrl_models.read(tmp_path / "a.cleanrl_model", agent, tandemrl.make(env_id))


@pytest.mark.slow
def test_tensorboard_and_videos_leave_the_run_as_it_was(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    cli.dispatch(f"train dqn --preset cleanrl --num-envs 1 --run-dir plain {SHORT}".split())
    cli.dispatch(f"train dqn --config plain --run-dir shown --tensorboard --capture_video True {SHORT}".split())
    board = events.EventAccumulator("shown").Reload()
    names = {"charts/episodic_return", "charts/episodic_length", "charts/SPS", "losses/td_loss", "losses/q_values"}
    assert names <= set(board.Tags()["scalars"]) and len(board.Scalars("eval/episodic_return")) == 3
    assert len(list(tmp_path.glob("shown/videos/step-*.gif"))) == 6
    assert tomllib.loads((tmp_path / "shown/config.toml").read_text())["device"] == "cpu"
    torch.testing.assert_close(*(tandemrl.load(run).state_dict() for run in ("plain", "shown")), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("env_id", "values"), [(None, (4, 128, 4, 0.01, False)), ("Pendulum-v1", (1, 2048, 32, 0.0, True))]
)
def test_ppos_preset_follows_the_script_for_the_action_space(env_id, values):
    got = resolve(find_agent("ppo"), {"preset": "cleanrl", "env_id": env_id}).values
    assert (
        tuple(got[name] for name in ("num_envs", "num_steps", "num_minibatches", "ent_coef", "normalize_obs")) == values
    )


@pytest.mark.parametrize("agent", BUILTIN_AGENTS)
@pytest.mark.slow
def test_an_edited_copy_of_any_agent_trains_by_path(agent, tmp_path):
    shutil.copy(find_agent(agent).path, path := tmp_path / "mine.py")
    path.write_text(path.read_text().replace("metrics=metrics", "metrics=metrics | {'mine': 7}"))
    env_id = "CartPole-v1" if agent in ("dqn", "pqn", "rainbow") else "Pendulum-v1"
    options = {"learning_starts": 50} if "learning_starts" in find_agent(agent).options else {}
    result = tandemrl.train(path, env_id, total_timesteps=64, num_envs=4, eval_episodes=1, track=False, **options)
    assert json.loads((result.run_dir / "metrics.jsonl").read_text().splitlines()[0])["mine"] == 7
    torch.testing.assert_close(tandemrl.load(result.run_dir, trust_code=True).state_dict(), result.policy.state_dict())
