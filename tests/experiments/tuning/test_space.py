import re
import tomllib

import optuna
import pytest
from studies import TOY

from tandemrl._errors import InputError
from tandemrl.experiments.config.agent_files import AgentFile, find_agent
from tandemrl.experiments.config.settings import resolve
from tandemrl.experiments.config.user_modules import BUILTIN_AGENTS
from tandemrl.experiments.tuning.options import TuneOptions
from tandemrl.experiments.tuning.space import Range, default_space, read_space, with_values


def space_of(text, agent="dqn"):
    return read_space(find_agent(agent), tomllib.loads(text), "my.toml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rat = [1]", "Did you mean 'learning_rate'?"),
        ("gamma = { low = 0.9, high = 0.9 }", "gamma: The range from 0.9 to 0.9 is empty"),
        ("gamma = { low = 0.9, high = 0.1 }", "is empty"),
        ("gamma = []", "gamma: The list of choices is empty"),
        ("gamma = { low = 0, high = 1, log = true }", "cannot reach zero"),
        ("gamma = { low = -1, high = 1, log = true }", "cannot reach zero"),
        ("gamma = { low = 0, high = inf }", "must be finite"),
        ("gamma = { low = 0, hihg = 1 }", "Did you mean 'high'?"),
        ("gamma = { low = 0 }", "needs low and high"),
        ("gamma = 0.9", "Give a list of choices, or a range"),
        ("gamma = { low = 0.1, high = 1, step = 0.1, log = true }", "does not go with log"),
        ("batch_size = { low = 1.5, high = 9 }", "batch_size: low must be a whole number"),
        ("batch_size = [32, 32.0]", "given twice"),
        ("batch_size = [32]\nbatch-size = [64]", "given twice"),
        ('optimizer = ["adam", "sgd"]', "Unknown optimizer 'sgd'"),
        ("hidden_sizes = { low = 1, high = 9 }", "not a number"),
        ("seed = [1, 2]", "seed cannot be tuned"),
        ("", "no ranges"),
    ],
)
def test_a_bad_space_is_refused_by_file_and_key(text, message):
    with pytest.raises(InputError, match=f"^my.toml: .*{re.escape(message)}"):
        space_of(text)


def test_every_kind_of_range_reaches_the_run_in_its_options_type():
    space = space_of("""
        learning-rate = { low = 1e-5, high = 1e-1, log = true }
        gamma = { low = 0, high = 1 }
        buffer_size = { low = 1e3, high = 9e3, step = 4000 }
        hidden_sizes = [[8], [16, 16]]
        optimizer = { choices = ["Adam", "rmsprop"] }
        env_kwargs = { max-episode-steps = { low = 5, high = 6 }, doors = [[0, 4], 2] }
    """)
    base = resolve(space.agent, {"env_id": "Doors-v0", "env_kwargs": {"size": 9}})
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    runs = [with_values(base, space.suggest(study.ask()), 7) for _ in range(200)]

    def seen(name):
        return {(run.values | run.run.env_kwargs)[name] for run in runs}

    assert sum(rate < 1e-3 for rate in seen("learning_rate")) == pytest.approx(100, abs=25)
    assert sum(gamma < 0.5 for gamma in seen("gamma")) == pytest.approx(100, abs=25)
    assert repr(sorted(seen("buffer_size"))) == "[1000, 5000, 9000]"
    assert (seen("hidden_sizes"), seen("optimizer")) == ({(8,), (16, 16)}, {"adam", "rmsprop"})
    assert (seen("max_episode_steps"), seen("doors"), seen("size"), seen("seed")) == ({5, 6}, {(0, 4), 2}, {9}, {7})
    assert all(run.run.evaluation_env.kwargs == {"size": 9} for run in runs)


@pytest.mark.parametrize("name", BUILTIN_AGENTS)
def test_an_agent_and_a_copy_of_it_have_a_default_space_that_it_accepts(name):
    agent = find_agent(name)
    space = default_space(agent, fixed={"gamma"})
    assert len(space.dimensions) >= 4 and "gamma" not in space.dimensions
    assert default_space(AgentFile("mine", agent.path, False), {"gamma"}).dimensions == space.dimensions
    base = resolve(agent, {"env_id": "CartPole-v1"})
    for option, dimension in space.dimensions.items():
        for value in dimension.extremes():
            assert getattr(agent.module.Config(**with_values(base, {option: value}, 1).values), option) == value


def test_an_agent_unlike_any_other_needs_a_space():
    with pytest.raises(InputError, match="Give --space"):
        default_space(find_agent(TOY), ())


def test_grid_points():
    assert Range(1e-4, 1e-2, log=True).grid() == [1e-4, 1e-3, 1e-2]
    assert Range(0.1, 0.3, step=0.1).grid() == [0.1, 0.2, 0.3]
    assert Range(1, 2).grid() == [1, 2]


def test_no_seed_is_used_twice():
    options = TuneOptions(seeds_per_trial=3, finalist_seeds=1000, test_seeds=1000)
    seeds = [seed for trial in range(500) for seed in options.seeds(1, "trials", trial)]
    seeds += options.seeds(1, "finalists") + options.seeds(1, "held-out") + options.seeds(2, "trials")
    assert len(set(seeds)) == len(seeds) == 3503
