"""Scatters, the largest elements, and neighbour searches."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from gaia.dialects import opnode
from gaia.dialects.elements import kind
from gaia.frontend.trace import get_current_trace
from gaia.frontend.tracer import Tracer
from gaia.frontend.values import Value, as_array, as_axes, as_inexact, emit, promote_arrays
from gaia.ops.eager import op

_UFUNCS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@op
def scatter(base: Any, indices: Any, updates: Any, axis: int = 0, mode: str = "set") -> Value:
    """A copy of `base` with `updates` at `indices`, by "set" (the last wins), "add", "mul", "max" or "min"."""
    result = as_array(base).copy()
    index = (slice(None),) * as_axes(axis, result.ndim)[0] + (as_array(indices),)
    if mode == "set":
        result[index] = updates
    elif mode in _UFUNCS:
        _UFUNCS[mode].at(result, index, updates)
    else:
        raise ValueError(f"the mode must be set, {', '.join(_UFUNCS)}, not {mode!r}")
    return result


@op
def scatter_accum(values: Any, indices: Any, size: int, mode: str = "add") -> Value:
    """values [P, ...] merged at indices [P] into [size, ...]: by "add" from 0, or by "max" from the lowest value."""
    return emit(opnode.ScatterAccumOp, as_array(values), as_array(indices), kind=mode, size=operator.index(size))


@op
def top_k(x: Any, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Value, Value]:
    """The k largest along an axis, best first, and their indices. Ties go to the lower index; NaN is largest."""
    array = as_array(x)
    rows = np.moveaxis(array, axis, -1)
    if not 0 <= k <= rows.shape[-1] or kind(array.dtype) == "c":
        raise ValueError(f"cannot find the top {k} of {rows.shape[-1]} {array.dtype} elements")
    # A stable sort of the reversed row, read backwards, is descending and still has ties in their first order.
    order = rows.shape[-1] - 1 - np.argsort(rows[..., ::-1])[..., ::-1] if largest else np.argsort(rows)
    indices = np.moveaxis(order[..., :k], -1, axis)
    return np.take_along_axis(array, indices, axis), indices.copy()


def _search_neighbors(points: Any, queries: Any, **properties: Any) -> tuple[Value, Value]:
    operands = [operand.ssa for operand in promote_arrays(as_inexact(points), as_inexact(queries))]
    indices, measures = get_current_trace().add(opnode.NeighborOp.of(*operands, **properties)).results
    return Tracer.of(indices), Tracer.of(measures)


@op
def knn(points: Any, queries: Any, k: int, *, enc: str | None = None) -> tuple[Value, Value]:
    """The indices and distances [Q, k] of the k points [N, D] nearest each of the queries [Q, D], nearest first."""
    return _search_neighbors(points, queries, kind="knn", k_or_r=float(operator.index(k)), enc=enc)


@op
def frnn(points: Any, queries: Any, radius: float, capacity: int, *, enc: str | None = None) -> tuple[Value, Value]:
    """The points within `radius` of each query, as indices [Q, capacity] in order, padded with -1, and true counts."""
    return _search_neighbors(
        points, queries, kind="frnn", k_or_r=float(radius), capacity=operator.index(capacity), enc=enc
    )


@op
def range_search(
    points: Any, queries: Any, half_width: float, capacity: int, *, enc: str | None = None
) -> tuple[Value, Value]:
    """As `frnn`, for a box around each query."""
    width = float(half_width)
    capacity = operator.index(capacity)
    return _search_neighbors(points, queries, kind="range", k_or_r=width, capacity=capacity, enc=enc)
