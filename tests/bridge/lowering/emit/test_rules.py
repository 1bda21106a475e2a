"""Every rule against eager torch: the values, and the gradients where there are any."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Beta, Categorical, MultivariateNormal, Normal, kl_divergence

from tandemrl import jit
from tandemrl.bridge.lowering.capture.dispatch_mode import Recorder
from tandemrl.bridge.lowering.capture.intercept import portable_ops
from tandemrl.bridge.lowering.emit.interpret import rule_name
from tandemrl.bridge.lowering.emit.rounding import exact_rules
from tandemrl.bridge.lowering.emit.rules import RULES

aten = torch.ops.aten
old_cholesky = getattr(aten, "cholesky", torch.linalg.cholesky)  # torch 2.16 no longer has the op


def unary(names, transform):
    return {name: lambda x, y, name=name: getattr(torch, name)(transform(x)) for name in names.split()}


def binary(names, transform=lambda x: x):
    return {name: lambda x, y, name=name: getattr(torch, name)(transform(x), transform(y)) for name in names.split()}


def whole(x):
    return (x.detach() * 4).long()


def index(x, size):
    return whole(x) % size


def image(x):
    return (x[:, :, None] * x[:, None, :] + x[:, :, None].sin()).unflatten(0, (2, 2))  # [2, 2, 6, 6]


def kernel(y, *shape):
    return y.flatten().repeat(4)[: torch.Size(shape).numel()].reshape(shape)


def special(x):
    return torch.where(x > 1, torch.inf, torch.where(x < -1, -torch.inf, torch.where(x.abs() < 0.2, torch.nan, x)))


def written_through_views(x, y):
    z = x.clone()
    z[1] = y[0]
    z.T[::2].mul_(3)
    z[:, 1:3] += y[:, 4:]
    z.diagonal().zero_()
    z.view(-1)[1::7].fill_(2)
    return z


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def square(x):
    return x[:, :4] + 3 * torch.eye(4, device=x.device)


def positive_definite(x):
    return x @ x.T + torch.eye(4, device=x.device)


def volume(x):
    return image(x).reshape(1, 2, 3, 4, 6)


def flat(*tensors):
    return torch.cat([tensor.flatten().float() for tensor in tensors])


def special_functions(names, *transforms):
    def case(name, x, y):
        return getattr(torch.special, name)(*(f(v.detach()) for f, v in zip(transforms, (x, y), strict=False)))

    return {name: partial(case, name) for name in names.split()}


def resized(make, *modes, **options):
    return lambda x, y: flat(*(F.interpolate(make(x), scale_factor=1.7, mode=mode, **options) for mode in modes))


POLYNOMIALS = "hermite_polynomial_h hermite_polynomial_he laguerre_polynomial_l legendre_polynomial_p " + " ".join(
    f"{shift}chebyshev_polynomial_{kind}" for shift in ("", "shifted_") for kind in "tuvw"
)

# Each case takes two [4, 6] tensors.
GROUPS = {
    "unary": {
        **unary("abs asinh atan ceil cos cosh erf erfc exp exp2 expm1 floor neg relu round", lambda x: 2 * x),
        **unary("sgn sigmoid sign sin sinh square tanh trunc", lambda x: 2 * x),
        **unary("acosh digamma lgamma log log10 log1p log2 reciprocal rsqrt sqrt", lambda x: x.abs() + 1.1),
        **unary("acos asin atanh erfinv tan", lambda x: 0.9 * x.tanh()),
        **unary("isnan isinf isneginf isposinf signbit isfinite", lambda x: special(x.detach())),
        **unary("bitwise_not logical_not", whole),
    },
    "binary": {
        **binary("add sub rsub mul div atan2 copysign fmax fmin fmod hypot logaddexp maximum minimum remainder"),
        **binary("bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor eq ne lt le gt ge", whole),
        **binary("nextafter floor_divide", torch.detach),
        "scaled add": lambda x, y: torch.add(x, y, alpha=3) + (2 - x),
        "shifts": lambda x, y: (whole(x) << index(y, 5)) + (whole(y) >> 1),
        "shifts in place": lambda x, y: whole(x).__ilshift__(index(y, 5)).__irshift__(1),
        "integer division": lambda x, y: whole(x) / 3,
        "floor division": lambda x, y: whole(x).div(3, rounding_mode="floor"),
        "trunc division": lambda x, y: whole(x).div(3, rounding_mode="trunc"),
        "integer remainder": lambda x, y: whole(x) % -3,
        "powers": lambda x, y: x**3 + x.abs() ** y + 2**y + x.abs() ** 0.5,
        "lerp": lambda x, y: x.lerp(y, 0.3) + x.lerp(y, y.sigmoid()),
        "addc": lambda x, y: x.addcmul(x, y, value=2) + x.addcdiv(x, y.exp(), value=-1),
        "clamps": lambda x, y: x.clamp(-0.5, 0.5) + x.clamp_min(0.1) + x.clamp_max(0.2) + x.clamp(min=y),
        "where": lambda x, y: torch.where(x > y, x, 2.0) + y.masked_fill(x > 0, -3) + x * (y > 0),
        "bytes": lambda x, y: (index(x, 4).byte() + 44 == 300) | (index(x, 4).byte() == 2) | ((x > 0) == 2),
        "constant": lambda x, y: x * torch.tensor([1, 2, 3, 4, 5, 6], device=x.device) + torch.ones_like(y),
    },
    "activations": {
        **{
            name: lambda x, y, name=name: getattr(F, name)(3 * x)
            for name in ("elu", "gelu", "hardswish", "hardtanh", "leaky_relu", "logsigmoid", "mish", "selu", "silu")
        },
        "softplus": lambda x, y: F.softplus(30 * x) + F.softplus(y, beta=2),
        "tanh gelu": lambda x, y: F.gelu(x, approximate="tanh"),
        "softmax": lambda x, y: x.softmax(0) + y.log_softmax(-1),
        "mse": lambda x, y: F.mse_loss(x, y) + F.mse_loss(x, y, reduction="none"),
        "huber": lambda x, y: F.huber_loss(x, y, delta=0.5) + F.huber_loss(x, y, reduction="sum"),
        "smooth l1": lambda x, y: F.smooth_l1_loss(x, y),
        "cross entropy": lambda x, y: F.cross_entropy(x, index(y[:, 0], 6)),
        "bce": lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid()),
        "bce of probabilities": lambda x, y: F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), y.detach()[0].abs()),
    },
    "reductions": {
        **{
            name: lambda x, y, name=name: getattr(x, name)() + getattr(y, name)(1, keepdim=True)
            for name in ("sum", "mean", "amax", "amin", "var", "std", "argmax", "argmin")
        },
        "prod": lambda x, y: x.detach().prod(1),
        "any and all": lambda x, y: (x > 1).any(0) | (y > -1).all(0),
        "count": lambda x, y: (x > 0).sum(1),
        "max": lambda x, y: x.max(1).values + x.max(1).indices + y.max(),
        "min": lambda x, y: x.min(0).values + x.min(0).indices + y.min(),
        "first of ties": lambda x, y: index(x, 2).argmax(1),
        "logsumexp": lambda x, y: (50 * x).logsumexp(1),
        "var_mean": lambda x, y: torch.stack(torch.var_mean(x, 0, correction=0)),
        "norms": lambda x, y: x.norm() + x.norm(1, 1) + y.norm(torch.inf, 1) + F.normalize(y)[:, 0],
        "scans": lambda x, y: x.cumsum(1) + y.detach().cumprod(0),
        "sort": lambda x, y: x.sort(1, descending=True).values + y.argsort(0),
        "topk": lambda x, y: x.topk(2).values + y.topk(2, largest=False).indices,
    },
    "indexing": {
        "gather one": lambda x, y: x.gather(1, index(y[:, :1], 6)),
        "gather many": lambda x, y: x.gather(0, index(y[:3, :5], 4)),
        "scatter one": lambda x, y: x.scatter(1, index(y[:, :1], 6), 5.0),
        "scatter many": lambda x, y: x.scatter(1, y.argsort(1), y),
        "scatter_add": lambda x, y: x.scatter_add(1, index(y, 6), y),
        "rows and columns": lambda x, y: x[torch.arange(4, device=x.device), index(y[:, 0], 6) - 3],
        "columns": lambda x, y: x[:, index(y[0], 6)],
        "0-d index": lambda x, y: x[y[:, 0].argmax()],
        "index_put": lambda x, y: assigned(x, y[:, 0].argsort()[:2], y[:2]),
        "mask_put": lambda x, y: assigned(x, y > 0, 7.0),
        "unsafe index": lambda x, y: aten._unsafe_index(x.detach(), [index(y[0], 4)]),
        "index_select": lambda x, y: x.index_select(1, index(y[0], 6)),
        "embedding": lambda x, y: F.embedding(index(y, 4), x),
        "one_hot": lambda x, y: F.one_hot(index(x, 5), 5),
        "joins": lambda x, y: torch.cat([x, y, whole(x)], 1) + torch.stack([x, y, x], 2).flatten(1),
        "repeats": lambda x, y: x.repeat(2, 1) + y.repeat_interleave(2, 0),
        "flip and roll": lambda x, y: x.flip(0, 1) + y.roll(2, 1),
        "pad": lambda x, y: F.pad(x, (1, 2, -1, 0), value=3),
        "triangle": lambda x, y: x.tril() + y.triu(1),
        "views": lambda x, y: x.T.reshape(2, 3, 4).permute(2, 0, 1)[1:, :, ::2] + y[0, :2].expand(3, 2, 2),
        "splits": lambda x, y: x.chunk(2, 1)[1] * y.split(3, 1)[0] + y.unbind(1)[2][:, None],
        "windows": lambda x, y: x.detach().unfold(1, 3, 2),
        "writes": written_through_views,
        "copy of a constant": lambda x, y: aten.lift_fresh_copy(x.detach()),
    },
    "products": {
        "mm": lambda x, y: x @ y.T,
        "vectors": lambda x, y: x @ y[0] + x[0] @ y[1] + torch.addmv(x[:, 0], x, y[2], beta=2),
        "linear": lambda x, y: F.linear(x, y, y[:, 0]) + torch.addmm(x[:, :4], x, y.T, beta=0.5, alpha=2),
        "narrow": lambda x, y: F.linear(x[:, :1], y[:, :1]) + F.linear(x, y[:1]),
        "batched": lambda x, y: torch.baddbmm(x[0], *image(x)) + image(x)[0] @ image(y)[1],
        "einsum": lambda x, y: torch.einsum("ab,cb,cd->ad", x, y, y),
        "attention": lambda x, y: F.scaled_dot_product_attention(x[None], y[None], y[None], is_causal=True),
        "layer norm": lambda x, y: F.layer_norm(x, (6,), y[0], y[1]) + F.layer_norm(y, (4, 6)),
        "rms norm": lambda x, y: F.rms_norm(x, (6,), y[0]),
        "group norm": lambda x, y: F.group_norm(x, 2, y[0], y[1]),
        "batch norm": lambda x, y: F.batch_norm(x, None, None, y[0], y[1], training=True),
    },
    "convolutions": {
        "plain": lambda x, y: F.conv2d(image(x), kernel(y, 3, 2, 3, 3), y[0, :3]),
        "strided": lambda x, y: F.conv2d(image(x), kernel(y, 3, 2, 3, 2), None, 2, (1, 2), (1, 2)),
        "grouped": lambda x, y: F.conv2d(image(x), kernel(y, 4, 1, 3, 3), groups=2),
        "transposed": lambda x, y: F.conv_transpose2d(image(x), kernel(y, 2, 3, 3, 3), None, 2, 1, 1),
        "1-d": lambda x, y: F.conv1d(x[None], kernel(y, 2, 4, 3), padding="same"),
        "max pool": lambda x, y: F.max_pool2d(image(x), 3, 2, 1, ceil_mode=True),
        "avg pool": lambda x, y: F.avg_pool2d(image(x), 2) + F.avg_pool2d(image(y), 3, 2, 1, count_include_pad=False),
        "adaptive pool": lambda x, y: F.adaptive_avg_pool2d(image(x), (4, 5)) + F.adaptive_avg_pool2d(image(y), 1),
    },
    "special functions": {
        **special_functions("i0 i0e i1 i1e modified_bessel_i0 modified_bessel_i1 spherical_bessel_j0", lambda x: 2 * x),
        **special_functions("erfcx", lambda x: 4 * x.abs() - 1),
        **special_functions("gammainc gammaincc zeta", lambda x: x.abs() + 1.5, torch.exp),
        **special_functions(POLYNOMIALS, torch.sigmoid, lambda y: index(y, 6)),
        "normal quantiles": lambda x, y: torch.special.ndtri(x.sigmoid()) + torch.special.log_ndtr(5 * y),
        "polygamma": lambda x, y: (10 * x.detach().floor() + y.sigmoid()).polygamma(1).log(),
        "parts of a float": lambda x, y: flat(*x.detach().frexp(), y.angle(), y.round(decimals=1)),
    },
    "searching and scattering": {
        "order statistics": lambda x, y: flat(*x.median(1), x.median(), *y.kthvalue(2, 0), special(y).nanmedian()),
        "mode": lambda x, y: index(x, 3).mode(1).values,
        "running extremes": lambda x, y: flat(*x.cummax(1), *y.cummin(0), x.logcumsumexp(1)),
        "searchsorted": lambda x, y: torch.searchsorted(x.sort().values, y) + torch.bucketize(x, y[0].sort().values),
        "isin": lambda x, y: torch.isin(whole(x), whole(y[0])) ^ torch.isin(whole(y), whole(x).repeat(6, 1) + 1),
        "histc": lambda x, y: x.detach().histc(5) + y.detach().histc(5, -1, 1),
        "scatter_reduce": lambda x, y: flat(
            *(x.scatter_reduce(1, index(y, 6), y, how, include_self=False) for how in ("sum", "mean", "amax", "amin"))
        ),
        "index_reduce": lambda x, y: x.index_reduce(0, index(y[:, 0], 4), y, "amax"),
        "put": lambda x, y: x.put(index(y[0], 24), y[1], accumulate=True) + y.take(index(x, 24)),
        "masked_scatter": lambda x, y: x.masked_scatter(y > 0, y),
        "nonzero_static": lambda x, y: torch.nonzero_static(x > 1, size=8),
        "multi margin": lambda x, y: F.multi_margin_loss(x, index(y[:, 0], 6)),
        "gaussian nll": lambda x, y: F.gaussian_nll_loss(x, y, y.exp()),
    },
    "linear algebra": {
        "cholesky": lambda x, y: torch.cholesky_solve(y, torch.linalg.cholesky(positive_definite(x))),
        "cholesky inverse": lambda x, y: torch.cholesky_inverse(old_cholesky(positive_definite(x))),
        "triangular": lambda x, y: aten.triangular_solve(y, square(x))[0],
        "solve": lambda x, y: torch.linalg.solve(square(x), y) + torch.linalg.inv(square(y).T) @ x,
        "determinants": lambda x, y: torch.linalg.det(x[:, :4].contiguous()) + sum(torch.linalg.slogdet(y[:, :4])),
        "lu": lambda x, y: flat(*torch.linalg.lu(x), *torch.lu_unpack(*torch.linalg.lu_factor(y))),
        "qr": lambda x, y: flat(
            *torch.linalg.qr(x.T), torch.linalg.householder_product(x.T.detach(), y[0, :2].detach())
        ),
        "spectra": lambda x, y: torch.linalg.eigvalsh(positive_definite(x)) + torch.linalg.svdvals(y),
        "least squares": lambda x, y: torch.linalg.lstsq(x.T, y.T).solution + torch.linalg.pinv(y.T) @ x.T,
        "matrix_exp": lambda x, y: torch.linalg.matrix_exp(x[:, :4] / 2),
        "distances": lambda x, y: flat(torch.cdist(x, y), torch.cdist(x, y, 1), F.pdist(x, 3)),
        "bilinear": lambda x, y: F.bilinear(x, y, image(y)[0]) + torch.addbmm(x[0], *image(x))[:4, :2],
    },
    "images": {
        "3-d pools": lambda x, y: flat(F.max_pool3d(volume(x), 2), F.avg_pool3d(volume(y), 2, 1, 1)),
        "adaptive 3-d": lambda x, y: F.adaptive_max_pool3d(volume(x), 2) + F.adaptive_avg_pool3d(volume(y), 2),
        "adaptive max": lambda x, y: F.adaptive_max_pool2d(image(x), (4, 5)),
        "resize 1-d": resized(lambda x: x[None], "nearest", "nearest-exact", "linear"),
        "resize 2-d": resized(image, "nearest", "nearest-exact", "bilinear", "bicubic"),
        "resize 3-d": resized(volume, "nearest", "nearest-exact", "trilinear"),
        "antialias": resized(image, "bilinear", "bicubic", antialias=True),
        "replicate": lambda x, y: flat(
            *(F.pad(z, (2, 1) * (z.ndim - 2), "replicate") for z in (x[None], image(x), volume(y)))
        ),
        "warp": lambda x, y: F.grid_sample(image(x), y.reshape(2, 2, 3, 2), "bilinear", "reflection", False),
        "warp 3-d": lambda x, y: F.grid_sample(volume(x), y.reshape(1, 2, 2, 2, 3), align_corners=True),
    },
    "distributions": {
        "normal": lambda x, y: Normal(x, y.exp()).log_prob(y) + Normal(x, y.exp()).entropy(),
        "categorical": lambda x, y: Categorical(logits=x).log_prob(index(y[:, 0], 6)),
        "entropy": lambda x, y: Categorical(probs=x.softmax(1)).entropy(),
        "multivariate": lambda x, y: MultivariateNormal(y[:, 0], positive_definite(x)).log_prob(y.T),
        "beta": lambda x, y: Beta(x.exp(), y.exp()).log_prob(y.sigmoid()) + Beta(x.exp(), y.exp()).entropy(),
        "kl": lambda x, y: kl_divergence(Normal(x, 1.0), Normal(y, 2.0)),
    },
}


def with_gradients(cases):
    def run(x, y):
        results = {}
        for name, case in cases.items():
            leaves = [tensor.detach().requires_grad_() for tensor in (x, y)]
            value = case(*leaves)
            results[name] = [value.detach()]
            if value.requires_grad:
                weights = torch.linspace(-1, 2, value.numel(), device=x.device).reshape(value.shape)
                results[name] += torch.autograd.grad(value, leaves, weights, materialize_grads=True)
        return results

    return run


def operands(device):
    return list(torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(0)).to(device))


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_quotient_that_is_cut_is_rounded_as_torch_rounds_it_on_that_device(device):
    x = 41 * torch.arange(-20.0, 20, device=device)
    assert torch.equal(jit(lambda x: (x / 41).floor())(x), (x / 41).floor())


@pytest.mark.parametrize("group", GROUPS)
def test_rules_match_torch(device, group):
    function, (x, y) = with_gradients(GROUPS[group]), operands(device)
    lowered = jit(function)
    for inputs in [(x, y), (y, x)]:  # the second call is on values that the recording never saw
        torch.testing.assert_close(lowered(*inputs), function(*inputs), rtol=1e-4, atol=1e-4)


def test_the_cases_reach_every_rule():
    function = with_gradients({(group, name): case for group in GROUPS for name, case in GROUPS[group].items()})
    inputs = operands("cpu")
    recorder = Recorder(inputs, [])
    with portable_ops(recorder), recorder:
        function(*inputs)
    graph = recorder.graph([])
    reached = set(map(rule_name, graph.nodes)) | set(exact_rules(graph).values())
    removed = set() if hasattr(aten, "cholesky") else {"cholesky"}
    left = {name for name in RULES.keys() - reached - removed if not name.startswith("assert_")}  # test_assertions.py
    assert left == {"_standard_gamma_grad", "_dirichlet_grad", "norm_of_all"}  # test_random_ops.py, test_merging.py


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.GRUCell(6, 5),
        lambda: nn.LSTMCell(6, 5),
        lambda: nn.GRU(6, 5),
        lambda: nn.LSTM(6, 5),
        lambda: nn.BatchNorm1d(6),
        lambda: nn.BatchNorm1d(6).eval(),
        lambda: nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 5)),
    ],
    ids=[
        "GRUCell",
        "LSTMCell",
        "GRU",
        "LSTM",
        "BatchNorm",
        "BatchNorm in eval",
        "TransformerEncoderLayer",
        "weight_norm",
    ],
)
def test_modules_match_torch_in_outputs_gradients_and_buffers(device, build):
    def outcome(wrap):
        torch.manual_seed(0)
        module = build().to(device)

        def run(x):
            output = module(x)
            output = output[0] if isinstance(output, tuple) else output
            output.sin().sum().backward()
            return output.detach()

        outputs = list(map(wrap(run), operands(device)))
        return outputs, module.state_dict(), [parameter.grad for parameter in module.parameters()]

    torch.testing.assert_close(outcome(jit), outcome(lambda function: function), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(4, 16, 3), (5, 4, 10, 10)),
        (lambda: nn.Conv2d(3, 2, (2, 5), padding=(1, 2)), (2, 3, 5, 12)),
        (lambda: nn.ConvTranspose2d(3, 2, 3), (2, 3, 3, 4)),
        (lambda: nn.Linear(512, 12), (3, 512)),
    ],
    ids=["tiled", "tiled and padded", "tiled and transposed", "wide layer"],
)
def test_the_shapes_with_a_faster_form_match_torch(device, layer, shape):
    module, x = layer().to(device), torch.randn(shape, device=device)

    def run(x):
        x = x.clone().requires_grad_()
        y = module(x)
        return y.detach(), torch.autograd.grad(y.sin().sum(), [x, *module.parameters()])

    torch.testing.assert_close(jit(run)(x), run(x), rtol=1e-4, atol=1e-4)


def test_a_large_target_follows_at_each_rows_rate(device):
    rates = torch.tensor([0, 0.25, 0, 1, 0, 0.75], device=device)
    online, target = (torch.zeros(300, 300, device=device) for _ in range(2))
    seen = jit(lambda rate: target.lerp_(online.add_(4), rate).amax()).scan(rates)
    assert seen.tolist() == [0, 2, 2, 16, 16, 22] and (target == 22).all()


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_stacked_recurrent_layers_keep_their_dropout(kind, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    module, x = kind(6, 3, 2, batch_first=True, dropout=0.5, bidirectional=True), torch.stack(operands("cpu"))
    results = []
    with torch.no_grad():
        for function in (jit(module), module):
            torch.manual_seed(0)
            results.append(function(x))
    torch.testing.assert_close(*results)


def test_a_quotient_that_is_cut_or_compared_is_correctly_rounded():
    def bins(x, width):
        position = ((x - 1) / 41).clamp(0, 1000)
        return position.floor(), ((x - 1) / width).long(), (x - 1) / 47 >= 1, (x - 1).div(41, rounding_mode="trunc")

    fast, width = jit(bins), torch.tensor(41.0)
    fast(torch.rand(4000), width)
    torch.testing.assert_close(fast(torch.arange(4000.0), width), bins(torch.arange(4000.0), width), rtol=0, atol=0)


def test_an_infinity_spoils_only_its_own_window_of_an_average_pool(device):
    fast, x = jit(lambda x: F.avg_pool2d(x, 2)), torch.ones(1, 2, 4, device=device)
    fast(x)
    x[0, 0, 0] = torch.inf
    assert fast(x).tolist() == [[[torch.inf, 1]]]
