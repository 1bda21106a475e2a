"""Seeded property tests. conftest.py fixes the examples, so every run tries the same ones."""

import copy
import math
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
import tomli_w
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torch import nn

from tandemrl import ReplayBuffer, jit, to_jax, to_torch
from tandemrl._errors import InputError
from tandemrl.experiments.config.agent_files import find_agent
from tandemrl.experiments.config.settings import resolve
from tandemrl.experiments.config.toml_files import read_toml
from tandemrl.experiments.tuning.space import read_space

NARROWED = {torch.int64: torch.int32, torch.float64: torch.float32}
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.half, torch.bfloat16, torch.float32]


@st.composite
def tensors(draw):
    """Of any dtype, and sliced, permuted or expanded at will."""
    shape = draw(st.lists(st.integers(0, 4), max_size=3))
    tensor = (torch.arange(math.prod(shape)) % 7).reshape(shape).to(draw(st.sampled_from([*DTYPES, *NARROWED])))
    tensor = tensor[tuple(slice(draw(st.integers(0, 1)), None, draw(st.integers(1, 2))) for _ in shape)]
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    return tensor.expand(2, *tensor.shape) if draw(st.booleans()) else tensor


TREES = st.recursive(
    tensors(),
    lambda parts: st.lists(parts, max_size=3) | st.tuples(parts, parts) | st.dictionaries(st.text("abz"), parts),
    max_leaves=5,
)


@given(TREES, st.sampled_from([None, True]))
def test_a_round_trip_keeps_nesting_shapes_and_values(tree, copy):
    back = to_torch(to_jax(tree, copy=copy), copy=copy)
    assert jax.tree.structure(back) == jax.tree.structure(tree)
    for found, given_tensor in zip(jax.tree.leaves(back), jax.tree.leaves(tree), strict=True):
        assert found.dtype == NARROWED.get(given_tensor.dtype, given_tensor.dtype)
        assert torch.equal(found.to(given_tensor.dtype), given_tensor)
        assert not (copy and found.numel() and found.data_ptr() == given_tensor.data_ptr())


@given(tensors())
def test_copy_false_shares_the_right_values_or_raises(tensor):
    try:
        array = to_jax(tensor, copy=False)
    except InputError:
        assert tensor.dtype in NARROWED or tensor.storage_offset() or not tensor.is_contiguous()
    else:
        assert not tensor.numel() or array.unsafe_buffer_pointer() == tensor.data_ptr()
        np.testing.assert_array_equal(np.asarray(array).astype(np.float32), tensor.float())


@given(
    st.integers(1, 40),
    st.integers(1, 4),
    st.lists(st.integers(1, 9), min_size=1, max_size=5),
    st.integers(1, 5),
    st.integers(0, 99),
)
def test_replay_samples_are_walks_through_the_latest_transitions(capacity, envs, rollouts, n_step, seed):
    torch.manual_seed(seed)
    count = sum(rollouts) * envs
    rewards, ends, ids = torch.randint(9, (count,)).float(), torch.rand(2, count) < 0.15, torch.arange(count)
    columns = {"obs": ids, "next_obs": ids, "reward": rewards, "terminated": ends[0], "truncated": ends[1]}
    replay = ReplayBuffer(capacity, n_step=n_step, gamma=0.5)
    for rollout in TensorDict(columns, count).reshape(-1, envs).split(rollouts):
        replay.add(rollout)

    expected = set()
    for first in range(max(count - capacity, 0), count):
        walk = [first]
        while len(walk) < n_step and not ends[:, walk[-1]].any() and walk[-1] + envs < count:
            walk.append(walk[-1] + envs)
        total = sum(float(rewards[row]) / 2**ahead for ahead, row in enumerate(walk))
        expected.add((first, walk[-1], total, *ends[:, walk[-1]].tolist(), 0.5 ** len(walk)))
    sample = replay.sample(1000)
    discounts = sample.get("discount", torch.full((1000,), 0.5))
    assert set(zip(*(sample[key].tolist() for key in columns), discounts.tolist(), strict=True)) == expected


class Residual(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).sin() * x.mean(1, keepdim=True)


ACTIVATIONS = [nn.ReLU, nn.Tanh, nn.GELU, nn.SiLU, nn.ELU, nn.Mish, nn.Softplus, nn.LeakyReLU, nn.Sigmoid]
SAME_WIDTH = [
    nn.LayerNorm,
    nn.BatchNorm1d,
    nn.RMSNorm,
    lambda n: Residual(n, n),
    lambda n: nn.Dropout(0.3),
    nn.Identity,
]


