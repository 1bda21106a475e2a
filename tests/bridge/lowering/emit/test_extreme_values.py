"""Values and tensors that a program was not recorded on: huge numbers, NaN in large tensors, and sparse layouts."""

import pytest
import torch
import torch.nn.functional as F

from tandemrl import LoweringError, jit


def assert_like_eager(function, ordinary, extreme):
    fast = jit(function)
    fast(ordinary)
    torch.testing.assert_close(fast(extreme), function(extreme), equal_nan=True)


def test_the_extremes_of_a_large_tensor_keep_its_nan(device):
    def extremes(x):
        pools = F.max_pool2d(x[None], 2), F.adaptive_max_pool2d(x[None], 5)
        return x.max(), x.min(), x.amax(0), x.amin(1), *x.max(1), *x.min(0), x.norm(torch.inf, 1), x.logsumexp(1), pools

    x = torch.randn(64, 128, device=device)
    spoiled = x.clone()
    spoiled[1, 2] = torch.nan
    assert_like_eager(extremes, x, spoiled)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_huge_scaled_logits_do_not_overflow(device, name):
    x = torch.randn(5, 8, device=device, generator=torch.Generator(device).manual_seed(0))
    assert_like_eager(lambda x: getattr(x * 0.577, name)(1), x, x * 1e10)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_cross_entropy_of_a_certain_prediction_is_finite(dtype):
    target = torch.tensor([0, 1, 0, 1, 0.25], dtype=dtype)
    certain = torch.tensor([0, 0, 1, 1, 1], dtype=dtype)
    assert_like_eager(lambda p: F.binary_cross_entropy(p, target, reduction="none"), target / 2, certain)


def test_the_angle_of_minus_zero_is_that_of_the_installed_torch():
    assert_like_eager(torch.angle, torch.ones(5), torch.tensor([-0.0, 0.0, -2.0, 2.0, torch.nan]))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_argument_is_refused(layout):
    with pytest.raises(LoweringError, match="to_dense"):
        jit(lambda x: x @ torch.ones(3, 3))(torch.eye(3).to_sparse(layout=layout))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_factor_is_not_rounded_to_sixteen_bits_but_each_result_is(dtype):
    def function(x, y, rate):
        return x * 0.99, x * rate, x / 300, (x * 0.999) - x, x.lerp(y, 0.005), F.leaky_relu(-x, 0.01)

    x, y = (torch.rand(2, 4096, generator=torch.Generator().manual_seed(0)) + 0.5).to(dtype)
    arguments = x, y, torch.tensor(0.99)
    for ours, theirs in zip(jit(function)(*arguments), function(*arguments), strict=True):
        assert (ours != theirs).float().mean() < 0.02
        assert ours.double().mean().item() == pytest.approx(theirs.double().mean().item(), rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("scale", [200, 1e-4])
def test_float16_is_not_lost_in_an_op_that_torch_computes_in_float32(scale):
    def statistics(x):
        normed = torch.nn.functional.layer_norm(x, [4], eps=1e-12)
        return x.norm(), x.norm(3), x.std(), torch.std_mean(x)[0], normed, x.repeat(1024).cumsum(0), x.softmax(0)

    x = torch.tensor([1.0, -2.0, 3.0, -2.0], dtype=torch.float16)
    compiled = jit(statistics)
    compiled(x)
    torch.testing.assert_close(compiled(scale * x), statistics(scale * x), rtol=5e-3, atol=1e-7)
