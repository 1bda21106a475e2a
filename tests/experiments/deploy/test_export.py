"""`export`, against the policy in eager torch."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from deployables import OWN_AGENT, Everything, flat, observations, without_tandemrl
from gymnasium import spaces
from probes import Sampled
from short_runs import RUN, short

import tandemrl
from tandemrl._errors import InputError
from tandemrl.experiments.cli import dispatch as cli

pytestmark = pytest.mark.usefixtures("inline_workers", "no_pictures")

FIXTURES = Path(__file__).parents[2] / "fixtures"
ALONE = """
import numpy as np, onnxruntime, torch
obs, carry, named, expected = torch.load("case.pt", weights_only=False)
torch.testing.assert_close(torch.export.load("policy.pt2").module()(obs, carry=carry), expected)
action, next_carry = onnxruntime.InferenceSession("policy.onnx").run(["action", "next_carry"], named)
assert action.tolist() == expected["action"].tolist()
np.testing.assert_allclose(next_carry, expected["carry"], atol=1e-5)
"""


@pytest.mark.slow
def test_memory_masks_and_normalisers_run_without_tandemrl(capsys):
    result = short("ppo_rnn", "deployables:Everything", normalize_obs=True, memory_size=8)
    for file in ("policy.onnx", "policy.pt2"):
        cli.main(["export", str(result.run_dir), file, "--trust-code"])
    assert "sensors.far" in capsys.readouterr().out
    obs = observations(Everything())
    carry = torch.randn_like(result.policy.initial_carry(33))
    with torch.no_grad():
        expected = result.policy(obs, carry=carry)
    assert obs["action_mask"].gather(1, expected["action"][:, None]).all()
    torch.save((dict(sorted(obs.items())), carry, flat(obs) | {"carry": carry.numpy()}, expected), "case.pt")
    without_tandemrl(ALONE)
    assert b"ppo_rnn.py" not in Path("policy.onnx").read_bytes()


@pytest.mark.parametrize(
    ("agent", "env_id", "options"),
    [
        ("dqn", "CartPole-v1", {"dueling": True, "normalize_obs": True}),
        pytest.param("pqn", "MinAtar/Breakout-v0", {"frame_stack": 2}, marks=pytest.mark.slow),
        pytest.param("ppo", "inventory:Shop", {}, marks=pytest.mark.slow),
        pytest.param("sac", "gymnasium:Pendulum-v1", {}, marks=pytest.mark.slow),
        *(
            pytest.param(agent, "Pendulum-v1", {}, marks=pytest.mark.long)
            for agent in ("ppo", "td3", "ddpg", "fast_td3")
        ),
    ],
)
def test_onnx_acts_as_the_best_policy_does(agent, env_id, options, monkeypatch):
    monkeypatch.syspath_prepend(FIXTURES.parents[1] / "examples")
    folder = short(agent, env_id, eval_every=80, **options).run_dir
    session = onnxruntime.InferenceSession(tandemrl.export(folder, "out/policy.onnx", best=True, trust_code=True))
    env = tandemrl.make(env_id)
    obs = observations(tandemrl.FrameStack(env, 2) if "frame_stack" in options else env)
    named = obs if isinstance(obs, dict) else {"obs": obs}
    [action] = session.run(["action"], {name: part.numpy() for name, part in named.items()})
    np.testing.assert_allclose(action, tandemrl.load(folder, best=True, trust_code=True)(obs).detach(), atol=1e-5)
    assert session.get_inputs()[0].shape[0] == "batch"


class Named(Sampled):
    def __init__(self, keys):
        super().__init__(spaces.Dict({key: spaces.Box(0, 1, (2, 2)) for key in keys}), spaces.Box(-1, 1, (1,)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "prefix"), [(["view", "linear", "cat", "val_0", "a b/ü", "class", "1"], ""), (["", "action"], "obs.")]
)
def test_any_key_of_a_dict_exports(keys, prefix):
    result = short("ppo", f"{__name__}:Named", env_kwargs={"keys": keys})
    session = onnxruntime.InferenceSession(tandemrl.export(result.run_dir, "policy.onnx", trust_code=True))
    obs = {key: torch.rand(3, 2, 2) for key in keys}
    [action] = session.run(["action"], {prefix + key: part.numpy() for key, part in obs.items()})
    np.testing.assert_allclose(action, result.policy(obs).detach(), atol=1e-6)


def own(**options):
    Path("mine.py").write_text(OWN_AGENT)
    return tandemrl.train("mine.py", "CartPole-v1", **RUN | options)


@pytest.mark.slow
def test_an_agent_file_with_a_tuple_for_its_memory():
    session = onnxruntime.InferenceSession(tandemrl.export(own().run_dir, "policy.onnx", trust_code=True))
    assert [part.name for part in session.get_inputs()] == ["obs", "carry.0", "carry.1"]
    assert [part.name for part in session.get_outputs()] == ["action", "next_carry.0", "next_carry.1"]
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["initial_carry"]) == {"carry.0": [1, 1], "carry.1": [0, 0]}


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "message"), [("branches", "cannot be exported"), ("draws", "differs from")])
def test_a_policy_that_no_file_can_hold_is_refused(fault, message):
    Path("policy.pt2").write_text("an earlier export")
    with pytest.raises(tandemrl.RunError, match=message):
        tandemrl.export(own(fault=fault).run_dir, "policy.pt2", trust_code=True)
    assert Path("policy.pt2").read_text() == "an earlier export"


@pytest.mark.parametrize(("file", "message"), [("policy.pt", r"\.onnx or \.pt2"), ("policy.pt2", "not a run folder")])
def test_bad_input_is_refused(file, message):
    with pytest.raises(InputError, match=message):
        tandemrl.export("nowhere", file)
