import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from probes import Counter

from tandemrl import Step
from tandemrl.bridge.interop import programs
from tandemrl.jaxenvs.keys import seed_data
from tandemrl.jaxenvs.wrappers.batched import Batched

CPU = torch.device("cpu")


@pytest.fixture
def options_used(monkeypatch):
    used, real = [], jax.stages.Lowered.compile
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *args: used.append(args[1]) or real(*args))
    return used


def test_a_rejected_option_is_named_once_and_the_others_are_kept(options_used):
    options = programs.IN_SEQUENCE | {"xla_no_such_option": True}
    with pytest.warns(RuntimeWarning, match="rejects the XLA option xla_no_such_option") as caught:
        compiled = [programs.compile_for(CPU, jnp.negative, np.ones(2), cpu_options=options) for _ in range(2)]
    assert len(caught) == 1 and options_used[-1].keys() & options.keys() == programs.IN_SEQUENCE.keys()
    assert compiled[1](np.ones(2, np.float32)).tolist() == [-1, -1]


@pytest.mark.filterwarnings("error")
def test_torchs_determinism_reaches_xla_in_options_that_it_knows(monkeypatch, options_used):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    assert "xla_gpu_exclude_nondeterministic_ops" not in programs.gpu_options()
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    options = programs.gpu_options() | programs.cpu_options_for([])
    assert options["xla_gpu_exclude_nondeterministic_ops"]
    programs.compile_for(CPU, jnp.negative, np.ones(2), cpu_options=options)  # a CPU's XLA checks the GPU's names too
    [used] = options_used
    assert used.items() >= options.items()


class Spring(Counter):
    def step(self, key, state, action):
        return Step(state, jnp.ones((1, 1)) @ state, 0.0, False)


def test_an_envs_products_are_in_full_precision_unless_the_user_has_chosen():
    def step_as_text():
        envs = Batched(Spring(), 2)
        return jax.jit(envs.step).lower(envs.reset(seed_data(0))[0], np.zeros(2, np.int32)).as_text()

    assert "precision = [HIGHEST, HIGHEST]" in step_as_text()
    with jax.default_matmul_precision("high"):
        assert "precision = [HIGH, HIGH]" in step_as_text()


def test_a_dropped_program_is_freed():
    def live():
        gc.collect()
        return sum("dropped" in each.hlo_modules()[0].name for each in jax.devices("cpu")[0].client.live_executables())

    def compiled():
        def dropped(x):
            return x + 1

        return programs.compile_for(CPU, dropped, jnp.zeros(3))

    program = compiled()
    assert live() == 1
    del program
    assert live() == 0
