"""The porting guide's DQN and SAC: every rung does the same work, and the guide shows the scripts as they are."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples" / "porting"
RUNGS = "1_envs", "2_collector", "3_jit"


@pytest.fixture
def run(monkeypatch):
    """Runs a script with some flags, and returns its names."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)

    def run_script(name, flags):
        monkeypatch.setattr("sys.argv", [name, *flags.split()])
        names = runpy.run_path(str(EXAMPLES / f"{name}.py"))
        assert "collector" not in names or names["collector"].mode == "fused"
        return names

    return run_script


def steps_of(optimizer):
    return {int(state["step"]) for state in optimizer.state.values()}


def weights(names, *modules):
    return [parameter.detach() for module in modules for parameter in names[module].parameters()]


def in_both_forms(names):
    """One batch with terminal rows among the others, as rung 1's memory gives it and as tandemrl's does."""
    theirs = names["rb"].sample(32)
    theirs = theirs._replace(dones=(torch.arange(32) % 2.0)[:, None])
    ours = {
        "obs": theirs.observations,
        "next_obs": theirs.next_observations,
        "action": theirs.actions if theirs.actions.is_floating_point() else theirs.actions[:, 0],
        "reward": theirs.rewards[:, 0],
        "terminated": theirs.dones[:, 0].bool(),
    }
    return theirs, TensorDict(ours, 32)


@pytest.mark.parametrize("rung", [2, 3])
def test_the_guides_diff_turns_one_script_into_the_next(rung):
    guide = (ROOT / "docs" / "porting.md").read_text()
    shown = re.search(rf"<!-- dqn-rung{rung} -->\s*```diff\n(.*?)```", guide, re.DOTALL)[1]
    texts = ((EXAMPLES / f"dqn{name}.py").read_text() for name in RUNGS[rung - 2 : rung])
    script, wanted = (re.sub("\n+", "\n", text.partition("import tandemrl\n")[2]) for text in texts)
    for hunk in shown.split(" ...\n"):
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
        assert script.count(old) == 1
        script = script.replace(old, new)
    assert script == wanted


@pytest.mark.parametrize(
    ("agent", "update", "network"), [("dqn", "update", "q_network"), ("sac", "update_critics", "critics")]
)
def test_the_new_replay_keys_give_the_same_gradients(run, agent, update, network):
    first, second = (run(agent + rung, "--total-timesteps 100 --buffer-size 500") for rung in RUNGS[:2])
    gradients = []
    for names, batch in zip((first, second), in_both_forms(first), strict=True):
        torch.manual_seed(0)
        names[update](batch)
        gradients.append([parameter.grad for parameter in names[network].parameters()])
    torch.testing.assert_close(*gradients)


@pytest.mark.slow
def test_the_dqn_rungs_make_as_many_updates_and_jit_changes_none(run):
    runs = [run(f"dqn{rung}", "--total-timesteps 1500 --learning-starts 500") for rung in RUNGS]
    assert [steps_of(names["optimizer"]) for names in runs] == [{100}] * 3
    eager, compiled = (weights(names, "q_network", "target_network") for names in runs[1:])
    torch.testing.assert_close(compiled, eager, atol=1e-3, rtol=0)  # The updates move a weight by up to 0.025.


@pytest.mark.slow
def test_the_sac_rungs_make_as_many_updates_and_jit_changes_none(run):
    runs = [run(f"sac{rung}", "--total-timesteps 500 --learning-starts 400 --width 16") for rung in RUNGS]
    for names in runs:
        assert [steps_of(names[f"{name}_optimizer"]) for name in ("q", "actor", "a")] == [{100}] * 3
    eager, compiled = (weights(names, "actor", "critics", "targets") for names in runs[1:])
    torch.testing.assert_close(compiled, eager, atol=1e-3, rtol=0)
    assert runs[2]["alpha"].item() == pytest.approx(runs[2]["log_alpha"].exp().item())
    assert runs[2]["alpha"].item() == pytest.approx(runs[1]["log_alpha"].exp().item(), abs=1e-4)
    assert runs[2]["alpha"].item() < 0.95

    warm_up = runs[2]["rb"].state_dict()["transitions"]["action"][:400]
    assert warm_up.histc(4, -2, 2).tolist() == pytest.approx([100] * 4, abs=30)  # uniform over Pendulum's torques


@pytest.mark.parametrize(
    ("script", "flags", "score"),
    [
        ("dqn3_jit", "--total-timesteps 60000 --learning-starts 1000", 100),  # random play scores 22
        (
            "sac3_jit",
            "--total-timesteps 12000 --learning-starts 1000 --width 64 --batch-size 64 --policy-lr 1e-3",
            -600,
        ),
    ],
)
@pytest.mark.long
def test_the_last_rung_learns(run, script, flags, score):
    assert sum(run(script, flags)["log"].returns[-12:]) / 12 > score
