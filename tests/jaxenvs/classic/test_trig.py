import jax
import numpy as np
import pytest

from tandemrl.jaxenvs.classic.trig import sincos, wrap_angle


@pytest.mark.parametrize("reach", [0.3, 7, 1000])
def test_sincos_is_accurate_and_bounded(reach):
    angles = np.linspace(-reach, reach, 400_001, dtype=np.float32)
    for ours, exact in zip(sincos(angles), (np.sin, np.cos), strict=True):
        np.testing.assert_allclose(ours, exact(angles.astype(np.float64)), rtol=0, atol=3e-7)
        assert np.abs(ours).max() <= 1


def test_wrapping_keeps_the_direction():
    angles = np.linspace(-100, 100, 100_001, dtype=np.float32)
    wrapped = np.asarray(jax.jit(wrap_angle)(angles), np.float64)
    assert np.abs(wrapped).max() < np.pi + 1e-5
    np.testing.assert_allclose(np.exp(1j * wrapped), np.exp(1j * angles.astype(np.float64)), rtol=0, atol=3e-7)
