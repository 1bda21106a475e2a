"""Python values that a recording would freeze are followed or refused, and a refusal changes nothing."""

import collections
import dataclasses
import itertools
import random
import types

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

from tandemrl import LoweringError, jit

ONE = torch.ones(2)
GAIN = 1.0
step = 0


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.offset, self.hidden = 1.0, torch.zeros(2), torch.zeros(2)

    def forward(self, x):
        return self.gain * x + self.offset

    def remember(self, x):
        self.hidden = self.hidden + x
        return self.hidden


def test_closures_and_globals_are_followed(monkeypatch):
    shift = 0.0
    fast = jit(lambda x: GAIN * x + shift)
    assert fast(ONE).tolist() == [1, 1]
    shift = 10.0
    assert fast(ONE).tolist() == [11, 11]
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    assert fast(ONE).tolist() == [12, 12]


def test_attributes_and_rebound_tensors_are_followed():
    module = Scaled()
    fast = jit(module)
    assert fast(ONE).tolist() == [1, 1]
    module.gain = 3.0
    assert fast(ONE).tolist() == [3, 3]
    module.offset = torch.tensor([1.0, 2.0])
    assert fast(ONE).tolist() == [4, 5]
    module.offset.data = torch.tensor([5.0, 6.0])
    assert fast(ONE).tolist() == [8, 9]
    module.offset.data.copy_(ONE)  # raises no version counter
    assert fast(ONE).tolist() == [4, 4]


def test_values_in_containers_and_arrays_are_followed():
    args = types.SimpleNamespace(options={"gains": [1.0]}, table=np.zeros(2, np.float32))
    fast = jit(lambda x: args.options["gains"][0] * x + torch.as_tensor(args.table))
    assert fast(ONE).tolist() == [1, 1]
    args.options["gains"][0] = 2.0
    assert fast(ONE).tolist() == [2, 2]
    args.table[1] = 5
    assert fast(ONE).tolist() == [2, 7]


@dataclasses.dataclass
class Options:
    g: float = 1.0

    def __float__(self):
        return self.g


class Attributes(dict):
    g = 1.0


def scale(x, **options):
    return x * sum(options.values())


@pytest.mark.parametrize(
    ("holder", "function"),
    [
        (Options(), lambda holder, x: scale(x, **vars(holder))),
        (Options(), lambda holder, x: scale(x, **dataclasses.asdict(holder))),
        (Options(), lambda holder, x: x * float(holder)),
        (Attributes(), lambda holder, x: x * holder.g),
        (lambda: None, lambda holder, x: x * holder.g),
        (collections.UserDict(), lambda holder, x: x * holder["g"]),
    ],
    ids=["vars", "asdict", "special method", "dict subclass", "function attribute", "UserDict"],
)
def test_values_read_in_roundabout_ways_are_followed(holder, function):
    fast = jit(lambda x: function(holder, x))
    for gain in (1.0, 5.0):
        holder.update(g=gain) if isinstance(holder, collections.UserDict) else setattr(holder, "g", gain)
        assert fast(ONE).tolist() == [gain, gain]


@pytest.mark.filterwarnings("error")
def test_values_that_it_never_reads_cause_no_new_recording(monkeypatch):
    weight = nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([weight])

    @jit
    def update():
        optimizer.zero_grad()
        (5 * weight).backward()
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()

    for count in range(10):
        monkeypatch.setitem(globals(), "step", count)
        optimizer.param_groups[0]["lr"] = float(count)
        update()
    assert weight.item() == pytest.approx(-45)


def test_hooks_added_later_are_followed_or_refused():
    weight = nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([weight], 1.0)
    fast = jit(lambda: (optimizer.zero_grad(), (1 * weight).backward(), optimizer.step()))
    fast()
    weight.register_hook(lambda grad: 10 * grad)
    fast()
    assert weight.item() == -11
    optimizer.register_step_post_hook(lambda *args: None)
    with pytest.raises(LoweringError, match="step hooks"):
        fast()


def test_a_flag_left_changed_is_refused_and_put_back():
    layer = nn.Linear(2, 2)
    with pytest.raises(LoweringError, match=r"requires_grad`.*put it back"):
        jit(lambda x: layer.requires_grad_(False)(x))(ONE)
    assert layer.weight.requires_grad


def test_a_generator_of_the_users_keeps_its_stream():
    ours, theirs = (torch.Generator().manual_seed(5) for _ in range(2))
    fast = jit(lambda: torch.rand(3, generator=ours))
    assert all(torch.equal(fast(), torch.rand(3, generator=theirs)) for _ in range(2))


