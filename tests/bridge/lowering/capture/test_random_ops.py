"""The samplers that cannot repeat torch's numbers, against SciPy's distributions."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.distributions import Beta, Dirichlet, Gamma, MultivariateNormal

from tandemrl import Collector, jit, make_vec
from tandemrl.bridge.lowering.capture import random_ops
from tandemrl.bridge.lowering.capture.random_ops import OwnSamplers

COUNT = 20_000
CONCENTRATIONS = torch.tensor([0.1, 0.5, 1.0, 1.5, 4.0, 30.0, 900.0, 5000.0])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def samples_and_slopes(family, *parameters):
    """Samples of `family(*parameters)`, and the derivative of each by each parameter."""

    @jit
    def draw(*parameters):
        leaves = [parameter.expand(COUNT, -1).clone().requires_grad_() for parameter in parameters]
        x = family(*leaves).rsample()
        return x.detach(), *torch.autograd.grad(x.sum(), leaves)

    draw(*map(torch.ones_like, parameters))  # it is recorded on other values than it is tested on
    return [tensor.double().cpu().numpy() for tensor in draw(*parameters)]


def assert_follows(x, distribution):
    distances = stats.ks_1samp(distribution.cdf(x), stats.uniform.cdf).statistic
    assert distances.max() < 2.2 / np.sqrt(len(x))  # a true sample exceeds this once in 8,000


def exact_slope(family, parameter, x):
    """How a sample moves with the parameter when its quantile stays fixed."""
    step = 1e-5 * np.minimum(parameter, np.sqrt(parameter))
    return (family(parameter - step).cdf(x) - family(parameter + step).cdf(x)) / (2 * step * family(parameter).pdf(x))


@pytest.mark.slow
def test_gamma_samples_and_their_gradients(device):
    alpha = CONCENTRATIONS.double().numpy()
    x, slope = samples_and_slopes(lambda alpha: Gamma(alpha, 1.0), CONCENTRATIONS.to(device))
    assert_follows(x, stats.gamma(alpha))
    np.testing.assert_allclose(slope[:200], exact_slope(stats.gamma, alpha, x[:200]), rtol=2e-3, atol=1e-7)


def test_beta_samples_and_their_gradients(device):
    alpha = CONCENTRATIONS.to(device)
    beta = torch.tensor([0.7, 0.5, 1.0, 40.0, 2.0, 3.0, 600.0, 5000.0], device=device)
    x, by_alpha, by_beta = samples_and_slopes(Beta, alpha, beta)
    a, b = alpha.double().cpu().numpy(), beta.double().cpu().numpy()
    assert_follows(x, stats.beta(a, b))
    for slope, family, parameter in (
        (by_alpha, lambda a: stats.beta(a, b), a),
        (by_beta, lambda b: stats.beta(a, b), b),
    ):
        np.testing.assert_allclose(slope[:200], exact_slope(family, parameter, x[:200]), rtol=5e-3, atol=1e-7)


def test_dirichlet_samples_and_the_gradient_of_their_mean(device):
    @jit
    def draw(alpha):
        alpha = alpha.clone().requires_grad_()
        x = Dirichlet(alpha).rsample([COUNT])
        return x.detach(), torch.autograd.grad(x[:, 0].mean(), alpha)[0]

    alpha = np.array([0.5, 2.0, 1.5])
    x, gradient = (tensor.cpu().numpy() for tensor in draw(torch.tensor(alpha, dtype=torch.float32, device=device)))
    assert_follows(x, stats.beta(alpha, 4 - alpha))
    np.testing.assert_allclose(x.sum(1), 1, atol=1e-6)
    np.testing.assert_allclose(gradient, [3.5 / 16, -0.5 / 16, -0.5 / 16], rtol=0.05)  # of α₀ / Σα


def test_tiny_concentrations_keep_a_finite_log_prob():
    @jit
    def draw(alpha):
        policy = Beta(alpha, alpha)
        return policy.log_prob(policy.sample([1000]))

    assert draw(torch.tensor(1e-3)).isfinite().all()


def test_a_multivariate_normal_repeats_torchs_samples_and_gradients(device):
    def draw(root):
        root = root.clone().requires_grad_()
        policy = MultivariateNormal(root[:, 0], root @ root.mT + torch.eye(3, device=device))
        x = policy.rsample()
        loss = (x.sin().sum(-1) + policy.log_prob(x.detach()) + policy.entropy()).sum()
        return x.detach(), torch.autograd.grad(loss, root)

    results = []
    for function in (jit(draw), draw):
        torch.manual_seed(0)
        results.append([function(root) for root in torch.randn(2, 5, 3, 3, device=device)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_own_samplers_make_eager_torch_repeat_a_compiled_program():
    def draw(alpha):
        alpha = alpha.clone().requires_grad_()
        x = Beta(alpha, 2.0).rsample() + Gamma(alpha, 1.0).rsample()
        return x.detach(), torch.autograd.grad(x.sum(), alpha), torch.multinomial(alpha, 5, replacement=True)

    got = jit(draw)(CONCENTRATIONS), torch.get_rng_state()
    torch.manual_seed(0)
    with OwnSamplers():
        expected = draw(CONCENTRATIONS)
    torch.testing.assert_close(got, (expected, torch.get_rng_state()), rtol=1e-3, atol=1e-5)


@pytest.mark.filterwarnings("error")
def test_a_policy_with_these_distributions_is_fused(device):
    layer = nn.Linear(3, 2).to(device)

    def policy(obs):
        alpha = layer(obs).sigmoid() + 0.5
        return {
            "action": Beta(*alpha.chunk(2, -1)).sample(),
            "alpha": alpha,
            "gamma": Gamma(alpha, 1.0).sample(),
            "dirichlet": Dirichlet(alpha).sample(),
            "normal": MultivariateNormal(alpha, alpha.diag_embed()).sample(),
        }

    batch = Collector(make_vec("Pendulum-v1", 64, device=device), policy, 64, mode="fused").collect()
    batch = batch.reshape(-1).cpu()
    alpha = batch["alpha"].numpy()
    assert_follows(batch["action"].numpy(), stats.beta(alpha[:, :1], alpha[:, 1:]))
    assert_follows(batch["gamma"].numpy(), stats.gamma(alpha))
    assert_follows(batch["dirichlet"].numpy(), stats.beta(alpha, alpha[:, ::-1]))
    assert_follows(batch["normal"].numpy(), stats.norm(alpha, np.sqrt(alpha)))


def test_a_draw_on_cuda_without_a_number_is_on_the_device_of_its_tensor(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    draw = random_ops.sample("rand", ([3],), {"device": torch.device("cuda")}, draw=lambda draw: draw)
    assert draw.device == torch.device("cuda:1")
