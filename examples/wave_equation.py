"""The wave equation on a periodic membrane whose speed varies from place to place."""

import numpy as np

import gaia


def laplacian(u):
    return np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1) - 4 * u


@gaia.jit
def propagate(previous, current, speed, dt, dx, steps):
    courant = (speed * dt / dx) ** 2
    for _ in range(steps):
        previous, current = current, 2 * current - previous + courant * laplacian(current)
    return previous, current


def make_inputs(large=False):
    size = 2048 if large else 40
    y, x = np.meshgrid(*[np.linspace(-1, 1, size, dtype=np.float32)] * 2, indexing="ij")
    pulse = np.exp(-50 * (x**2 + y**2))
    return pulse, pulse.copy(), 1 + 0.3 * np.sin(3 * x), 0.5 / size, 2 / size, 20 if large else 5


program = propagate

if __name__ == "__main__":
    print(propagate(*make_inputs())[1].max())
