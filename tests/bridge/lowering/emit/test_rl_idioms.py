"""Pieces of published RL methods, as their authors write them, against eager torch with the same seed."""

import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import distributions, nn
from torch.distributions import Independent, Normal, TanhTransform, TransformedDistribution

from tandemrl import Collector, LoweringError, jit, make_vec


def random_shift(x):
    """DrQ's augmentation: pad with the edge, and crop at a random offset."""
    images = x.reshape(2, 3, 8, 8)
    padded = F.pad(images, (2,) * 4, "replicate")
    line = torch.linspace(-1 + 1 / 12, 1 - 1 / 12, 12, device=x.device)[:8]
    grid = torch.stack(torch.meshgrid(line, line, indexing="xy"), -1)
    shift = torch.randint(5, (2, 1, 1, 2), device=x.device, dtype=x.dtype) * (2 / 12)
    return F.grid_sample(padded, grid + shift, padding_mode="zeros", align_corners=False)


def pixel_decoder(x):
    return F.adaptive_max_pool2d(F.interpolate(x.reshape(2, 3, 8, 8), scale_factor=2).sin(), 3)


def nearest_neighbour_bonus(x):
    """RE3's intrinsic reward. With more than 25 rows, torch finds the distances by a matrix product."""
    return torch.cdist(x[:32], x[32:]).kthvalue(3, 1).values.log1p()


def two_hot_loss(x):
    bins = torch.linspace(-5, 5, 6, device=x.device)
    target = x[:, 0].detach().contiguous()
    above = torch.searchsorted(bins, target).clamp(1, 5)
    share = ((target - bins[above - 1]) / 2)[:, None]
    return F.cross_entropy(x, F.one_hot(above, 6) * share + F.one_hot(above - 1, 6) * (1 - share))


def best_return_of_each_task(x):
    tasks = x[:, 1].detach().histc(4).cumsum(0).long().repeat(16) % 5
    best = x.new_zeros(5).scatter_reduce(0, tasks, x[:, 0], "amax", include_self=False)
    return best + x[:, 2].cummax(0).values.median() + torch.isin(tasks, tasks[:2]).float().mean()


def plackett_luce(x):
    return (x - x.flip(1).logcumsumexp(1).flip(1)).sum(1)


def truncated_normal(x):
    low, high = torch.special.ndtr(-1 - x.tanh()), torch.special.ndtr(1 - x.tanh())
    return torch.special.ndtri(low + torch.rand_like(x) * (high - low)) - torch.special.log_ndtr(x)


def squashed_normal(x):
    mean, scale = (x / 3).chunk(2, 1)
    policy = Independent(TransformedDistribution(Normal(mean, scale.sigmoid()), TanhTransform(cache_size=1)), 1)
    return policy.log_prob(policy.rsample())


def ensemble_loss(x):
    return F.gaussian_nll_loss(x[:, :2], x[:, 2:4], F.softplus(x[:, 4:]), full=True)


def linear_ucb(x):
    gram = x.T @ x + torch.eye(6, device=x.device)
    bonus = torch.einsum("na,ab,nb->n", x, torch.linalg.inv(gram), x).sqrt()
    return x @ torch.linalg.solve(gram, x.T @ x[:, 0].sin()) + bonus + torch.logdet(gram)


def whitening(x):
    values, vectors = torch.linalg.eigh(torch.cov(x.T))
    return x @ (vectors * values.rsqrt()) @ vectors.T


def polar_factor(x):
    u, _, vh = torch.linalg.svd(x, full_matrices=False)
    return u @ vh + torch.linalg.matrix_norm(x, 2) + torch.linalg.matrix_rank(x.detach())


IDIOMS = [
    *(random_shift, pixel_decoder, nearest_neighbour_bonus, two_hot_loss, best_return_of_each_task, plackett_luce),
    *(truncated_normal, squashed_normal, ensemble_loss, linear_ucb, whitening, polar_factor),
]


@pytest.mark.parametrize("idiom", IDIOMS)
def test_values_and_gradients_agree(device, idiom):
    def run(x):
        x = x.clone().requires_grad_()
        y = idiom(x)
        return y.detach(), torch.autograd.grad(y.sin().sum(), x)

    results = []
    for function in (jit(run), run):
        torch.manual_seed(0)
        results.append([function(x) for x in torch.randn(3, 64, 6, device=device)])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("rows", [2, 5, 64])
