import functools
import re
import runpy
from pathlib import Path

import pytest

import tandemrl

ROOT = Path(__file__).parents[1]


def test_the_readmes_example_is_the_tested_one_and_runs_fused():
    example = ROOT / "examples" / "own_policy.py"
    shown = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert example.read_text().endswith(shown)
    names = runpy.run_path(str(example))
    assert names["collector"].mode == "fused"
    assert names["batch"]["obs"].shape == (64, 1024, 4)


@pytest.mark.slow
def test_the_plain_dqn_learns():
    assert runpy.run_path(str(ROOT / "examples" / "own_learner.py"))["scores"].mean > 200


def test_the_scripted_paddle_breaks_many_more_bricks_than_the_half_of_random_play():
    assert runpy.run_path(str(ROOT / "examples" / "breakout_paddle.py"))["scores"].mean > 10


@pytest.mark.parametrize("rung", ["rung1_envs", "rung2_collector", "rung3_jit"])
@pytest.mark.long
def test_each_rung_of_the_porting_guide_learns(rung, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "porting")
    monkeypatch.setattr("sys.argv", [rung, "--total-timesteps", "25600"])
    names = runpy.run_path(str(ROOT / "examples" / "porting" / f"{rung}.py"))
    assert sum(names["log"].returns[-20:]) / 20 > 45  # random play scores 22
    assert rung == "rung1_envs" or names["collector"].mode == "fused"


@pytest.mark.slow
def test_the_shops_rule_keeps_to_the_mask():
    names = runpy.run_path(str(ROOT / "examples" / "inventory.py"))
    rule = functools.partial(names["reorder_rule"], reorder_at=3.0, fill_to=20.0)  # more than the shelves hold
    batch = tandemrl.Collector(tandemrl.make_vec(names["Shop"](), 16), rule, seed=0, mode="stepwise").collect()
    assert batch["obs", "action_mask"].gather(-1, batch["action"].unsqueeze(-1)).all()
    assert names["SHELF"] - names["CASE"] < batch["next_obs", "stock"].max() <= names["SHELF"]


@pytest.mark.long
def test_ppo_earns_more_than_the_shops_best_rule():
    profits = runpy.run_path(str(ROOT / "examples" / "inventory.py"))["compare"]()
    assert profits["PPO"] > profits["The rule"] + 30 > 950


def test_the_env_in_jax_agrees_with_the_one_in_numpy(capsys):
    runpy.run_path(str(ROOT / "examples" / "numpy_to_jax.py"), run_name="__main__")
    assert "agree" in capsys.readouterr().out


@pytest.mark.long
@pytest.mark.usefixtures("inline_workers")
def test_td3_bc_nears_its_teacher_offline_and_stays_there_online(monkeypatch, capsys):
    teacher = tandemrl.train("sac", "Pendulum-v1", jit=True, track=False, quiet=True)
    monkeypatch.setattr("sys.argv", ["td3_bc", str(teacher.run_dir)])
    runpy.run_path(str(ROOT / "examples" / "td3_bc.py"))
    scores = dict(re.findall(r"(\w+): (-?\d+)", capsys.readouterr().out))
    assert min(int(scores["Offline"]), int(scores["Online"])) > -250  # random play scores -1200
