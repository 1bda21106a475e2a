import io

import pytest
import torch
from probes import TWO, Constant
from tensordict import TensorDict
from training import finished, finished_on_torchs_numbers, learned, loop

from tandemrl.agents import learning
from tandemrl.agents.pqn import lambda_returns


@pytest.mark.parametrize("q_lambda", [0.0, 0.65, 1.0])
def test_the_targets_are_the_weighted_mean_of_the_n_step_returns(q_lambda):
    torch.manual_seed(0)
    steps, envs, gamma = 9, 20, 0.9
    terminated, truncated = torch.rand(2, steps, envs) < 0.15
    obs, final, reward = torch.randn(steps + 1, envs, 3), torch.randn(steps, envs, 3), torch.randn(steps, envs)
    next_obs = torch.where((terminated | truncated)[..., None], final, obs[1:])
    entries = {"terminated": terminated, "truncated": truncated, "next_obs": next_obs, "reward": reward}
    rollout = TensorDict(entries | {"value": obs[:-1].amax(2)}, [steps, envs])

    def forward_view(start, env):
        total = rewards = 0.0
        for n, t in enumerate(range(start, steps)):
            rewards += gamma**n * reward[t, env]
            n_step = rewards + gamma ** (n + 1) * next_obs[t, env].max() * ~terminated[t, env]
            if terminated[t, env] or truncated[t, env] or t == steps - 1:
                return total + q_lambda**n * n_step
            total += (1 - q_lambda) * q_lambda**n * n_step

    expected = torch.tensor([[forward_view(t, env) for env in range(envs)] for t in range(steps)])
    torch.testing.assert_close(lambda_returns(torch.nn.Identity(), rollout, gamma, q_lambda), expected)


def test_each_pass_uses_every_transition_once_in_a_new_order():
    ids = torch.arange(24).view(4, 6)
    rollout = TensorDict({"id": ids, "obs": {"twice": 2 * ids[..., None]}}, [4, 6])
    batches = learning.shuffled_batches(rollout, epochs=2, minibatches=3)
    assert batches["id"].shape == (6, 8) and torch.equal(batches["obs", "twice"][..., 0], 2 * batches["id"])
    first, second = batches["id"].view(2, 24).tolist()
    assert first != second and sorted(first) == sorted(second) == list(range(24))


@pytest.mark.parametrize(("terminates", "value"), [(True, 1.0), (False, 2.0)], ids=["terminated", "truncated"])
def test_values_bootstrap_through_a_time_limit_but_not_a_termination(device, terminates, value):
    last = finished("pqn", Constant(TWO, terminates), device, gamma=0.5, total_timesteps=960, learning_rate=0.01)
    assert last.metrics["losses/q_values"] == pytest.approx(value, abs=0.03)


def test_fifty_lowered_updates_agree_with_fifty_eager_ones(device):
    eager, lowered = (
        finished_on_torchs_numbers("pqn", "MinAtar/Breakout-v0", device, total_timesteps=160, jit=j)
        for j in (False, True)
    )
    assert eager.updates == lowered.updates == 50
    torch.testing.assert_close(learned(lowered), learned(eager), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("jit", [False, True])
def test_a_saved_state_continues_the_run_exactly(jit):
    saved = io.BytesIO()
    for whole in loop("pqn", "CartPole-v1", total_timesteps=192, jit=jit):
        if whole.step == 96:
            torch.save(whole.state_dict(), saved)
    saved.seek(0)
    again = finished("pqn", "CartPole-v1", state=torch.load(saved, weights_only=True), total_timesteps=192, jit=jit)
    assert (again.step, again.updates) == (whole.step, whole.updates) == (192, 60)
    torch.testing.assert_close(learned(again), learned(whole), rtol=0, atol=0)
