"""XLA compiles each agent's block of rounds for an H100, on a machine with no GPU. `make test-h100` runs this."""

import jax
import pytest
from jax.experimental import topologies
from short_runs import short

import tandemrl
from tandemrl.bridge.interop.programs import gpu_options
from tandemrl.bridge.lowering.running import runner
from tandemrl.bridge.lowering.running.function import Cache
from tandemrl.experiments.config.agent_files import find_agent
from tandemrl.experiments.config.settings import resolve

pytestmark = [
    pytest.mark.usefixtures("inline_workers", "no_pictures", "as_on_a_gpu"),
    pytest.mark.filterwarnings("ignore:.*too few"),
]

H100 = {
    "cuda_compute_capability": "{ major: 9 }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 << 20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 1 << 16,
    "registers_per_core_limit": 1 << 16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}


def for_an_h100(function, *arguments):
    """The optimised program. Nothing is autotuned, which would take a device."""
    facts = " ".join(f"{name}: {value}" for name, value in H100.items())
    target = f'platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {facts} }}'
    [gpu] = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1").devices
    exported = jax.export.export(jax.jit(function), platforms=["cuda"])(*arguments)
    there = jax.sharding.SingleDeviceSharding(gpu)
    placed = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there), arguments)
    return jax.jit(exported.call).lower(*placed).compile(gpu_options() | {"xla_gpu_autotune_level": 0})


@pytest.fixture
def first_block(monkeypatch):
    """Gives the program of a training's first block, as it would be on an H100. Nothing of it is run."""

    def compile_for(device, function, *arguments, **_):
        raise SystemExit(for_an_h100(function, *arguments))

    def of(train, *arguments, **options):
        with pytest.raises(SystemExit) as stopped:
            train(*arguments, **options)
        return stopped.value.code

    monkeypatch.setattr(Cache, "_check", lambda cache, lowered, call: setattr(lowered, "verified", True))
    monkeypatch.setattr(runner, "compile_for", compile_for)
    return of


@pytest.mark.parametrize(
    ("agent", "env_id", "members"),
    [
        *((agent, "CartPole-v1", 1) for agent in ("dqn", "pqn", "ppo", "ppo_rnn")),
        *((agent, "Pendulum-v1", 1) for agent in ("ddpg", "td3", "sac", "fast_td3")),
        ("dqn", "CartPole-v1", 4),
        ("ppo", "probes:Lottery", 4),
    ],
)
def test_a_block_compiles_and_waits_for_the_host_only_between_its_rounds(agent, env_id, members, first_block):
    options = {"seeds": range(members), "vmap": members} if members > 1 else {"jit": True, "whole_rounds": True}
    options |= {"bfloat16": True} if agent == "fast_td3" else {}
    program = first_block(short, agent, env_id, **options).as_text()
    loops = [line for line in program.splitlines() if " while(" in line]
    assert len(loops) >= 2 and sum("known_trip_count" not in line for line in loops) == 1
    assert " conditional(" not in program and "kind=kLoop" in program


@pytest.mark.long
@pytest.mark.parametrize("agent", ["ppo", "sac", "fast_td3"])
def test_a_published_recipe_fits_in_24_gb(agent, first_block):
    """FastTD3 is in float32 here, which needs more: a CPU takes too long to record so large a batch in bfloat16."""
    pytest.importorskip("mujoco_playground")
    env_id = "playground:CheetahRun"
    recipe = resolve(find_agent(agent), {"env_id": env_id, "device": "cuda", "jit": True}).values
    program = first_block(tandemrl.train, agent, env_id, device="cpu", track=False, whole_rounds=True, **recipe)
    memory = program.memory_analysis()
    gigabytes = (memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes) / 1e9
    print(f"{agent} needs {gigabytes:.1f} GB")
    assert 0.1 < gigabytes < 24 and " conditional(" not in program.as_text()
