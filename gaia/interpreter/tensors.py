"""NumPy implementations of the `tensorop` ops. They use no decomposition, so they can validate the decompositions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.ir import Operation, SSAValue

from gaia.dialects import tensorop
from gaia.dialects.elements import I64, Array, dtype_of, get_compute_dtype, kind, shape_of
from gaia.dialects.errors import NEGATIVE_POWER_MESSAGE, make_check_error, prefix_location
from gaia.dialects.operation import get_int, get_ints, get_terminator
from gaia.dialects.rules import RuleTable
from gaia.dialects.scalars import COMBINERS, OPERATORS
from gaia.dialects.scalars.ops import OperatorOp
from gaia.dialects.tensorop.elementwise import RegionOp
from gaia.dialects.tensorop.indexing import get_bounds_message
from gaia.interpreter.vectorized import make_unsupported_error

INTERPRETATION_RULES = RuleTable[Callable[..., Any]]()
"""A rule takes an op and one array for each operand, and returns an array, or a list with one array for each result.

Results are cast and broadcast to their types. The rule of an op with a region also takes the keyword argument `scope`,
which maps the values defined outside the region to arrays.
"""

register_interpretation = INTERPRETATION_RULES.register

_SCATTER_UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}

type Scope = Mapping[SSAValue, Array]


def run_tensor_op(op: Operation, operands: Sequence[Array], scope: Scope) -> list[Array]:
    """Return the results of `op`, computed by its registered rule."""
    values = _apply_rule(op, operands, scope)
    return [
        np.broadcast_to(np.asarray(value).astype(dtype_of(result), copy=False), shape_of(result))
        for value, result in zip(values if isinstance(values, list) else [values], op.results, strict=True)
    ]


def _apply_rule(op: Operation, operands: Sequence[Array], scope: Scope) -> Any:
    rule = INTERPRETATION_RULES.get_rule(op)
    if rule is None:
        raise make_unsupported_error(op)
    return rule(op, *operands, scope=scope) if op.regions else rule(op, *operands)


def _to_compute_dtype(array: Array) -> Array:
    return array.astype(get_compute_dtype(array.dtype), copy=False)


def _copy_with_update(base: Array, key: Any, value: Array) -> Array:
    result = base.copy()
    result[key] = value
    return result


# Constants and elementwise ops


@register_interpretation(tensorop.LiteralOp)
def _run_literal(op: tensorop.LiteralOp) -> Array:
    return op.literal.array


@register_interpretation(tensorop.ConstantOp)
def _run_constant(op: tensorop.ConstantOp) -> Array:
    return op.evaluate()


@register_interpretation(tensorop.ElementwiseOp, tensorop.ScalarOp)
def _run_operator(op: OperatorOp, *operands: Array) -> Array:
    if op.operator.data == "pow" and kind(operands[1].dtype) == "i" and np.any(operands[1] < 0):
        raise make_check_error(prefix_location(NEGATIVE_POWER_MESSAGE, op.location))
    return op.scalar_operator.evaluate(operands, op.declared_dtype)


@register_interpretation(RegionOp)
def _run_region(op: RegionOp, *arguments: Array, scope: Scope) -> Array:
    block = op.body.block
    values: dict[SSAValue, Array] = dict(zip(block.args, arguments, strict=True))

    def get_value(value: SSAValue) -> Array:
        return values[value] if value in values else scope[value]

    for body_op in block.ops:
        if body_op.results:
            values[body_op.results[0]] = _apply_rule(body_op, list(map(get_value, body_op.operands)), scope)
    return get_value(get_terminator(block).operands[0])


# Data movement


@register_interpretation(tensorop.SplatOp, tensorop.ItemOp, tensorop.BroadcastOp)
def _run_identity(op: Operation, array: Array) -> Array:
    return array


@register_interpretation(tensorop.ReshapeOp)
def _run_reshape(op: tensorop.ReshapeOp, array: Array) -> Array:
    return array.reshape(shape_of(op.result))


@register_interpretation(tensorop.TransposeOp)
def _run_transpose(op: tensorop.TransposeOp, array: Array) -> Array:
    return array.transpose(op.normalized_permutation)


@register_interpretation(tensorop.SliceOp)
def _run_slice(op: tensorop.SliceOp, array: Array) -> Array:
    return array[op.slices]


@register_interpretation(tensorop.UpdateOp)
def _run_update(op: tensorop.UpdateOp, base: Array, value: Array) -> Array:
    return _copy_with_update(base, op.slices, value)


def _compute_strided_indices(op: tensorop.StridedOp | tensorop.PlaceOp, shape: tuple[int, ...]) -> Array:
    axes = zip(np.indices(shape, sparse=True), get_ints(op.strides), strict=True)
    return np.asarray(sum((index * stride for index, stride in axes), get_int(op.offset)))


@register_interpretation(tensorop.StridedOp)
def _run_strided(op: tensorop.StridedOp, array: Array) -> Array:
    return array[_compute_strided_indices(op, shape_of(op.result))]


@register_interpretation(tensorop.PlaceOp)
def _run_strided_insert(op: tensorop.PlaceOp, base: Array, value: Array) -> Array:
    return _copy_with_update(base, _compute_strided_indices(op, value.shape), value)


@register_interpretation(tensorop.ConcatOp)
def _run_concat(op: tensorop.ConcatOp, *arrays: Array) -> Array:
    return np.concatenate(arrays, op.normalized_axis)


@register_interpretation(tensorop.SplitOp)
def _run_split(op: tensorop.SplitOp, array: Array) -> list[Array]:
    return list(np.split(array, np.cumsum(get_ints(op.sizes))[:-1], op.normalized_axis))


@register_interpretation(tensorop.RollOp)
def _run_roll(op: tensorop.RollOp, array: Array) -> Array:
    return np.roll(array, get_ints(op.shifts), tuple(range(array.ndim))) if array.ndim else array


@register_interpretation(tensorop.PadOp)
def _run_pad(op: tensorop.PadOp, array: Array, value: Array) -> Array:
    interior = tuple(slice(start, start + size) for start, size in zip(get_ints(op.before), array.shape, strict=True))
    return _copy_with_update(np.full(shape_of(op.result), value), interior, array)


# Reductions and contractions


def _get_ufunc(combiner: str) -> Any:
    special_cases = {"all": np.logical_and, "any": np.logical_or, "mean": np.add}
    return special_cases.get(combiner) or OPERATORS[COMBINERS[combiner].operator].numpy_function


@register_interpretation(tensorop.FoldOp)
def _run_fold(op: tensorop.FoldOp, value: Array, array: Array, *, scope: Scope) -> Array:
    for element in array:
        value = _run_region(op, value, element, scope=scope)
    return value


@register_interpretation(tensorop.ReductionOp)
def _run_reduction(op: tensorop.ReductionOp, array: Array) -> Any:
    combiner = op.combiner.data
    kept_axes = [axis for axis in range(array.ndim) if axis not in op.reduced_axes]
    kept_shape = [array.shape[axis] for axis in kept_axes]
    count = int(np.prod([array.shape[axis] for axis in op.reduced_axes]))
    rows = _to_compute_dtype(array).transpose(*kept_axes, *op.reduced_axes).reshape(*kept_shape, count)
    if combiner in ("argmax", "argmin"):
        return getattr(np, combiner)(rows, -1)
    if combiner in ("sum", "mean") and kind(rows.dtype) in "fc":
        return _sum_rows(rows) / count if combiner == "mean" else _sum_rows(rows)
    if combiner == "mean":
        return rows.sum(-1, np.float64) / count
    return _get_ufunc(combiner).reduce(rows, -1)


def _sum_rows(rows: Array) -> Any:
    """Returns the pairwise sum of each row. One that overflows is summed again, scaled by a power of two."""
    rows = np.ascontiguousarray(rows)  # NumPy uses pairwise summation only along contiguous memory.
    total = rows.sum(-1)
    scale = 2.0 ** rows.shape[-1].bit_length()
    rescaled = (rows / scale).sum(-1) * scale
    return np.where(np.isfinite(rescaled) & ~np.isfinite(total), rescaled, total)


@register_interpretation(tensorop.ScanOp)
def _run_scan(op: tensorop.ScanOp, array: Array) -> Any:
    combiner = op.combiner.data
    rows = np.moveaxis(_to_compute_dtype(array), op.normalized_axis, -1)
    indices = np.arange(rows.shape[-1])
    if combiner in ("argmax", "argmin"):
        best = _get_ufunc(combiner).accumulate(rows, -1)
        has_changed = (best != np.roll(best, 1, -1)) & ~np.roll(best != best, 1, -1)
        result = np.maximum.accumulate(np.where(has_changed, indices, 0), -1)
    elif combiner == "mean":
        result = rows.cumsum(-1, np.float64 if kind(rows.dtype) in "biu" else None) / (indices + 1)
    else:
        result = _get_ufunc(combiner).accumulate(rows, -1)
    return np.moveaxis(result, -1, op.normalized_axis)


@register_interpretation(tensorop.MatMulOp, tensorop.BatchMatMulOp, tensorop.DotOp)
def _run_matmul(op: Operation, lhs: Array, rhs: Array) -> Any:
    return np.matmul(_to_compute_dtype(lhs), _to_compute_dtype(rhs))


@register_interpretation(tensorop.OuterOp)
def _run_outer(op: tensorop.OuterOp, lhs: Array, rhs: Array) -> Array:
    return np.outer(lhs, rhs)


@register_interpretation(tensorop.ConvOp)
def _run_convolution(op: tensorop.ConvOp, image: Array, weight: Array) -> Array:
    batch_size, filter_count, *output_size = shape_of(op.result)
    group_count = op.group_count
    channel_count = weight.shape[1]
    pixel_count = int(np.prod(output_size))
    weight = _to_compute_dtype(weight)
    padded = np.pad(_to_compute_dtype(image), [(0, 0), (0, 0), *op.padding_pairs])
    total = np.zeros((batch_size, group_count, filter_count // group_count, pixel_count), padded.dtype)
    for tap in np.ndindex(weight.shape[2:]):
        axes = zip(tap, output_size, op.stride_per_axis, op.dilation_per_axis, strict=True)
        window = [
            slice(index * dilation, index * dilation + (size - 1) * stride + 1, stride)
            for index, size, stride, dilation in axes
        ]
        pixels = padded[:, :, *window].reshape(batch_size, group_count, channel_count, pixel_count)
        total += weight[(..., *tap)].reshape(group_count, filter_count // group_count, channel_count) @ pixels
    return total.reshape(batch_size, filter_count, *output_size)


# Indexing and sorting


def _wrap_indices(op: Operation, indices: Array, size: int) -> Array:
    """Return `indices` in [0, size). Raise the bounds error of `op` for one outside [-size, size)."""
    if indices.size and not -size <= int(indices.min()) <= int(indices.max()) < size:
        raise make_check_error(prefix_location(get_bounds_message(op, size), op.location))
    return np.asarray(indices.astype(I64) % max(size, 1))


def _make_axis_key(op: tensorop.GatherOp | tensorop.ScatterOp, array: Array, indices: Array) -> Any:
    axis = op.normalized_axis
    return (slice(None),) * axis + (_wrap_indices(op, indices, array.shape[axis]),)


@register_interpretation(tensorop.WrapIndexOp)
def _run_wrap_index(op: tensorop.WrapIndexOp, indices: Array) -> Array:
    return _wrap_indices(op, indices, get_int(op.size))


@register_interpretation(tensorop.GatherOp)
def _run_gather(op: tensorop.GatherOp, array: Array, indices: Array) -> Any:
    return array[_make_axis_key(op, array, indices)]


@register_interpretation(tensorop.ScatterOp)
def _run_scatter(op: tensorop.ScatterOp, base: Array, indices: Array, updates: Array) -> Array:
    key = _make_axis_key(op, base, indices)
    if op.mode.data == "set":
        return _copy_with_update(base, key, updates)
    result = _to_compute_dtype(base).copy()
    _SCATTER_UFUNCS[op.mode.data].at(result, key, _to_compute_dtype(updates))
    return result


@register_interpretation(tensorop.ArgsortOp)
def _run_argsort(op: tensorop.ArgsortOp, array: Array) -> Array:
    return np.argsort(_to_compute_dtype(array), op.normalized_axis, kind="stable")


@register_interpretation(tensorop.SortOp)
def _run_sort(op: tensorop.SortOp, array: Array) -> Array:
    return np.sort(_to_compute_dtype(array), op.normalized_axis)


@register_interpretation(tensorop.SearchSortedOp)
def _run_searchsorted(op: tensorop.SearchSortedOp, sorted_array: Array, values: Array) -> Any:
    return np.searchsorted(
        _to_compute_dtype(sorted_array), _to_compute_dtype(values), "left" if op.side.data == "left" else "right"
    )
