"""Large f32 products run on tensor cores in bf16 parts. They must be as accurate as a library's plain f32."""

import numpy as np
import pytest
from scheduled import run_scheduled

f32, f64 = np.float32, np.float64


def noise(shape, seed):
    return np.random.default_rng(seed).standard_normal(shape, f32)


def powers(shape):
    return np.exp2(np.random.default_rng(shape).integers(-30, 30, shape)).astype(f32)


def cancelling(a, b):
    a, b = a[:, : len(b) // 2], b[: len(b) // 2]
    return np.hstack([a, a]), np.vstack([b, -b * (1 + 1e-4 * noise(b.shape, 2))])


KINDS = {
    "random": lambda a, b: (a, b),
    "positive": lambda a, b: (abs(a), abs(b)),
    "badly scaled": lambda a, b: (a * powers(a.shape), b * powers((len(b), 1))),
    "tiny": lambda a, b: (a * 2.0**-120, b * 2.0**100),
    "tiny products": lambda a, b: (a * 2.0**-62, b * 2.0**-62),
    "cancelling": cancelling,
}


@pytest.fixture
def operands(compiled_device, tile_device, monkeypatch):
    """The interpreter gets about the smallest that can be split."""
    monkeypatch.setattr("gaia.passes.layout.pack_operands._MIN_BF16_SPLIT_MACS", 1)
    side, depth = (768, 320) if tile_device == "interpreter" else (2048, 2048)
    return noise((side, depth), 0), noise((depth, side), 1)


def split_product(a, b, device):
    result, tiles = run_scheduled(lambda a, b: a @ b, [a, b], device)
    assert "bf16" in tiles
    return result


@pytest.mark.parametrize("kind", KINDS)
def test_error_is_within_twice_that_of_cublas(operands, tile_device, kind):
    if tile_device == "interpreter":
        pytest.skip("only a GPU rounds as tensor cores do")
    import cupy

    a, b = KINDS[kind](*operands)
    exact = cupy.asarray(a, f64) @ cupy.asarray(b, f64)
    results = cupy.asarray(split_product(a, b, tile_device)), cupy.asarray(a) @ cupy.asarray(b)
    own, usual = (float(cupy.linalg.norm(result - exact)) for result in results)
    print(f"{kind}: {own / usual:.2f} times cuBLAS's error")
    assert own <= 2 * usual


def test_products_that_share_an_operand_are_split_together(operands, tile_device):
    def gated(x, gate, up):
        return np.tanh(x @ gate / 50) * (x @ up)

    arguments = *operands, noise(operands[1].shape, 2)
    result, tiles = run_scheduled(gated, arguments, tile_device)
    exact = gated(*(each.astype(f64) for each in arguments))
    assert tiles.count("domain.mma ") == 14  # Six for each product, and one for the plain form of each.
    assert np.linalg.norm(result - exact) <= 2 * np.linalg.norm(gated(*arguments) - exact)


def test_product_that_overflows_is_infinite(operands, tile_device):
    a, b = operands
    a[1, 5], b[5, 4] = 1.001e30, 1.001e30
    assert split_product(a, b, tile_device)[1, 4] == np.inf


def test_infinities_and_nan_are_numpys(operands, tile_device):
    a, b = operands
    a[1, 5], a[2, 7], a[3, 9], a[3, 11], b[5, 4], b[20, 6] = np.inf, np.nan, np.inf, -np.inf, 0, -np.inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(split_product(a, b, tile_device), a @ b, atol=1e-3)
