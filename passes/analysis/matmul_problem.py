"""A matmul as its schedules see it: oriented for the hardware, with its sums and the strided views of its operands."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.ir import SSAValue

from gaia.dialects.builder import get_constant
from gaia.dialects.elements import BF16, F16, HALF_DTYPES, DType, dtype_of
from gaia.dialects.index import count_iterations, extent_of
from gaia.dialects.opnode import NO_TENSOR_CORES, fused
from gaia.dialects.opnode.matching import match_apply
from gaia.passes.analysis.accesses import AccessAnalysis, Axis, MemoryAccess, compute_backward_slice
from gaia.passes.analysis.dynamic_bounds import find_dynamic_bound
from gaia.passes.analysis.matmul import MatmulMatch, match_matmul
from gaia.passes.analysis.strided_views import StridedView, find_strided_view

MIN_MATMUL_EXTENT = 8
"""A matmul with a smaller M, N or K is memory-bound, and runs as a reduction unless it is large."""

MIN_BOX_EXTENT = 32
"""The fewest elements along a TMA box that make a useful tile."""

_MIN_SKINNY_MATMUL_EXTENT = 256
"""A matmul with one extent below `MIN_MATMUL_EXTENT` is still tiled if the other two reach this."""

_MAX_NARROW_EXTENT = 32

_K_TILE_EXTENT = 64
"""Unless it is zero-padded, a K axis must be a multiple of this, so that no box reads past its end."""


@dataclass(frozen=True)
class MatmulSum:
    """A value of the node that is a sum of matmuls, which therefore share accumulators."""

    value: SSAValue
    operand_pairs: tuple[tuple[SSAValue, SSAValue], ...]


class MatmulProblem:
    def __init__(self, accesses: AccessAnalysis, matmul: MatmulMatch) -> None:
        self.accesses = accesses
        self.batch_axes = matmul.batch_axes
        self.stores = accesses.stores
        primary_store = accesses.find_primary_access(self.stores)
        m_axes, n_axes = (
            tuple(accesses.sort_by_stride(axes, primary_store)) for axes in (matmul.m_axes, matmul.n_axes)
        )
        sizes = [count_iterations(axes) for axes in (m_axes, n_axes)]
        # Tensor cores support a small N but not a small M. Otherwise N is the result's contiguous dimension.
        is_narrow = min(sizes) <= _MAX_NARROW_EXTENT < max(sizes)
        is_transposed = (
            sizes[0] < sizes[1] if is_narrow else primary_store is not None and primary_store.fastest_axis in m_axes
        )
        self.mn_axes = (n_axes, m_axes) if is_transposed else (m_axes, n_axes)
        pairs: dict[SSAValue, tuple[SSAValue, SSAValue]] = {
            term.accumulate.results[0]: (term.right, term.left) if is_transposed else (term.left, term.right)
            for term in matmul.terms
        }
        self.dynamic_bounds = [find_dynamic_bound(accesses.node, axes) for axes in self.mn_axes]
        """For M and for N, the capacity of the dynamic dimension that bounds it, if any."""
        self.sums = _group_matmul_sums(accesses.node, pairs)
        self.operand_values = [tuple(dict.fromkeys(pair[mn_index] for pair in pairs.values())) for mn_index in (0, 1)]
        """The distinct left operands, and the distinct right operands."""
        views = {value: find_strided_view(accesses, value) for _, value in self.iter_operands()}
        self.k_axes = self._order_k_axes([view for view in views.values() if view])
        self.views = {
            value: view
            for mn_index, value in self.iter_operands()
            if (view := views[value]) and self.is_view_supported(view, mn_index, self.k_axes[-1])
        }

    @staticmethod
    def match_node(accesses: AccessAnalysis) -> MatmulProblem | None:
        if matmul := match_matmul(accesses.node):
            sizes = [count_iterations(axes) for axes in (matmul.m_axes, matmul.n_axes, accesses.node.reduction_axes)]
            if min(sizes) >= MIN_MATMUL_EXTENT or sorted(sizes)[1] >= _MIN_SKINNY_MATMUL_EXTENT:
                return MatmulProblem(accesses, matmul)
        return None

    @property
    def mn_sizes(self) -> list[int]:
        return [count_iterations(axes) for axes in self.mn_axes]

    @property
    def k_size(self) -> int:
        return count_iterations(self.k_axes)

    @property
    def half_dtype(self) -> DType | None:
        """The 16-bit type that holds every operand exactly, if there is one and tensor cores are allowed."""
        dtypes = {infer_half_dtype(value) for _, value in self.iter_operands()}
        return dtypes.pop() if len(dtypes) == 1 and NO_TENSOR_CORES not in self.accesses.node.attributes else None

    def iter_operands(self) -> Iterator[tuple[int, SSAValue]]:
        return ((mn_index, value) for mn_index, values in enumerate(self.operand_values) for value in values)

    def find_primary_load(self, value: SSAValue) -> MemoryAccess | None:
        """Return the load with the most traffic among those from which the operand `value` is computed."""
        sources = compute_backward_slice([value])
        loads = [access for access in self.accesses.memory_accesses if access.op in sources]
        return max(loads, key=lambda access: access.traffic_bytes, default=None)

    def is_k_major(self, value: SSAValue) -> bool:
        if view := self.views.get(value):
            return view.contiguous_axis in self.k_axes
        load = self.find_primary_load(value)
        return load is None or load.fastest_axis is None or load.fastest_axis in self.k_axes

    def _order_k_axes(self, views: list[StridedView]) -> tuple[Axis, ...]:
        accesses = self.accesses
        k_axes = self.accesses.node.reduction_axes
        order = accesses.sort_by_stride(
            k_axes,
            accesses.find_primary_access([access for access in accesses.memory_accesses if access not in self.stores]),
        )
        contiguous_axes = [
            view.contiguous_axis
            for view in views
            if view.contiguous_axis in k_axes and extent_of(view.contiguous_axis) >= MIN_BOX_EXTENT
        ]
        innermost = next(iter(contiguous_axes), order[-1])
        return (*(axis for axis in order if axis is not innermost), innermost)

    def is_view_supported(self, view: StridedView, mn_index: int, k_axis: Axis) -> bool:
        """Whether TMA boxes of `view` make good tiles: long along M or N, and along `k_axis`."""
        axes = self.mn_axes[mn_index]
        tileable = self.find_tileable_axes(view, mn_index, k_axis)
        if view.contiguous_axis is not k_axis and view.contiguous_axis not in axes:
            return False
        pairs = (self.k_axes, [k_axis]), (axes, tileable)
        are_boxes_long = all(
            len(all_axes) == 1 or count_iterations(box_axes) >= MIN_BOX_EXTENT for all_axes, box_axes in pairs
        )
        is_tail_safe = extent_of(k_axis) % _K_TILE_EXTENT == 0 or view.is_zero_padded(k_axis)
        return bool(tileable) and are_boxes_long and is_tail_safe and view.can_tile(k_axis, axes)

    def find_tileable_axes(self, view: StridedView, mn_index: int, k_axis: Axis) -> list[Axis]:
        """Return the M or N axes along which a TMA box of `view` can extend."""
        axes = [view.contiguous_axis] if view.contiguous_axis in self.mn_axes[mn_index] else self.mn_axes[mn_index]
        return [axis for axis in axes if view.can_tile(axis, [*axes, k_axis])]


def _group_matmul_sums(node: fused.FusedOp, pairs: dict[SSAValue, tuple[SSAValue, SSAValue]]) -> tuple[MatmulSum, ...]:
    """Group the matmuls that are only added to each other into sums, in the order of the additions."""
    sums: dict[SSAValue, tuple[tuple[SSAValue, SSAValue], ...]] = {value: (pair,) for value, pair in pairs.items()}
    for op in node.body.block.ops:
        is_add = isinstance(op, fused.ApplyOp) and op.operator.data == "add"
        if is_add and all(operand in sums and operand.has_one_use() for operand in op.operands):
            sums[op.results[0]] = sums.pop(op.operands[0]) + sums.pop(op.operands[1])
    return tuple(MatmulSum(value, operand_pairs) for value, operand_pairs in sums.items())


def infer_half_dtype(value: SSAValue) -> DType | None:
    """Return the 16-bit float type that is known to represent `value` exactly, if any."""
    op = value.owner
    if isinstance(op, fused.LoadOp):
        return dtype_of(op.source) if dtype_of(op.source) in HALF_DTYPES else None
    if choices := match_apply(value, "select")[1:]:
        dtypes = {infer_half_dtype(choice) for choice in choices if get_constant(choice) != 0}
        return dtypes.pop() if len(dtypes) == 1 else None
    return F16 if match_apply(value, "from_f16") else BF16 if match_apply(value, "from_bf16") else None
