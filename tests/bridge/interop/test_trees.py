import collections
import dataclasses

import pytest
import torch
from tensordict import TensorDict

from tandemrl.bridge.interop import trees

X = torch.arange(6.0).view(2, 3)


@dataclasses.dataclass
class Scaled:
    obs: torch.Tensor

    def __post_init__(self):
        self.obs = self.obs / 2


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    obs: torch.Tensor
    name: str = "frozen"


@dataclasses.dataclass
class Sized:
    obs: torch.Tensor

    def __post_init__(self):
        self.size = len(self.obs)


class ByGetattr(dict):
    __getattr__ = dict.__getitem__


class OwnDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Doubling(collections.namedtuple("Doubling", "obs")):
    def __new__(cls, obs):
        return super().__new__(cls, 2 * obs)


class Labelled(list):
    def __init__(self, obs, label):
        super().__init__([obs])
        self.label = label

    @property
    def obs(self):
        return self[0] * self.label


@pytest.mark.parametrize(
    "container",
    [Scaled(X), Frozen(X), Sized(X), ByGetattr(obs=X), OwnDict(obs=X), Doubling(X), Labelled(X, 3)],
    ids=lambda container: type(container).__name__,
)
def test_a_container_is_rebuilt_as_it_was(container):
    negated = trees.map_tensors(torch.neg, container)
    assert type(negated) is type(container)
    assert torch.equal(negated.obs, -container.obs)
    assert trees.flatten(negated)[1] == trees.flatten(container)[1]


def test_library_containers_keep_what_sets_them_apart():
    ordered = collections.OrderedDict(a=X, b=X)
    ordered.move_to_end("a")
    batch = TensorDict({"obs": X}, [2], device="cpu", names=["env"])
    tree = ordered, collections.defaultdict(list, a=X), X.max(0), X.shape, batch
    ordered, default, largest, shape, batch = trees.map_tensors(torch.clone, tree)
    assert list(ordered) == ["b", "a"] and default["missing"] == []
    assert largest.indices.tolist() == [1, 1, 1] and shape.numel() == 6
    assert batch.names == ["env"] and batch.device == torch.device("cpu")


def test_a_row_of_a_dataclass_gets_its_own_derived_attributes_or_is_refused():
    @dataclasses.dataclass
    class Both(Scaled):
        def __post_init__(self):
            super().__post_init__()
            self.size = len(self.obs)

    def first_row(container):
        tensors, spec = trees.flatten(container, drop_dims=1)
        return trees.unflatten(spec, [tensor[0] for tensor in tensors])

    assert first_row(Sized(X)).size == 3
    assert torch.equal(first_row(Scaled(X)).obs, X[0] / 2)
    with pytest.raises(ValueError, match="fields or properties"):
        first_row(Both(X))


def test_static_values_are_told_apart_by_type_and_sign():
    assert len({trees.Static(value) for value in (0, 0.0, -0.0, False, float("nan"), float("nan"))}) == 5
