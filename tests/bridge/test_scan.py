"""`tandemrl.scan` against loops that are written out in plain torch."""

import contextlib
import copy
import dataclasses
import itertools
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import nn
from torch.utils.checkpoint import checkpoint

from tandemrl import Collector, LoweringError, jit, make_vec, scan

STEPS = 5
slow, long = pytest.mark.slow, pytest.mark.long


def plain_scan(step, carry, inputs):
    """The reference, for inputs and outputs that are a tensor or a tuple of them."""
    outputs = []
    for t in range(len(inputs[0] if isinstance(inputs, tuple) else inputs)):
        carry, output = step(carry, tuple(x[t] for x in inputs) if isinstance(inputs, tuple) else inputs[t])
        outputs.append(output)
    if isinstance(output, tuple):
        return carry, tuple(map(torch.stack, zip(*outputs, strict=True)))
    return carry, None if output is None else torch.stack(outputs)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.norm = nn.Linear(3, 3), nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.start = nn.Parameter(torch.randn(2, 3))

    def step(self, h, x):
        h = (self.a(h) + self.b(x)).tanh()
        return h, h


def compare(case, device="cpu"):
    """Runs `case(scan, net, x)` compiled and as plain loops, on new data each time. Returns what `explain` says."""
    torch.manual_seed(0)
    ours = Net().to(device)
    theirs = copy.deepcopy(ours)
    fast = jit(lambda x: case(scan, ours, x))
    for seed in range(3):
        x = torch.randn(STEPS, 2, 3, device=device)
        effects = []
        for net, function in ((ours, fast), (theirs, lambda x: case(plain_scan, theirs, x))):
            torch.manual_seed(seed)
            net.zero_grad()
            result = function(x.clone())
            grads = {name: p.grad for name, p in net.named_parameters() if p.grad is not None}
            effects.append((result, grads, net.state_dict(), torch.rand(())))
        torch.testing.assert_close(*effects, rtol=1e-4, atol=1e-5)
    return fast.explain()


def backward(*tensors):
    sum(tensor.sin().sum() for tensor in tensors).backward()
    return tensors


def test_the_eager_form():
    inputs = TensorDict({"x": torch.arange(4.0), "flags": {"keep": torch.tensor([1, 1, 0, 1]).bool()}}, [4])
    start = {"total": torch.tensor(0.0)}

    def step(carry, row):
        carry["total"] = carry["total"] * row["flags", "keep"] + row["x"]
        return carry, (TensorDict({"total": carry["total"]}, []), None)

    for function in (lambda: scan(step, start, inputs), jit(lambda: scan(step, start, inputs))):
        carry, (outputs, nothing) = function()
        assert (carry["total"], start["total"], nothing, outputs.batch_size) == (5, 0, None, (4,))
        assert outputs["total"].tolist() == [0, 1, 2, 5]
    assert "4 steps" in function.explain()


