import jax
import numpy as np

from tandemrl.jaxenvs.fusion import materialize


def test_values_and_gradients_pass_through():
    values = np.array([1.5, -2.0], np.float32)
    assert jax.vmap(materialize)({"a": values})["a"].tolist() == [1.5, -2.0]
    assert jax.grad(lambda x: (materialize(x) ** 2).sum())(values).tolist() == [3.0, -4.0]


def test_only_the_cpu_gets_a_conditional():
    # On a GPU, a conditional would read its condition on the host at every step.
    traced = jax.jit(jax.vmap(materialize)).trace(np.zeros(4, np.float32))
    assert " conditional(" in traced.lower(lowering_platforms=("cpu",)).compile().as_text()
    assert "optimization_barrier" not in traced.lower(lowering_platforms=("cuda",)).as_text()
