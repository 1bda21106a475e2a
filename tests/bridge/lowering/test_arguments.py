"""Arguments reach a jitted function as they were, and what it does to them reaches the caller."""

import dataclasses

import pytest
import torch
from tensordict import TensorDict, lazy_stack, tensorclass
from tensordict.nn import TensorDictModule

from tandemrl import jit


@dataclasses.dataclass
class Pixels:
    obs: torch.Tensor

    def __post_init__(self):
        self.obs = self.obs / 255


class AttrDict(dict):
    __getattr__ = dict.__getitem__


@tensorclass
class Transition:
    obs: torch.Tensor


@pytest.mark.parametrize("method", ["__call__", "scan"])
@pytest.mark.parametrize(
    "make",
    [lambda x: Pixels(255 * x), lambda x: AttrDict(obs=x), lambda x: Transition(x, batch_size=[2])],
    ids=["dataclass with __post_init__", "dict subclass", "tensorclass"],
)
def test_an_argument_keeps_its_class_and_its_values(make, method):
    fast = getattr(jit(lambda batch: batch.obs * 2), method)
    for value in (1.0, 3.0):
        assert fast(make(torch.full((2,), value))).tolist() == [2 * value] * 2


def test_tensordicts_that_are_stacked_lazily_or_hold_text():
    rows = [TensorDict(obs=torch.tensor(value)) for value in (1.0, 2.0)]
    fast = jit(lambda batch: batch["obs"] * 2)
    assert fast(lazy_stack(rows)).tolist() == [2, 4]
    assert fast(TensorDict(obs=torch.ones(2), name="text", batch_size=[2])).tolist() == [2, 2]


def test_assignments_to_an_arguments_containers_reach_the_caller():
    def function(batch, pixels, log):
        batch["double"] = batch.pop("obs") * 2
        pixels.obs = pixels.obs + 1
        log.append(pixels.obs.sum())

    fast = jit(function)
    for value in (1.0, 2.0):
        kept = torch.zeros(2)
        batch, pixels, log = {"obs": torch.tensor(value), "kept": kept}, Pixels(torch.full((2,), 255 * value)), []
        fast(batch, pixels, log)
        assert batch.keys() == {"kept", "double"} and batch["double"] == 2 * value and batch["kept"] is kept
        assert pixels.obs.tolist() == [value + 1] * 2 and log == [2 * value + 2]


def test_a_tensordict_module_writes_its_output_into_the_callers_batch():
    batch = TensorDict(obs=torch.ones(2), batch_size=[2])
    jit(TensorDictModule(torch.neg, ["obs"], ["action"]))(batch)
    assert batch["action"].tolist() == [-1, -1]


def double(first, second):
    first.mul_(2)
    return second.mul_(2).sum()


def test_a_tensor_that_is_passed_twice_is_one_tensor():
    fast, x = jit(double), torch.ones(2)
    assert fast(x, torch.ones(2)) == 4
    assert fast(x, x) == 16 and x.tolist() == [8, 8]


def test_views_may_overlap_if_they_are_only_read_and_be_written_if_they_do_not():
    x = torch.arange(6.0)
    assert jit(torch.sub)(x[1:], x[:-1]).tolist() == [1] * 5
    jit(double)(*x.view(3, 2).unbind(1))
    assert x.tolist() == [0, 2, 4, 6, 8, 10]


@pytest.mark.parametrize("first_call", [True, False])
def test_overlapping_arguments_that_are_written_to_are_refused(first_call):
    fast, x = jit(double), torch.ones(3)
    if not first_call:
        fast(torch.ones(2), torch.ones(2))
    with pytest.raises(ValueError, match=r"overlaps.*Pass a clone"):
        fast(x[:-1], x[1:])
    with pytest.raises(ValueError, match=r"overlaps.*Pass a clone"):
        fast.scan(x.unfold(0, 2, 1), torch.ones(2, 2))
    assert x.tolist() == [1, 1, 1]


def test_writing_to_an_argument_that_is_also_read_by_another_name_is_refused():
    table = torch.ones(2)
    fast = jit(lambda x: x.add_(1) + table)
    assert fast(torch.ones(2)).tolist() == [3, 3]
    with pytest.raises(ValueError, match="Pass a clone"):
        fast(table)