@pytest.mark.parametrize("wrap", [lambda function: function, jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("step", "inputs", "message"),
    [
        (lambda c, x: (c, x), torch.ones(0, 2), r"one row or more, but got \(0, 2\)"),
        (lambda c, x: (c, x), (torch.ones(2), torch.ones(3)), r"\(2,\), \(3,\)"),
        (lambda c, x: (c, x), None, "no tensors"),
        (lambda c, x: x, torch.ones(3, 2), r"must return `\(carry, output\)`"),
        (lambda c, x: (c + 1, x if c else None), torch.ones(3), "in the same form"),
        (None, torch.ones(3), "takes a function"),
    ],
)
def test_misuse(wrap, step, inputs, message):
    with pytest.raises(ValueError, match=message):
        wrap(lambda: scan(step, 0, inputs))()


def everything_has_a_gradient(scan, net, x):
    weight = net.a.weight.tanh()  # closed over beside the tensor that it comes from

    def step(carry, row):
        (h, count), (x, reset) = carry, row
        h = (net.a(torch.where(reset, net.start, h)) + h @ weight + x @ net.a.weight.float()).tanh()
        return (h, count + reset.sum()), (h, h > 0, h.exp())

    (h, count), (outputs, signs, _) = scan(step, (net.start, torch.tensor(0).to(x.device)), (net.b(x), x > 0.5))
    return backward(h, outputs), count, signs


def only_the_last_carry_is_used(scan, net, x):
    return backward(scan(net.step, torch.zeros_like(x[0]), x)[0])


def an_unused_weight_keeps_no_gradient(scan, net, x):
    (h, _), _ = scan(lambda c, x: ((net.a(c[0] + x), net.b(c[1] + c[0])), net.start * x), (x[0], x[1]), x)
    return backward(h)


def a_gradient_takes_several_steps_to_arrive(scan, net, x):
    return backward(scan(lambda c, x: ((net.a(x), c[0], c[1]), c[2]), (x[0], x[1], x[2]), x)[1])


def the_carry_is_detached(scan, net, x):
    return backward(*scan(lambda h, x: net.step(h.detach(), x), net.start, x))


def the_carry_is_handed_on_or_is_a_row(scan, net, x):
    carry, outputs = scan(
        lambda c, x: ((c[0], x, net.b.bias), c[0] * c[1] + c[2]), (net.start, x[0], x[0, 0]), net.a(x)
    )
    return backward(*carry, outputs)


def two_scans_and_two_backward_passes(scan, net, x):
    with torch.no_grad():
        h, _ = scan(net.step, net.start, x)
    _, outputs = scan(net.step, h, x)
    _, outputs = scan(lambda _, x: (None, net.a(x)), None, outputs)
    (grad,) = torch.autograd.grad(outputs[-1].sum(), net.b.bias, retain_graph=True)
    outputs.square().sum().backward(inputs=[net.a.weight])
    return grad, outputs


def nested_with_random_numbers(scan, net, x):
    def outer(h, x):
        scale = net.b(x) + torch.randn_like(x)
        h, inner = scan(lambda h, y: ((net.a(F.dropout(h, 0.3)) * scale + y).tanh(), h), h, x.T[..., None])
        return h, inner[torch.randperm(3, device=x.device)] * torch.rand((), device=x.device)

    return backward(*scan(outer, net.start + torch.randn_like(net.start), x)), torch.randn(20, device=x.device)


def samples(scan, net, x):
    def step(h, x):
        action = torch.distributions.Categorical(logits=net.a(h)).sample()
        h = torch.distributions.Normal(net.b(x) + F.one_hot(action, 3), 0.5).rsample().mul_(0.5)
        return h, (h, action)

    _, (outputs, actions) = scan(step, x[0], x)
    return backward(outputs), actions


def rows_are_positions(scan, net, x):
    features = net.b(x)
    return backward(*scan(lambda h, t: net.step(h, features[t]), net.start, torch.arange(STEPS).flip(0)))


def hooks_outside_the_step_run_once(scan, net, x):
    weight = net.a.weight * 1
    weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    return backward(*scan(lambda h, x: (h @ weight + x, h), net.start, x))


def the_first_step_shapes_the_carry(scan, net, x):
    return backward(*scan(lambda total, x: (0.9 * total + net.a(x), x * total), 0.0, x))


def an_output_is_changed_in_place(scan, net, x):
    h, outputs = scan(net.step, net.start, x)
    return backward(h, outputs.mul_(2))


def a_quotient_is_cut_in_the_next_step(scan, net, x):
    return scan(lambda c, x: (x / 41, c.floor()), x[0], (x * 50).round() * 41)


def advantages_without_gradients(scan, net, x):
    def step(advantage, row):
        delta, done = row
        advantage = delta + 0.9 * advantage * ~done
        return advantage, advantage

    with torch.no_grad():
        return scan(step, torch.zeros_like(x[0]), (net.a(x).flip(0), x.flip(0) > 1))[1].flip(0)


def in_inference_mode(scan, net, x):
    with torch.inference_mode():
        return scan(net.step, net.start, x)


def the_rows_are_a_weight(scan, net, x):
    return backward(*scan(net.step, x[0], net.b.weight))


def nothing_is_contiguous(scan, net, x):
    def step(h, x):
        h = (net.a(h) + x[::2].mean(0)).T.contiguous().T
        return h, h.T

    return backward(*scan(step, net.b.bias.expand(2, 3), net.b(x).transpose(0, 1)))


def norms_that_keep_no_statistics(scan, net, x):
    net.eval()
    result = backward(*scan(lambda h, x: net.step(F.layer_norm(net.norm(h), [3]), x), net.start, x))
    net.train()
    return result


def looks_up_and_attends(scan, net, x):
    def step(memory, x):
        query = F.embedding(x.argmax(-1), net.a.weight)
        read = F.scaled_dot_product_attention(query[None], memory[None], memory[None])[0]
        return torch.cat([memory[2:], net.b(read)]), read

    return backward(*scan(step, x[:2].flatten(0, 1), x))


def the_carry_counts_the_steps(scan, net, x):
    def step(carry, x):
        memory, position = carry
        memory = memory.clone()
        memory[position % 2] = net.a(x[0])
        return (memory, position + 1), memory

    (memory, count), outputs = scan(step, (net.start, torch.tensor(0)), x)
    return backward(memory, outputs), count


def the_step_is_jitted(scan, net, x):
    return backward(*scan(net.step if scan is plain_scan else jit(net.step), net.start, x))


def gradients_add_up_over_chunks(scan, net, x):
    h = net.start
    for chunk in x.split(3):
        h, outputs = scan(net.step, h, chunk)
        backward(outputs)
        h = h.detach()
    return h


def the_step_uses_the_inputs_and_the_first_carry_too(scan, net, x):
    features = net.b(x)
    return backward(*scan(lambda h, x: net.step(h * net.start, x + features.mean(0)), net.start, features))


def a_row_and_the_carry_are_empty(scan, net, x):
    def step(carry, row):
        h, _ = net.step(carry[0], torch.cat([*row, carry[1]], -1))
        return (h, row[1]), h

    return backward(scan(step, (net.start, x[0, :, :0]), (x, x[..., :0]))[1])


@pytest.mark.parametrize(
    "case",
    [
        everything_has_a_gradient,
        pytest.param(an_unused_weight_keeps_no_gradient, marks=slow),
        pytest.param(nested_with_random_numbers, marks=slow),
        pytest.param(the_first_step_shapes_the_carry, marks=slow),
        advantages_without_gradients,
        pytest.param(the_rows_are_a_weight, marks=slow),
        pytest.param(in_inference_mode, marks=long),
        pytest.param(nothing_is_contiguous, marks=slow),
        pytest.param(norms_that_keep_no_statistics, marks=long),
        pytest.param(looks_up_and_attends, marks=long),
        pytest.param(the_carry_counts_the_steps, marks=slow),
        pytest.param(the_step_is_jitted, marks=long),
        pytest.param(gradients_add_up_over_chunks, marks=long),
        pytest.param(the_step_uses_the_inputs_and_the_first_carry_too, marks=long),
        pytest.param(a_row_and_the_carry_are_empty, marks=long),
        pytest.param(only_the_last_carry_is_used, marks=slow),
        pytest.param(a_gradient_takes_several_steps_to_arrive, marks=slow),
        pytest.param(the_carry_is_detached, marks=slow),
        pytest.param(the_carry_is_handed_on_or_is_a_row, marks=slow),
        pytest.param(two_scans_and_two_backward_passes, marks=slow),
        pytest.param(samples, marks=slow),
        pytest.param(rows_are_positions, marks=slow),
        pytest.param(hooks_outside_the_step_run_once, marks=slow),
        pytest.param(an_output_is_changed_in_place, marks=slow),
        pytest.param(a_quotient_is_cut_in_the_next_step, marks=slow),
    ],
)
def test_a_scan_that_stays_a_loop(case):
    explanation = compare(case)
    assert "Loops" in explanation and "Unrolled" not in explanation


def a_counter_changes_one_late_step(scan, net, x):
    counter = itertools.count()
    return scan(lambda h, x: (h + x * (2 if next(counter) == 3 else 1), None), x[0], x)[0]


def each_step_has_its_own_layer(scan, net, x):
    layers = iter([net.a, net.a, net.a, net.b, net.a])
    return scan(lambda h, x: (next(layers)(h), None), x[0], x)[0]


def one_late_step_writes_to_a_weight(scan, net, x):
    def step(h, x):
        if next(counter) == 3:
            net.norm.running_mean.add_(1)
        return h + x, None

    counter = itertools.count()
    return scan(lambda h, _: scan(step, h, x[:2]), x[0], x[:3])[0]


def one_late_step_has_no_gradients(scan, net, x):
    def step(h, x):
        with torch.no_grad() if next(counter) == 3 else contextlib.nullcontext():
            return net.step(h, x)

    counter = itertools.count()
    return backward(*scan(step, net.start, x))


def appends_to_a_list(index):
    def case(scan, net, x):
        seen = []
        scan(lambda h, x: (h + x, seen.append(h * 2)), x[0], x)
        return seen[index]

    return case


def batch_norm(scan, net, x):
    return scan(lambda h, x: (net.norm(h + x), None), x[0], x)[0]


def the_carry_is_changed_in_place(scan, net, x):
    return scan(lambda total, x: (total.add_(x), None), x[0], x[1:])[0], x


def the_last_carry_is_a_row_that_is_changed(scan, net, x):
    last, _ = scan(lambda _, x: (x, None), x[0], x)
    x.mul_(2)
    return last


def the_carry_grows(scan, net, x):
    return scan(lambda h, x: (torch.cat([h, x]), h.sum()), x[0], x)


def a_constant_row_is_read(scan, net, x):
    return scan(lambda h, t: (h + x[: int(t)].sum(0), None), x[0], torch.arange(3))[0]


def a_hook_in_the_step(scan, net, x):
    def step(h, x):
        h = net.a(h) + x
        h.register_hook(lambda grad: grad / 2)
        return h, h

    return backward(*scan(step, net.start, x[:3]))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: -grad)


