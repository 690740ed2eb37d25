"""Compiles RMS norm with a residual, written in plain NumPy, then checks it and times it beside NumPy."""

import timeit

import numpy as np

import gaia
from gaia.runtime.discovery import choose_device


def rms_norm(x, residual, weight):
    h = x + residual
    return h / np.sqrt((h * h).mean(-1, keepdims=True) + 1e-6) * weight


def best_milliseconds(call):
    return 1e3 * min(timeit.repeat(call, number=1, repeat=7))


def main():
    random = np.random.default_rng(0)
    arguments = [random.standard_normal(shape, np.float32) for shape in ((2048, 2048), (2048, 2048), 2048)]
    compiled, device = gaia.jit(rms_norm), choose_device(None)
    np.testing.assert_allclose(compiled(*arguments), rms_norm(*arguments), rtol=1e-5, atol=1e-6)

    resident = [gaia.to_device(each) for each in arguments]
    ours = best_milliseconds(lambda: (compiled(*resident), device.synchronize()))
    print(f"device:  {device.name} ({device.description})")
    print("program: RMS norm with a residual, 2048 x 2048 float32; the result matches NumPy's")
    print(f"kernels: {len(compiled.lower(*arguments).kernels)}")
    print(f"time:    {ours:.3f} ms; NumPy takes {best_milliseconds(lambda: rms_norm(*arguments)):.3f} ms")


if __name__ == "__main__":
    main()
