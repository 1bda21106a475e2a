import gc
from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from traffic import watching

from tandemrl import to_jax, to_torch
from tandemrl.bridge.interop import devices

SHARED_DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.uint8, torch.bool]
AWKWARD = {
    "strided": lambda x: x[::2],
    "column": lambda x: x[:, 0],
    "expanded": lambda x: x[0].expand(3, -1),
    "misaligned": lambda x: x.flatten()[1:],
    "int64": lambda x: x.long(),
    "float64": lambda x: x.double(),
}


def grid(device):
    return torch.arange(24.0, device=device).reshape(4, 6)


@pytest.mark.parametrize("dtype", SHARED_DTYPES, ids=str)
@pytest.mark.parametrize("copy", [None, False])
def test_both_directions_share_memory(device, dtype, copy):
    tensor = grid(device).to(dtype)
    array = to_jax(tensor, copy=copy)
    back = to_torch(array, copy=copy)
    assert tensor.data_ptr() == array.unsafe_buffer_pointer() == back.data_ptr()
    assert (back.dtype, back.device) == (dtype, tensor.device)
    assert torch.equal(back, tensor)


def test_copy_true_really_copies(device):
    tensor = grid(device)
    array = to_jax(tensor, copy=True)
    back = to_torch(array, copy=True)
    tensor.zero_()
    back.zero_()
    np.testing.assert_array_equal(array, grid("cpu"))


@pytest.mark.parametrize("kind", AWKWARD)
def test_what_cannot_be_shared_is_copied_or_refused(device, kind):
    tensor = AWKWARD[kind](grid(device))
    np.testing.assert_array_equal(to_jax(tensor), tensor.cpu())
    with pytest.raises(ValueError, match="copy=False"):
        to_jax(tensor, copy=False)


def test_transposed_empty_and_grad_tensors_are_shared(device):
    for tensor in (grid(device).T, grid(device)[:0], grid(device).requires_grad_()):
        np.testing.assert_array_equal(to_jax(tensor, copy=False), tensor.detach().cpu())


@pytest.mark.parametrize("value", [2**31, -(2**31) - 1, 2**40])
def test_an_integer_that_does_not_fit_raises(value):
    with pytest.raises(ValueError, match=f"{value} does not fit"):
        to_jax(torch.tensor([0, value]))


def test_nested_data_keeps_its_shape_and_its_other_values():
    Pair = namedtuple("Pair", "left right")
    tensors = [torch.full((2,), float(i)) for i in range(3)]
    tree = {"z": [tensors[0], Pair(tensors[1], "text")], "a": TensorDict({"x": {"y": tensors[2]}}, [2]), "n": None}
    back = to_torch(to_jax(tree))
    assert list(back) == ["z", "a", "n"]
    assert (back["z"][1].right, back["n"]) == ("text", None)
    found = back["z"][0], back["z"][1].left, back["a"]["x"]["y"]
    assert [t.data_ptr() for t in found] == [t.data_ptr() for t in tensors]


def test_the_consumer_keeps_the_memory_alive():
    array, tensor = to_jax(torch.arange(100_000.0)), to_torch(jnp.arange(100_000.0))
    gc.collect()
    torch.zeros(100_000), jnp.zeros(100_000)
    np.testing.assert_array_equal(array, np.arange(100_000))
    np.testing.assert_array_equal(tensor.cpu(), np.arange(100_000))


def test_keys_become_their_data_and_tracers_are_refused():
    key = jax.random.key(7)
    np.testing.assert_array_equal(to_torch(key).cpu().numpy(), jax.random.key_data(key))
    with pytest.raises(ValueError, match="tracer"):
        jax.jit(to_torch)(jnp.zeros(1))


def test_a_gpu_that_jax_lacks_says_what_to_install(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(devices, "_jax_gpus", list)
    with pytest.raises(ValueError, match=r'JAX cannot.*pip install "jax\[cuda1\d\]'):
        devices.resolve_device("cuda:7")


def test_a_gpu_that_torch_lacks_says_what_to_install(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="install a CUDA build"):
        devices.resolve_device("cuda")


def test_a_copy_for_a_gpu_lies_in_jaxs_memory_and_torch_waits_until_it_is_made(as_on_a_gpu, monkeypatch):
    imported, real = [], jax.dlpack.from_dlpack
    monkeypatch.setattr(jax.dlpack, "from_dlpack", lambda tensor: imported.append(tensor) or real(tensor))
    for tensor, copy in ((grid("cpu"), True), (grid("cpu").long(), None)):
        with watching() as traffic:
            array = to_jax(tensor, copy=copy)
        imported[-1].zero_()  # as when torch uses that memory again
        np.testing.assert_array_equal(array, tensor)
        assert traffic.counts["exports"] == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="pretends that there is a GPU")
def test_the_default_device_is_the_cpu_after_one_warning_if_only_torch_has_the_gpu(monkeypatch, request):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    devices._default_device_type.cache_clear()
    request.addfinalizer(devices._default_device_type.cache_clear)
    with pytest.warns(RuntimeWarning, match=r'Running on the CPU.*pip install "jax\[cuda1\d\]') as caught:
        assert [devices.resolve_device(None).type for _ in range(2)] == ["cpu", "cpu"]
    assert len(caught) == 1
