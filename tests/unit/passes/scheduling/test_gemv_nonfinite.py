"""Products with stored weights, for vectors with infinite, NaN and very large elements, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from quantized_blocks import make_random_blocks
from scheduled import run_tiles

import gaia
from gaia import QuantizedArray
from gaia.frontend.trees import flatten, map_leaves
from gaia.models import llama
from gaia.passes.scheduling.gpu.gemv_vectors import GemvVectors

ROW_COUNT = 21
EXTREME_VALUES = [np.inf, 3e37, np.nan, 1.0]


def make_operands(scheme, column_count, vector_count, dtype, device):
    """Return the matrix, its decoded weights, and vectors that each have one element of `EXTREME_VALUES`."""
    generator = np.random.default_rng(0)
    if scheme == "bf16":
        matrix = weights = (generator.standard_normal((ROW_COUNT, column_count)) / 8).astype(ml_dtypes.bfloat16)
    else:
        blocks, weights = make_random_blocks(scheme, ROW_COUNT, column_count)
        matrix = QuantizedArray.from_blocks(blocks, scheme, device)
    vectors = generator.standard_normal((vector_count, column_count))
    vectors[:, 5] = np.resize(EXTREME_VALUES, vector_count)
    return matrix, weights, vectors.astype(dtype)


def assert_product_matches(actual, weights, vectors):
    with np.errstate(invalid="ignore"):
        expected = (vectors.astype(np.float64)[:, None] * weights.astype(np.float64)).sum(-1)
    for actual_row, expected_row in zip(np.asarray(actual), expected, strict=True):
        scale = np.abs(expected_row[np.isfinite(expected_row)]).max(initial=0)
        np.testing.assert_allclose(actual_row, expected_row, rtol=0, atol=1e-5 * scale)


@pytest.mark.parametrize(("scheme", "column_count"), [("q8_0", 96), ("q4_k", 256)])
def test_quantized_product_handles_extreme_elements(device, scheme, column_count):
    matrix, weights, vectors = make_operands(scheme, column_count, 4, np.float32, device)
    assert_product_matches(gaia.jit(llama.apply_linear, device=device)(vectors, matrix), weights, vectors)


@pytest.mark.parametrize(
    ("scheme", "column_count", "vector_count", "dtype", "is_streamed"),
    [
        ("q4_0", 96, 1, ml_dtypes.bfloat16, False),
        ("q5_1", 32, 4, np.float32, False),
        ("bf16", 40, 4, np.float32, False),
        ("q8_0", 32, 4, ml_dtypes.bfloat16, True),
        ("q4_1", 32, 3, np.float32, True),
    ],
)
def test_tensor_core_product_handles_extreme_elements(
    monkeypatch, device, scheme, column_count, vector_count, dtype, is_streamed
):
    monkeypatch.setattr(GemvVectors, "can_fit_in_shared", lambda *_: not is_streamed)
    if device.startswith("opencl"):
        pytest.skip("emulated tensor cores compile slowly")
    matrix, weights, vectors = make_operands(scheme, column_count, vector_count, dtype, "interpreter")
    arguments = map_leaves(lambda leaf: np.asarray(leaf) if hasattr(leaf, "shape") else leaf, (vectors, matrix))
    module = gaia.jit(llama.apply_linear).lower(*arguments, target="sm_90a").module("domain")
    arrays = [leaf for leaf in flatten(arguments)[0] if isinstance(leaf, np.ndarray)]
    assert_product_matches(run_tiles(module, arrays, device), weights, vectors)
