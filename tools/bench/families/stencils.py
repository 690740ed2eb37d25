"""Stencils of many steps: with fixed edges, with coupled fields in a rolled loop, and in three dimensions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from rows import F32, F64, make_family_row

from gaia import ops

SWEEP_COUNT, ROUND_COUNT, STEP_COUNT = 20, 24, 8

_DTYPES = (F32, F32, F64)
ROWS = [
    make_family_row(__name__, "jacobi", lambda m, n: [(m, n)] * 2, _DTYPES, m=(4096, 2048), n=(8192, 2048)),
    make_family_row(__name__, "reaction", lambda m, n: [(m, n)] * 2, _DTYPES, m=(4096, 1024), n=(4096, 2048)),
    make_family_row(
        __name__, "wave3d", lambda d, m, n: [(d, m, n)] * 2, _DTYPES, d=(256, 128), m=(384, 128), n=(448, 256)
    ),
]

Roll = Callable[[Any, int, int], Any]


def _relax(u: Any, source: Any) -> Any:
    return 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - source[1:-1, 1:-1])


def jacobi(u: Any, source: Any) -> Any:
    u = u.copy()
    for _ in range(SWEEP_COUNT):
        u[1:-1, 1:-1] = _relax(u, source)
    return u


def jacobi_torch(u: Any, source: Any) -> Any:
    u = u.clone()
    for _ in range(SWEEP_COUNT):
        u[1:-1, 1:-1] = _relax(u, source)
    return u


def jacobi_jax(u: Any, source: Any) -> Any:
    for _ in range(SWEEP_COUNT):
        u = u.at[1:-1, 1:-1].set(_relax(u, source))
    return u


def _laplacian(roll: Roll, u: Any) -> Any:
    first, *others = (roll(u, shift, axis) for axis in range(u.ndim) for shift in (1, -1))
    return sum(others, first) - 2 * u.ndim * u


def _react(roll: Roll, u: Any, v: Any) -> tuple[Any, Any]:
    """One step of the FitzHugh-Nagumo equations."""
    return u + 0.02 * (_laplacian(roll, u) + u - u * u * u - v), v + 0.02 * (4 * _laplacian(roll, v) + 3 * (u - v))


def reaction(u: Any, v: Any) -> Any:
    return ops.fori_loop(0, ROUND_COUNT, lambda _, state: _react(np.roll, *state), (u, v))


def reaction_torch(u: Any, v: Any) -> Any:
    for _ in range(ROUND_COUNT):
        u, v = _react(torch.roll, u, v)
    return u, v


def reaction_jax(u: Any, v: Any) -> Any:
    import jax

    return jax.lax.fori_loop(0, ROUND_COUNT, lambda _, state: _react(jax.numpy.roll, *state), (u, v), unroll=2)


def wave3d(previous: Any, current: Any, roll: Roll = np.roll) -> Any:
    for _ in range(STEP_COUNT):
        previous, current = current, 2 * current - previous + 0.2 * _laplacian(roll, current)
    return previous, current


def wave3d_torch(previous: Any, current: Any) -> Any:
    return wave3d(previous, current, torch.roll)


def wave3d_jax(previous: Any, current: Any) -> Any:
    import jax

    return wave3d(previous, current, jax.numpy.roll)
