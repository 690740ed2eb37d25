"""The sorts that GPUs' targets get: merges, and for long lines, tiles that go by bytes."""

import numpy as np
import pytest
from scheduled import run_scheduled


def keys(shape, dtype):
    """Many are equal, and floats have every kind of special value."""
    generator = np.random.default_rng(0)
    pool = generator.integers(0, 256, (3000, np.dtype(dtype).itemsize), np.uint8).view(dtype).ravel()
    return generator.choice(np.append(pool, np.array([0, -0.0]).astype(dtype)), shape)


@pytest.mark.parametrize(
    ("shape", "dtype", "by_bytes"),
    [
        ((3, 191), np.float32, False),
        ((2, 140_001), np.int16, True),
        pytest.param((9001,), np.float16, False, marks=pytest.mark.full),
        pytest.param((300_007,), np.float32, True, marks=pytest.mark.full),
        pytest.param((2_000_003,), np.uint8, True, marks=pytest.mark.full),
        pytest.param((3, 2, 90_001), np.float64, True, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_sort_is_numpys_stable_sort(device, shape, dtype, by_bytes):
    if device == "interpreter" and by_bytes:
        pytest.skip("the interpreter takes a minute over so many groups")
    x, target = keys(shape, dtype), "sm_90a" if device.startswith("cuda") else "opencl-gpu"
    (values, order), tiles = run_scheduled(lambda x: (np.sort(x), np.argsort(x)), [x], device, target)
    assert ("x256xi32>" in tiles) == by_bytes
    np.testing.assert_array_equal(order, np.argsort(x, stable=True))
    np.testing.assert_array_equal(values, np.sort(x, stable=True))
