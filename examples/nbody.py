"""Gravitational n-body motion, by leapfrog steps with all pairs of forces."""

import numpy as np

import gaia

SOFTENING = 0.1


def accelerations(positions, masses):
    offsets = positions[None, :, :] - positions[:, None, :]
    squared = np.sum(offsets**2, axis=-1) + SOFTENING**2
    pull = masses / (squared * np.sqrt(squared))
    return np.sum(offsets * pull[:, :, None], axis=1)


@gaia.jit
def advance(positions, velocities, masses, dt, steps):
    for _ in range(steps):
        positions = positions + 0.5 * dt * velocities
        velocities = velocities + dt * accelerations(positions, masses)
        positions = positions + 0.5 * dt * velocities
    return positions, velocities


def make_inputs(large=False):
    rng, count = np.random.default_rng(0), 4096 if large else 50
    positions, velocities = rng.standard_normal((2, count, 3), np.float32)
    return positions, velocities, np.full(count, 1 / count, np.float32), 0.01, 4


program = advance

if __name__ == "__main__":
    print(advance(*make_inputs())[0][:3])
