"""Fourier transforms, and other chains of maps, as one kernel."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy import fft
from scheduled import run_scheduled

import gaia

f32, f64, c64, c128 = np.float32, np.float64, np.complex64, np.complex128


def noise(shape, dtype, seed=0):
    real, imaginary = np.random.default_rng([seed, *shape]).standard_normal((2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def convolve(x, spectrum):
    return fft.ifft(fft.fft(x) * spectrum)


def correlate(x, y):
    return fft.irfft(fft.rfft(x) * fft.rfft(y).conj(), x.shape[-1])


def spectrum_and_power(x):
    spectrum = fft.fft(x)
    return np.stack([spectrum, fft.ifft(spectrum * spectrum.conj())])


def check(device, target, function, shapes, dtype, kernels):
    arguments = [noise(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    result, tiles = run_scheduled(function, arguments, device, target)
    exact = function(*(x.astype(np.result_type(dtype, f64)) for x in arguments))
    assert result.dtype == function(*arguments).dtype
    # Pocketfft's error is about one epsilon for each transform, and three where it takes a convolution.
    assert np.linalg.norm(result - exact) <= 5 * np.finfo(dtype).eps * np.linalg.norm(exact)
    assert kernels is None or tiles.count("domain.call") == kernels


ON_EVERY_DEVICE = {
    "convolution": (convolve, [(37, 256), (256,)], c64, 1),
    "mixed radices": (lambda x: fft.ifft(x), [(301, 90)], c128, 1),
    "prime": (lambda x: fft.fft(x), [(5, 37)], c64, 1),
    "columns": (lambda x: fft.fft(x, axis=1), [(3, 64, 21)], c64, 1),
    "real": (correlate, [(7, 48), (7, 48)], f32, 1),
}

PROGRAMS = {
    "long convolution": (convolve, [(2, 1 << 15), (1 << 15,)], c64, 3),
    "long mixed radices": (lambda x: fft.fft(x), [(2, 33_000)], c64, 2),
    "long prime": (lambda x: fft.ifft(x), [(16_411,)], c64, None),
    "long real": (lambda x: fft.irfft(fft.rfft(x)), [(1 << 17,)], f32, None),
    "the longest in one kernel": (lambda x: fft.fft(x), [(2, 16_384)], c64, 1),
    "largest butterfly": (lambda x: fft.fft(x), [(40, 31 * 6)], c64, 1),
    "small images": (lambda x: fft.fft2(x), [(3, 32, 24)], c64, 1),
    "large images": (lambda x, g: fft.ifft2(fft.fft2(x) * g), [(2, 256, 256), (256, 256)], c64, 3),
    "odd real": (correlate, [(7, 45), (7, 45)], f64, 1),
    "real with a prime half": (lambda x: fft.rfft(x), [(3, 74)], f32, 1),
    "padded and cut": (lambda x: fft.irfft(fft.rfft(x, 120), 120)[:, :50] * 2, [(9, 50)], f32, 1),
    "ends that are not real": (lambda x: fft.irfft(x) + fft.irfft(x, 65)[:, 1:], [(3, 33)], c64, None),
    "a stage's result escapes": (spectrum_and_power, [(5, 64)], c64, None),
    "window and magnitude": (lambda x, w: np.abs(fft.rfft(x * w)), [(300, 512), (512,)], f32, 1),
}


@pytest.mark.parametrize("name", ON_EVERY_DEVICE)
def test_transform_and_its_maps_are_one_kernel(device, name):
    check(device, "sm_90a", *ON_EVERY_DEVICE[name])


@pytest.mark.parametrize("name", PROGRAMS)
def test_transforms_take_few_kernels(name):
    check("interpreter", "sm_90a", *PROGRAMS[name])


@pytest.mark.parametrize(("length", "kernels"), [(4096, 1), (8192, 2)])
def test_transform_is_cut_to_fit_shared_memory(length, kernels):
    check("interpreter", "opencl-gpu", lambda x: fft.fft(x), [(1, length)], c64, kernels)


@pytest.mark.parametrize("length", range(1, 9))
def test_shortest_real_transforms(length):
    check("interpreter", "sm_90a", correlate, [(3, length), (3, length)], f32, None)


def test_ends_of_a_real_spectrum_are_exactly_real(device):
    spectrum = gaia.jit(lambda x: fft.rfft(x), device)(noise((3, 24), f32))
    assert not spectrum[:, [0, -1]].imag.any()


def test_nan_stays_in_its_own_signal(device):
    x = noise((6, 64), f32)
    x[2, 5] = np.nan
    spectrum, _ = run_scheduled(lambda x: fft.rfft(x), [x], device)
    np.testing.assert_array_equal(np.isnan(spectrum), np.isnan(fft.rfft(x)))


@pytest.mark.parametrize("dtype", [f32, bfloat16])
def test_merges_of_a_sort_are_one_kernel(device, dtype):
    x = noise((9, 300), f32).round(1).astype(dtype)
    order, tiles = run_scheduled(lambda x: np.argsort(x, stable=True), [x], device)
    np.testing.assert_array_equal(order, np.argsort(x.astype(f32), stable=True))
    assert tiles.count("domain.call") == 1


def test_index_out_of_range_is_seen_in_any_stage(device):
    def shuffled(x, order):
        return np.take(fft.fft(x), order, axis=1)

    x, order = noise((5, 64), c64), np.arange(64)[::-1].copy()
    np.testing.assert_allclose(run_scheduled(shuffled, [x, order], device)[0], shuffled(x, order), atol=1e-5)
    with pytest.raises(IndexError):
        run_scheduled(shuffled, [x, order + 1], device)


def test_long_sort_starts_with_blocks(compiled_device):
    x = noise((2, 4500), f32).round(1)
    x[:, ::50] = np.nan
    order, tiles = run_scheduled(lambda x: np.argsort(x, stable=True), [x], compiled_device)
    np.testing.assert_array_equal(order, np.argsort(x, stable=True))
    # Two for the blocks, three for the merges of five of them, and one to widen the result.
    assert tiles.count("domain.call") <= 6
