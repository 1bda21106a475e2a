"""XLA compiles each agent's block of rounds for an H100, on a machine with no GPU. `make test-h100` runs this."""

from functools import partial

import h100
import pytest
from short_runs import short

import tandemrl
from tandemrl.experiments.config.agent_files import find_agent
from tandemrl.experiments.config.settings import resolve

pytestmark = [
    pytest.mark.usefixtures("inline_workers", "no_pictures"),
    pytest.mark.filterwarnings("ignore:.*too few"),
]


@pytest.mark.parametrize(
    ("agent", "env_id", "members"),
    [
        *((agent, "CartPole-v1", 1) for agent in ("dqn", "rainbow", "pqn", "ppo", "ppo_rnn")),
        *((agent, "Pendulum-v1", 1) for agent in ("ddpg", "td3", "sac", "fast_td3")),
        ("dqn", "CartPole-v1", 4),
        ("ppo", "probes:Lottery", 4),
    ],
)
def test_a_block_compiles_and_waits_for_the_host_only_between_its_rounds(agent, env_id, members):
    options = {"seeds": range(members), "vmap": members} if members > 1 else {"jit": True, "whole_rounds": True}
    options |= {"bfloat16": True} if agent == "fast_td3" else {}
    count = h100.count(h100.first_program(partial(short, agent, env_id, **options)))
    assert count.waits == 1 and len(count.loops) >= 2 and count.loops[-1].turns is None


@pytest.mark.long
@pytest.mark.parametrize("agent", ["ppo", "sac", "fast_td3"])
def test_a_published_recipe_fits_in_24_gb(agent):
    """FastTD3 is in float32 here, which needs more: a CPU takes too long to record so large a batch in bfloat16."""
    pytest.importorskip("mujoco_playground")
    env_id = "playground:CheetahRun"
    recipe = resolve(find_agent(agent), {"env_id": env_id, "device": "cuda", "jit": True}).values
    train = partial(tandemrl.train, agent, env_id, device="cpu", track=False, whole_rounds=True, **recipe)
    program = h100.first_program(train)
    gigabytes = h100.peak_bytes(program) / 1e9
    print(f"{agent} needs {gigabytes:.1f} GB")
    assert 0.1 < gigabytes < 24 and " conditional(" not in program.as_text()
