"""Views by a 0-d index, assignments to `.data`, and calls that would read a tensor unseen."""

import pytest
import torch
from torch import nn

from tandemrl import LoweringError, jit


def assert_like_eager(outcome):
    torch.testing.assert_close(outcome(jit), outcome(lambda function: function))


def test_a_ring_buffer_is_written_and_read_at_its_pointer(device):
    def outcome(wrap):
        buffer, pointer = torch.zeros(3, 2, device=device), torch.tensor(0, device=device)

        @wrap
        def add(x):
            slot = buffer[pointer]
            oldest = slot.clone()
            pointer.add_(1).remainder_(3)  # must not move `slot`
            slot.copy_(x)
            buffer[pointer, 0] += 100
            buffer.mul_(2)
            return oldest, slot

        rows = torch.arange(10.0, device=device).reshape(5, 2)
        return [[value.clone() for value in add(row)] for row in rows], buffer

    assert_like_eager(outcome)


def test_gradients_flow_through_a_write_to_such_a_view(device):
    def outcome(wrap):
        weight = nn.Parameter(torch.arange(6.0, device=device).reshape(3, 2))

        @wrap
        def gradient(i):
            y = weight * 2
            y[i].mul_(3)
            y[:, i] += weight[i].sum()
            return torch.autograd.grad(y.square().sum(), weight)

        return [gradient(torch.tensor(i, device=device)) for i in (0, 1, -2)]

    assert_like_eager(outcome)


def test_such_a_view_has_the_strides_that_decide_between_view_and_copy():
    buffer = torch.zeros(2, 3, 2)
    jit(lambda i: (buffer[:, i].contiguous().add_(1), buffer[i].contiguous().add_(10)))(torch.tensor(1))
    assert buffer.sum((1, 2)).tolist() == [0, 60]


def test_ema_weights_swap_in_and_out_through_data(device):
    def outcome(wrap):
        torch.manual_seed(0)
        network = nn.Linear(2, 1).to(device)
        averages = [torch.zeros_like(parameter) for parameter in network.parameters()]

        @wrap
        def with_averages(x):
            backups = [parameter.data for parameter in network.parameters()]
            for parameter, average in zip(network.parameters(), averages, strict=True):
                average.data = 0.5 * average.data + 0.5 * parameter.data
                parameter.data = average
            y = network(x).detach()
            for parameter, backup in zip(network.parameters(), backups, strict=True):
                parameter.data = backup
            return y

        return [with_averages(torch.ones(2, device=device)) for _ in range(3)], network.state_dict(), averages

    assert_like_eager(outcome)


def test_a_flat_vector_becomes_the_parameters():
    network = nn.Linear(2, 1)
    load = jit(lambda vector: nn.utils.vector_to_parameters(vector * 2, network.parameters()))
    for start in (0.0, 5.0):
        load(start + torch.arange(3.0))
    assert nn.utils.parameters_to_vector(network.parameters()).tolist() == [10, 12, 14]


def share(a, b):
    a.data = b.data


def part(a, b):
    a.data = a.data + b


def return_old(a, b):
    old = a.data
    a.data = old + 1
    return old


def shrink(a, b):
    a.data = b[:1] * 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (share, "leaves two tensors sharing memory"),
        (part, "parts two tensors"),
        (return_old, "returns the old data"),
        (shrink, "changes the tensor's shape"),
        (lambda a, b: a.unsqueeze_(0), "reshapes a tensor from outside"),
    ],
)
def test_a_change_of_memory_that_a_copy_cannot_stand_for_is_refused(function, message):
    a = torch.ones(2)
    b = a.view(2) if function is part else torch.zeros(2)
    address = a.data_ptr()
    with pytest.raises(LoweringError, match=rf"test_aliases.py:\d+.*{message}"):
        jit(lambda: function(a, b))()
    assert a.tolist() == [1, 1]
    assert a.data_ptr() == address


HIDDEN_READS = {
    "FloatTensor": lambda x, i: torch.FloatTensor([x.sum()]),
    "Tensor": lambda x, i: torch.Tensor([x.sum()]),
    "LongTensor": lambda x, i: torch.LongTensor([i]),
    "BoolTensor": lambda x, i: torch.BoolTensor([i > 0]),
    "keyword": lambda x, i: torch.tensor(data=[x.sum()]),
    "new": lambda x, i: x.new([x.sum()]),
    "list in a subscript": lambda x, i: x[:, [i, i]],
    "slice": lambda x, i: x[i:],
    "sizes": lambda x, i: x.tensor_split(i[None])[0],
}


@pytest.mark.parametrize("name", HIDDEN_READS)
def test_a_value_read_without_an_op_is_refused(name):
    with pytest.raises(LoweringError, match=r"test_aliases.py:\d+"):
        jit(HIDDEN_READS[name])(torch.ones(2, 2), torch.tensor(1))


def test_weights_that_autocast_has_cached_are_read_anew():
    network, x = nn.Linear(2, 1, bias=False), torch.ones(2)
    fast = jit(lambda x: network(x).detach().float())
    for value in (1.0, 5.0):
        nn.init.constant_(network.weight, value)
        with torch.autocast("cpu"):
            network(x)
            assert fast(x).item() == 2 * value
