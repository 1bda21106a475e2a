import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from tandemrl import make_vec, to_jax
from tandemrl.bridge.interop.packing import Packing

ARRAYS = [
    np.float32([[1.5, -0.0, np.nan], [np.inf, 1e-30, 3]]),
    np.array([True, False, True]),
    np.uint32(2**32 - 1),
    np.zeros((0, 2), np.float32),
    np.arange(-3, 40, dtype=np.int32),
    np.uint8([[1], [255]]),
    np.array(False),
]


@pytest.mark.parametrize("options", [{}, {"aligned": True}, {"alone_from": 100}], ids=str)
def test_every_bit_survives_in_each_direction(device, options):
    arrays = [np.asarray(array) for array in ARRAYS]
    packing = Packing(arrays, **options)
    carriers = jax.jit(packing.pack)(arrays)
    assert [(x.shape, x.dtype) for x in carriers] == [(x.shape, x.dtype) for x in packing.carriers]
    assert len(carriers) == 3 + ("alone_from" in options)
    results = [
        jax.jit(packing.unpack)(carriers),
        packing.unpack(packing.pack(arrays)),
        [tensor.cpu().numpy() for tensor in packing.export(carriers, torch.device(device))],
    ]
    for result in results:
        assert [(x.shape, x.dtype, x.tobytes()) for x in result] == [(x.shape, x.dtype, x.tobytes()) for x in arrays]
    row = jax.jit(lambda carriers, row: [packing.take_row(carriers, index, row) for index in (0, 4)])(carriers, 1)
    assert [x.tolist() for x in row] == [arrays[0][1].tolist(), -2]


def test_a_dtype_that_numpy_lacks_is_exported_too():
    arrays = [jnp.array([1, 2], jnp.bfloat16), jnp.array(3, jnp.bfloat16)]
    packing = Packing(arrays)
    tensors = packing.export(packing.pack(arrays), torch.device("cpu"))
    assert [(tensor.dtype, tensor.tolist()) for tensor in tensors] == [(torch.bfloat16, [1, 2]), (torch.bfloat16, 3)]


def test_the_results_of_a_step_behave_as_separate_tensors(device):
    envs = make_vec("CartPole-v1", 3, device=device)
    envs.reset(seed=0)
    obs, reward, terminated, _, info = envs.step([0, 1, 0])
    weight = torch.ones(4, device=device, requires_grad=True)
    loss = (obs * weight).sum()
    reward.mul_(2)
    loss.backward()  # a view's write would have counted as one to `obs`
    assert torch.equal(weight.grad, obs.sum(0))
    torch.save([obs, info["episode"]["l"]], io.BytesIO())  # views of one storage in two dtypes are refused
    for tensor in (obs, reward, terminated, info["final_obs"]):
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        to_jax(tensor, copy=False)
