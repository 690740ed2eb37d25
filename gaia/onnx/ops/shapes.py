"""Tensor creation, views and data movement."""

from __future__ import annotations

from math import ceil, prod
from typing import Any

import numpy as np

from gaia.dialects.elements import F32, I64, Shape, get_compute_dtype, kind
from gaia.frontend.registry import call
from gaia.frontend.tracer import Tracer
from gaia.frontend.values import Value, as_array, broadcast, full, iota
from gaia.graphs.indexing import align_to_axis, index_axis, pad_or_crop
from gaia.onnx.ops.table import to_static, to_static_scalar, translates
from gaia.onnx.types import to_numpy_dtype

_MAX_STATIC_ELEMENTS = 64
"""A larger broadcast is computed by the kernels that read it, rather than stored as a constant."""


@translates("Constant")
def constant(**attributes: Any) -> Value:
    ((name, value),) = attributes.items()
    dtypes = {"value": None, "value_float": F32, "value_floats": F32, "value_int": I64, "value_ints": I64}
    if name not in dtypes:
        raise ValueError(f"Gaia does not support a {name}")
    return np.asarray(value, dtypes[name])


def _broadcast_value(x: Value, shape: Shape) -> Value:
    is_static = isinstance(x, np.ndarray) and prod(shape) <= _MAX_STATIC_ELEMENTS
    return np.broadcast_to(x, shape) if is_static else broadcast(as_array(x), shape)


@translates("ConstantOfShape")
def constant_of_shape(shape: Value, value: Any = None) -> Value:
    return _broadcast_value(np.zeros((), F32) if value is None else value.reshape(()), tuple(to_static(shape)))


@translates("Range")
def range_(start: Value, limit: Value, delta: Value, stash_type: int = 1) -> Value:
    first, last, step = map(to_static_scalar, (start, limit, delta))
    count = max(ceil((last - first) / step), 0) if kind(start.dtype) == "f" else len(range(first, last, step))
    return iota(count, get_compute_dtype(start.dtype), first, step).astype(start.dtype)


@translates("Reshape")
def reshape(x: Value, shape: Any, allowzero: int = 0) -> Value:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(to_static(shape))])


@translates("Squeeze")
def squeeze(x: Value, axes: Any = None) -> Value:
    return np.squeeze(x, None if axes is None else tuple(np.atleast_1d(to_static(axes)).tolist()))


@translates("Slice")
def slice_(x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Value:
    starts = to_static(starts)
    index = [slice(None)] * x.ndim
    axes = to_static(axes) or range(len(starts))
    steps = to_static(steps) or [1] * len(starts)
    for start, end, axis, step in zip(starts, to_static(ends), axes, steps, strict=True):
        # Unlike Python, a backward slice that starts before the first element still takes that one.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[(*index, ...)]


@translates("Split")
def split(x: Value, split: Any = None, *, axis: int = 0, num_outputs: int = 0, outputs: int) -> list[Value]:
    sizes = to_static(split) or [ceil(x.shape[axis] / outputs)] * outputs
    if split is not None and sum(sizes) != x.shape[axis]:
        raise ValueError(f"split = {sizes} does not sum to {x.shape[axis]}, the size of axis {axis}")
    return [x[index_axis(axis, slice(stop - size, stop))] for size, stop in zip(sizes, np.cumsum(sizes), strict=True)]


@translates("Pad")
def pad(x: Value, pads: Any, value: Any = None, axes: Any = None, *, mode: str) -> Value:
    amounts = to_static(pads)
    widths = [(0, 0)] * x.ndim
    for axis, *pair in zip(to_static(axes) or range(x.ndim), *np.reshape(amounts, (2, -1)).tolist(), strict=True):
        widths[axis] = tuple(pair)
    if mode == "constant":
        x = as_array(x) if isinstance(value, Tracer) else x
        return pad_or_crop(x, widths, np.reshape(0 if value is None else value, ()))
    return pad_or_crop(pad_or_crop(x, np.minimum(widths, 0).tolist()), np.maximum(widths, 0).tolist(), mode=mode)


@translates("Trilu")
def trilu(x: Value, k: Any = None, *, upper: int) -> Value:
    offsets = iota(x.shape[-1]) - iota(x.shape[-2])[:, None]
    k = 0 if k is None else k.reshape(())
    return np.where(offsets >= k if upper else offsets <= k, x, full((), 0, x.dtype))


@translates("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, axis: int) -> Value:
    class_count = int(to_static_scalar(depth))
    labels = np.expand_dims(indices.astype(I64), axis)
    classes = align_to_axis(iota(class_count), axis, labels.ndim)
    return np.where((labels == classes) | (labels + class_count == classes), values[1], values[0])


@translates("DepthToSpace")
def depth_to_space(x: Value, blocksize: int, mode: str = "DCR") -> Value:
    batch, _, height, width = x.shape
    block = (blocksize, blocksize)
    split, order = ((*block, -1), (0, 3, 4, 1, 5, 2)) if mode == "DCR" else ((-1, *block), (0, 1, 4, 2, 5, 3))
    blocks = x.reshape(batch, *split, height, width)
    return blocks.transpose(order).reshape(batch, -1, height * blocksize, width * blocksize)


@translates("SpaceToDepth")
def space_to_depth(x: Value, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = np.floor_divide(x.shape, (1, 1, blocksize, blocksize)).tolist()
    blocks = x.reshape(batch, channels, height, blocksize, width, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(batch, -1, height, width)


translates.add_all(
    {
        "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], I64),
        "Size": lambda x: np.array(x.size, I64),
        "Flatten": lambda x, axis: x.reshape(prod(x.shape[:axis]), prod(x.shape[axis:])),
        "Unsqueeze": lambda x, axes: np.expand_dims(x, to_static(axes)),
        "Transpose": lambda x, perm=None: np.transpose(x, perm),
        "Concat": lambda *inputs, axis=1: np.concatenate(inputs, axis),
        "Expand": lambda x, shape: _broadcast_value(x, np.broadcast_shapes(x.shape, tuple(to_static(shape)))),
        "Tile": lambda x, repeats: np.tile(x, to_static(repeats)),
        "EyeLike": lambda x, k, dtype=None: call(
            np.eye, *x.shape, k, x.dtype if dtype is None else to_numpy_dtype(dtype)
        ),
    }
)
