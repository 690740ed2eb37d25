"""Prepares the operands of matmuls for TMA and tensor cores."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from math import prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from gaia.dialects.elements import F32, dtype_of, kind, shape_of
from gaia.dialects.index import count_iterations, extent_of
from gaia.dialects.opnode import NO_TENSOR_CORES, fused
from gaia.dialects.opnode.cloning import AxisBindings, BodyCloner, clone_node
from gaia.dialects.opnode.structural_key import compute_structural_key
from gaia.dialects.rounding import ceil_divide
from gaia.dialects.target import Target, get_target
from gaia.passes.analysis.accesses import AccessAnalysis, Axis
from gaia.passes.analysis.matmul import match_matmul
from gaia.passes.analysis.matmul_problem import MIN_BOX_EXTENT, MatmulProblem
from gaia.passes.analysis.strided_views import get_axis_coefficients, match_strided_view
from gaia.passes.fusion.packed_operand import PackedOperand
from gaia.passes.layout import channels_last
from gaia.passes.layout.bf16_split import BF16_PRODUCT_COUNT, emit_bf16_split_matmul
from gaia.passes.sweeping import sweep

_MIN_BF16_SPLIT_MACS = 1 << 31
"""A smaller f32 matmul stays one kernel, since the bf16 split adds four launches."""

_MIN_PACKED_K = 128
"""With a smaller K there are too few pipeline steps for asynchronous copies to repay the packing."""

_MIN_BF16_SPLIT_EXTENT = 256

_MAX_BF16_SPLIT_OPERANDS = 3
"""Shared memory has room for the bf16 terms of this many operands."""

_MATMUL_TILE_EXTENT = 128

_MIN_PACKED_REUSE = 64
"""How many times each element must be used to repay a packed copy of at most twice the source's size."""

_MIN_EXPANDED_REUSE = 512
"""The same for a larger copy, as of overlapping windows."""

_MAX_CHEAP_PACK_ELEMENTS = 1 << 20
"""A smaller operand is packed whatever its reuse."""


def _should_split_to_bf16(problem: MatmulProblem, target: Target) -> bool:
    node = problem.accesses.node
    if target.mma_speedup <= BF16_PRODUCT_COUNT or NO_TENSOR_CORES in node.attributes:
        return False
    if len(problem.k_axes) > 1 or problem.half_dtype:
        return False
    is_f32 = all(dtype_of(matmul_sum.value) == F32 for matmul_sum in problem.sums)
    fits_shared_memory = len(list(problem.iter_operands())) <= _MAX_BF16_SPLIT_OPERANDS
    is_idempotent = all(not store.combiner for store in node.iter_stores())
    batch_size = count_iterations(problem.batch_axes)
    tile_count = batch_size * prod(ceil_divide(size, _MATMUL_TILE_EXTENT) for size in problem.mn_sizes)
    mac_count = batch_size * prod(problem.mn_sizes) * problem.k_size
    is_large = min(*problem.mn_sizes, problem.k_size) >= _MIN_BF16_SPLIT_EXTENT and mac_count >= _MIN_BF16_SPLIT_MACS
    return is_f32 and fits_shared_memory and is_idempotent and is_large and 4 * tile_count > target.compute_unit_count


def _find_channels_last_order(
    problem: MatmulProblem, mn_index: int, value: SSAValue, k_axis: Axis
) -> channels_last.Permutation | None:
    """Return a permutation of the loaded tensor that makes `value` a strided view with `k_axis` contiguous."""
    load = value.owner
    accesses = problem.accesses
    if not isinstance(load, fused.LoadOp) or kind(dtype_of(load.source)) == "c":
        return None
    access = load.substitute_symbols(accesses.get_variable)
    rank = len(shape_of(load.source))
    innermost = next(
        (i for i in range(rank) if get_axis_coefficients(accesses, access.indices[i]) == {k_axis: 1}), None
    )
    if innermost is None:
        return None
    order = (*(i for i in range(rank) if i != innermost), innermost)
    shape = channels_last.get_permuted_shape(load.source, order)
    view = match_strided_view(accesses, load.source, shape, channels_last.permute_access(access, order))
    return order if view and problem.is_view_supported(view, mn_index, k_axis) else None


def _is_packing_profitable(problem: MatmulProblem, mn_index: int, packed: PackedOperand) -> bool:
    """Whether the operand is reused often enough to repay storing it, given the size of its source."""
    load = problem.find_primary_load(packed.value)
    growth = count_iterations(packed.axes) * load.itemsize / load.traffic_bytes if load else 1
    min_reuse = _MIN_PACKED_REUSE if growth <= 2 else _MIN_EXPANDED_REUSE
    return problem.mn_sizes[1 - mn_index] >= min_reuse or count_iterations(packed.axes) < _MAX_CHEAP_PACK_ELEMENTS


def _get_longest_k_axis(problem: MatmulProblem) -> Axis:
    return max(reversed(problem.k_axes), key=extent_of)