def a_custom_gradient(scan, net, x):
    return backward(*scan(lambda h, x: (h * Reversed.apply(net.start) + x, h), x[0], x[:3]))


def a_gradient_penalty(scan, net, x):
    h, _ = scan(net.step, net.start, x[:3])
    return backward(*torch.autograd.grad(h.sum(), net.start, create_graph=True))


def checkpointed(scan, net, x):
    return backward(checkpoint(lambda x: scan(net.step, net.start, x)[0], x[:3], use_reentrant=False))


def separate_passes_through_separate_outputs(scan, net, x):
    one, other = net.a(x[0]).tanh(), net.b(x[0]).tanh()
    _, outputs = scan(lambda _, x: (None, (x * one, x * other)), None, x[:3])
    return [backward(output) for output in outputs]


def the_step_learns(scan, net, x):
    optimizer = torch.optim.SGD(net.parameters(), 0.1)

    def step(_, x):
        optimizer.zero_grad()
        backward(net.a(x))
        optimizer.step()
        return None, net.a.bias.detach().clone()

    return scan(step, None, x[:3])[1]


def each_step_has_its_own_array(scan, net, x):
    arrays = iter(np.arange(STEPS, dtype=np.float32)[:, None])
    return scan(lambda h, x: (h * torch.from_numpy(next(arrays)) + x, None), x[0], x)[0]


