"""One step of a periodic plasma in one dimension: deposit charge, solve for the field by FFT, and push."""

import numpy as np

import gaia

LENGTH = 2 * np.pi


@gaia.jit
def step(positions, velocities, cells, dt):
    dx = LENGTH / cells
    left = np.floor(positions / dx).astype(int)
    share = positions / dx - left
    left, right = left % cells, (left + 1) % cells
    density = np.bincount(left, 1 - share, cells) + np.bincount(right, share, cells)
    charge = 1 - density / density.mean()

    wavenumbers = 2 * np.pi * np.fft.rfftfreq(cells, dx)
    wavenumbers[0] = 1
    field = np.fft.irfft(np.fft.rfft(charge) / (1j * wavenumbers), cells)

    velocities = velocities - dt * ((1 - share) * field[left] + share * field[right])
    return (positions + dt * velocities) % LENGTH, velocities


def make_inputs(large=False):
    rng, (count, cells) = np.random.default_rng(0), (1 << 22, 1024) if large else (500, 16)
    return rng.uniform(0, LENGTH, count), rng.choice([-1.0, 1.0], count), cells, 0.1


program = step

if __name__ == "__main__":
    print("mean squared velocity:", np.mean(step(*make_inputs())[1] ** 2))
