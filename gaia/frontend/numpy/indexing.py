"""Indexing: slices become views, index arrays become gathers and scatters, and masks become `Selection`s."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from gaia.dialects import tensorop
from gaia.dialects.elements import BOOL, I64, get_value_range, kind
from gaia.frontend.control import cond, fori_loop
from gaia.frontend.numpy.checks import (
    convert_elements,
    convert_python_int,
    convert_python_number,
    fold_condition,
    is_out_of_range,
)
from gaia.frontend.numpy.selection import Selection, restore_masks
from gaia.frontend.registry import Topic, call, make_unsupported_error
from gaia.frontend.scalars import HostScalar
from gaia.frontend.trace import Known
from gaia.frontend.tracer import Tracer
from gaia.frontend.values import (
    Value,
    as_array,
    as_operand,
    broadcast,
    can_cast,
    cast,
    constant,
    emit,
    full,
    promote_arrays,
    reshape_view,
    store,
)
from gaia.frontend.views import DynamicIndex, Reshape, Slice

implements = Topic("Indexing")

_SCATTER_MODES: dict[np.ufunc, str] = {
    np.add: "add",
    np.subtract: "add",
    np.multiply: "mul",
    np.maximum: "max",
    np.minimum: "min",
}
_BOOLEAN_MODES: dict[np.ufunc, str] = {
    np.logical_or: "max",
    np.bitwise_or: "max",
    np.logical_and: "min",
    np.bitwise_and: "min",
}


def as_indices(value: Any) -> Value:
    """`value` as a traced array. An empty list becomes integers, not NumPy's default of floats."""
    return as_array(value, I64 if isinstance(value, list | tuple) and not value else None)


def _as_entry(entry: Any) -> Any:
    """Normalize `entry` to None, an ellipsis, a slice, an int, or a traced array of integers or bools."""
    if entry is None or entry is Ellipsis or type(entry) is int:
        return entry
    if isinstance(entry, slice):
        bounds = entry.start, entry.stop, entry.step
        return slice(*(bound if bound is None else operator.index(bound) for bound in bounds))
    if isinstance(entry, np.integer):
        return int(entry)
    array = as_indices(entry)
    if kind(array.dtype) not in "biu":
        raise IndexError(f"arrays used as indices must be of integer or boolean type, not {array.dtype}")
    if isinstance(entry, HostScalar):
        return array.as_result()
    return int(array) if _is_scalar_index(array) and array.known is Known.NOW else array


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Tracer) and entry.dtype == BOOL


def _is_scalar_index(entry: Any) -> bool:
    return type(entry) is int or (isinstance(entry, Tracer) and entry.is_scalar and not _is_mask(entry))


def _count_indexed_axes(entry: Any) -> int:
    return 0 if entry is None or entry is Ellipsis else entry.ndim if _is_mask(entry) else 1


@dataclass
class ResolvedIndex:
    """An index, split into the `view` from its basic entries and the advanced `arrays` that index that view."""

    view: Value
    arrays: dict[int, Value]
    """Keyed by the first axis of `view` that each array indexes."""
    is_adjacent: bool
    """Whether the advanced indices are adjacent, so that NumPy does not move their axes to the front."""
    is_element: bool

    @property
    def mask(self) -> tuple[int, Value] | None:
        (axis, array), *others = self.arrays.items()
        return (axis, array) if _is_mask(array) and not others and self.is_adjacent else None

    def as_selection(self) -> Selection:
        assert self.mask is not None
        axis, mask = self.mask
        shape = self.view.shape
        rest = shape[axis + mask.ndim :]
        return Selection(reshape_view(self.view, (*shape[:axis], mask.size, *rest)), mask.ravel(), -1 - len(rest))

    def linearize_indices(self) -> tuple[Value, Value, int]:
        """A view with the indexed axes merged into one, the linear indices into that axis, and the axis."""
        indices: dict[int, Value] = {}
        view = self.view
        for axis, array in self.arrays.items():
            if _is_mask(array):
                if not array.ndim:
                    raise make_unsupported_error("a boolean scalar beside other index arrays")
                mask = array.contents("as an index it gives a shape that depends on data: use np.where")
                indices.update(enumerate(map(constant, np.nonzero(mask)), axis))
            else:
                indices[axis] = array
        first = min(indices) if self.is_adjacent else 0
        view = np.moveaxis(view, list(indices), range(first, first + len(indices)))
        sizes = view.shape[first : first + len(indices)]
        if len(indices) == 1:
            return view, indices.popitem()[1], first
        try:
            np.broadcast_shapes(*(array.shape for array in indices.values()))
        except ValueError:
            shapes = " ".join(str(array.shape) for array in indices.values())
            raise IndexError(f"indexing arrays could not be broadcast together with shapes {shapes}") from None
        flat = None
        for array, size in zip(indices.values(), sizes, strict=True):
            wrapped = emit(tensorop.WrapIndexOp, array, size=size)
            flat = wrapped if flat is None else flat * size + wrapped
        return reshape_view(view, (*view.shape[:first], prod(sizes), *view.shape[first + len(sizes) :])), flat, first


