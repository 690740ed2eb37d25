"""A matmul operand that is copied into an aligned tensor of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from gaia.dialects.elements import DType, tensor_type
from gaia.dialects.index import extent_of, less_than
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.opnode.cloning import AxisBindings, BodyCloner, insert_node
from gaia.dialects.rounding import round_up
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import CACHE_LINE_BYTES
from gaia.passes.analysis.accesses import Axis
from gaia.passes.analysis.matmul_problem import MatmulProblem
from gaia.passes.analysis.strided_views import TMA_ALIGNMENT_BYTES

_MIN_LONG_ROW_BYTES = 4 * CACHE_LINE_BYTES

_MIN_MN_MAJOR_EXTENT = 128
"""An operand stays contiguous along an M or N axis only if that axis fills a tile."""


def align_row_length(size: int, dtype: DType) -> int:
    """Return `size` padded for TMA. Long rows start at cache lines, from which TMA reads almost twice as fast."""
    is_long = size * dtype.itemsize >= _MIN_LONG_ROW_BYTES
    alignment_bytes = CACHE_LINE_BYTES if is_long else TMA_ALIGNMENT_BYTES
    return round_up(size, alignment_bytes // dtype.itemsize)


@dataclass(frozen=True)
class PackedOperand:
    """An operand, stored as a tensor [parts, axes...] of its own. The last axis is padded with zeros to align rows."""

    node: fused.FusedOp
    value: SSAValue
    axes: tuple[Axis, ...]

    @staticmethod
    def from_problem(problem: MatmulProblem, mn_index: int, value: SSAValue, k_axis: Axis) -> PackedOperand:
        """Keep the operand's memory order if tiles can follow that; otherwise make `k_axis` contiguous."""
        accesses = problem.accesses
        load = problem.find_primary_load(value)
        axes = [axis for axis in accesses.node.body.block.args if axis in accesses.axes_of[value]]
        innermost = load.fastest_axis if load else None
        if (
            innermost is None
            or innermost not in problem.mn_axes[mn_index]
            or extent_of(innermost) < _MIN_MN_MAJOR_EXTENT
        ):
            innermost = k_axis
        outer_axes = [axis for axis in accesses.sort_by_stride(axes, load) if axis is not innermost]
        return PackedOperand(accesses.node, value, (*outer_axes, innermost))

    def emit_pack_node(
        self, dtype: DType, emit_parts: Callable[[NodeBuilder, Scalar], Sequence[Scalar]]
    ) -> Sequence[SSAValue]:
        """Insert the packing node. Its first result is the packed tensor; `emit_parts` may declare others."""
        node = self.node
        (*outer, length) = map(extent_of, self.axes)
        builder = NodeBuilder(node.location)
        shape = [*outer, align_row_length(length, dtype)]
        output = builder.add_output([], dtype)
        point = builder.add_parallel_axes(shape)
        in_bounds = [less_than(point[-1], length)]
        value = BodyCloner(builder, dict(zip(self.axes, point, strict=True)), in_bounds).get_scalar(self.value)
        parts = emit_parts(builder, builder.emit_predicate(in_bounds).select(value, 0))
        builder.output_types[output] = tensor_type([len(parts), *shape], dtype)
        for part_index, part in enumerate(parts):
            builder.emit_store(output, [part_index, *point], part)
        return insert_node(builder, node, ["pack"]).results

    def emit_load(self, builder: NodeBuilder, tensor: SSAValue, point: AxisBindings, part: int = 0) -> Scalar:
        return builder.emit_load(tensor, [part, *(point[axis] for axis in self.axes)])
