"""An env whose reset is costly has its starts made ahead. They are fresh however fast its episodes end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from probes import Lottery

import tandemrl
from tandemrl.bridge.interop import programs, stock
from tandemrl.jaxenvs.core import Hints
from tandemrl.jaxenvs.keys import seed_data
from tandemrl.jaxenvs.wrappers.batched import Batched

ENVS = 3


def made_on_the_spot(actions, seed=0, env=None):
    """The observation after each step, from a loop that resets in a branch and has no stock."""
    batched = Batched(env or Lottery(), ENVS)
    return jax.lax.scan(batched.step, batched.reset(seed_data(seed))[0], actions.cpu().numpy())[1].obs


def ending(chance):
    return lambda obs: chance - torch.rand(len(obs), 1, device=obs.device)


def check(batch, seed=0, env=None):
    np.testing.assert_allclose(batch["obs"][1:].cpu(), made_on_the_spot(batch["action"], seed, env)[:-1], rtol=1e-6)
    starts = batch["obs"][batch["episode_length"] == 1][:, 0]
    assert len(starts.unique()) == len(starts) > ENVS


@pytest.mark.parametrize("mode", ["fused", "stepwise"])
def test_starts_are_those_made_on_the_spot_while_episodes_get_shorter(device, mode):
    envs = tandemrl.make_vec(Lottery(), ENVS, device=device)
    collector = tandemrl.Collector(envs, lambda obs, chance: ending(chance)(obs), 12, seed=0, mode=mode)
    check(torch.cat([collector.collect(chance=chance) for chance in (0.0, 0.1, 1.0, 0.0, 0.5, 1.0)]))


def test_only_about_as_many_starts_are_made_as_are_used(monkeypatch):
    envs = tandemrl.make_vec(Lottery(), ENVS, device="cpu")
    made, source = [], envs.starts
    envs.starts = source._replace(make=lambda first: made.append(first) or source.make(first))
    collector = tandemrl.Collector(envs, ending(0.02), 50, seed=0, mode="fused")
    used = sum(int(collector.collect()["terminated"].sum()) for _ in range(20))
    assert used < ENVS * len(made) < 1.5 * used


def test_a_state_dict_steps_and_rollouts_go_on_from_each_other():
    envs = tandemrl.make_vec(Lottery(), ENVS, device="cpu")
    collector = tandemrl.Collector(envs, lambda obs: torch.ones(ENVS, 1), 4, seed=0, mode="fused")
    expected = made_on_the_spot(torch.ones(10, ENVS, 1))
    collector.collect()
    saved = envs.state_dict()
    for _ in range(2):
        np.testing.assert_allclose(envs.step(torch.ones(ENVS, 1))[0], expected[4])
        np.testing.assert_allclose(collector.collect()["obs"], expected[4:8])
        envs.load_state_dict(saved)


@pytest.mark.slow
def test_each_member_of_a_population_has_its_own_starts(device):
    lotteries = [Lottery(), Lottery(), Lottery(offset=5.0)]
    collectors = [
        tandemrl.Collector(tandemrl.make_vec(env, ENVS, device=device), ending(chance), 10, seed=seed)
        for seed, (env, chance) in enumerate(zip(lotteries, (1.0, 0.2, 0.6), strict=True))
    ]
    with tandemrl.vmap([lambda collector=collector: collector.collect() for collector in collectors]) as members:
        batches = torch.cat([members(), members()], 1)
    for seed, env in enumerate(lotteries):
        check(batches[seed], seed, env)


def test_a_scan_of_rollouts_has_enough_starts():
    collector = tandemrl.Collector(tandemrl.make_vec(Lottery(), ENVS, device="cpu"), ending(1.0), 4, seed=0)
    check(
        tandemrl.jit(lambda _: torch.cat([collector.collect(), collector.collect()])).scan(torch.zeros(5)).flatten(0, 1)
    )


def test_the_count_of_starts_carries_into_its_high_word():
    source = stock.Source([jax.ShapeDtypeStruct((), np.int32)], 4, lambda first: [torch.arange(4) + first % 1000])
    held, first = stock.Stock([source], 8, torch.device("cpu")), 2**32 - 2
    held.provide(0, first, 3)
    held.provide(0, first + 3, 8)
    [items] = stock.take(held.arrays(), 0, jnp.arange(1, 9, dtype=jnp.uint32))
    assert items.tolist() == [(first + number) % 1000 for number in range(3, 11)]


def test_scratch_is_kept_only_if_a_later_step_or_a_wrappers_picture_needs_it():
    class Painted(tandemrl.Wrapper):
        def render(self, state):
            return np.full((2, 2, 3), state.unread[0], np.uint8)

    assert Batched(Lottery(), 1).kept == (True, True, True, False)
    for env in (Lottery(), Painted(Lottery())):
        envs = tandemrl.make_vec(env, 1, device="cpu")
        drawn = envs.reset(seed=0)[0][0, 0]
        shown = [envs.step(-torch.ones(1, 1))[0][0, 1] - drawn for _ in range(3)]
        assert shown == pytest.approx([1, 2, 0])
        assert envs.render()[0][0, 0, 0] == (8 if isinstance(env, Painted) else int(100 * drawn))


def test_a_state_that_holds_its_scratch_and_has_no_stream_of_starts_loads():
    """Format version 1 stored every env in the layout that a cheap one has."""

    class Cheap(Lottery):
        def __tandemrl_hints__(self):
            return Hints()

    old, new = (tandemrl.make_vec(env, ENVS, device="cpu") for env in (Cheap(), Lottery()))
    old.reset(seed=0)
    new.load_state_dict(old.state_dict())
    torch.testing.assert_close(*(envs.step(-torch.ones(ENVS, 1))[0] for envs in (old, new)))
    assert len(torch.cat([new.step(torch.ones(ENVS, 1))[0][:, 0] for _ in range(3)]).unique()) == 3 * ENVS
    with pytest.raises(ValueError, match="not saved from 2 envs"):
        tandemrl.make_vec(Lottery(), 2, device="cpu").load_state_dict(old.state_dict())


@pytest.mark.slow
@pytest.mark.usefixtures("inline_workers")
@pytest.mark.filterwarnings("ignore:.*too few")
def test_a_run_compiles_the_step_twice_and_the_reset_twice_and_says_so(monkeypatch, capsys):
    class Marked(Lottery):
        """Its step has the only cosine of any program, and its reset the only sine."""

        max_episode_steps = 5

        def reset(self, key):
            state, obs = super().reset(key)
            return state, jnp.sin(obs)

        def step(self, key, state, action):
            step = super().step(key, state, action)
            return tandemrl.Step(step.state, jnp.cos(step.obs), step.reward, step.terminated)

    texts, compile_ = [], programs._compile

    def noting(*arguments):
        program = compile_(*arguments)
        texts.append(program.as_text())
        return program

    monkeypatch.setattr(programs, "_compile", noting)
    monkeypatch.setattr("tandemrl.bridge.interop.clock._SECONDS_BEFORE_TELLING", 0)
    tandemrl.register("Marked-v0", Marked)
    sizes = {"total_timesteps": 160, "num_envs": 2, "num_steps": 8, "learning_starts": 32, "hidden_sizes": (8,)}
    extras = {"eval_every": 64, "capture_video": True, "track": False, "device": "cpu"}
    tandemrl.train("td3", "Marked-v0", jit=True, whole_rounds=True, **sizes, **extras)
    assert [sum(f" {op}(" in text for text in texts) for op in ("cosine", "sine")] == [2, 2]
    said = capsys.readouterr().out
    assert "Compiling the reset of 2 envs" in said and "Compiling `play_round`, with the envs' step" in said
