import numpy as np
import pytest

import gaia


def unrolled(x):
    for step in range(12):
        x = np.cumsum(np.tanh(x * (0.11 + step / 64)), 1).T / 16
    return x


def counted(x):
    for step in range(8):
        x = np.cumsum(x * (step - 4) + (-1) ** step * 2 ** (step + 20), 1).T
    return x


@pytest.mark.parametrize(("function", "dtype"), [(unrolled, np.float64), (counted, np.int64)])
def test_steps_that_differ_in_constants_share_a_kernel(device, function, dtype):
    x = (np.random.default_rng(0).standard_normal((300, 300)) * 9).astype(dtype)
    compiled = gaia.jit(function, device=device)
    launches = compiled.lower(x, target="sm_90a").kernels
    assert len(launches) >= 8
    assert len({launch.name for launch in launches}) <= 4
    np.testing.assert_allclose(compiled(x), function(x), rtol=0, atol=1e-12 if dtype is np.float64 else 0)
