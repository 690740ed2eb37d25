"""Tensor creation, views and data movement."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gaia.dialects.elements import get_row_major_strides
from gaia.frontend.registry import make_unsupported_error
from gaia.frontend.tracer import Tracer
from gaia.frontend.values import Value, broadcast, iota
from gaia.frontend.views import Strided
from gaia.graphs.indexing import index_axis, pad_or_crop, scatter_copy
from gaia.torch.ops.table import as_vector, converted, translates
from gaia.torch.types import TensorMetadata


@translates("full")
def full(size: Sequence[int], value: Any, *, dtype: Any = None, expected: TensorMetadata) -> Value:
    return broadcast(converted(value, expected.dtype), tuple(size))


translates.add_all(
    {
        "empty.memory_format zeros": lambda size, dtype=None, *, expected: full(size, 0, expected=expected),
        "empty_strided empty_permuted": lambda size, _, dtype=None, *, expected: full(size, 0, expected=expected),
        "ones": lambda size, dtype=None, *, expected: full(size, 1, expected=expected),
        "scalar_tensor": lambda value, dtype=None, *, expected: full((), value, expected=expected),
        "full_like fill": lambda x, value, dtype=None, *, expected: full(x.shape, value, expected=expected),
        "prims.iota": lambda length, start, step, dtype, requires_grad: iota(length, dtype, start, step),
        "alias clone detach lift_fresh_copy": lambda x: x,
        "view.default _unsafe_view view_copy.default": lambda x, size: x.reshape(size),
        "view.dtype": lambda x, dtype: x.view(dtype),
        "permute permute_copy": lambda x, dims: np.transpose(x, dims),
        "t": lambda x: x.T,
        "transpose.int": lambda x, first, second: np.swapaxes(x, first, second) if x.ndim else x,
        "unsqueeze": lambda x, dim: np.expand_dims(x, dim),
        "flip": lambda x, dims: np.flip(x, tuple(dims)) if x.ndim else x,
        "repeat": lambda x, repeats: np.tile(x, repeats),
        "diagonal": lambda x, offset=0, first=0, second=1: np.diagonal(x, offset, first, second),
        "select.int": lambda x, dim, index: x[index_axis(dim, index)],
        "select_scatter": lambda x, source, dim, index: scatter_copy(x, index_axis(dim, index), source),
        "sym_size.int": lambda x, dim: x.shape[dim],
        "sym_numel": lambda x: x.size,
        "_assert_tensor_metadata": lambda *_, **__: None,
    }
)


@translates("expand")
def expand(x: Value, size: Sequence[int], *, implicit: bool = False) -> Value:
    return broadcast(
        x, tuple(x.shape[axis] if extent == -1 else extent for axis, extent in enumerate(size, -len(size)))
    )


@translates("squeeze")
def squeeze(x: Value, dims: Any = None) -> Value:
    axes = range(x.ndim) if dims is None else np.atleast_1d(dims) % max(x.ndim, 1)
    return x.reshape([size for axis, size in enumerate(x.shape) if size != 1 or axis not in axes])


@translates("slice.Tensor")
def slice_(x: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Value:
    return x[index_axis(dim, slice(start, end, step))]


@translates("slice_scatter")
def slice_scatter(x: Value, source: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Value:
    return scatter_copy(x, index_axis(dim, slice(start, end, step)), source)


@translates("diagonal_scatter")
def diagonal_scatter(x: Value, source: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    planes = np.moveaxis(x, (first, second), (-2, -1))
    positions = iota(source.shape[-1])
    result = scatter_copy(planes, (..., positions + max(-offset, 0), positions + max(offset, 0)), source)
    return np.moveaxis(result, (-2, -1), (first, second))


@translates("split_with_sizes")
def split_with_sizes(x: Value, sizes: Sequence[int], dim: int = 0) -> list[Value]:
    stops = np.cumsum(sizes).tolist()
    return [slice_(x, dim, stop - size, stop) for size, stop in zip(sizes, stops, strict=True)]


@translates("cat")
def cat(tensors: Sequence[Value], dim: int = 0, *, expected: TensorMetadata) -> Value:
    """PyTorch ignores a tensor of shape [0] among tensors of any rank."""
    parts = [converted(tensor, expected.dtype) for tensor in tensors if tensor.shape != (0,)]
    return np.concatenate(parts, dim) if parts else tensors[0]


@translates("unfold")
def unfold(x: Value, dim: int, size: int, step: int) -> Value:
    windows = sliding_window_view(as_vector(x), size, dim)
    return windows[index_axis(dim % x.ndim, slice(None, None, step))] if x.ndim else windows[0]


@translates("constant_pad_nd")
def pad(x: Value, widths: Sequence[int], value: Any = 0, mode: str = "constant") -> Value:
    return pad_or_crop(x, list(zip(widths[::2], widths[1::2], strict=True))[::-1], converted(value, x.dtype), mode)


translates.add_all(
    {
        "reflection_pad1d reflection_pad2d reflection_pad3d": lambda x, widths: pad(x, widths, mode="reflect"),
        "replication_pad1d replication_pad2d replication_pad3d": lambda x, widths: pad(x, widths, mode="edge"),
    }
)


def _make_strided_view(
    x: Value, source: TensorMetadata, size: Any, stride: Any, offset: int | None
) -> tuple[Value, Value]:
    """Return `x` in memory order, and the strided view of it. The view must lie within the elements of `x`."""
    start = 0 if offset is None else offset - source.offset
    last_offset = start + sum((count - 1) * step for count, step in zip(size, stride, strict=True))
    if (
        not source.is_dense
        or (offset and not source.is_static)
        or start < 0
        or (last_offset >= x.size and 0 not in size)
    ):
        raise make_unsupported_error("a strided view of memory outside the tensor")
    memory = Tracer.of(x.transpose(source.axis_order).ssa)
    return memory, memory.make_view(
        Strided(start, tuple(size), tuple(stride)), tuple(size), get_row_major_strides(size)
    )


@translates("as_strided as_strided_copy")
def as_strided(x: Value, size: Any, stride: Any, offset: int | None = None, *, first_example: TensorMetadata) -> Value:
    return _make_strided_view(x, first_example, size, stride, offset)[1]


@translates("as_strided_scatter")
def as_strided_scatter(
    x: Value, part: Value, size: Any, stride: Any, offset: Any = None, *, first_example: TensorMetadata
) -> Any:
    memory, view = _make_strided_view(x, first_example, size, stride, offset)
    view[...] = part
    return np.transpose(memory, np.argsort(first_example.axis_order).tolist())
