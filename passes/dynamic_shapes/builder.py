"""Builds a padded program: its arguments, and the fused nodes that depend on dynamic sizes."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import Attribute, Block, SSAValue

from gaia.dialects.builder import Builder
from gaia.dialects.elements import DType, dtype_of, get_compute_dtype, shape_of, size_of
from gaia.dialects.errors import GaiaError
from gaia.dialects.index import ZERO, Guard, Index, as_index, bounded_type, delinearize, less_than
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.scalars import Scalar
from gaia.passes.dynamic_shapes.padded_axes import (
    PaddedAxis,
    TracedSize,
    compact_axis,
    factor_size,
    get_capacities,
    is_dynamic_axis,
    is_dynamic_size,
    normalize_axis,
)

Point = Sequence[Index]


class PaddedTensor(NamedTuple):
    """A tensor allocated at its capacity. The contents of its padding are undefined."""

    value: SSAValue
    axes: tuple[PaddedAxis, ...]


class PaddedProgramBuilder(Builder):
    def __init__(self, symbols: Sequence[TracedSize]) -> None:
        super().__init__(Block())
        self.dynamic_sizes = [size for size in symbols if is_dynamic_size(size)]
        self.argument_sources: list[Any] = []
        """What the current call passes for each argument: an array, a NumPy scalar, or the index of a call argument."""
        self.partial_arguments: list[int] = []
        self._flat_tensors: dict[SSAValue, SSAValue] = {}
        self._size_arguments: dict[tuple[TracedSize, int], SSAValue] = {}

    def add_argument(self, argument_type: Attribute, source: Any, is_partial: bool = False) -> SSAValue:
        self.partial_arguments += [len(self.argument_sources)] * is_partial
        self.argument_sources.append(source)
        return self.block.insert_arg(argument_type, len(self.block.args))

    def make_axis(self, size: TracedSize) -> PaddedAxis:
        """Return the axis for a new tensor. A product of sizes is padded as a reshape would leave it."""
        return normalize_axis(factor_size(size, self.dynamic_sizes) or [size])

    def emit_bounded_index(self, builder: NodeBuilder, value: TracedSize, extent: int) -> Index:
        """Return `value` as an index in `[0, extent)`: a constant, or a load of a scalar argument."""
        if not is_dynamic_size(value):
            return as_index(value[0])
        if not 0 <= value[-1] < extent:
            raise GaiaError(f"the value {value[-1]} does not fit the capacity of {extent}", self.location)
        if (value, extent) not in self._size_arguments:
            self._size_arguments[value, extent] = self.add_argument(bounded_type(extent), np.int64(value[-1]))
        return builder.clamp_index(builder.emit_load(self._size_arguments[value, extent], []), extent)

    def emit_size(self, builder: NodeBuilder, size: TracedSize) -> Index:
        """Return `size` as an index. The argument is `size - 1`, so that the index algebra knows it to be positive."""
        factors = factor_size(size, self.dynamic_sizes) or [size]
        return prod(
            (
                self.emit_bounded_index(builder, tuple(value - 1 for value in factor), factor[0]) + 1
                for factor in factors
            ),
            start=as_index(1),
        )

    def emit_valid_guards(self, builder: NodeBuilder, axes: Sequence[PaddedAxis], point: Point) -> list[Guard]:
        """Return the guards under which `point` is not padding."""
        guards = []
        for axis, index in zip(axes, point, strict=True):
            for digit, digit_index in zip(axis, delinearize(index, get_capacities(axis)), strict=True):
                factors = factor_size(digit, self.dynamic_sizes) or []
                size, unit = (factors[0], factors[1][0]) if len(factors) == 2 else (digit, 1)
                guards += (
                    [less_than(digit_index // unit, self.emit_size(builder, size))] if is_dynamic_size(digit) else []
                )
        return guards

    def emit_packed_index(self, builder: NodeBuilder, axes: Sequence[PaddedAxis], point: Point) -> Index:
        """Return the row-major address of `point` in the tensor without its padding."""
        address = ZERO
        for axis, index in zip(axes, point, strict=True):
            for digit, digit_index in zip(axis, delinearize(index, get_capacities(axis)), strict=True):
                address = address * self.emit_size(builder, digit) + digit_index
        return address

    def emit_map(
        self, name: str, axes: Sequence[PaddedAxis], dtype: DType, emit_element: Callable[[NodeBuilder, Point], Scalar]
    ) -> PaddedTensor:
        builder = NodeBuilder(self.location)
        shape = [prod(get_capacities(axis)) for axis in axes]
        point = builder.add_parallel_axes(shape)
        builder.emit_store(builder.add_output(shape, dtype), point, emit_element(builder, point))
        return PaddedTensor(self.add_op(builder.build_node([name])).results[0], tuple(axes))

    def emit_unpack(self, flat: SSAValue, axes: Sequence[PaddedAxis]) -> PaddedTensor:
        """The inverse of `emit_pack`. It reads no element of `flat` past the dynamic size."""

        def emit_element(builder: NodeBuilder, point: Point) -> Scalar:
            return builder.emit_load(
                flat, [self.emit_packed_index(builder, axes, point)], self.emit_valid_guards(builder, axes, point)
            )

        x = self.emit_map("unpack", axes, dtype_of(flat), emit_element)
        self._flat_tensors[x.value] = flat
        return x

    def emit_pack(self, x: PaddedTensor) -> SSAValue:
        """Return `x` flattened, with all padding after its last element."""
        builder = NodeBuilder(self.location)
        point = builder.add_parallel_axes(shape_of(x.value))
        output = builder.add_output([size_of(x.value)], dtype_of(x.value))
        builder.emit_store(
            output,
            [self.emit_packed_index(builder, x.axes, point)],
            builder.emit_load(x.value, point),
            self.emit_valid_guards(builder, x.axes, point),
        )
        return self.add_op(builder.build_node(["pack"])).results[0]

    def get_flat_tensor(self, x: PaddedTensor) -> SSAValue:
        """Like `emit_pack`, but reuses an existing tensor, so the result must only be read."""
        if x.value not in self._flat_tensors:
            self._flat_tensors[x.value] = x.value if len(x.axes) == 1 >= len(x.axes[0]) else self.emit_pack(x)
        return self._flat_tensors[x.value]

    def convert_layout(self, x: PaddedTensor, axes: Sequence[PaddedAxis]) -> PaddedTensor:
        """Return the elements of `x` with the padding layout `axes`."""
        if list(map(compact_axis, axes)) != list(map(compact_axis, x.axes)):
            sizes = f"traced sizes = {list(x.axes)} and {list(axes)}"
            raise GaiaError(f"two axes that meet are alike at some sizes only; got {sizes}", self.location)
        return x if tuple(axes) == x.axes else self.emit_unpack(self.get_flat_tensor(x), axes)

    def compact_padding(self, x: PaddedTensor, axis_indices: Container[int]) -> PaddedTensor:
        return self.convert_layout(
            x, [compact_axis(axis) if i in axis_indices else axis for i, axis in enumerate(x.axes)]
        )

    def mask_padding(self, x: PaddedTensor, axis_indices: Sequence[int], fill: float = 0) -> PaddedTensor:
        """Return `x` with `fill` in its padding along the axes `axis_indices`."""
        axis_indices = tuple(axis for axis in axis_indices if is_dynamic_axis(x.axes[axis]))
        dtype = dtype_of(x.value)

        def emit_element(builder: NodeBuilder, point: Point) -> Scalar:
            guards = self.emit_valid_guards(
                builder, [x.axes[axis] for axis in axis_indices], [point[axis] for axis in axis_indices]
            )
            if repr(fill) == "0":
                return builder.emit_load(x.value, point, guards)
            return builder.emit_predicate(guards).select(
                builder.emit_load(x.value, point), builder.emit_literal(fill, get_compute_dtype(dtype))
            )

        if axis_indices and (key := (x.value, axis_indices, repr(fill))) not in self._cse_cache:
            self._cse_cache[key] = self.emit_map("mask", x.axes, dtype, emit_element)
        return self._cse_cache[key] if axis_indices else x
