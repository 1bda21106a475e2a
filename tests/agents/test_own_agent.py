"""The agent that docs/writing-an-agent.md shows, as a user's file."""

import re
from pathlib import Path

import pytest
import torch

import tandemrl

PAGE = Path(__file__).parents[2] / "docs" / "writing-an-agent.md"


def snippet(containing):
    (found,) = [text for text in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL) if containing in text]
    return found


@pytest.mark.parametrize("with_spec", [False, True])
@pytest.mark.slow
def test_it_learns_and_loads_with_or_without_its_spec(with_spec, tmp_path, no_pictures):
    path = tmp_path / "reinforce.py"
    path.write_text(snippet("Categorical") + (snippet("SPEC =") if with_spec else ""))
    result = tandemrl.train(path, "CartPole-v1", track=False, device="cpu", run_dir=tmp_path / "run")
    assert result.eval.mean > 150  # random play scores 22

    obs = torch.randn(64, 4)
    assert torch.equal(tandemrl.load(result.run_dir, device="cpu", trust_code=True)(obs), result.policy(obs))
