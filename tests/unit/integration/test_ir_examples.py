"""The hand-written IR in examples/ computes what its comment says."""

import numpy as np
import pytest
from paths import EXAMPLES
from scipy import ndimage, signal, special
from single_ops import assert_matches, make_random_operand, run_module

from gaia.dialects.elements import F32, shape_of
from gaia.dialects.parsing import parse_module
from gaia.dialects.program import get_host_function


def diffused(heat):
    for _ in range(20):
        heat = ndimage.correlate1d(heat, [0.25, 0.5, 0.25], mode="wrap")
    return heat


MEANINGS = {
    "softmax": lambda x: special.softmax(x, 1),
    "map_zip_fold": lambda x, y: signal.lfilter([0.1], [1, -0.9], x * x - y, 0)[-1].astype(F32),
    "heat_loop": diffused,
    "fused_norm": lambda x: x / np.linalg.norm(x, axis=1, keepdims=True),
    "tile_matmul": lambda a, b: np.maximum(a @ b, 0),
}


@pytest.mark.parametrize("name", MEANINGS)
def test_example(device, name):
    module = parse_module((EXAMPLES / f"{name}.mlir").read_text())
    arrays = [make_random_operand(shape_of(parameter)) for parameter in get_host_function(module).args]
    assert_matches(run_module(device, module, *arrays)[0], MEANINGS[name](*arrays))
