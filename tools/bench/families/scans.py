"""Scans: the drawdown of many prices, the arc length along a few long curves, and a gated linear recurrence."""

from typing import Any

import numpy as np
import torch
from rows import F32, F64, make_family_row

from gaia import ops

_DTYPES = (F32, F32, F64)
ROWS = [
    make_family_row(__name__, "drawdown", lambda t, n: [(t, n)], _DTYPES, t=(8192, 2048), n=(8192, 4096)),
    make_family_row(__name__, "arc_length", lambda m, n: [(m, n), (m, n)], _DTYPES, m=(16, 4), n=(1 << 21, 1 << 20)),
    make_family_row(__name__, "recurrence", lambda t, n: [(t, n), (t, n)], _DTYPES, t=(8192, 2048), n=(4096, 2048)),
]


def drawdown(returns: Any) -> Any:
    level = np.cumsum(returns, 0)
    return np.maximum.accumulate(level, 0) - level


def drawdown_torch(returns: Any) -> Any:
    level = returns.cumsum(0)
    return level.cummax(0).values - level


def drawdown_jax(returns: Any) -> Any:
    from jax import lax

    level = returns.cumsum(0)
    return lax.cummax(level, 0) - level


def arc_length(dx: Any, dy: Any) -> Any:
    return np.cumsum(np.sqrt(dx * dx + dy * dy), 1)


def arc_length_torch(dx: Any, dy: Any) -> Any:
    return (dx * dx + dy * dy).sqrt().cumsum(1)


def arc_length_jax(dx: Any, dy: Any) -> Any:
    return ((dx * dx + dy * dy) ** 0.5).cumsum(1)


def recurrence(gates: Any, x: Any) -> Any:
    def step(h: Any, inputs: Any) -> Any:
        h = np.tanh(inputs[0]) * h + inputs[1]
        return h, h

    return ops.scan(step, np.zeros(x.shape[1], x.dtype), (gates, x))[1]


def recurrence_torch(gates: Any, x: Any) -> Any:
    """PyTorch has no public scan, so the steps are joined in pairs, then in fours, and so on."""
    factors, distance = gates.tanh(), 1
    while distance < len(x):
        x = torch.cat([x[:distance], factors[distance:] * x[:-distance] + x[distance:]])
        factors, distance = torch.cat([factors[:distance], factors[distance:] * factors[:-distance]]), 2 * distance
    return x


def recurrence_jax(gates: Any, x: Any) -> Any:
    from jax import lax

    return lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (lax.tanh(gates), x))[1]