def the_carry_counts_in_python(scan, net, x):
    return scan(lambda carry, x: ((carry[0] + 0.9 ** carry[1] * x, carry[1] + 1), None), (x[0], 0), x)[0]


def mapped_over_a_batch(scan, net, x):
    return backward(*torch.func.vmap(lambda x: scan(net.step, x[0], x), in_dims=1)(x[:3]))


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (a_counter_changes_one_late_step, "same torch calls"),
        (each_step_has_its_own_layer, "same torch calls"),
        (one_late_step_writes_to_a_weight, "same torch calls"),
        (appends_to_a_list(0), "leaves its step"),
        (appends_to_a_list(3), "leaves its step"),
        (the_carry_is_changed_in_place, "in place"),
        (the_last_carry_is_a_row_that_is_changed, "shares memory"),
        (the_carry_grows, "changes its shape"),
        (a_constant_row_is_read, "value to Python"),
        (each_step_has_its_own_array, "same torch calls"),
        (the_carry_counts_in_python, "Python values"),
        pytest.param(the_step_learns, "takes gradients", marks=long),
        pytest.param(mapped_over_a_batch, "torch.func", marks=long),
        pytest.param(one_late_step_has_no_gradients, "same torch calls", marks=slow),
        pytest.param(batch_norm, "in place", marks=slow),
        pytest.param(a_hook_in_the_step, "hooks", marks=slow),
        pytest.param(a_custom_gradient, "autograd.Function", marks=slow),
        pytest.param(a_gradient_penalty, "differentiated again", marks=slow),
        pytest.param(checkpointed, "", marks=long),
        pytest.param(separate_passes_through_separate_outputs, "", marks=slow),
    ],
)
def test_a_scan_that_is_unrolled(case, reason):
    assert reason in compare(case).split("Unrolled scans")[1]


