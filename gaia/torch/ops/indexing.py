"""Gathers and scatters. An index out of range raises `IndexError` from the call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gaia.dialects.elements import BOOL, I64, U8
from gaia.dialects.scalars import COMBINERS
from gaia.frontend.registry import make_unsupported_error
from gaia.frontend.values import Value, broadcast, full
from gaia.graphs.indexing import divide_by_counts, make_element_index, scatter_copy
from gaia.graphs.normalization import to_compute_dtype
from gaia.torch.ops.table import as_vector, converted, translates


def _to_unsigned_indices(indices: Value) -> Value:
    """Outside `x[...]`, PyTorch does not count from the end: as unsigned, a negative index is out of range."""
    return indices.astype(I64).view(np.uint64)


@translates("embedding")
def embedding(weight: Value, indices: Value, *_: Any) -> Value:
    return np.take(weight, _to_unsigned_indices(indices), 0)


@translates("index_select")
def index_select(x: Value, dim: int, index: Value) -> Value:
    result = np.take(as_vector(x), _to_unsigned_indices(as_vector(index)), dim)
    return result if x.ndim else result.reshape(())


def _make_gather_index(dim: int, index: Value) -> tuple[Value, ...]:
    return make_element_index(_to_unsigned_indices(as_vector(index)), dim)


@translates("gather")
def gather(x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    return as_vector(x)[_make_gather_index(dim, index)].reshape(index.shape) if index.size else index


@translates("scatter")
def scatter(x: Value, dim: int, index: Value, source: Any, *, reduce: str | None = None) -> Value:
    if not index.size:
        return x
    base = as_vector(x if reduce is None else to_compute_dtype(x))
    updates = converted(converted(source, x.dtype), base.dtype)
    updates = updates[tuple(map(slice, as_vector(index).shape))] if updates.ndim else updates
    return scatter_copy(base, _make_gather_index(dim, index), updates, reduce).reshape(x.shape)


translates("scatter_add")(lambda x, dim, index, source: scatter(x, dim, index, source, reduce="sum"))


@translates("scatter_reduce")
def scatter_reduce(x: Value, dim: int, index: Value, source: Value, reduce: str, *, include_self: bool = True) -> Value:
    combiner = "sum" if reduce == "mean" else reduce.removeprefix("a")
    base = x if include_self else scatter(x, dim, index, COMBINERS[combiner].get_identity([x.dtype])[0])
    result = scatter(base, dim, index, source, reduce=combiner)
    if reduce != "mean":
        return result
    counts = np.maximum(scatter(full(x.shape, int(include_self), I64), dim, index, 1, reduce="sum"), 1)
    return divide_by_counts(result, counts)


def _is_mask(index: Value) -> bool:
    return index is not None and index.dtype in (BOOL, U8)


def _make_subscript(indices: Sequence[Value]) -> tuple[Any, ...]:
    if any(map(_is_mask, indices)):
        raise make_unsupported_error("an index that is a mask, as the shape depends on data")
    return tuple(slice(None) if entry is None else entry for entry in indices)


def _clamp_indices(x: Value, indices: Sequence[Value]) -> list[Value]:
    """Clamp `indices`, which PyTorch guarantees to be in bounds, so that Gaia can omit the run-time bounds check."""
    pairs = zip(indices, x.shape, strict=False)
    return [None if entry is None else np.clip(entry, -size, size - 1) for entry, size in pairs]


@translates("index.Tensor")
def index(x: Value, indices: Sequence[Value]) -> Value:
    return x[_make_subscript(indices)]


@translates("index_put")
def index_put(x: Value, indices: Sequence[Value], values: Value, accumulate: bool = False) -> Value:
    if len(indices) == 1 and _is_mask(indices[0]) and values.size == 1:
        mask = indices[0].reshape(indices[0].shape + (1,) * (x.ndim - indices[0].ndim))
        value = values.reshape(())
        return np.where(mask, x + value if accumulate else value, x)
    base = to_compute_dtype(x) if accumulate else x
    return scatter_copy(base, _make_subscript(indices), converted(values, base.dtype), "sum" if accumulate else None)


translates.add_all(
    {
        "_unsafe_index.Tensor": lambda x, indices: index(x, _clamp_indices(x, indices)),
        "_unsafe_index_put": lambda x, indices, *rest: index_put(x, _clamp_indices(x, indices), *rest),
    }
)


@translates("masked_scatter")
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    if not source.size:
        raise make_unsupported_error("masked_scatter from an empty tensor")
    full_mask = broadcast(mask, np.broadcast_shapes(x.shape, mask.shape))
    source_indices = np.maximum(np.cumsum(full_mask) - 1, 0).reshape(full_mask.shape)
    return np.where(full_mask, source.ravel()[source_indices], x)


@translates("searchsorted.Tensor")
def searchsorted(
    edges: Value, x: Value, *, out_int32: bool = False, right: bool = False, side: Any = None, sorter: Any = None
) -> Value:
    if edges.ndim != 1 or edges.dtype != x.dtype:
        raise make_unsupported_error("a search in several rows, or among values of another dtype")
    return np.searchsorted(edges if sorter is None else edges[sorter], x, side or ("right" if right else "left"))


translates("bucketize.Tensor")(lambda x, edges, **options: searchsorted(edges, x, **options))
