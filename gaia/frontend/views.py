"""A view is a chain of steps from a storage. Each step reads its elements from a base value and writes them back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from gaia.dialects import tensorop
from gaia.dialects.elements import DType, Shape, dtype_of, shape_of, tensor_type
from gaia.dialects.errors import GaiaError
from gaia.dialects.tensorop.movement import has_nested_strides
from gaia.frontend.trace import Trace


class ViewStep(ABC):
    @abstractmethod
    def read(self, trace: Trace, base: SSAValue) -> SSAValue: ...

    def write(self, trace: Trace, base: SSAValue, update: SSAValue) -> SSAValue:
        """`base`, with the elements that `read` returns replaced by `update`."""
        raise GaiaError("cannot write through a view whose elements overlap; copy it first")

    def compose(self, next_step: ViewStep) -> tuple[ViewStep, ...]:
        """This step followed by `next_step`, merged where possible to keep view chains short."""
        return self, next_step


def _emit_reshape(trace: Trace, value: SSAValue, shape: Shape) -> SSAValue:
    if shape_of(value) == shape:
        return value
    return trace.emit(tensorop.ReshapeOp, value, to=tensor_type(shape, dtype_of(value)))


@dataclass(frozen=True)
class Reshape(ViewStep):
    shape: Shape

    def read(self, trace: Trace, base: SSAValue) -> SSAValue:
        return _emit_reshape(trace, base, self.shape)

    def write(self, trace: Trace, base: SSAValue, update: SSAValue) -> SSAValue:
        return _emit_reshape(trace, update, shape_of(base))

    def compose(self, next_step: ViewStep) -> tuple[ViewStep, ...]:
        return (next_step,) if isinstance(next_step, Reshape) else (self, next_step)


@dataclass(frozen=True)
class Transpose(ViewStep):
    order: tuple[int, ...]

    def read(self, trace: Trace, base: SSAValue) -> SSAValue:
        return trace.emit(tensorop.TransposeOp, base, permutation=self.order)

    def write(self, trace: Trace, base: SSAValue, update: SSAValue) -> SSAValue:
        return trace.emit(tensorop.TransposeOp, update, permutation=tuple(np.argsort(self.order).tolist()))

    def compose(self, next_step: ViewStep) -> tuple[ViewStep, ...]:
        if not isinstance(next_step, Transpose):
            return self, next_step
        order = tuple(self.order[axis] for axis in next_step.order)
        return () if order == tuple(sorted(order)) else (Transpose(order),)


def _as_slice(indices: range) -> slice:
    """The slice that selects `indices`. A stop of -1 becomes None, because it would wrap."""
    if len(indices) <= 1:
        return slice(indices.start, indices.start + 1, 1) if indices else slice(0, 0, 1)
    stop = indices[-1] + (1 if indices.step > 0 else -1)
    return slice(indices.start, None if stop < 0 else stop, indices.step)


@dataclass(frozen=True)
class Slice(ViewStep):
    ranges: tuple[range, ...]

    def _get_bounds(self, base: SSAValue) -> dict[str, Any]:
        slices = [_as_slice(indices) for indices in self.ranges]
        stops = (-1 - size if s.stop is None else s.stop for s, size in zip(slices, shape_of(base), strict=True))
        return {"starts": tuple(s.start for s in slices), "stops": tuple(stops), "steps": tuple(s.step for s in slices)}

    def read(self, trace: Trace, base: SSAValue) -> SSAValue:
        return trace.emit(tensorop.SliceOp, base, **self._get_bounds(base))

    def write(self, trace: Trace, base: SSAValue, update: SSAValue) -> SSAValue:
        return trace.emit(tensorop.UpdateOp, base, update, **self._get_bounds(base))

    def compose(self, next_step: ViewStep) -> tuple[ViewStep, ...]:
        if not isinstance(next_step, Slice):
            return self, next_step
        pairs = zip(self.ranges, next_step.ranges, strict=True)
        return (Slice(tuple(outer[_as_slice(inner)] for outer, inner in pairs)),)


@dataclass(frozen=True)
class Broadcast(ViewStep):
    shape: Shape

    def read(self, trace: Trace, base: SSAValue) -> SSAValue:
        return trace.emit(tensorop.BroadcastOp, base, to=tensor_type(self.shape, dtype_of(base)))


@dataclass(frozen=True)
class Strided(ViewStep):
    """`offset` and `strides` count elements of the base in row-major order."""

    offset: int
    shape: Shape
    strides: Shape

    def read(self, trace: Trace, base: SSAValue) -> SSAValue:
        to = tensor_type(self.shape, dtype_of(base))
        return trace.emit(
            tensorop.StridedOp, _emit_flatten(trace, base), to=to, offset=self.offset, strides=self.strides
        )

    def write(self, trace: Trace, base: SSAValue, update: SSAValue) -> SSAValue:
        if not has_nested_strides(self.shape, self.strides):
            return super().write(trace, base, update)
        placed = trace.emit(
            tensorop.PlaceOp, _emit_flatten(trace, base), update, offset=self.offset, strides=self.strides
        )
        return _emit_reshape(trace, placed, shape_of(base))


def _emit_flatten(trace: Trace, value: SSAValue) -> SSAValue:
    return _emit_reshape(trace, value, (int(np.prod(shape_of(value))),))


@dataclass(frozen=True)
class DynamicIndex(ViewStep):
    """Indexes `axis` with a scalar that is known only at run time, which removes the axis."""

    axis: int
    position: SSAValue

    def read(self, trace: Trace, base: SSAValue) -> SSAValue:
        return trace.emit(tensorop.GatherOp, base, self.position, axis=self.axis)

    def write(self, trace: Trace, base: SSAValue, update: SSAValue) -> SSAValue:
        return trace.emit(tensorop.ScatterOp, base, self.position, update, mode="set", axis=self.axis)


@dataclass(frozen=True)
class ComplexPart(ViewStep):
    """The `real` or `imag` part of complex elements."""

    name: str

    def read(self, trace: Trace, base: SSAValue) -> SSAValue:
        return trace.emit(tensorop.UnaryOp, base, operator=self.name)

    def write(self, trace: Trace, base: SSAValue, update: SSAValue) -> SSAValue:
        parts = (update if name == self.name else ComplexPart(name).read(trace, base) for name in ("real", "imag"))
        return trace.emit(tensorop.BinaryOp, *parts, operator="complex")


@dataclass(frozen=True)
class Bitcast(ViewStep):
    dtype: DType

    def read(self, trace: Trace, base: SSAValue) -> SSAValue:
        return trace.emit(tensorop.UnaryOp, base, to=tensor_type(shape_of(base), self.dtype), operator="bitcast")

    def write(self, trace: Trace, base: SSAValue, update: SSAValue) -> SSAValue:
        return Bitcast(dtype_of(base)).read(trace, update)
