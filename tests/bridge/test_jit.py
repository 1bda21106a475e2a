import copy

import pytest
import torch
from tensordict import TensorDict
from torch import nn

from tandemrl import jit
from tandemrl.bridge.lowering.running import runner as loop


@pytest.fixture
def compilations(monkeypatch):
    calls, real = [], loop.compile_for
    monkeypatch.setattr(loop, "compile_for", lambda *args, **kwargs: calls.append(1) or real(*args, **kwargs))
    return calls


def test_a_scan_runs_its_rows_in_order_and_lengths_that_come_once_share_one_program(device, compilations):
    total = torch.zeros((), device=device)
    fast = jit(lambda x: total.add_(x).clone())
    values = torch.arange(2000.0, device=device) % 7
    results = [fast.scan(values[:1]), fast.scan(values[1:10]), fast.scan(values[10:])]
    assert torch.equal(torch.cat(results), values.cumsum(0))
    assert total == values.sum()
    assert len(compilations) == 1


def test_nested_arguments_and_results_keep_their_form(device):
    def function(batch, pair, *, scale):
        return {"batch": batch.apply(lambda x: x * scale), "sum": (pair[0] + pair[1], None), "rows": len(batch)}

    batch = TensorDict({"a": {"b": torch.arange(6).view(2, 3)}}, [2, 3], device=device)
    pair = torch.ones(2, device=device), torch.arange(2.0, device=device)
    result = jit(function).scan(batch, pair, scale=2)
    assert result["batch"].batch_size == (2, 3) and result["rows"] == 3
    assert torch.equal(result["batch"]["a", "b"], 2 * batch["a", "b"])
    assert result["sum"][0].tolist() == [1, 2] and result["sum"][1] is None


def test_each_static_value_gets_one_program(compilations):
    fast = jit(lambda x, negate: -x if negate else x + 1)
    assert [fast(torch.ones(()), flag).item() for flag in (True, False, True, False)] == [-1, 2, -1, 2]
    assert len(compilations) == 2


def test_a_write_to_an_argument_reaches_the_caller_and_results_stay_as_handed_out():
    fast, x = jit(lambda x: x.mul_(2).sum()), torch.ones(3)
    first, second = fast(x), fast(x)
    assert (first.item(), second.item(), x.tolist()) == (6, 12, [4, 4, 4])


def test_gradients_accumulate_across_calls_as_in_torch():
    weight = nn.Parameter(torch.ones(2))
    fast = jit(lambda x: (weight * x).sum().backward())
    fast.scan(torch.ones(3, 2))
    assert weight.grad.tolist() == [3, 3]
    weight.grad = None
    fast(torch.tensor([1.0, 2.0]))
    assert weight.grad.tolist() == [1, 2]


def test_changing_shapes_compile_again_and_say_so_once():
    fast = jit(lambda x: x.sum())
    with pytest.warns(RuntimeWarning, match="keeps being recorded and compiled again.*shapes") as caught:
        assert [fast(torch.ones(size)).item() for size in range(1, 9)] == list(range(1, 9))
    assert len(caught) == 1


def test_it_decorates_methods_and_nests():
    class Counter:
        def __init__(self):
            self.count = torch.zeros(())

        @jit
        def add(self, x):
            self.count.add_(x)

    one, other = Counter(), Counter()
    jit(lambda x: (one.add(x), one.add.scan(x.expand(2))))(torch.ones(()))
    other.add(torch.ones(()))
    assert (one.count.item(), other.count.item()) == (3, 1)


def test_overrides_and_copies_of_a_jitted_method_stay_their_own():
    class Base:
        shift = 1

        @jit
        def add(self, x):
            return x + self.shift

    class Derived(Base):
        def add(self, x):
            return 10 * super().add(x)

    original, one = Derived(), torch.ones(())
    assert [original.add(one).item() for _ in range(2)] == [20, 20]
    for duplicate in (copy.copy(original), copy.deepcopy(original)):
        duplicate.shift = 2
        assert (duplicate.add(one).item(), original.add(one).item()) == (30, 20)


def test_a_first_call_in_inference_mode_does_not_spoil_later_ones():
    fast = jit(lambda x: x + 0 * torch.rand(()))
    with torch.inference_mode():
        fast(torch.ones(()))
    assert fast(torch.zeros(())) == 0


def test_an_argument_that_is_also_written_state_is_refused():
    total = torch.ones(2)
    with pytest.raises(ValueError, match="Pass a clone"):
        jit(lambda x: total.add_(1) + x)(total)
    assert total.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fast: fast.scan(torch.ones(2), torch.ones(3)), "share a leading axis"),
        (lambda fast: fast.scan(torch.ones(0), 1), "one row or more"),
        (lambda fast: fast(torch.ones(2, requires_grad=True), 1), "requires grad"),
        (lambda fast: fast(torch.tensor(2**40), 1), "does not fit"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(jit(torch.add))


def test_draws_and_results_stay_on_the_devices_that_the_function_names(device):
    weight = torch.ones(3, device=device)
    generator = torch.Generator()
    kind = torch.device(torch.device(device).type)  # "cuda", as CleanRL's scripts have it

    def function(x):
        noise = torch.randn(3, generator=generator).to(kind) + torch.randn(3).to(kind)
        return (weight * x + noise + 0 * torch.rand(3, device=kind)).cpu(), weight * x

    def results(function):
        torch.manual_seed(0), generator.manual_seed(1)
        return [function(torch.full((3,), value, device=device)) for value in (1.0, 2.0)]

    torch.testing.assert_close(results(jit(function)), results(function))


def test_a_recording_lets_go_of_what_the_function_has_finished_with():
    from torch.multiprocessing.reductions import StorageWeakRef

    from tandemrl.bridge.lowering.capture.dispatch_mode import Recorder

    x = torch.ones(8)
    with Recorder([x], []) as recorder:
        first = StorageWeakRef((x + 1).untyped_storage())
        later = [x + 2 for _ in range(20)]
        assert first.expired()
    assert len({node.outputs[0].buffer for node in recorder.graph(later).nodes}) == 21
