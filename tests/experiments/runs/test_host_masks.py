"""Masks that a Gymnasium env gives beside its observations."""

import numpy as np
import onnxruntime
import pytest
import torch
from host_probes import Gates
from short_runs import short

import tandemrl

pytestmark = pytest.mark.usefixtures("inline_workers", "no_pictures")

GATES = "gymnasium:Gates-v0"


@pytest.fixture(autouse=True)
def no_action_is_illegal():
    Gates.illegal = 0
    yield
    assert Gates.illegal == 0


@pytest.mark.parametrize(
    ("agent", "gives", "options"),
    [("ppo", "info", {}), ("dqn", "method", {}), ("pqn", "info", {"frame_stack": 2}), ("ppo_rnn", "method", {})],
)
def test_training_and_evaluation_keep_to_the_mask(agent, gives, options):
    result = short(agent, GATES, env_kwargs={"gives": gives}, eval_every=80, **options)
    policy = tandemrl.load(result.run_dir)
    scores = tandemrl.evaluate(policy, GATES, episodes=5, epsilon=0.5, env_kwargs={"gives": gives})
    assert result.eval.mean == scores.mean == 0


@pytest.mark.slow
def test_so_does_an_exported_policy():
    session = onnxruntime.InferenceSession(tandemrl.export(short("ppo", GATES).run_dir, "policy.onnx"))
    inputs = {"observation": np.zeros((4, 2), np.float32), "action_mask": np.eye(4, dtype=np.int8)}
    assert session.run(["action"], inputs)[0].tolist() == [0, 1, 2, 3]


def test_a_vector_env_shows_the_mask_and_cleanrls_does_not():
    envs = tandemrl.make_vec(GATES, 3, device="cpu")
    obs, _ = envs.reset(seed=0)
    for _ in range(12):
        obs, reward, *_ = envs.step(obs["action_mask"].argmax(1))
        assert torch.equal(reward, torch.zeros(3))
    assert tandemrl.make_cleanrl_vec(GATES, 3).reset(seed=0)[0].shape == (3, 2)


@pytest.mark.parametrize(("gives", "message"), [("logits", "holds -1e"), ("short", "action_mask")])
def test_a_mask_that_cannot_be_read_is_refused(gives, message):
    with pytest.raises((ValueError, tandemrl.RunError), match=message):
        short("ppo", GATES, env_kwargs={"gives": gives})


def test_so_is_one_that_begins_after_the_reset():
    with pytest.raises(tandemrl.RunError, match="only at times"):
        short("ppo", GATES, env_kwargs={"gives": "late"})
    Gates.illegal = 0