@st.composite
def networks(draw):
    """From images of 2 × 6 × 6 to three numbers."""
    torch.manual_seed(draw(st.integers(0, 99)))
    layers = []
    if draw(st.booleans()):
        kernel, stride, padding, groups = (draw(st.integers(*ends)) for ends in ((1, 3), (1, 2), (0, 1), (1, 2)))
        pool = draw(st.sampled_from([nn.MaxPool2d, nn.AvgPool2d, nn.Identity]))
        layers += [nn.Conv2d(2, 4, kernel, stride, padding, groups=groups), pool(2)]
    network = nn.Sequential(*layers, nn.Flatten())
    width = network(torch.zeros(1, 2, 6, 6)).shape[1]
    for after in draw(st.lists(st.integers(4, 9), min_size=1, max_size=3)):
        linear = nn.Linear(width, width := after, bias=draw(st.booleans()))
        network.extend([linear, draw(st.sampled_from(SAME_WIDTH))(width), draw(st.sampled_from(ACTIVATIONS))()])
    return network.append(nn.Linear(width, 3))


@settings(max_examples=12)
@given(networks(), st.sampled_from([nn.MSELoss(), nn.HuberLoss(), nn.CrossEntropyLoss()]), st.sampled_from([0, 0.9]))
@pytest.mark.slow
def test_lowered_updates_of_a_random_network_equal_torchs(network, criterion, momentum):
    inputs, targets = torch.randn(3, 8, 2, 6, 6), torch.rand(3, 8, 3)

    def trained(network, compiled):
        optimizer = torch.optim.SGD(network.parameters(), 0.02, momentum)

        def update(x, y):
            loss = criterion(network(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.detach()

        torch.manual_seed(0)
        losses = jit(update).scan(inputs, targets) if compiled else torch.stack([*map(update, inputs, targets)])
        return losses, network.state_dict()

    torch.testing.assert_close(trained(copy.deepcopy(network), True), trained(network, False), rtol=1e-3, atol=1e-4)


def spellings(number):
    return st.sampled_from(
        [f"{number}", f"{number:_}", f"{number}.0", f"{number:.12e}", f'"{number:_}"', f'"{number}e0"']
    )


@st.composite
def saved_by_an_editor(draw, lines):
    """A function that writes these keys and values in a folder."""
    keys = [key.replace("_", draw(st.sampled_from("-_"))) for key in lines]
    text = draw(st.sampled_from(["\n", "\r\n"])).join(map(" = ".join, zip(keys, lines.values(), strict=True)))
    name, encoding = draw(st.text("a é中%#", min_size=1)), draw(st.sampled_from(["utf-8", "utf-8-sig"]))

    def write(folder):
        (path := Path(folder, f"{name}.toml")).write_bytes(text.encode(encoding))
        return path

    return write


@given(st.data(), st.integers(1, 10**9), st.floats(1e-9, 1), st.sampled_from([str.lower, str.upper, str]))
def test_a_config_in_any_spelling_equals_the_clean_one(data, steps, rate, case):
    clean = {"env_id": "MinAtar/Breakout-v0", "total_timesteps": steps, "learning_rate": rate, "loss": "huber"}
    lines = {key: f'"{case(value)}"' if isinstance(value, str) else repr(value) for key, value in clean.items()}
    write = data.draw(saved_by_an_editor(lines | {"total_timesteps": data.draw(spellings(steps))}))
    with tempfile.TemporaryDirectory() as folder:
        read = resolve(find_agent("dqn"), {"config": write(folder)})
    assert read.to_toml() == resolve(find_agent("dqn"), clean).to_toml()


@given(st.data(), st.integers(2, 10**9))
def test_a_space_in_any_spelling_equals_the_clean_one(data, high):
    lines = {"buffer_size": f"{{ low = 1, high = {data.draw(spellings(high))} }}", "batch_size": "[3.2e1, 6_4]"}
    with tempfile.TemporaryDirectory() as folder:
        read = read_space(find_agent("dqn"), read_toml(data.draw(saved_by_an_editor(lines))(folder)), "file")
    clean = read_space(find_agent("dqn"), {"buffer_size": {"low": 1, "high": high}, "batch_size": [32, 64]}, "file")
    assert repr(read.record()) == repr(clean.record())


ANYTHING = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.text(),
    lambda parts: st.lists(parts, max_size=2) | st.dictionaries(st.text(), parts, max_size=2),
    max_leaves=3,
)


@settings(max_examples=300)
@given(st.sampled_from(list(find_agent("dqn").options)), ANYTHING)
def test_any_value_in_a_config_is_read_back_alike_or_named_with_its_file(key, value):
    agent = find_agent("dqn")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "mine.toml")).write_text(tomli_w.dumps({"env_id": "Doors-v0", key: value}))
        try:
            read = resolve(agent, {"config": path})
        except InputError as error:
            assert "mine.toml" in str(error) and key in str(error)
        else:
            path.write_text(read.to_toml())
            assert resolve(agent, {"config": path}).values == read.values
