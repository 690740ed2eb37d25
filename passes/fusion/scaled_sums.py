"""A float sum with a second accumulator, whose terms are scaled down so that it cannot overflow in any order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_

import numpy as np

from gaia.dialects.builder import to_ssa
from gaia.dialects.domain.builder import TileBuilder
from gaia.dialects.domain.layout import layout_of
from gaia.dialects.index import Guard
from gaia.dialects.scalars import Scalar


def emit_scaled_sum(emit_sums: Callable[[list[Scalar]], Sequence[Scalar]], term: Scalar, headroom: float) -> Scalar:
    """Return the plain sum of `term` where that is finite, and elsewhere `headroom * sum(term / headroom)`."""
    total, scaled_total = emit_sums([term, term * (1 / headroom)])
    return _is_finite(total).select(total, scaled_total * headroom)


def _is_finite(total: Scalar) -> Scalar:
    return abs(total) < np.inf


def emit_overflow_guard(builder: TileBuilder, totals: Sequence[Scalar]) -> Guard:
    """Return a guard that holds if any element of the tiles `totals` is not finite."""
    condition = reduce(or_, (~_is_finite(total) for total in totals))
    layout = layout_of(to_ssa(condition))
    for axis in range(-len(layout.shape), 0):
        (condition,) = builder.emit_reduce("or", [condition], layout, axis)
    return builder.emit_guard(condition)
