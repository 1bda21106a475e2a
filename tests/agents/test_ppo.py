import io

import pytest
import torch
from gymnasium import spaces
from probes import TWO, UNIT, Constant, Sampled
from tensordict import TensorDict
from training import finished, finished_on_torchs_numbers, learned, loop

import tandemrl
from tandemrl.agents.normalizers import Moments, RewardScaler
from tandemrl.agents.ppo import advantages


def test_the_advantages_are_discounted_sums_of_td_errors_within_an_episode():
    torch.manual_seed(0)
    (terminated, truncated), (reward, value, next_value) = torch.rand(2, 9, 20) < 0.15, torch.randn(3, 9, 20)
    expected = torch.zeros(9, 20)
    for start, env in torch.ones(9, 20).nonzero().tolist():
        for t in range(start, 9):
            delta = reward[t, env] + (0 if terminated[t, env] else 0.9 * next_value[t, env]) - value[t, env]
            expected[start, env] += (0.9 * 0.8) ** (t - start) * delta
            if terminated[t, env] or truncated[t, env]:
                break
    rollout = TensorDict(reward=reward, value=value, terminated=terminated, truncated=truncated, batch_size=[9, 20])
    torch.testing.assert_close(advantages(rollout, next_value, 0.9, 0.8), expected)


@pytest.mark.parametrize(("terminates", "value"), [(True, 1.0), (False, 2.0)], ids=["terminated", "truncated"])
def test_values_bootstrap_through_a_time_limit_but_not_a_termination(device, terminates, value):
    options = {"gamma": 0.5, "learning_rate": 0.01, "normalize_obs": False, "normalize_reward": False}
    critic = finished("ppo", Constant(TWO, terminates), device, total_timesteps=960, **options).state_dict()["critic"]
    hidden = (critic["1.0.weight"][:, 0] + critic["1.0.bias"]).tanh()
    assert float(critic["1.2.weight"][0] @ hidden + critic["1.2.bias"]) == pytest.approx(value, abs=0.03)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.slow
def test_fifty_lowered_updates_agree_with_fifty_eager_ones(device, env_id):
    options = {"total_timesteps": 160, "clip_vloss": True, "ent_coef": 0.01}
    eager, lowered = (finished_on_torchs_numbers("ppo", env_id, device, jit=jit, **options) for jit in (False, True))
    assert eager.updates == lowered.updates == 50
    torch.testing.assert_close(learned(lowered), learned(eager), rtol=1e-3, atol=1e-4)


def test_a_saved_state_continues_the_run_exactly():
    saved = io.BytesIO()
    for whole in loop("ppo", "Pendulum-v1", total_timesteps=192):
        if whole.step == 96:
            torch.save(whole.state_dict(), saved)
    saved.seek(0)
    again = finished("ppo", "Pendulum-v1", state=torch.load(saved, weights_only=True), total_timesteps=192)
    torch.testing.assert_close(learned(again), learned(whole), rtol=0, atol=0)


def test_the_ratio_starts_at_one_and_target_kl_stops_the_passes():
    env = Sampled(spaces.Dict(a=spaces.Box(0, 1, (3,)), b=TWO), UNIT)
    single = finished("ppo", env, total_timesteps=96, update_epochs=1, num_minibatches=1)
    assert single.metrics["losses/old_approx_kl"] == pytest.approx(0, abs=1e-6)
    assert finished("ppo", env, total_timesteps=96, target_kl=1e-12, learning_rate=0.01).updates == 3 * 2


def test_the_running_statistics_are_those_of_all_that_was_seen():
    torch.manual_seed(0)
    values, ended = 3 + 2 * torch.randn(30, 4), torch.rand(30, 4) < 0.2
    moments, scaler, returns = Moments([4]), RewardScaler(4, 0.9), values.clone()
    for part in torch.arange(30).split(7):
        moments.observe(values[part])
        scaler.observe(values[part], ended[part])
    for t in range(1, 30):
        returns[t] += 0.9 * returns[t - 1] * ~ended[t - 1]
    torch.testing.assert_close(moments(values), (values - values.mean(0)) / values.std(0, correction=0))
    torch.testing.assert_close(scaler(values), values / returns.std(correction=0))


def test_the_normalizer_is_saved_with_the_policy_and_frozen_in_evaluation(tmp_path):
    options = {"total_timesteps": 2048, "eval_episodes": 3, "track": False, "device": "cpu"}
    result = tandemrl.train("ppo", "Pendulum-v1", run_dir=tmp_path / "run", **options)
    loaded, obs = tandemrl.load(result.run_dir, device="cpu"), torch.randn(9, 3)
    tandemrl.evaluate(loaded.train(), "Pendulum-v1", episodes=2)
    assert int(loaded.normalizer.moments.count) == 2048 and loaded.normalizer.moments.var[2] > 2
    assert torch.equal(loaded(obs), result.policy(obs))
