"""Scatters: counts in equal bins, sums of rows by label, and weighted messages along the edges of a graph."""

from typing import Any

import numpy as np
import torch
from rows import F32, F64, make_family_row

BIN_COUNT, LIMIT, LABEL_COUNT = 512, 4, 100

_DTYPES = (F32, F32, F64)
ROWS = [
    make_family_row(__name__, "counts", lambda n: [(n,)], _DTYPES, n=(1 << 26, 1 << 23)),
    make_family_row(
        __name__, "centroids", lambda n, d: [(n, d), ((n,), LABEL_COUNT)], _DTYPES, n=(1 << 21, 1 << 18), d=(32, 32)
    ),
    make_family_row(
        __name__,
        "messages",
        lambda n, d, e: [(n, d), (e,), ((e,), n), ((e,), n)],
        _DTYPES,
        n=(1 << 17, 1 << 14),
        d=(128, 128),
        e=(1 << 21, 1 << 17),
    ),
]


def counts(x: Any) -> Any:
    return np.histogram(x, BIN_COUNT, (-LIMIT, LIMIT))[0]


def counts_torch(x: Any) -> Any:
    return torch.histc(x, BIN_COUNT, -LIMIT, LIMIT)


def counts_jax(x: Any) -> Any:
    import jax.numpy as jnp

    bins = jnp.minimum((x + LIMIT) * (BIN_COUNT / (2 * LIMIT)), BIN_COUNT - 1).astype(int)
    return jnp.bincount(jnp.where(abs(x) <= LIMIT, bins, BIN_COUNT), length=BIN_COUNT)


def centroids(points: Any, labels: Any) -> Any:
    sums = np.zeros((LABEL_COUNT, points.shape[1]), points.dtype)
    np.add.at(sums, labels, points)
    return sums / np.bincount(labels, minlength=LABEL_COUNT)[:, None].astype(points.dtype)


def centroids_torch(points: Any, labels: Any) -> Any:
    sums = points.new_zeros(LABEL_COUNT, points.shape[1]).index_add_(0, labels, points)
    return sums / points.new_zeros(LABEL_COUNT).index_add_(0, labels, points.new_ones(len(labels)))[:, None]


def centroids_jax(points: Any, labels: Any) -> Any:
    import jax

    return jax.ops.segment_sum(points, labels, LABEL_COUNT) / jax.numpy.bincount(labels, length=LABEL_COUNT)[:, None]


def messages(x: Any, weights: Any, sources: Any, destinations: Any) -> Any:
    out = np.zeros_like(x)
    np.add.at(out, destinations, weights[:, None] * np.maximum(x[sources], 0))
    return np.tanh(out + x)


def messages_torch(x: Any, weights: Any, sources: Any, destinations: Any) -> Any:
    return torch.tanh(torch.zeros_like(x).index_add_(0, destinations, weights[:, None] * x[sources].relu()) + x)


def messages_jax(x: Any, weights: Any, sources: Any, destinations: Any) -> Any:
    import jax

    return jax.numpy.tanh(jax.ops.segment_sum(weights[:, None] * jax.nn.relu(x[sources]), destinations, len(x)) + x)
