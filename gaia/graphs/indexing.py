"""Gathers, scatters and padding as PyTorch and ONNX define them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gaia.dialects.dense import MAX_DECIMAL_ELEMENTS
from gaia.dialects.elements import I64, kind
from gaia.frontend.values import Value, as_array, full, iota

_COMBINERS: dict[str, np.ufunc] = {
    **dict.fromkeys(("add", "sum"), np.add),
    **dict.fromkeys(("mul", "multiply", "prod"), np.multiply),
    **dict.fromkeys(("max", "amax"), np.maximum),
    **dict.fromkeys(("min", "amin"), np.minimum),
}


def index_axis(axis: int, entry: Any) -> tuple[Any, ...]:
    """Return a NumPy index that applies `entry` to `axis`, and keeps the other axes whole."""
    return (*[slice(None)] * axis, entry) if axis >= 0 else (..., entry, *[slice(None)] * (-1 - axis))


def align_to_axis(vector: Value, axis: int, rank: int) -> Value:
    """Reshape `vector` to broadcast along `axis` of an array of rank `rank`."""
    return vector.reshape(len(vector), *[1] * (rank - 1 - axis % rank))


def take(x: Value, indices: Value, axis: int) -> Value:
    """`np.take`. Static `indices` are bounds-checked at trace time, so that no call synchronizes for the check."""
    if not isinstance(indices, np.ndarray) or isinstance(x, np.ndarray):
        return np.take(x if isinstance(indices, np.ndarray) else as_array(x), indices, axis)
    positions = np.arange(x.shape[axis])[indices]
    # The compiler infers the range of indices that are few enough to be constants in the IR.
    mode: Any = "clip" if positions.size > MAX_DECIMAL_ELEMENTS else "raise"
    return np.take(x, positions, axis, mode=mode) if indices.ndim else x[index_axis(axis, int(positions))]


def make_element_index(indices: Value, axis: int) -> tuple[Value, ...]:
    """Return the NumPy index of an elementwise gather: `indices` along `axis`, and the identity along the others."""
    grid = [align_to_axis(iota(size), grid_axis, indices.ndim) for grid_axis, size in enumerate(indices.shape)]
    grid[axis] = indices
    return tuple(grid)


def scatter_copy(base: Value, index: Any, updates: Any, combiner: str | None = None) -> Value:
    """Return a copy of `base` with `updates` assigned at the NumPy index `index`, or reduced into it by `combiner`."""
    result = as_array(base).copy()
    if combiner is None:
        result[index] = updates
    elif combiner == "mean":
        return divide_by_counts(
            scatter_copy(base, index, updates, "sum"), scatter_copy(full(base.shape, 1, I64), index, 1, "sum")
        )
    else:
        _COMBINERS[combiner].at(result, index, updates)
    return result


def divide_by_counts(sums: Value, counts: Value) -> Value:
    return sums / counts.astype(sums.dtype) if kind(sums.dtype) in "fc" else (sums // counts).astype(sums.dtype)


def pad_or_crop(x: Value, widths: Sequence[tuple[int, int]], fill: Any = 0, mode: Any = "constant") -> Value:
    """Pad the trailing axes of `x` by the (before, after) pairs in `widths`. A negative width crops."""
    widths = [(0, 0)] * (x.ndim - len(widths)) + list(widths)
    if any(max(pair) > 0 for pair in widths):
        options = {"constant_values": fill} if mode == "constant" else {}
        x = np.pad(x, [(max(before, 0), max(after, 0)) for before, after in widths], mode, **options)
    kept = (slice(max(-before, 0), size + min(after, 0)) for size, (before, after) in zip(x.shape, widths, strict=True))
    return x[(*kept, ...)]