def test_weights_that_only_the_step_names_and_whose_gradients_add_up():
    net = Net()

    def step(h, x):
        return net.step(h, x)

    def function(scan, x):
        backward(*scan(step, x[0], x))

    fast, inputs, grads = jit(lambda x: function(scan, x)), torch.randn(3, STEPS, 2, 3), []
    for form in (fast, lambda x: function(plain_scan, x)):
        net.zero_grad()
        for x in inputs:
            form(x)
        grads.append([p.grad.clone() for p in (*net.a.parameters(), *net.b.parameters())])
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5)
    assert "Unrolled" not in fast.explain()


def test_a_single_row_needs_no_loop():
    assert "Loops" not in compare(lambda scan, net, x: scan(net.step, net.start, x[:1]))


@slow
def test_a_carry_of_nested_containers():
    @dataclasses.dataclass
    class State:
        memory: TensorDict
        extras: dict

    def step(state, row):
        h, _ = net.step(state.memory["h"], row["x"])
        return State(TensorDict({"h": h}, [2]), {"steps": [state.extras["steps"][0] + 1], "name": "a"}), {"h": h}

    def function(x):
        start = State(TensorDict({"h": net.start}, [2]), {"steps": [torch.tensor(0)], "name": "a"})
        state, outputs = scan(step, start, TensorDict({"x": x}, [STEPS, 2]))
        return state, torch.autograd.grad(outputs["h"].sum(), [net.start, net.a.weight])

    net, fast, x = Net(), jit(function), torch.randn(STEPS, 2, 3)
    state, grads = fast(x)
    h, outputs = plain_scan(net.step, net.start, x)
    expected = torch.autograd.grad(outputs.sum(), [net.start, net.a.weight])
    torch.testing.assert_close((state.memory["h"], grads), (h, expected))
    assert state.extras == {"steps": [STEPS], "name": "a"}
    assert "Unrolled" not in fast.explain()


@long
def test_a_scan_follows_what_changes_between_calls():
    net, dropout = Net(), nn.Dropout(0.5)

    def function(scan, x):
        net.zero_grad()
        results = backward(*scan(lambda h, x: net.step(dropout(h), x), net.start, x))
        return results, {name: p.grad for name, p in net.named_parameters() if p.grad is not None}

    def check(steps):
        x, results = torch.randn(steps, 2, 3), []
        for form in (fast, lambda x: function(plain_scan, x)):
            torch.manual_seed(0)
            results.append(form(x))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)

    fast = jit(lambda x: function(scan, x))
    check(4)
    net.load_state_dict(Net().state_dict())
    check(4)
    check(2)
    dropout.eval()
    check(4)
    net.a.requires_grad_(False)
    check(4)


@long
def test_autocast_around_a_scan():
    net = Net()

    def function(scan, x):
        with torch.autocast("cpu", torch.bfloat16):
            outputs = scan(net.step, net.start, x)[1]
        return outputs, torch.autograd.grad(outputs.float().sum(), net.a.weight)

    fast, x = jit(lambda x: function(scan, x)), torch.randn(STEPS, 2, 3)
    for _ in range(2):
        torch.testing.assert_close(fast(x), function(plain_scan, x), rtol=0.05, atol=0.05)
        net.load_state_dict(Net().state_dict())
    assert "Unrolled" not in fast.explain()


