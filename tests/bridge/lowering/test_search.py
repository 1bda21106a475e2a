"""Guards come from the code that ran, wherever it lives and whoever called it."""

import configparser
import contextvars
import copy
import ctypes
import dataclasses
import functools
import gc
import importlib
import logging
import multiprocessing
import operator
import os
import sys
import threading
import types
import weakref

import numpy as np
import pandas
import pydantic
import pytest
import torch
from omegaconf import OmegaConf
from tensordict import TensorDict
from tensordict.nn import InteractionType, ProbabilisticTensorDictModule, set_interaction_type
from torch import nn

from tandemrl import Collector, LoweringError, jit, make_vec
from tandemrl.bridge.lowering.checking import audit

ONE = torch.ones(2)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(autouse=True)
def no_audits(monkeypatch):
    """So that only a guard can notice a change."""
    monkeypatch.setattr(audit.Schedule, "count_call", lambda schedule: False)


def assert_follows(function, set_gain):
    """`function` multiplies by a gain. It is recorded again when that changes, and only then."""
    fast = jit(function)
    for gain in (0.5, 3.0, 7.0):
        set_gain(gain)
        assert fast(ONE).tolist() == fast(ONE).tolist() == [gain, gain]
    assert "recorded 3 times" in fast.explain()


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Makes a module importable for one test."""
    before = dict(sys.modules)
    names = []

    def write(name, text, folder="project"):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / f"{name}.py").write_text(text)
        monkeypatch.syspath_prepend(tmp_path / folder)
        sys.modules.pop(name, None)
        names.append(name)
        return name

    yield write
    for name in names:
        sys.modules.pop(name, None)
        if name in before:
            sys.modules[name] = before[name]


def test_a_value_read_in_a_constructor():
    config = {"temperature": 0.5}

    class Tempered(torch.distributions.Categorical):
        def __init__(self, logits):
            super().__init__(logits=logits / config["temperature"])

    fast, logits = jit(lambda x: Tempered(x).entropy()), torch.arange(4.0)
    for config["temperature"] in (0.5, 3.0):
        p = (logits / config["temperature"]).softmax(0)
        assert fast(logits).item() == pytest.approx(-(p * p.log()).sum().item())


def test_a_value_read_in_a_callback_that_only_torch_calls():
    config = {}

    class Scale(torch.distributions.Transform):
        domain = codomain = torch.distributions.constraints.real

        def _call(self, x):
            return x * config["gain"]

    transform = Scale()
    assert_follows(lambda x: transform(x), lambda gain: config.update(gain=gain))


def test_a_value_read_in_a_custom_backward():
    class Scale(torch.autograd.Function):
        gain = 1.0

        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, grad):
            return grad * Scale.gain

    weight = nn.Parameter(torch.ones(2))
    assert_follows(
        lambda x: torch.autograd.grad(Scale.apply(weight), weight, x)[0], functools.partial(setattr, Scale, "gain")
    )


def test_a_global_hook_added_later_and_the_value_that_it_reads():
    layer, gain = nn.Identity(), 2.0
    fast = jit(lambda x: layer(x) + 0)
    assert fast(ONE).tolist() == [1, 1]
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, output: output * gain):
        assert fast(ONE).tolist() == [2, 2]
        gain = 3.0
        assert fast(ONE).tolist() == [3, 3]
    assert fast(ONE).tolist() == [1, 1]


def test_a_closure_and_an_object_that_only_c_code_holds():
    class Scale:
        def times(self, x):
            return x * self.gain

    def times(x):
        return x * gain

    def set_gain(value):
        nonlocal gain
        gain = value

    gain, scale = 1.0, Scale()
    proxies = weakref.proxy(times), weakref.proxy(scale)
    assert_follows(lambda x: proxies[0](x), set_gain)
    assert_follows(lambda x: proxies[1].times(x), functools.partial(setattr, scale, "gain"))


def test_a_local_import(write_module):
    write_module("my_settings", "GAIN = 0.5\n")

    def scale(x):
        from my_settings import GAIN

        return x * GAIN

    assert jit(scale)(ONE).tolist() == [0.5, 0.5]  # this call is what loads the module
    assert_follows(scale, functools.partial(setattr, sys.modules["my_settings"], "GAIN"))


def test_a_module_that_the_first_call_loads_is_guarded(write_module):
    write_module("my_settings", "GAIN = 0.5\n")
    fast = jit(lambda x: x * importlib.import_module("my_settings").GAIN)
    fast(ONE)
    sys.modules["my_settings"].GAIN = 3.0
    assert fast(ONE).tolist() == [3, 3]


@pytest.mark.parametrize("folder", ["project", "site-packages"])
def test_a_file_named_like_a_standard_module(write_module, folder):
    sched = importlib.import_module(write_module("sched", "def scale(x):\n    return x * GAIN\nGAIN = 1.0\n", folder))
    assert_follows(lambda x: x * sched.GAIN, functools.partial(setattr, sched, "GAIN"))
    assert_follows(sched.scale, functools.partial(setattr, sched, "GAIN"))


def test_a_counter_in_an_installed_package_is_refused_and_put_back(write_module):
    text = "class Learner:\n    _calls = 0\n    def update(self, x):\n        self._calls += 1\n        return x + 1\n"
    learner = importlib.import_module(write_module("installed", text, "site-packages")).Learner()
    with pytest.raises(LoweringError, match=r"self\._calls"):
        jit(learner.update)(ONE)
    assert learner._calls == 0


class Settings(pydantic.BaseModel):
    gain: float = 1.0


def test_a_pydantic_model():
    settings = Settings()
    assert_follows(lambda x: x * settings.gain, functools.partial(setattr, settings, "gain"))
    assert_follows(lambda x: x * sum(settings.model_dump().values()), functools.partial(setattr, settings, "gain"))


def test_an_omegaconf_config_and_its_interpolations():
    config = OmegaConf.create({"agent": {"gain": 1.0}, "alias": "${agent.gain}"})
    for function in (lambda x: x * config.agent.gain, lambda x: x * config["alias"]):
        assert_follows(function, functools.partial(setattr, config.agent, "gain"))


def test_a_pandas_series_and_frame():
    row, table = pandas.Series({"gain": 1.0}), pandas.DataFrame({"gain": [1.0, 2.0], "name": ["a", "b"]})
    assert_follows(lambda x: x * float(row["gain"]), functools.partial(row.__setitem__, "gain"))
    assert_follows(lambda x: x * float(table.at[1, "gain"]), functools.partial(table.at.__setitem__, (1, "gain")))
    mixed = table.iloc[0].copy()
    assert_follows(lambda x: x * mixed.gain, functools.partial(mixed.__setitem__, "gain"))


def test_values_in_shared_memory():
    value, array, number = multiprocessing.Value("d", 1.0), multiprocessing.Array("d", 2), ctypes.c_float()
    assert_follows(lambda x: x * value.value, functools.partial(setattr, value, "value"))
    assert_follows(lambda x: x * array[1], functools.partial(array.__setitem__, 1))
    assert_follows(lambda x: x * number.value, functools.partial(setattr, number, "value"))


def test_holders_from_the_standard_library(monkeypatch):
    parser, variable, local = configparser.ConfigParser(), contextvars.ContextVar("gain"), threading.local()
    parser.add_section("agent")
    assert_follows(lambda x: x * parser.getfloat("agent", "gain"), lambda gain: parser.set("agent", "gain", str(gain)))
    assert_follows(lambda x: x * variable.get(), variable.set)
    assert_follows(lambda x: x * local.gain, functools.partial(setattr, local, "gain"))
    assert_follows(lambda x: x * float(os.environ["GAIN"]), lambda gain: monkeypatch.setenv("GAIN", str(gain)))


@dataclasses.dataclass
class Options:
    lr_0: float = 1.0


def by_pattern(x, options):
    match options:
        case Options(gain):
            return x * gain


@pytest.mark.parametrize(
    "function",
    [
        lambda x, options: x * getattr(options, f"lr_{len(x) - 2}"),
        lambda x, options, read=operator.attrgetter("lr_0"): x * read(options),
        lambda x, options: x * sum(vars(copy.copy(options)).values()),
        by_pattern,
    ],
    ids=["a built name", "attrgetter", "a copy", "a class pattern"],
)
def test_an_attribute_that_the_code_does_not_spell_out(function):
    options = Options()
    assert_follows(lambda x: function(x, options), functools.partial(setattr, options, "lr_0"))


def test_a_class_attribute_of_an_argument():
    @dataclasses.dataclass
    class Batch:
        obs: torch.Tensor
        gain = 1.0

    fast = jit(lambda batch: batch.obs * batch.gain)
    for Batch.gain in (0.5, 3.0):
        assert fast(Batch(ONE)).tolist() == [Batch.gain] * 2


def test_tensordicts_interaction_type():
    actor = ProbabilisticTensorDictModule(["loc", "scale"], ["a"], distribution_class=torch.distributions.Normal)
    fast = jit(lambda x: actor(TensorDict(loc=x, scale=x))["a"])
    with set_interaction_type(InteractionType.RANDOM):
        assert fast(ONE).tolist() != [1, 1]
    with set_interaction_type(InteractionType.MEAN):
        assert fast(ONE).tolist() == [1, 1]


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = 1.0
        self.dropout = nn.Dropout(0.5)

    def forward(self, x):
        return self.dropout(x) * self.gain


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_modules_mode_and_attributes():
    network = torch.jit.script(Scripted())
    fast = jit(lambda x: network(x))
    assert set(fast(torch.ones(100)).tolist()) == {0, 2}
    network.eval()
    assert set(fast(torch.ones(100)).tolist()) == {1}
    network.gain = 3.0
    assert set(fast(torch.ones(100)).tolist()) == {3}


def test_torchs_modes():
    fast = jit(lambda x: torch.ones(2) @ x[:, None].to(torch.get_default_dtype()))
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            assert fast(ONE).dtype == dtype
    assert fast(ONE).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.warns(RuntimeWarning, match="converts to float64"):
            assert fast(ONE).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_torchs_switch_for_tensorfloat32():
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        assert jit(lambda x: x * 2)(ONE).tolist() == [2, 2]
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def test_code_that_did_not_run_and_logging_cause_no_new_recording(caplog):
    class Agent:
        steps = 0

        def scale(self, x):
            logging.getLogger("agent").warning("scaling")
            print("scaling")
            return x * 2 if x.ndim else self.report()

        def report(self):
            return self.steps

    agent = Agent()
    fast = jit(agent.scale)
    for agent.steps in range(8):
        logging.getLogger("agent").warning("between calls")
        assert fast(ONE).tolist() == [2, 2]
    assert "recorded once" in fast.explain()


def test_the_search_is_bounded_and_says_what_it_left_out():
    table = [[[index, row] for index in range(300)] for row in range(300)]
    image = np.zeros(1 << 20)
    fast = jit(lambda x: x + table[1][2][0] + image[0])
    assert fast(ONE).tolist() == [3, 3]
    assert "Too large to guard (2):" in fast.explain()


def test_tracing_leaves_the_interpreter_as_it_was():
    def debugger(frame, event, argument):
        return None

    before = sys.gettrace()
    sys.settrace(debugger)
    try:
        jit(torch.neg)(ONE)
        assert sys.gettrace() is debugger and gc.isenabled()
        with pytest.raises(LoweringError, match="TANDEMRL_JIT=0 to debug"):
            jit(lambda x: sys.settrace(debugger) or x)(ONE)
    finally:
        sys.settrace(before)


def test_an_iterator_over_tensors_is_refused():
    batches = iter([torch.full((2,), float(index)) for index in range(9)])
    with pytest.raises(LoweringError, match=r"ran differently at .*test_search.py:\d+"):
        jit(lambda x: x + next(batches))(ONE)


def test_a_fused_policy_follows_a_value_read_in_a_constructor():
    config = types.SimpleNamespace()

    class Choice:
        def __init__(self, obs):
            self.action = torch.full((len(obs),), config.action)

    collector = Collector(make_vec("CartPole-v1", 2), lambda obs: Choice(obs).action, 2, mode="fused")
    for config.action in (0, 1):
        assert collector.collect()["action"].unique().tolist() == [config.action]