def _resolve_index(array: Tracer, index: Any) -> ResolvedIndex:
    entries = [_as_entry(entry) for entry in restore_masks(index if isinstance(index, tuple) else (index,))]
    unindexed_count = array.ndim - sum(map(_count_indexed_axes, entries))
    ellipses = [i for i, entry in enumerate(entries) if entry is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if unindexed_count < 0:
        raise IndexError(
            f"too many indices: the array has {array.ndim} axes, but {array.ndim - unindexed_count} were indexed"
        )
    advanced = [i for i, entry in enumerate(entries) if isinstance(entry, int | Tracer)]
    is_adjacent = not advanced or advanced[-1] - advanced[0] < len(advanced)
    is_element = not unindexed_count and all(map(_is_scalar_index, entries))
    ellipsis_index = ellipses[0] if ellipses else len(entries)
    entries[ellipsis_index : ellipsis_index + 1] = [slice(None)] * unindexed_count
    return ResolvedIndex(*_apply_basic_index(array, entries), is_adjacent, is_element)


def _apply_basic_index(array: Tracer, entries: list[Any]) -> tuple[Value, dict[int, Value]]:
    ranges: list[range] = []
    shape: list[int] = []
    strides: list[int] = []
    dynamic_indices: list[DynamicIndex] = []
    arrays: dict[int, Value] = {}
    for entry in entries:
        axis = len(ranges)
        if entry is None:
            shape.append(1)
            strides.append(0)
        elif type(entry) is int:
            if not -array.shape[axis] <= entry < array.shape[axis]:
                raise IndexError(f"index {entry} is out of bounds for axis {axis} with size {array.shape[axis]}")
            ranges.append(range(array.shape[axis])[entry : entry + 1 or None])
        elif _is_scalar_index(entry):
            ranges.append(range(array.shape[axis]))
            dynamic_indices.append(DynamicIndex(axis - len(dynamic_indices), entry.ssa))
        else:
            sizes = array.shape[axis : axis + _count_indexed_axes(entry)]
            if _is_mask(entry) and entry.shape != sizes:
                raise IndexError(f"a boolean index of shape {entry.shape} does not match axes of sizes {sizes}")
            if isinstance(entry, Tracer):
                arrays[len(shape)] = entry
            for size, stride in zip(sizes, array.element_strides[axis:], strict=False):
                ranges.append(range(size)[entry] if isinstance(entry, slice) else range(size))
                shape.append(len(ranges[-1]))
                strides.append(stride * ranges[-1].step)
    is_identity = all(indices == range(size) for indices, size in zip(ranges, array.shape, strict=True))
    view = array.make_view(None if is_identity else Slice(tuple(ranges)), tuple(map(len, ranges)), None)
    for step in dynamic_indices:
        view = view.make_view(step, view.shape[: step.axis] + view.shape[step.axis + 1 :], None)
        # Emit the gather now, so that its bounds check gets the current source location.
        _ = view.ssa
    final_shape = tuple(shape)
    return view.make_view(
        None if view.shape == final_shape else Reshape(final_shape), final_shape, tuple(strides)
    ), arrays


def gather(array: Value, indices: Value, axis: int) -> Value:
    return emit(tensorop.GatherOp, array, indices, axis=axis).as_result()


def scatter(array: Value, indices: Value, axis: int, values: Any, mode: str) -> None:
    updates = full((*array.shape[:axis], *indices.shape, *array.shape[axis + 1 :]), 0, array.dtype)
    if (extra := len(getattr(values, "shape", ())) - updates.ndim) > 0 and 0 in values.shape[extra:]:
        values = reshape_view(as_array(values), values.shape[extra:])  # NumPy drops any extra axes of an empty value.
    store(updates, values)
    array.assign(emit(tensorop.ScatterOp, array, indices, updates, mode=mode, axis=axis).ssa)


@implements(operator.getitem)
def getitem(array: Tracer, index: Any) -> Any:
    resolved = _resolve_index(array, index)
    if not resolved.arrays:
        return resolved.view.as_result() if resolved.is_element else resolved.view
    if resolved.mask is None:
        return _mark_order_unknown(gather(*resolved.linearize_indices()), resolved)
    selection = resolved.as_selection()
    return _mark_order_unknown(selection.materialize(), resolved) if selection.mask.known is Known.NOW else selection


def _mark_order_unknown(result: Value, resolved: ResolvedIndex) -> Value:
    """NumPy puts the axes of index arrays outermost in memory, wherever they are in the shape."""
    result.storage.is_order_known &= min(resolved.arrays) == 0 and resolved.view.is_row_major
    return result


@implements(operator.setitem)
def setitem(array: Tracer, index: Any, value: Any) -> None:
    if array.is_scalar:
        raise TypeError("a scalar does not support item assignment")
    resolved = _resolve_index(array, index)
    if not resolved.arrays:
        store(resolved.view, convert_elements(value, array.dtype))
        return
    value = convert_python_number(value, array.dtype)
    if resolved.mask is not None:
        selection = resolved.as_selection()
        value = value if isinstance(value, Selection) else as_operand(value)
        if selection.is_compatible(value):
            store(selection.full, value.full if isinstance(value, Selection) else value, mask=selection.aligned_mask)
            store(resolved.view, reshape_view(selection.full, resolved.view.shape))
            return
    scatter(*resolved.linearize_indices(), value, "set")


def _apply_sequentially(ufunc: np.ufunc, array: Value, indices: Value, axis: int, operands: tuple[Any, ...]) -> None:
    """`ufunc.at` for a ufunc with no scatter mode. Round n applies the nth update of each element."""
    shape = (*array.shape[:axis], *indices.shape, *array.shape[axis + 1 :])
    flat_shape = (*array.shape[:axis], indices.size, *array.shape[axis + 1 :])
    updates = [reshape_view(broadcast(as_array(operand), shape), flat_shape) for operand in operands]
    targets = emit(tensorop.WrapIndexOp, indices.ravel(), size=array.shape[axis])
    if not targets.size or not array.size:
        return
    order = np.argsort(targets)
    bounds = np.searchsorted(targets[order], call(np.arange, array.shape[axis] + 1))

    def apply_round(round_index: Any, state: Value) -> Value:
        update_indices = order[np.clip(bounds[:-1] + round_index, 0, targets.size - 1)]
        has_update = reshape_view(
            bounds[:-1] + round_index < bounds[1:], (len(update_indices),) + (1,) * (array.ndim - axis - 1)
        )
        values = (np.take(operand, update_indices, axis) for operand in updates)
        return ufunc(state, *values, out=state, where=has_update, casting="unsafe")

    store(array, fori_loop(0, np.diff(bounds).max(), apply_round, array))


def _scatter_extrema(ufunc: np.ufunc, array: Value, indices: Value, axis: int, values: Value) -> None:
    """`maximum.at` or `minimum.at` with integers that the array's type may not hold.

    An out-of-range value that is not selected has no effect. A selected one wraps, so the order of updates matters.
    """
    low, high = get_value_range(array.dtype)
    candidates = np.clip(values, low, None) if ufunc is np.maximum else np.clip(values, None, high)

    def apply_in_order(state: Value) -> Value:
        _apply_sequentially(ufunc, state, indices, axis, (values,))
        return state

    def apply_at_once(state: Value) -> Value:
        scatter(state, indices, axis, cast(candidates, array.dtype), _SCATTER_MODES[ufunc])
        return state

    wraps = as_array(is_out_of_range(candidates, array.dtype)).any()
    store(array, cond(fold_condition(wraps), apply_in_order, apply_at_once, array))


@Topic("Ufunc methods")(np.ufunc.at)
def at(ufunc: np.ufunc, array: Tracer, index: Any, values: Any = None) -> None:
    if not isinstance(array, Tracer):
        store(array, values)
    if (values is None) != (ufunc.nin == 1):
        raise ValueError(f"{ufunc.__name__}.at takes {ufunc.nin - 1} operands after the indices")
    resolved = _resolve_index(array, index)
    operands = () if values is None else (as_operand(convert_python_int(values, array.dtype)),)
    mode = (_BOOLEAN_MODES if array.dtype == BOOL else {}).get(ufunc) or _SCATTER_MODES.get(ufunc)
    if not resolved.arrays or resolved.mask is not None:
        result = ufunc(array[index], *operands)
        array[index] = result.astype(array.dtype)
    elif mode is None or not can_cast(dtype := promote_arrays(array, *operands)[0].dtype, array.dtype, "same_kind"):
        _apply_sequentially(ufunc, *resolved.linearize_indices(), operands)
    elif mode in ("max", "min") and kind(dtype) in "iu" and dtype != array.dtype:
        _scatter_extrema(ufunc, *resolved.linearize_indices(), as_array(values))
    else:
        updates = as_array(convert_python_int(values, array.dtype), array.dtype)
        scatter(*resolved.linearize_indices(), -updates if ufunc is np.subtract else updates, mode)
