"""Ordinary torch code on which a compiled program easily differs from eager torch, each with its right value."""

import numpy as np
import pytest
import torch
from torch import nn

from tandemrl import LoweringError, jit


def test_a_write_through_a_0d_index():
    buffer, pointer = torch.zeros(2, 2), torch.tensor(0)
    add = jit(lambda x: buffer[pointer].copy_(x))
    add(torch.ones(2))
    pointer += 1
    add(torch.full((2,), 2.0))
    assert buffer.tolist() == [[1, 1], [2, 2]]


def test_the_floor_of_an_exact_quotient():
    fast = jit(lambda x: (x / 41).floor())
    fast(torch.rand(2))
    assert fast(torch.tensor([41.0, 82.0])).tolist() == [1, 2]


def test_an_infinity_stays_in_its_own_pooling_window():
    fast, x = jit(lambda x: nn.functional.avg_pool2d(x, 2)), torch.ones(1, 2, 4)
    fast(x)
    x[0, 0, 0] = torch.inf
    assert fast(x).flatten().tolist() == [torch.inf, 1]


def test_weights_that_are_swapped_out_and_back_through_data():
    weight, average = nn.Parameter(torch.tensor([1.0, 2.0])), torch.tensor([5.0, 5.0])

    @jit
    def with_average(x):
        backup = weight.data
        weight.data = average
        y = (weight * x).sum()
        weight.data = backup
        return y

    assert [with_average(torch.ones(2)).item() for _ in range(2)] == [10, 10]
    assert weight.tolist() == [1, 2] and average.tolist() == [5, 5]


@pytest.mark.parametrize("construct", [torch.FloatTensor, torch.Tensor, lambda data: torch.tensor(data=data)])
def test_a_constructor_that_reads_tensors_on_the_host_is_refused(construct):
    with pytest.raises(LoweringError, match=r"test_eager_semantics.py:\d+"):
        jit(lambda x: construct([x.sum()]))(torch.ones(2))


def test_weights_that_autocast_has_cached():
    layer, x = nn.Linear(2, 1, bias=False), torch.ones(2)
    fast = jit(lambda x: layer(x).detach().float())
    for value in (1.0, 5.0):
        nn.init.constant_(layer.weight, value)
        with torch.autocast("cpu"):
            layer(x)
            assert fast(x).item() == 2 * value


def test_radam_through_its_warm_up():
    def weights(wrap):
        torch.manual_seed(0)
        layer = nn.Linear(2, 1)
        optimizer = torch.optim.RAdam(layer.parameters(), 0.1)

        @wrap
        def update(x):
            optimizer.zero_grad()
            layer(x).square().sum().backward()
            optimizer.step()

        for _ in range(8):
            update(torch.ones(2))
        return layer.weight

    torch.testing.assert_close(weights(jit), weights(lambda function: function), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("call", [lambda f, x: f(x), lambda f, x: f.scan(x[None])], ids=["call", "scan"])
@pytest.mark.parametrize("through_data", [False, True])
def test_autograd_counts_the_writes_that_it_counts_in_eager_torch(call, through_data):
    weight = nn.Parameter(torch.ones(1))

    @jit
    @torch.no_grad()
    def grow(x):
        (weight.data if through_data else weight).add_(x)

    for _ in range(3):  # The first two calls also run in torch.
        call(grow, torch.zeros(1))
    action = torch.ones(1, requires_grad=True)
    loss = (weight * action).sum()
    call(grow, torch.ones(1))
    if through_data:
        loss.backward()
        assert action.grad == 2
    else:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("set_to_none", "expected"), [(True, [1, 2, 3]), (False, [3, 3, 3])])
def test_a_kept_gradient_changes_only_where_it_does_in_eager_torch(set_to_none, expected, nested):
    weight = torch.zeros((), requires_grad=True)

    @jit
    def update(x):
        if set_to_none:
            weight.grad = None
        elif weight.grad is not None:
            weight.grad.zero_()
        (weight * x).backward()

    call = jit(lambda x: update.scan(x.expand(2))) if nested else update
    kept = []
    for x in (1.0, 2.0, 3.0):
        call(torch.tensor(x))
        kept.append(weight.grad)
    assert [grad.item() for grad in kept] == expected


def test_a_state_dict_keeps_its_values_when_the_weights_move_through_data():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(layer.weight)

    @jit
    def move(x):
        layer.weight.data = layer.weight.data + x

    saved = []
    for _ in range(3):
        saved.append(layer.state_dict())
        move(torch.ones(1))
    assert [state["weight"].item() for state in saved] == [0, 1, 2] and layer.weight == 3


def test_a_large_array_that_is_an_argument_is_followed():
    fast, array = jit(lambda array: torch.as_tensor(array[:1]) + 1), np.zeros(1 << 19, np.float32)
    for value in range(4):
        array[0] = value
        assert fast(array) == value + 1
