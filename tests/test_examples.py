import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_readmes_example_is_the_tested_one_and_runs_fused():
    example = ROOT / "examples" / "own_policy.py"
    shown = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert example.read_text().endswith(shown)
    names = runpy.run_path(str(example))
    assert names["collector"].mode == "fused"
    assert names["batch"]["obs"].shape == (64, 1024, 4)


def test_the_plain_dqn_learns():
    assert runpy.run_path(str(ROOT / "examples" / "own_learner.py"))["scores"].mean > 200


def test_the_scripted_paddle_breaks_many_more_bricks_than_the_half_of_random_play():
    assert runpy.run_path(str(ROOT / "examples" / "breakout_paddle.py"))["scores"].mean > 10
