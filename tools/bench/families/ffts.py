"""Fourier transforms among other work: a spectrogram, a causal filter for each channel, and a filter for images."""

from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from rows import C64, F32, F64, make_family_row

HOP_LENGTH = 256

_DTYPES = (F32, F32, F64)
ROWS = [
    make_family_row(__name__, "spectrogram", lambda n, w: [(n,), (w,)], _DTYPES, n=(1 << 24, 1 << 20), w=(1024, 1024)),
    make_family_row(
        __name__, "causal_filter", lambda b, c, n: [(b, c, n), (c, n)], _DTYPES, b=(32, 4), c=(512, 128), n=(2048, 2048)
    ),
    make_family_row(
        __name__, "image_filter", lambda b, h, w: [(b, h, w), (h, w)], (C64,), b=(64, 8), h=(512, 512), w=(512, 512)
    ),
]


def spectrogram(signal: Any, window: Any) -> Any:
    spectrum = np.fft.rfft(sliding_window_view(signal, len(window))[::HOP_LENGTH] * window)
    return np.log(spectrum.real**2 + spectrum.imag**2 + 1)


def spectrogram_torch(signal: Any, window: Any) -> Any:
    spectrum = torch.fft.rfft(signal.unfold(0, len(window), HOP_LENGTH) * window)
    return torch.log(spectrum.real**2 + spectrum.imag**2 + 1)


def spectrogram_jax(signal: Any, window: Any) -> Any:
    import jax.numpy as jnp

    starts = jnp.arange(0, len(signal) - len(window) + 1, HOP_LENGTH)
    spectrum = jnp.fft.rfft(signal[starts[:, None] + jnp.arange(len(window))] * window)
    return jnp.log(spectrum.real**2 + spectrum.imag**2 + 1)


def _causal_filter(fft: Any, x: Any, response: Any) -> Any:
    length = x.shape[-1]
    return fft.irfft(fft.rfft(x, 2 * length) * fft.rfft(response, 2 * length))[..., :length]


def causal_filter(x: Any, response: Any) -> Any:
    return _causal_filter(np.fft, x, response)


def causal_filter_torch(x: Any, response: Any) -> Any:
    return _causal_filter(torch.fft, x, response)


def causal_filter_jax(x: Any, response: Any) -> Any:
    import jax.numpy as jnp

    return _causal_filter(jnp.fft, x, response)


def image_filter(images: Any, gain: Any) -> Any:
    return np.fft.ifft2(np.fft.fft2(images) * gain)


def image_filter_torch(images: Any, gain: Any) -> Any:
    return torch.fft.ifft2(torch.fft.fft2(images) * gain)


def image_filter_jax(images: Any, gain: Any) -> Any:
    import jax.numpy as jnp

    return jnp.fft.ifft2(jnp.fft.fft2(images) * gain)
