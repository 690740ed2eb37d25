"""Reductions over pairs, written with broadcasting: gravity, the nearest centre of k-means, and a kernel density."""

from typing import Any

import numpy as np
import torch
from rows import F32, F64, make_family_row

SOFTENING, BANDWIDTH = 0.1, 0.5

_DTYPES = (F32, F32, F64)
_SAMPLED: dict[str, Any] = {"batched": (0,), "sample": 256}
ROWS = [
    make_family_row(
        __name__, "forces", lambda q, n: [(q, 3), (n, 3), (n,)], _DTYPES, q=(16384, 2048), n=(16384, 4096), **_SAMPLED
    ),
    make_family_row(
        __name__,
        "assignment",
        lambda n, k, d: [(n, d), (k, d)],
        _DTYPES,
        n=(1 << 18, 1 << 14),
        k=(256, 64),
        d=(16, 16),
        **_SAMPLED,
    ),
    make_family_row(
        __name__, "density", lambda q, n: [(q, 2), (n, 2)], _DTYPES, q=(16384, 2048), n=(32768, 4096), **_SAMPLED
    ),
]


def _compute_squared_distances(a: Any, b: Any) -> Any:
    return ((a[:, None] - b) ** 2).sum(-1)


def _compute_forces(library: Any, targets: Any, sources: Any, masses: Any) -> Any:
    offsets = sources - targets[:, None]
    squared = (offsets**2).sum(-1) + SOFTENING**2
    return (offsets * (masses / (squared * library.sqrt(squared)))[..., None]).sum(1)


def forces(targets: Any, sources: Any, masses: Any) -> Any:
    return _compute_forces(np, targets, sources, masses)


def forces_torch(targets: Any, sources: Any, masses: Any) -> Any:
    return _compute_forces(torch, targets, sources, masses)


def forces_jax(targets: Any, sources: Any, masses: Any) -> Any:
    import jax.numpy as jnp

    return _compute_forces(jnp, targets, sources, masses)


def assignment(points: Any, centres: Any) -> Any:
    return _compute_squared_distances(points, centres).argmin(1)


assignment_torch = assignment_jax = assignment


def density(queries: Any, samples: Any) -> Any:
    return np.exp(_compute_squared_distances(queries, samples) * (-0.5 / BANDWIDTH**2)).mean(1)


def density_torch(queries: Any, samples: Any) -> Any:
    return torch.exp(_compute_squared_distances(queries, samples) * (-0.5 / BANDWIDTH**2)).mean(1)


def density_jax(queries: Any, samples: Any) -> Any:
    import jax.numpy as jnp

    return jnp.exp(_compute_squared_distances(queries, samples) * (-0.5 / BANDWIDTH**2)).mean(1)
