"""Every preset compiles: neither `jit`'s check nor its audit finds fault with its policy or its update."""

import itertools

import pytest

from tandemrl import make_vec
from tandemrl.experiments.config.agent_files import find_agent
from tandemrl.experiments.config.settings import resolve
from tandemrl.experiments.config.user_modules import BUILTIN_AGENTS

# A preset runs on the env that it is named after. For these names, that is a pattern or needs another package.
STAND_INS = {
    "c51": "CartPole-v1",
    "ippo": "multiplayer:Recall",
    "jaxmarl:MPE_*": "multiplayer:Recall",
    "pgx:tic_tac_toe": "multiplayer:Stones",
    "pgx:connect_four": "multiplayer:Stones",
    "MinAtar/SpaceInvaders-*": "MinAtar/SpaceInvaders-v1",
    "minatar": "MinAtar/Breakout-v0",
    "MinAtar/*": "MinAtar/Freeway-v1",
    "MinAtar/Breakout-*": "MinAtar/Breakout-v1",
    "gymnax:Catch-bsuite": "CartPole-v1",
    "gymnax:MemoryChain-bsuite": "CartPole-v1",
    "jumanji:Snake-v1": "MinAtar/Breakout-v1",
    "pgx:2048": "CartPole-v1",
    "xminigrid:MiniGrid-DoorKey-5x5": "Doors-v0",
}
PHYSICS = "brax:", "playground:"


def cases():
    for agent in BUILTIN_AGENTS:
        for preset in find_agent(agent).presets:
            if preset != "cleanrl":
                yield agent, preset, "Pendulum-v1" if preset.startswith(PHYSICS) else STAND_INS.get(preset, preset)
    yield from ((agent, "cleanrl", "CartPole-v1") for agent in ("dqn", "rainbow", "pqn", "ppo"))
    yield from ((agent, "cleanrl", "Pendulum-v1") for agent in ("ddpg", "td3", "sac", "ppo"))


def with_marks(cases):
    """Each agent's first preset is in CI."""
    for _, own in itertools.groupby(sorted(cases, key=lambda case: case[0]), lambda case: case[0]):
        for place, case in enumerate(own):
            yield pytest.param(*case, marks=pytest.mark.long if place else pytest.mark.slow)


@pytest.mark.filterwarnings("error::RuntimeWarning")  # such as a collector's, when it gives up fusing
@pytest.mark.parametrize(("name", "preset", "env_id"), list(with_marks(cases())))
@pytest.mark.long_for("ddpg", "td3", "ppo_rnn", "pqn", "fast_td3", "sac", "rainbow")
def test_a_preset_raises_no_false_alarm(name, preset, env_id):
    agent = find_agent(name)
    early = {"learning_starts": 512, "buffer_size": 4096} if "learning_starts" in agent.options else {}
    config = resolve(agent, {"env_id": env_id, "preset": preset, "jit": True, **early}).build_config()
    reports = agent.module.train(config, make_vec(env_id, config.num_envs, device="cpu"))
    learning = (report for report in reports if report.updates)
    checked, audited = next(learning), next(learning)
    assert 0 < checked.updates < audited.updates