def test_train_and_eval_modes_are_followed():
    dropout = nn.Dropout(0.5)
    fast, x = jit(dropout), torch.ones(1000)
    assert set(fast(x).tolist()) == {0, 2}
    assert not torch.equal(fast(x), fast(x))
    dropout.eval()
    assert torch.equal(fast(x), x)


def test_recording_leaves_no_trace_so_each_call_counts_once():
    total = torch.zeros(2)

    def add_noise():
        return total.add_(torch.randn(2)).clone()

    torch.manual_seed(0)
    expected = [add_noise(), add_noise(), torch.rand(())]
    total.zero_()
    torch.manual_seed(0)
    fast = jit(add_noise)
    torch.testing.assert_close([fast(), fast(), torch.rand(())], expected)


def test_rebinding_a_tensor_is_refused_with_the_remedy():
    module = Scaled()
    before = module.hidden
    with pytest.raises(LoweringError, match=r"self\.hidden.*in place.*carry="):
        jit(module.remember)(ONE)
    assert module.hidden is before and before.tolist() == [0, 0]


def test_a_python_counter_is_refused_and_put_back():
    calls = 0

    def counted(x):
        nonlocal calls
        calls += 1
        return x

    with pytest.raises(LoweringError, match="`calls`"):
        jit(counted)(ONE)
    assert calls == 0


TICKS, GENERATOR = itertools.count(), np.random.default_rng(0)
SPACE, LAZY = gymnasium.spaces.Discrete(1000), nn.LazyLinear(2)
REFUSED = {
    "item": (lambda x: x * x.sum().item(), r"_local_scalar_dense at .*test_guards.py:\d+ \(`\"item\""),
    "branch": (lambda x: x if x.sum() > 0 else -x, r"test_guards.py:\d+ .*torch.where"),
    "numpy": (lambda x: torch.from_numpy(x.numpy()), r"Tensor.numpy at .*test_guards.py:\d+"),
    "tolist": (lambda x: x * x.tolist()[0], r"Tensor.tolist at .*test_guards.py:\d+"),
    "nonzero": (lambda x: x.nonzero(), r"aten.nonzero at .*test_guards.py:\d+.*depends on the data"),
    "mask": (lambda x: x[x > 0], r"aten.index at .*test_guards.py:\d+.*depends on the data"),
    "no rule": (lambda x: torch.special.airy_ai(x), r"airy_ai at .*test_guards.py:\d+.*no JAX rule"),
    "random": (lambda x: x * random.random(), "draws from `random`"),
    "np.random": (lambda x: x * np.random.rand(), "draws from `np.random`"),
    "generator": (lambda x: x * GENERATOR.random(), "draws from `GENERATOR`"),
    "space": (lambda x: x * int(SPACE.sample()), "draws from `SPACE`"),
    "seeding": (lambda x: (torch.manual_seed(3), torch.rand(2))[1], "seeds its generator"),
    "new generator": (lambda x: torch.rand(2, generator=torch.Generator()), "creates a torch.Generator"),
    "lazy": (lambda x: LAZY(x), "Call its module once first"),
    "iterator": (lambda x: x * next(TICKS), r"ran differently at .*test_guards.py:\d+"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_lowered_is_named_and_the_state_is_untouched(name):
    culprit, message = REFUSED[name]
    layer = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(layer.parameters())

    def update(x):
        layer(x + torch.rand(2)).sum().backward()
        optimizer.step()
        return culprit(x)

    weight, stream = layer.weight.clone(), torch.get_rng_state()
    with pytest.raises(LoweringError, match=message):
        jit(update)(ONE)
    assert torch.equal(layer.weight, weight) and layer.weight.grad is None
    assert not optimizer.state and len(optimizer.param_groups) == 1
    assert torch.equal(torch.get_rng_state(), stream)


def test_a_refusal_that_the_function_swallows_still_raises():
    def careless(x):
        try:
            return x * x.sum().item()
        except RuntimeError:
            return x

    with pytest.raises(LoweringError, match="local_scalar"):
        jit(careless)(ONE)


def test_a_result_that_differs_from_torchs_is_caught_on_first_use():
    with pytest.raises(LoweringError, match="differs between torch and JAX"):
        jit(lambda x: x * 1e30 * 1e30 / 1e60)(ONE.double())