@pytest.mark.parametrize("delay", [1, pytest.param(2, marks=slow)])
def test_a_last_carry_that_nothing_uses_is_not_differentiated(delay):
    """The root of 0 has an infinite derivative, and a gradient of 0 times that would be NaN."""
    weight = torch.ones((), requires_grad=True)

    def step(carry, x):
        return ((weight * x).sqrt(), *carry[:-1]), carry[-1]

    def function(x):
        return torch.autograd.grad(scan(step, (weight,) * delay, x)[1].sum(), weight)[0]

    fast, x = jit(function), torch.tensor([1.0] * 4 + [0.0] * delay)
    assert fast(torch.ones(4 + delay)) == fast(x) == function(x) == delay + 2
    assert "Unrolled" not in fast.explain()


def test_a_long_unrolled_scan_warns_with_its_reason():
    def total(x):
        return scan(lambda total, x: (total.add_(x * x * x * x * x), None), torch.zeros(()), x)[0]

    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning, match=r"60 steps .* in place"):
        jit(total)(torch.ones(60))


def test_what_no_function_may_do_is_refused_in_a_step():
    seen, x = [], torch.ones(3)
    with pytest.raises(LoweringError, match="changes `seen`"):
        jit(lambda x: scan(lambda c, x: (c + x, seen.append(1)), x[0], x))(x)
    assert seen == []
    with pytest.raises(LoweringError, match=r"test_scan.py.*hands a tensor's value to Python"):
        jit(lambda x: scan(lambda c, x: (c + x.item(), None), x[0], x))(x)


def test_a_python_value_in_the_step_is_guarded_or_audited(tmp_path):
    config, file = {"gamma": 0.5}, tmp_path / "bonus"
    file.write_text("0")

    def step(total, x):
        return config["gamma"] * total + x + float(file.read_text()), None

    fast = jit(lambda x: scan(step, x[0], x)[0])
    assert fast(torch.ones(2)) == 1.75
    config["gamma"] = 2.0
    assert fast(torch.ones(2)) == 7
    file.write_text("1")
    with pytest.raises(LoweringError, match=r"no longer does what was compiled.*read_text"):
        fast(torch.ones(2))


def test_a_bad_index_in_a_late_step_raises():
    table = torch.ones(2)
    fast = jit(lambda index: scan(lambda _, i: (None, table[i]), None, index))
    fast(torch.zeros(4, 1).long())
    with pytest.raises(IndexError, match="The index 9 "):
        fast(torch.tensor([[0], [0], [0], [9]]))


def test_rounds_of_recurrent_updates(device):
    def learner(scan):
        torch.manual_seed(0)
        cell = nn.GRUCell(3, 4).to(device)
        optimizer = torch.optim.SGD(cell.parameters(), 0.1)

        def step(h, row):
            x, keep = row
            h = cell(x + 0.1 * torch.randn_like(x) * torch.rand_like(x) * noise, h * keep)
            return h, h

        def update(x, keep):
            loss = scan(step, x.new_zeros(2, 4), (x, keep))[1].square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return cell, update

    from tandemrl.bridge.interop.devices import is_asynchronous

    noise = 0 if is_asynchronous(torch.device(device)) else 1  # there, the rows draw in another order
    x, keep = torch.randn(3, 20, 2, 3, device=device), torch.rand(3, 20, 2, 1, device=device) > 0.2
    ours, update = learner(scan)
    losses = jit(update).scan(x, keep)
    theirs, update = learner(plain_scan)
    torch.testing.assert_close(losses, torch.stack(list(map(update, x, keep))))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@slow
def test_a_scan_in_a_fused_policy():
    layer = nn.Linear(4, 4)

    def policy(obs):
        def step(h, _):
            return layer(h).tanh(), torch.randn(3) + torch.rand(3)

        h, noise = scan(step, obs, torch.arange(3))
        return {"action": h[:, :2].argmax(-1), "h": h, "noise": noise.T}

    batch = Collector(make_vec("CartPole-v1", 3, device="cpu"), policy, 4, seed=0, mode="fused").collect()
    torch.testing.assert_close(batch["h"], layer(layer(layer(batch["obs"]).tanh()).tanh()).tanh())
    assert len(batch["noise"].unique()) == batch["noise"].numel()


