"""`x[mask]`, whose length depends on data. It works as long as nothing needs that length.

A selection keeps all the elements beside the mask. Ufuncs work on all of them; a reduction or an assignment through
the same mask then ignores those that were not selected.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from gaia.dialects.errors import GaiaError
from gaia.frontend.arithmetic import Arithmetic
from gaia.frontend.errors import get_user_location
from gaia.frontend.registry import call
from gaia.frontend.trace import Known
from gaia.frontend.tracer import METHODS
from gaia.frontend.values import (
    Value,
    as_array,
    as_axes,
    as_operand,
    constant,
    copy_array,
    iota,
    raise_where,
    reshape_view,
    store,
    where,
)

_EXTREMA = {np.max: np.argmax, np.amax: np.argmax, np.min: np.argmin, np.amin: np.argmin}
_ELEMENTWISE = (np.where, np.clip, np.round, np.nan_to_num)
_REDUCTIONS = {np.sum, np.prod, np.all, np.any, np.mean, np.var, np.std, np.nansum, np.nanmean, *_EXTREMA}


def _mark_read_only(array: Value) -> Value:
    """Each materialization is a new array, so a write to it would be lost."""
    array.writeable = False
    return array


def _make_part_property(name: str) -> property:
    def assign(self: Selection, value: Any) -> None:
        value = value if isinstance(value, Selection) else as_operand(value)
        if not self.is_compatible(value):
            raise GaiaError(self.error_message, self.location)
        setattr(self.full, name, value.full if isinstance(value, Selection) else value)

    return property(lambda self: self._make_view(getattr(self.full, name), self.ndim + self.axis), assign)


class Selection(Arithmetic):
    """The elements of `full` along `axis` where the vector `mask` is true. `axis` is negative."""

    error_message = (
        "the shape of an array indexed by a mask depends on data: reduce it, assign it through the same mask, or keep"
        " the full shape with np.where"
    )

    def __init__(self, full: Value, mask: Value, axis: int) -> None:
        self.full = copy_array(full)
        self.mask = copy_array(mask)
        self.axis = axis
        self.dtype = full.dtype
        self.ndim = full.ndim
        self.location = get_user_location()

    def materialize(self) -> Value:
        """The selected elements as a `Tracer`. The mask must be known at trace time."""
        if self.mask.known is Known.AT_RUN_TIME:
            raise GaiaError(self.error_message, self.location)
        return np.take(self.full, constant(np.flatnonzero(np.asarray(self.mask))), self.axis)

    def contents(self, purpose: str) -> Any:
        return self.materialize().contents(purpose)

    def is_compatible(self, value: Any) -> bool:
        """Whether an elementwise operation with `value` can use the full array instead of the selection."""
        if isinstance(value, Selection):
            return value.mask.ssa is self.mask.ssa and value.axis == self.axis
        shape = getattr(value, "shape", ())
        return len(shape) < -self.axis or shape[self.axis] == 1

    @property
    def aligned_mask(self) -> Value:
        return reshape_view(self.mask, (len(self.mask),) + (1,) * (-1 - self.axis))

    def __array_function__(
        self, function: Callable[..., Any], _: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if function in _REDUCTIONS and args[0] is self and len(args) <= 2 and kwargs.keys() <= {"axis", "keepdims"}:
            return self._reduce(function, *args[1:], **kwargs)
        if function is np.count_nonzero:
            return np.sum(self.astype(bool), *args[1:], **kwargs)
        if function in _ELEMENTWISE and not kwargs and len(args) > (function is np.where):
            return apply_to_selections(function, args, [None])
        return call(function, *args, **kwargs)

    def _reduce(self, function: Callable[..., Any], axis: Any = None, keepdims: bool = False) -> Any:
        axes = as_axes(axis, self.ndim)
        mask_axis = self.ndim + self.axis
        if mask_axis not in axes:
            removed_count = sum(reduced_axis > mask_axis and not keepdims for reduced_axis in axes)
            return Selection(function(self.full, axes, keepdims=keepdims), self.mask, self.axis + removed_count)
        if function not in _EXTREMA:
            return function(self.full, axes, keepdims=keepdims, where=self.aligned_mask)
        # Replace the unselected elements by a selected one, which leaves the extremum unchanged.
        cause = f"the mask selects no element to take the {function.__name__} of"
        first = raise_where(~np.any(self.mask), np.argmax(self.mask), len(self.mask), cause)
        fill_value = np.take(self.full, reshape_view(first, (1,)), self.axis)
        return call(function, where(self.aligned_mask, self.full, fill_value), axes, keepdims=keepdims)

    def _make_view(self, full: Value, mask_axis: int) -> Selection:
        view = Selection(full, self.mask, mask_axis - full.ndim)
        view.full = full
        return view

    real = _make_part_property("real")
    imag = _make_part_property("imag")

    def astype(self, dtype: Any) -> Selection:
        return Selection(self.full.astype(dtype), self.mask, self.axis)

    def __len__(self) -> int:
        return len(self.materialize())

    def __iter__(self) -> Any:
        return iter(self.materialize())

    def __getitem__(self, index: Any) -> Any:
        entries = index if isinstance(index, tuple) else (index,)
        mask_axis = self.ndim + self.axis
        is_basic = all(entry is None or isinstance(entry, int | slice) for entry in entries[mask_axis:])
        if is_basic and all(isinstance(entry, slice) and entry == slice(None) for entry in entries[: mask_axis + 1]):
            return self._make_view(self.full[index], mask_axis)
        if type(index) is int and mask_axis == 0:
            return self._get_element(index)
        return _mark_read_only(self.materialize())[index]

    def _get_element(self, index: int) -> Value:
        """The selected element at `index`. If too few are selected, the call raises `IndexError`."""
        ordinal = index + 1 if index >= 0 else np.sum(self.mask) + index + 1
        full_index = np.sum(np.cumsum(self.mask) < ordinal)
        return _mark_read_only(np.take(self.full, where(ordinal > 0, full_index, len(self.mask)), 0))

    def __setitem__(self, index: Any, value: Any) -> None:
        raise GaiaError("cannot assign into an array that was indexed by a mask; assign through the mask itself")

    def __getattr__(self, name: str) -> Any:
        if METHODS.get(name) in _REDUCTIONS:
            return lambda *args, **kwargs: METHODS[name](self, *args, **kwargs)
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(_mark_read_only(self.materialize()), name)


class NonzeroIndices(Selection):
    """One array of `np.nonzero(condition)`. As consecutive index entries, the arrays are equivalent to `condition`."""

    error_message = (
        "the length of numpy.nonzero or of one-argument np.where depends on data: index with all of its result, reduce"
        " it, or keep the full shape with np.where(mask, x, y)"
    )

    def __init__(self, condition: Value, axis: int) -> None:
        indices = iota(condition.size) // max(prod(condition.shape[axis + 1 :]), 1) % max(condition.shape[axis], 1)
        super().__init__(indices, condition.ravel(), -1)
        self.condition = condition
        self.condition_axis = axis
        self._initial_ssa = indices.ssa

    def is_axis_of(self, condition: Value, axis: int) -> bool:
        return self.condition is condition and self.condition_axis == axis and self.full.ssa is self._initial_ssa


def restore_masks(entries: Sequence[Any]) -> list[Any]:
    """The index `entries`, with each complete result of `np.nonzero` replaced by its condition."""
    restored = list(entries)
    for start, first in reversed(list(enumerate(entries))):
        if isinstance(first, NonzeroIndices):
            rank = first.condition.ndim
            run = enumerate(entries[start : start + rank])
            matches = (isinstance(entry, NonzeroIndices) and entry.is_axis_of(first.condition, i) for i, entry in run)
            if sum(matches) == rank:
                restored[start : start + rank] = [first.condition]
    return restored


def apply_to_selections(function: Any, inputs: Sequence[Any], outs: Sequence[Any]) -> Any:
    first = next(operand for operand in inputs if isinstance(operand, Selection))
    operands = [
        operand if operand is None or isinstance(operand, Selection) else as_operand(operand) for operand in inputs
    ]
    if not all(map(first.is_compatible, operands)) or not all(out is None or out is first for out in outs):
        arrays = [as_array(operand) if isinstance(operand, Selection) else operand for operand in operands]
        return function(*arrays, **({} if outs[0] is None else {"out": tuple(outs)}))
    result = function(*(operand.full if isinstance(operand, Selection) else operand for operand in operands))
    if isinstance(result, tuple):
        return tuple(Selection(value, first.mask, first.axis) for value in result)
    if outs[0] is first:
        store(first.full, result, "same_kind")
        return first
    return Selection(result, first.mask, first.axis)