def test_a_position_on_a_bins_edge_has_one_index_and_its_weights(rows):
    def spread(line, shift):
        position = (line + shift * (2 / 12) + 1) * 6 - 0.5
        left = position.floor()
        bins = torch.zeros(rows, 12).scatter_add(1, left.long(), left + 1 - position)
        return left, bins.scatter_add(1, left.long() + 1, position - left)

    fast, line = jit(spread), torch.linspace(-1 + 1 / 12, 1 - 1 / 12, 12)[1:7].clone()
    fast(line, torch.rand(rows, 1))
    for first in range(5):
        shift = torch.arange(first, first + rows)[:, None] % 5.0
        torch.testing.assert_close(fast(line, shift), spread(line, shift))


@pytest.mark.parametrize("wrapper", [nn.utils.parametrizations.weight_norm, nn.utils.parametrizations.spectral_norm])
def test_a_bilinear_critic_with_normalised_weights_trains_alike(device, wrapper):
    def outcome(wrap):
        torch.manual_seed(0)
        critic = wrapper(nn.Bilinear(3, 2, 4, device=device))
        optimizer = torch.optim.SGD(critic.parameters(), 0.1)

        def update(x):
            loss = (critic(x[:, :3], x[:, 3:]) - 1).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return list(map(wrap(update), torch.randn(4, 8, 5, device=device))), critic.state_dict()

    torch.testing.assert_close(outcome(jit), outcome(lambda function: function), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("wrapper", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_the_older_norms_that_rebind_the_weight_are_refused(wrapper):
    critic = wrapper(nn.Linear(3, 2))
    weight = critic.weight
    with pytest.raises(LoweringError, match=r"critic\.weight.*nn\.utils\.parametrizations"):
        jit(lambda x: critic(x).detach())(torch.ones(3))
    assert critic.weight is weight


# Each takes two positive parameters in a row, and has two numbers in a sample.
FAMILIES = {
    "Beta": lambda p: Independent(distributions.Beta(p, p.flip(-1)), 1),
    "Gamma": lambda p: Independent(distributions.Gamma(p, p.flip(-1)), 1),
    "Dirichlet": distributions.Dirichlet,
    "MultivariateNormal": lambda p: distributions.MultivariateNormal(p, p.diag_embed() + 0.5),
}


def assert_same_distribution(ours, theirs):
    assert stats.ks_2samp(ours.cpu(), theirs.cpu()).pvalue.min() > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_rsample_and_its_gradient_are_distributed_as_in_eager_torch(device, family):
    def draw(parameters):
        parameters = parameters.expand(5000, 2).clone().requires_grad_()
        policy = FAMILIES[family](parameters)
        action = policy.rsample()
        loss = 0.1 * policy.log_prob(action) - action[:, 0].square() - action[:, 1].sin()
        return torch.cat([action.detach(), *torch.autograd.grad(loss.sum(), parameters)], 1)

    torch.manual_seed(0)
    fast, parameters = jit(draw), torch.tensor([0.8, 2.5], device=device)
    fast(parameters + 1)
    assert_same_distribution(fast(parameters), draw(parameters))


@pytest.mark.filterwarnings("error")
@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_fused_policy_samples_and_scores_as_in_eager_torch(device, family):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(3, 2), nn.Sigmoid()).to(device)

    def policy_at(obs):
        return FAMILIES[family](0.7 + 3 * network(obs))

    def act(obs):
        policy = policy_at(obs)
        x = policy.rsample()
        return {"action": x[:, :1].tanh(), "x": x, "log_prob": policy.log_prob(x), "entropy": policy.entropy()}

    collector = Collector(make_vec("Pendulum-v1", 64, device=device), act, 64, seed=0, mode="fused")
    batch = collector.collect().reshape(-1)
    with torch.no_grad():
        policy = policy_at(batch["obs"])
        expected = policy.log_prob(batch["x"]), policy.entropy()
        torch.testing.assert_close((batch["log_prob"], batch["entropy"]), expected, rtol=1e-4, atol=1e-4)
        assert_same_distribution(batch["x"] - policy.mean, policy.sample() - policy.mean)
