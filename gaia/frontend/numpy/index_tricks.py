"""`np.mgrid`, `np.ogrid`, `np.r_` and `np.c_`, which are called by subscript."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import ceil
from typing import Any

import numpy as np

from gaia.frontend.numpy.creation import arange, linspace
from gaia.frontend.numpy.grids import meshgrid
from gaia.frontend.numpy.joining import stack
from gaia.frontend.numpy.shapes import concatenate
from gaia.frontend.registry import make_unsupported_error
from gaia.frontend.values import Value, as_array, as_operand, cast, get_common_dtype, iota, promote_arrays


def _unpack_slice(entry: slice) -> tuple[Any, Any, Any]:
    return 0 if entry.start is None else entry.start, entry.stop, 1 if entry.step is None else entry.step


def _is_count(step: Any) -> bool:
    """An imaginary step gives a number of points, of which the last is the stop."""
    return bool(np.iscomplexobj(step))


def _build_grid(key: slice | tuple[slice, ...], sparse: bool) -> Any:
    if isinstance(key, slice):
        return _build_grid((key,), sparse=True)[0] if _is_count(key.step) else arange(*_unpack_slice(key))
    bounds = [_unpack_slice(entry) for entry in key]
    dtype = get_common_dtype(0, *(as_operand(abs(bound) if _is_count(bound) else bound) for bound in sum(bounds, ())))

    def build_axis(start: Any, stop: Any, step: Any) -> Value:
        if not _is_count(step):
            count = max(ceil((stop - start) / step), 0)
        else:
            count = int(abs(step))
            step = 1 if count == 1 else (stop - start) / float(count - 1)
        return cast(cast(iota(count), dtype) * step + start, dtype)

    grids = meshgrid(*(build_axis(*bound) for bound in bounds), indexing="ij", sparse=sparse)
    return grids if sparse else stack(grids)


def _parse_directive(directive: str) -> list[int]:
    if directive in ("r", "c"):
        raise make_unsupported_error(f"the directive {directive!r}, which gives a numpy.matrix")
    try:
        return [int(field) for field in directive.split(",")[:3]]
    except ValueError:
        raise ValueError(f"unknown special directive {directive!r}") from None


def _expand_slice(entry: slice) -> Value:
    start, stop, step = _unpack_slice(entry)
    return linspace(start, stop, int(abs(step))) if _is_count(step) else arange(start, stop, step)


def _concatenate_entries(key: Any, defaults: tuple[int, int, int]) -> Value:
    """A leading string overrides the `defaults`: the axis to join, the least rank, and where an entry's axes start."""
    entries = list(key) if isinstance(key, tuple) else [key]
    given = _parse_directive(entries.pop(0)) if entries and isinstance(entries[0], str) else []
    axis, rank, first_axis = *given, *defaults[len(given) :]
    if any(isinstance(entry, str) for entry in entries):
        raise ValueError("a special directive must be the first entry")

    def raise_rank(array: Value) -> Value:
        missing_count = max(rank - array.ndim, 0)
        leading_count = first_axis % (missing_count + 1)
        return array[(*[None] * leading_count, ..., *[None] * (missing_count - leading_count))]

    arrays = promote_arrays(*(_expand_slice(entry) if isinstance(entry, slice) else entry for entry in entries))
    return concatenate([raise_rank(as_array(array)) for array in arrays], axis)


SUBSCRIPTS: dict[Any, Callable[[Any], Any]] = {
    np.mgrid: partial(_build_grid, sparse=False),
    np.ogrid: partial(_build_grid, sparse=True),
    np.r_: partial(_concatenate_entries, defaults=(0, 1, -1)),
    np.c_: partial(_concatenate_entries, defaults=(-1, 2, 0)),
}
"""The implementation of each object's `__getitem__`."""
