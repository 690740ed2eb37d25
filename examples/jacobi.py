"""Jacobi iteration for Poisson's equation on a square, with fixed edges."""

import numpy as np

import gaia


@gaia.jit
def relax(u, source, spacing, sweeps):
    u = u.copy()
    for _ in range(sweeps):
        previous = u.copy()
        neighbours = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        u[1:-1, 1:-1] = 0.25 * (neighbours - spacing**2 * source[1:-1, 1:-1])
    return u, np.max(np.abs(u - previous))


def make_inputs(large=False):
    size = 2048 if large else 33
    u = np.zeros((size, size), np.float32)
    u[0] = 1
    return u, np.random.default_rng(0).standard_normal((size, size), np.float32), 1 / size, 20 if large else 5


program = relax

if __name__ == "__main__":
    print(relax(*make_inputs())[1])
