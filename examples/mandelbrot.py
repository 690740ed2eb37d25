"""Escape times of the Mandelbrot set, with boolean masks."""

import numpy as np

import gaia


@gaia.jit
def escape_times(x, y, limit):
    c = x[None, :] + 1j * y[:, None]
    z = np.zeros_like(c)
    times = np.zeros(c.shape, dtype=np.int32)
    for _ in range(limit):
        inside = z.real**2 + z.imag**2 <= 4
        z[inside] = z[inside] ** 2 + c[inside]
        times[inside] += 1
    return times


def make_inputs(large=False):
    width, height, limit = (1536, 1024, 40) if large else (60, 21, 10)
    return np.linspace(-2.1, 0.7, width), np.linspace(-1.15, 1.15, height), limit


program = escape_times

if __name__ == "__main__":
    print("\n".join("".join(" .:-=+*#%@"[min(time, 9)] for time in row) for row in escape_times(*make_inputs())))
