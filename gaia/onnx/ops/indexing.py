"""Gathers and scatters. An index out of range raises `IndexError` from the call."""

from __future__ import annotations

from typing import Any

import numpy as np

from gaia.frontend.values import Value, as_array, full, iota
from gaia.graphs.indexing import align_to_axis, make_element_index, scatter_copy, take
from gaia.onnx.ops.table import to_static, translates

translates("Gather")(take)
translates("GatherElements")(lambda x, indices, axis: as_array(x)[make_element_index(indices, axis)])


def _unstack_indices(indices: Value) -> tuple[Value, ...]:
    return tuple(as_array(indices)[..., axis] for axis in range(indices.shape[-1]))


def _get_combiner(reduction: str) -> str | None:
    return None if reduction == "none" else reduction


@translates("GatherND")
def gather_nd(x: Value, indices: Value, batch_dims: int = 0) -> Value:
    batches = (align_to_axis(iota(x.shape[axis]), axis, indices.ndim - 1) for axis in range(batch_dims))
    return as_array(x)[(*batches, *_unstack_indices(indices))]


@translates("Scatter ScatterElements")
def scatter_elements(x: Value, indices: Value, updates: Value, axis: int, reduction: str = "none") -> Value:
    return scatter_copy(x, make_element_index(indices, axis), updates, _get_combiner(reduction))


@translates("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, reduction: str = "none") -> Value:
    return scatter_copy(x, _unstack_indices(indices), updates, _get_combiner(reduction))


@translates("TensorScatter")
def tensor_scatter(cache: Value, update: Value, starts: Value = None, *, mode: str, axis: int) -> Value:
    rows = np.moveaxis(cache, axis, 1)
    new = np.moveaxis(update, axis, 1)
    positions = iota(new.shape[1]) + (0 if starts is None else starts[:, None])
    positions = positions % rows.shape[1] if mode == "circular" else positions
    return np.moveaxis(scatter_copy(rows, (iota(len(rows))[:, None], positions), new), 1, axis)


def reverse_by_lengths(x: Value, lengths: Value) -> Value:
    """Reverse the first `lengths` time steps of each sequence in `x` [time, batch, ...]."""
    steps = iota(len(x))[:, None]
    sources = np.clip(np.where(steps < lengths, lengths - 1 - steps, steps), 0, len(x) - 1)
    return as_array(x)[sources, iota(x.shape[1])]


@translates("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, time_axis: int, batch_axis: int) -> Value:
    return reverse_by_lengths(x.swapaxes(0, time_axis), lengths).swapaxes(0, time_axis)


@translates("MaxUnpool")
def max_unpool(
    x: Value, indices: Value, shape: Value = None, *, kernel_shape: Any, strides: Any = 1, pads: Any = 0
) -> Any:
    padding = np.broadcast_to(pads, 2 * len(kernel_shape)).reshape(2, -1).sum(0)
    sizes = to_static(shape) or (
        *x.shape[:2],
        *((np.array(x.shape[2:]) - 1) * strides + kernel_shape - padding).tolist(),
    )
    return scatter_copy(full((int(np.prod(sizes)),), 0, x.dtype), indices.ravel(), x.ravel()).reshape(sizes)