@long
def test_a_recurrent_layer_in_a_fused_policy_with_memory():
    gru = nn.GRU(1, 2, batch_first=True)

    def policy(obs, carry):
        state = gru(obs[..., None], carry[None])[1][0]
        return {"action": state.argmax(-1), "state": state, "carry": state}

    def collect(mode):
        envs = make_vec("CartPole-v1", 3, device="cpu")
        return Collector(envs, policy, 30, seed=0, mode=mode, carry=torch.zeros(3, 2)).collect()["state"]

    torch.testing.assert_close(collect("fused"), collect("stepwise"), rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.LSTM(3, 4), (6, 2, 3)),
        pytest.param(lambda: nn.LSTM(3, 4, bias=False, proj_size=2, bidirectional=True), (6, 3), marks=slow),
        pytest.param(lambda: nn.GRU(3, 4, 2, batch_first=True, dropout=0.5), (2, 6, 3), marks=slow),
        pytest.param(lambda: nn.RNN(3, 4, 2, bidirectional=True, dropout=0.5), (6, 2, 3), marks=long),
        pytest.param(lambda: nn.GRU(3, 4, 2, dropout=0.5).eval(), (6, 3), marks=long),
        pytest.param(lambda: nn.RNN(3, 4, nonlinearity="relu", bias=False), (6, 3), marks=long),
    ],
)
def test_recurrent_layers_are_loops(build, shape):
    module = build()

    def function(x):
        outputs, state = module(x, module(x)[1] if isinstance(module, nn.LSTM) else None)
        last = state[1] if isinstance(module, nn.LSTM) else state
        return outputs, state, torch.autograd.grad(outputs.sin().sum() + last.sum(), list(module.parameters()))

    fast = jit(function)
    for seed in range(2):
        x, results = torch.randn(shape), []
        for form in (fast, function):
            torch.manual_seed(seed)
            results.append(form(x))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert "6 steps" in fast.explain() and "Unrolled" not in fast.explain()


@pytest.mark.parametrize("inner_steps", [pytest.param(1, marks=slow), pytest.param(3, marks=long)])
def test_a_recurrent_layer_in_a_step(inner_steps):
    lstm = nn.LSTM(3, 4, 2, dropout=0.5)

    def step(state, row):
        x, keep = row
        outputs, state = lstm(x, (state[0] * keep, state[1] * keep))
        return state, outputs

    def function(scan, x, keep):
        state, outputs = scan(step, (torch.zeros(2, 2, 4),) * 2, (x, keep))
        return state, outputs, torch.autograd.grad(outputs.sin().sum(), list(lstm.parameters()))

    fast = jit(lambda *inputs: function(scan, *inputs))
    for seed in range(2):
        inputs, results = (torch.randn(4, inner_steps, 2, 3), torch.rand(4, 2, 1) > 0.3), []
        for form in (fast, lambda *inputs: function(plain_scan, *inputs)):
            torch.manual_seed(seed)
            results.append(form(*inputs))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert "4 steps" in fast.explain() and "Unrolled" not in fast.explain()


@long
def test_a_gradient_penalty_through_a_recurrent_layer():
    gru = nn.GRU(3, 4)

    def function(x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(gru(x)[0].sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(gru.parameters()))

    fast, x = jit(function), torch.randn(3, 2, 3)
    torch.testing.assert_close(fast(x), function(x), rtol=1e-4, atol=1e-5)
    assert "differentiated again" in fast.explain()


@slow
def test_a_recurrent_layer_has_as_many_ops_at_any_length():
    def ops(steps):
        fast = jit(lambda x: gru(x)[0])
        fast(torch.randn(steps, 3))
        return fast.explain().partition("Ops")[2].partition("Guards")[0]

    gru = nn.GRU(3, 4)
    assert ops(4) == ops(64)
