"""Where eager torch raises on a value or needs 64 bits, a compiled call raises. Elsewhere it gives torch's result."""

import random
import resource

import pytest
import torch
import torch.nn.functional as F
from probes import Counter
from scipy import stats
from tensordict import TensorDict
from torch import tensor
from torch.distributions import Categorical, MultivariateNormal, Normal

from tandemrl import Collector, LoweringError, ReplayBuffer, RunError, jit, make_vec, vmap
from tandemrl.bridge.lowering.capture.dispatch_mode import Recorder
from tandemrl.bridge.lowering.capture.intercept import portable_ops
from tandemrl.bridge.lowering.emit.assertions import with_assertions
from tandemrl.bridge.lowering.emit.ranges import Ranges

HERE = r"test_assertions.py:\d+"
ROW, ONE, EYE = torch.arange(4.0), torch.ones(1), torch.eye(2)
BYTES = torch.zeros(4, dtype=torch.uint8)
NAN = float("nan")


def written(x, index):
    x[index] = 1
    return x


# Each has a function, an argument that is right, and those on which torch raises.
INDICES = {
    "subscript": (lambda i: ROW[i], [-4], [4], [-5]),
    "0-d subscript": (lambda i: ROW[i[0]], [3], [4], [-5]),
    "write": (lambda i: written(ROW.clone(), i), [-1], [4], [-5]),
    "0-d write": (lambda i: written(ROW.clone(), i[0]), [3], [4]),
    "second axis": (lambda i: ROW.view(1, 4)[:, i], [3], [4]),
    "narrow": (lambda i: ROW.narrow(0, i[0], 2), [-2], [3], [-1]),
    "gather": (lambda i: ROW.gather(0, i), [3], [4], [-1]),
    "index_select": (lambda i: ROW.index_select(0, i), [0], [4], [-1]),
    "take": (lambda i: ROW.take(i), [-4], [4], [-5]),
    "put": (lambda i: ROW.put(i, ONE), [-4], [4]),
    "scatter": (lambda i: ROW.scatter(0, i, 1.0), [3], [4], [-1]),
    "scatter_add": (lambda i: ROW.scatter_add(0, i, ONE), [3], [4]),
    "index_add": (lambda i: ROW.clone().index_add_(0, i, ONE), [3], [4], [-1]),
    "index_copy": (lambda i: ROW.index_copy(0, i, ONE), [3], [4], [-1]),
    "index_fill": (lambda i: ROW.index_fill(0, i, 1), [-1], [4]),
    "embedding": (lambda i: F.embedding(i, EYE), [1], [2], [-1]),
    "one_hot": (lambda i: F.one_hot(i, 3), [2], [3], [-1]),
    "cross_entropy": (lambda i: F.cross_entropy(ROW[None], i, reduction="sum"), [-100], [4], [-1]),
}
OTHER_VALUES = {
    "floor division": (lambda i: 7 // i, [-2], [0]),
    "remainder": (lambda i: 7 % i, [-2], [0]),
    "inverse": (lambda x: torch.linalg.inv(EYE * x), [2.0], [0.0]),
    "solve": (lambda x: torch.linalg.solve(EYE * x, EYE), [2.0], [0.0]),
    "cholesky": (lambda x: torch.linalg.cholesky(EYE * x), [2.0], [-1.0]),
    "check_errors": (lambda x: torch.linalg.inv_ex(EYE * x, check_errors=True)[0], [2.0], [0.0]),
    "cross entropy": (lambda x: F.binary_cross_entropy(x, ONE), [0.5], [1.5], [NAN]),
    "variance": (lambda x: F.gaussian_nll_loss(ONE, ONE, x), [0.5], [-1.0]),
    "bernoulli": (lambda x: torch.bernoulli(x), [1.0], [1.5]),
    "deviation": (lambda x: torch.normal(ONE, x), [0.0], [-1.0]),
    "weights": (lambda x: torch.multinomial(x, 1), [0.0, 2.0], [0.0, 0.0], [-1.0, 2.0], [NAN, 1.0]),
    "too few values": (lambda x: ROW.masked_scatter(x < ROW, ONE), [2.5], [0.5]),
    "fill": (lambda i: BYTES.masked_fill(ROW > 1, i[0]), [255], [256], [-256]),
    "assertion": (lambda x: (torch._assert_async(x[0] > 0, "It is too low."), x)[1], [1.0], [0.0]),
    "scale": (lambda x: Normal(ONE, x).log_prob(ONE), [1.0], [0.0], [NAN]),
    "support": (lambda x: Categorical(logits=ROW).log_prob(x), [1.0], [1.5]),
    "covariance": (lambda x: MultivariateNormal(ROW[:2], EYE * x).entropy(), [1.0], [-1.0]),
}


@pytest.mark.parametrize("cases", [INDICES, OTHER_VALUES], ids=["indices", "other values"])
def test_a_call_raises_where_torch_does_and_names_the_line(cases):
    def all_cases(arguments):
        return {name: cases[name][0](argument) for name, argument in arguments.items()}

    fast = jit(all_cases)
    right = {name: tensor(case[1]) for name, case in cases.items()}
    torch.testing.assert_close(fast(right), all_cases(right))
    for name, (function, _, *wrong) in cases.items():
        for argument in map(tensor, wrong):
            with pytest.raises((IndexError, RuntimeError, ValueError)) as eager:
                function(argument)
            with pytest.raises(eager.type, match=HERE) as compiled:
                fast(right | {name: argument})
            assert f":{function.__code__.co_firstlineno} " in str(compiled.value) or "write" in name


def test_a_distribution_that_is_told_not_to_validate_does_not():
    fast = jit(lambda x: Normal(ONE, x, validate_args=False).log_prob(ONE))
    fast(ONE)
    assert fast(-ONE).isnan()


TABLE = torch.zeros(64, dtype=torch.int64)
# Each has a function, the largest argument for which its result fits in 32 bits, and one for which it does not.
INTEGERS = {
    "per mille": (lambda i: i * 1000 // 10_000_000, 2_147_483, 3_000_000),
    "add": (lambda i: i + 1, 2**31 - 2, 2**31 - 1),
    "subtract": (lambda i: -2 - i, 2**31 - 2, 2**31 - 1),
    "negate": (lambda i: -i, -(2**31) + 1, -(2**31)),
    "power": (lambda i: 2**i, 30, 64),
    "shift": (lambda i: 1 << i, 30, 32),
    "sum": (lambda i: i.int().expand(4).sum(), 2**29 - 1, 2**30),
    "cumsum": (lambda i: i.expand(4).cumsum(0), 2**29 - 1, 2**29),
    "product": (lambda i: i.expand(2).prod(), 46_340, 2**16),
    "dot": (lambda i: i @ i, 46_340, 46_341),
    "from a float": (lambda i: (i * 1024.0).long(), 2**21 - 1, 2**21),
    "scatter_add": (lambda i: TABLE[:2].scatter_add(0, TABLE[:2], i.expand(2)), 2**30 - 1, 2**30),
    "a large table": (lambda i: TABLE.index_put((TABLE[:2],), i, accumulate=True), 2**29, 2**30),
    "a prime modulus": (lambda i: i * 31 % 1009, 2**26, 2**27),
}


def test_an_int64_result_is_torchs_or_the_call_raises():
    def all_cases(arguments):
        return {name: INTEGERS[name][0](argument) for name, argument in arguments.items()}

    fast = jit(all_cases)
    right = {name: tensor([case[1]]) for name, case in INTEGERS.items()}
    torch.testing.assert_close(fast(right), all_cases(right))
    for name, (function, _, too_large) in INTEGERS.items():
        with pytest.raises(RunError, match=rf"test_assertions.py:{function.__code__.co_firstlineno} .*32 bits"):
            fast(right | {name: tensor([too_large])})


@pytest.mark.filterwarnings("ignore:.*64")
def test_so_is_one_that_comes_from_a_float64():
    fast = jit(lambda i: i.double().long())
    assert fast(tensor(2**24 - 1)) == 2**24 - 1
    with pytest.raises(RunError, match="beyond ±16,777,216"):
        fast(tensor(2**24 + 1))


def test_a_hash_of_which_only_the_low_bits_are_kept_may_overflow():
    def hashes(x):
        mixed = ((x * 1_103_515_245) ^ (x << 13)).sum(-1) + 12_345
        return mixed & 0x7FFFFFFF, mixed % 2**20, mixed.int()

    x = torch.arange(1000, 1012).view(3, 4)
    torch.testing.assert_close(jit(hashes)(x), hashes(x))


@pytest.mark.parametrize("function", [lambda x: x.clamp(max=2**40), lambda x: x + torch.randint(2**40, ())])
def test_a_constant_beyond_32_bits_is_refused(function):
    with pytest.raises(LoweringError, match="beyond 32 bits"):
        jit(function)(tensor(1))


def test_a_replay_memorys_large_integer_raises():
    replay = ReplayBuffer(2)
    replay.add(TensorDict({"id": tensor([-5, -5])}, [2]))
    fast = jit(lambda: replay.sample(3)["id"])
    assert fast().tolist() == [-5] * 3
    replay.add(TensorDict({"id": tensor([2**40] * 2)}, [2]))
    with pytest.raises(RunError, match="'id' has an integer beyond"):
        fast()


def test_a_call_that_raises_changes_nothing_and_a_scan_keeps_its_earlier_rows(device):
    table, pointer = torch.zeros(4, device=device), tensor(0, device=device)

    @jit
    def remember(value):
        table[pointer] = value
        pointer.add_(1)

    values = torch.arange(1.0, 8.0, device=device)
    remember(values[0])
    for call in (lambda: remember.scan(values[1:]), lambda: remember(values[0])):
        with pytest.raises(IndexError, match=r"The index 4 is out of range for a size of 4 at .*table\[pointer\]"):
            call()
        assert table.tolist() == [1, 2, 3, 4] and pointer == 4


def test_only_the_rows_that_a_nested_scan_takes_can_raise(device):
    row = ROW.to(device)
    inner = jit(lambda i: row[i])
    fast = jit(lambda count, rows: inner.scan_first(count, rows))
    rows = tensor([[1], [2], [9]], device=device)
    assert fast(tensor(2, device=device), rows).flatten().tolist() == [1, 2, 0]
    with pytest.raises(IndexError, match="The index 9"):
        fast(tensor(3, device=device), rows)


def test_a_fused_policy_raises_at_the_step_that_reads_beyond_its_table():
    collector = Collector(make_vec(Counter(9), 2), lambda obs: ROW[obs.long().flatten()].long() * 0, 3, mode="fused")
    collector.collect()
    with pytest.raises(IndexError, match=HERE):
        collector.collect()


def test_a_member_with_a_bad_index_fails_alone():
    with vmap([lambda i: ROW[i]] * 3) as members:
        members(tensor([[0], [1], [2]]))
        with pytest.warns(RuntimeWarning, match=f"Member 1 has failed.*{HERE}"):
            assert members(tensor([[3], [4], [2]]))[::2].tolist() == [[3], [2]]
    assert list(members.errors) == [1] and isinstance(members.errors[1], IndexError)


def recorded(function, *inputs):
    recorder = Recorder(list(inputs), [])
    with portable_ops(recorder), recorder:
        outputs = function(*inputs)
    return recorder.graph(list(outputs)), [draw.values for draw in recorder.draws], outputs


def test_an_index_that_is_known_to_be_in_range_has_no_assertion():
    def function(q, i):
        best = q.argmax(1, keepdim=True)
        picks = q.gather(1, best), F.one_hot(best, 4), q[torch.randperm(3)], q[torch.randint(3, (5,))]
        return *picks, q[i % 3], q[i.clamp(0, 2)], q[:, q[0].topk(2).indices], q[(q[:, 0] > 0).long()], i // 7

    assert not with_assertions(*recorded(function, torch.randn(3, 4), tensor([1]))[:2]).assertions

    def twice(q, i):
        q = q.clone().requires_grad_()
        return torch.autograd.grad(q.gather(1, i).sum(), q)

    assert len(with_assertions(*recorded(twice, torch.randn(1, 4), tensor([[1]]))[:2]).assertions) == 1


def test_every_value_of_a_random_integer_program_lies_in_its_range():
    steps = [
        *(lambda x, y: x + y, lambda x, y: x - y, lambda x, y: 3 - x, lambda x, y: x * y, lambda x, y: -x),
        *(lambda x, y: x // 3, lambda x, y: x // -3, lambda x, y: x.div(y.abs() + 1, rounding_mode="trunc")),
        *(lambda x, y: x % 5, lambda x, y: x % -5, lambda x, y: x & 6, lambda x, y: x & y, lambda x, y: x.abs()),
        *(lambda x, y: x.clamp(min=y), lambda x, y: x.clamp(max=2), torch.maximum, torch.minimum),
        *(lambda x, y: torch.where(x > y, x, y), lambda x, y: (x <= y).long(), lambda x, y: x.cumsum(0)),
        *(lambda x, y: x.argsort(), lambda x, y: x.add(y, alpha=-2), lambda x, y: written(x.clone(), slice(2))),
    ]
    for seed in range(150):
        chance = random.Random(seed)

        def program(x, y, chance=chance):
            values = [x.clamp(-4, 6), y.clamp(2, 5)]
            for _ in range(4):
                values.append(chance.choice(steps)(*chance.choices(values, k=2)))
            return values

        graph, _, values = recorded(program, torch.arange(-4, 7).repeat(4), torch.arange(2, 6).repeat_interleave(11))
        ranges = Ranges(graph.sizes)
        for node in graph.nodes:
            for ref, found in zip(node.outputs, ranges.results(node), strict=True):
                ranges.write(ref, found)
        for ref, value in zip(graph.outputs, values, strict=True):
            assert ranges.of(ref).low <= value.min() and value.max() <= ranges.of(ref).high, seed


def test_draws_with_replacement_follow_their_weights_in_little_memory():
    torch.manual_seed(0)
    weights = torch.zeros(2, 200_003)
    chosen = tensor([0, 7, 8, 4095, 100_000, 200_002])
    weights[:, chosen] = tensor([[1.0, 2, 3, 4, 5, 5], [10, 1, 1, 1, 1, 6]])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    draws = jit(lambda weights: torch.multinomial(weights, 4000, replacement=True))(weights)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 300 << 10  # Their product has 6 GB.
    for row, own in zip(draws, weights, strict=True):
        counts = row.bincount(minlength=len(own))[chosen]
        assert counts.sum() == 4000 and stats.chisquare(counts, own[chosen] * 200).pvalue > 0.001
