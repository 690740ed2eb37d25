"""The power spectrogram of a noisy chirp, in decibels."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import gaia


@gaia.jit
def spectrogram(signal, width, hop):
    frames = sliding_window_view(signal, width)[::hop]
    spectrum = np.fft.rfft(frames * np.hanning(width).astype(signal.dtype))
    return 10 * np.log10(np.abs(spectrum) ** 2 + 1e-2)


def make_inputs(large=False):
    length, width = (1 << 22, 1024) if large else (1000, 64)
    time = np.arange(length)
    chirp = np.sin(np.pi * time**2 / (2 * length)) + 0.1 * np.random.default_rng(0).standard_normal(length)
    return chirp.astype(np.float32), width, width // 4


program = spectrogram

if __name__ == "__main__":
    print("the loudest bin of each frame:", spectrogram(*make_inputs()).argmax(axis=1))