def _find_operands_to_pack(problem: MatmulProblem) -> list[tuple[int, SSAValue]]:
    """Return the operands that are not yet views, each with its `mn_index`; or none, if views would not help."""
    k_axis = _get_longest_k_axis(problem)
    dtype = problem.half_dtype or dtype_of(problem.sums[0].value)
    min_itemsize = 2 if problem.half_dtype else 4
    if problem.k_size < _MIN_PACKED_K or extent_of(k_axis) < MIN_BOX_EXTENT or dtype.itemsize < min_itemsize:
        return []

    def is_view(mn_index: int, value: SSAValue) -> bool:
        view = problem.views.get(value)
        return view is not None and dtype_of(view.tensor) == dtype and problem.is_view_supported(view, mn_index, k_axis)

    return [operand for operand in problem.iter_operands() if not is_view(*operand)]


@dataclass
class PackOperandsPattern(RewritePattern):
    target: Target

    def __post_init__(self) -> None:
        self.permuted_copies: dict[tuple[SSAValue, channels_last.Permutation, object], SSAValue] = {}
        self.unchanged_keys: set[Hashable] = set()
        """The structural keys of nodes that need no packing. An unrolled loop repeats each many times."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: fused.FusedOp, rewriter: PatternRewriter) -> None:
        if not op.reduction_axes or (key := compute_structural_key(op, ignored=("literal",))) in self.unchanged_keys:
            return
        problem = MatmulProblem.match_node(AccessAnalysis(op)) if match_matmul(op) else None
        replacement = None
        if problem and _should_split_to_bf16(problem, self.target):
            replacement = emit_bf16_split_matmul(problem)
        elif problem and (operands := _find_operands_to_pack(problem)):
            replacement = self.pack_operands(problem, operands)
        else:
            self.unchanged_keys.add(key)
        if replacement is not None:
            rewriter.replace(op, [], replacement.results)

    def pack_operands(self, problem: MatmulProblem, operands: list[tuple[int, SSAValue]]) -> fused.FusedOp | None:
        """Return the matmul with every operand a view, or None: one that is not would rule out TMA for all."""
        node = problem.accesses.node
        k_axis = _get_longest_k_axis(problem)
        dtype = problem.half_dtype or dtype_of(problem.sums[0].value)
        orders: dict[SSAValue, channels_last.Permutation] = {}
        packed_operands: list[PackedOperand] = []
        for mn_index, value in operands:
            order = _find_channels_last_order(problem, mn_index, value, k_axis)
            source = value.owner.operands[0] if isinstance(value.owner, fused.LoadOp) else None
            in_place = (
                source and order and dtype_of(source) == dtype and channels_last.can_permute_in_place(source, order)
            )
            if source and order and dtype_of(source) == dtype and (in_place or len(problem.k_axes) > 1):
                orders[value] = order
            elif _is_packing_profitable(
                problem, mn_index, packed := PackedOperand.from_problem(problem, mn_index, value, k_axis)
            ):
                packed_operands.append(packed)
            else:
                return None
        tensors = [packed.emit_pack_node(dtype, lambda _, x: [x])[0] for packed in packed_operands]
        copies = self.permute_operands(node, orders)

        def override_values(cloner: BodyCloner, point: AxisBindings) -> None:
            for packed, tensor in zip(packed_operands, tensors, strict=True):
                cloner.value_map[packed.value] = packed.emit_load(cloner.builder, tensor, point)
            for load, tensor in copies.items():
                access = channels_last.permute_access(cloner.map_access(load), orders[load.result])
                cloner.value_map[load.result] = cloner.builder.emit_real_load(tensor, access)

        k_axes = [*(axis for axis in node.reduction_axes if axis is not k_axis), k_axis]
        return clone_node(node, k_axes, node.inits_by_output, override_values)

    def permute_operands(
        self, node: fused.FusedOp, orders: dict[SSAValue, channels_last.Permutation]
    ) -> dict[fused.LoadOp, SSAValue]:
        """Permute each loaded tensor in place where possible. Returns the permuted copies made for the other loads."""
        loads = [load for load in node.iter_loads() if load.result in orders]
        copies = {}
        for load in loads:
            source = load.source
            order = orders[load.result]
            if sum(other.source is source for other in loads) == 1 and channels_last.can_permute_in_place(
                source, order
            ):
                channels_last.permute_in_place(source, order)
                continue
            if (key := (source, order, node.parent)) not in self.permuted_copies:
                self.permuted_copies[key] = channels_last.emit_permuted_copy(source, order, node)
            copies[load] = self.permuted_copies[key]
        return copies


@dataclass(frozen=True)
class PackOperandsPass(ModulePass):
    """Copies or permutes the operands of `opnode.fused` matmuls, where that lets a faster schedule read them.

    A convolution's tensors become NHWC, in place if the program computes them. Any other operand that is not an aligned
    strided view is copied into one. Large f32 matmuls are split into bf16 terms.
    """

    name = "pack-operands"

    target: str

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if (target := get_target(self.target)).has_async_copy:
            sweep(op, PackOperandsPattern(target), fused.FusedOp)
