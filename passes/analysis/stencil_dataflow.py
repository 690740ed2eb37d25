"""The dataflow of a stencil node: the offsets at which each value is needed, and how many rows of it are live."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from gaia.dialects.elements import Shape, dtype_of
from gaia.dialects.index import extent_of
from gaia.dialects.operation import get_ints
from gaia.dialects.opnode import fused
from gaia.dialects.rounding import ceil_divide

Offsets = tuple[int, ...]


@dataclass(frozen=True)
class OffsetBox:
    """The offsets from a stored point at which a value is needed: from `low` to `high`, inclusive."""

    low: Offsets
    high: Offsets

    def shift_by(self, offsets: Offsets) -> OffsetBox:
        return OffsetBox(*(tuple(map(sum, zip(end, offsets, strict=True))) for end in (self.low, self.high)))

    def __or__(self, other: OffsetBox) -> OffsetBox:
        return (
            self
            if self == other
            else OffsetBox(tuple(map(min, self.low, other.low)), tuple(map(max, self.high, other.high)))
        )


class StencilDataflow:
    """The dataflow of the `ops` that compute `results`. A value that they use but do not define counts as loaded.

    A workgroup iterates over `streaming_axis`: the outermost shifted axis, unless that is the last axis. It computes
    each value once for each row, as late as its users allow, and keeps the rows that are still live in registers.
    """

    def __init__(
        self,
        axes: Sequence[SSAValue],
        axes_of: Mapping[SSAValue, Collection[SSAValue]],
        ops: Sequence[Operation],
        results: Iterable[SSAValue],
    ) -> None:
        self.axes = axes
        self.axes_of = axes_of
        self.results = list(results)
        self.shape: Shape = tuple(map(extent_of, axes))
        self.ops = [op for op in ops if op.results]
        self.shifts = [op for op in ops if isinstance(op, fused.ShiftOp)]
        self.shifted_axes = sorted(
            {axis for op in self.shifts for axis, offset in enumerate(get_ints(op.offsets)) if offset}
        )
        """The indices of the axes with a nonzero shift."""
        self.streaming_axis = (
            self.shifted_axes[0] if self.shifted_axes and self.shifted_axes[0] < len(axes) - 1 else None
        )
        self.halo = origin = OffsetBox((0,) * len(axes), (0,) * len(axes))
        self.required_offsets = dict.fromkeys(self.results, origin)
        self.last_use = dict.fromkeys(self.results, 0)
        for op in reversed(self.ops):
            if op.results[0] in self.required_offsets and isinstance(op, fused.ApplyOp | fused.ShiftOp):
                self._propagate_to_operands(op)
        for box in set(self.required_offsets.values()):
            self.halo |= box
        computed = {op.results[0] for op in self.ops if not isinstance(op, fused.LoadOp)}
        self.loaded_values = [value for value in self.required_offsets if value not in computed and axes_of[value]]

    def _propagate_to_operands(self, op: Operation) -> None:
        box = self.required_offsets[op.results[0]]
        row = self.get_row_offset(op.results[0])
        if isinstance(op, fused.ShiftOp):
            # A shift is rematerialized for each row that uses it, from the live rows of its input.
            box = box.shift_by(offsets := get_ints(op.offsets))
            row = self.last_use[op.result] + (0 if self.streaming_axis is None else offsets[self.streaming_axis])
        for operand in op.operands:
            self.required_offsets[operand] = self.required_offsets.get(operand, box) | box
            self.last_use[operand] = min(self.last_use.get(operand, row), row)

    def get_row_offset(self, value: SSAValue) -> int:
        """How many rows ahead of the stores the value is computed."""
        return 0 if self.streaming_axis is None else self.required_offsets[value].high[self.streaming_axis]

    def is_streamed(self, value: SSAValue) -> bool:
        """Whether `value` is computed once for each row. Others are row-invariant, or cheap to rematerialize."""
        varies_by_row = self.streaming_axis is not None and self.axes[self.streaming_axis] in self.axes_of[value]
        return varies_by_row and not isinstance(value.owner, fused.HoldsOp | fused.IndexOp | fused.ShiftOp)

    def count_live_rows(self, value: SSAValue) -> int:
        return self.get_row_offset(value) - self.last_use[value] if self.is_streamed(value) else 0

    def count_register_words(self, value: SSAValue) -> int:
        """Return the 32-bit registers that one element takes, or 0 if `value` is uniform within a thread."""
        return ceil_divide(dtype_of(value).itemsize, 4) if self.axes[-1] in self.axes_of[value] else 0
