"""What has no counterpart on a CPU. The other GPU tests are those that take the `device` fixture."""

import jax
import jax.numpy as jnp
import pytest
import torch
from probes import Counter
from torch import nn
from torch.profiler import ProfilerActivity, profile

from tandemrl import Collector, jit, make_vec, to_jax, to_torch
from tandemrl.bridge.interop.devices import jax_device

pytestmark = pytest.mark.gpu
GPU = "cuda:0"
LONG_KERNEL = 200_000_000  # clock cycles, about a tenth of a second


def test_jax_waits_for_work_queued_on_a_side_stream():
    double = jax.jit(lambda x: 2 * x)
    with torch.cuda.stream(torch.cuda.Stream(GPU)):
        for value in (1.0, 2.0, 3.0):
            tensor = torch.zeros(1 << 20, device=GPU)
            torch.cuda._sleep(LONG_KERNEL)
            assert (to_torch(double(to_jax(tensor.fill_(value), copy=False))) == 2 * value).all()


def test_a_side_stream_waits_for_jax():
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 2000, lambda _, y: y + 1, x))
    start = jax.device_put(jnp.zeros(1 << 24), jax_device(torch.device(GPU)))
    with torch.cuda.stream(torch.cuda.Stream(GPU)):
        assert (to_torch(slow(start)) == 2000).all()


def test_collector_and_jit_see_weights_written_on_a_side_stream():
    with torch.cuda.stream(torch.cuda.Stream(GPU)):
        level = torch.zeros(64, device=GPU)
        collector = Collector(make_vec(Counter(), 64, device=GPU), lambda obs: level.long(), 4, mode="fused")
        bump = jit(lambda: level.add_(1).sum())
        for value in (1, 3, 5):
            torch.cuda._sleep(LONG_KERNEL)
            level.fill_(value)
            bump()
            assert (collector.collect()["reward"] == value + 1).all()


def test_a_step_waits_for_actions_written_on_a_side_stream():
    envs = make_vec(Counter(), 64, device=GPU)
    envs.reset(seed=0)
    with torch.cuda.stream(torch.cuda.Stream(GPU)):
        for value in (1, 3, 5):
            torch.cuda._sleep(LONG_KERNEL)
            assert (envs.step(torch.full((64,), value, device=GPU))[1] == value).all()


def test_torch_does_not_reuse_a_dropped_tensor_that_jax_has_yet_to_read():
    size = 1 << 24
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 2000, lambda _, y: y + x, jnp.zeros_like(x)))
    for _ in range(3):
        result = slow(to_jax(torch.ones(size, device=GPU)))
        others = [torch.zeros(size, device=GPU) for _ in range(4)]
        assert (to_torch(result) == 2000).all()
        del others


def test_one_program_reads_tensors_in_torchs_memory_and_in_jaxs():
    held = {}
    bump = jit(lambda: [tensor.add_(1).sum() for tensor in held["tensors"]])
    for make in (lambda: to_torch(jnp.ones(8)), lambda: torch.ones(8, device=GPU)) * 2:
        held["tensors"] = [make() for _ in range(8)]
        assert [float(total) for total in bump() + bump()] == [16] * 8 + [24] * 8


def test_a_rollout_copies_nothing_but_its_error_flag_to_the_host():
    network = nn.Linear(4, 2, device=GPU)
    collector = Collector(make_vec("CartPole-v1", 1024, device=GPU), lambda obs: network(obs).argmax(-1), 64)
    collector.collect()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:  # CUPTI sees XLA's copies as well as torch's
        batch = collector.collect()
        torch.cuda.synchronize()
    names = [event.name for event in profiler.events()]
    assert collector.mode == "fused" and batch["obs"].is_cuda
    assert len(names) > 64
    assert sum("DtoH" in name for name in names) <= 1


def test_each_allocator_leaves_room_for_the_other():
    to_torch(jax.device_put(jnp.zeros(1), jax_device(torch.device(GPU))))
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(GPU)
    assert jax_device(torch.device(GPU)).memory_stats()["pool_bytes"] < total / 4  # preallocation takes three quarters
    tensor = torch.ones(free // 2, dtype=torch.uint8, device=GPU)
    array = to_jax(tensor[: min(free // 16, 1 << 30)], copy=False) + 1
    assert int(to_torch(array).min()) == 2
