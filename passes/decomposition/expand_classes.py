"""The `expand-classes` pass, and the rules that select among a named op's decompositions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from gaia.dialects import opnode
from gaia.dialects.elements import dtype_of, get_compute_dtype, get_value_range, shape_of
from gaia.dialects.operation import get_bool, get_int
from gaia.dialects.target import Target, get_target
from gaia.dialects.tensorop.indexing import get_bounds_message
from gaia.passes import create_schedule_queries
from gaia.passes.analysis.schedule_queries import ScheduleQueries
from gaia.passes.analysis.value_ranges import Interval, get_type_interval
from gaia.passes.decomposition import (  # noqa: F401 (importing a module registers its rules)
    bvh,
    fft,
    indexing,
    llm_decode,
    matmul,
    neighbor_search,
    real_fft,
    reductions,
    sorting,
    views,
    window_ops,
)
from gaia.passes.decomposition.emitter import DecompositionEmitter, load_broadcast, register_decomposition
from gaia.passes.sweeping import sweep

IN_RANGE = "gaia.in_range"
"""A unit attribute on a named op whose indices are known to lie in [0, size)."""

NO_NEGATIVE_ZEROS = "gaia.no_negative_zeros"
"""A unit attribute on a reduction whose input is known to hold no -0.0."""


@dataclass(frozen=True)
class ExpandClassesPass(ModulePass):
    """Takes named `opnode` ops, and leaves `opnode.fused` nodes, with dense and empty constants beside them.

    With `deterministic`, a float scatter adds in a fixed order. The target's shared memory size bounds the length of an
    FFT pass. With `decoding`, the named ops that `schedule-decoding` and `schedule-sorts` schedule directly remain.
    """

    name = "expand-classes"

    deterministic: bool = False
    target: str = "sm_90a"
    decoding: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        # The interpreter runs this pass too, and should not import the schedules.
        queries = create_schedule_queries(self.target) if self.decoding else None
        pattern = DecomposeNamedOpPattern(get_target(self.target), self.deterministic, queries)
        sweep(op, pattern, opnode.NamedOp)
        sweep(op, pattern, opnode.UnpackOp)  # Emitted for GEMVs with packed weights.
        sweep(op, pattern, opnode.ArgsortOp)  # Emitted for BVH searches and ordered scatters.


@dataclass
class DecomposeNamedOpPattern(RewritePattern):
    target: Target
    deterministic: bool
    queries: ScheduleQueries | None
    """If given, the ops that have a schedule of their own remain."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: opnode.NamedOp, rewriter: PatternRewriter) -> None:
        target = self.target
        emitter = DecompositionEmitter(op, op.label, target, self.deterministic)
        queries = self.queries
        if queries and isinstance(op, sorting.SortingOp) and sorting.has_custom_schedule(op, target):
            return
        if not (queries and queries.has_decoding_schedule(op)):
            emitter.replace_op(rewriter)
        elif isinstance(op, opnode.AttendOp) and not op.parts and (part_count := queries.choose_kv_split_count(op)) > 1:
            emitter.replace_op(rewriter, partial(llm_decode.emit_split_kv_attention, part_count=part_count))


@register_decomposition(opnode.ElementwiseOp)
def _decompose_elementwise(emitter: DecompositionEmitter, op: opnode.ElementwiseOp) -> SSAValue:
    return emitter.emit_result(
        lambda builder, point: op.emit_element([load_broadcast(builder, operand, point) for operand in op.inputs])
    )


@register_decomposition(opnode.ReduceOp)
def _decompose_reduce(emitter: DecompositionEmitter, op: opnode.ReduceOp) -> SSAValue:
    signed_zeros = NO_NEGATIVE_ZEROS not in op.attributes
    return reductions.emit_reduction(emitter, op.kind.data, op.input, [op.normalized_axis], signed_zeros)


@register_decomposition(opnode.SoftmaxOp)
def _decompose_softmax(emitter: DecompositionEmitter, op: opnode.SoftmaxOp) -> SSAValue:
    result = reductions.emit_softmax(emitter, op.input, op.normalized_axis)
    return _mark_node(result, opnode.SPARSE_SOFTMAX, get_bool(op.sparse))


@register_decomposition(opnode.ArgsortOp)
def _decompose_argsort(emitter: DecompositionEmitter, op: opnode.ArgsortOp) -> SSAValue:
    return sorting.emit_merge_argsort(emitter, op.input, op.normalized_axis)


@register_decomposition(opnode.SortOp)
def _decompose_sort(emitter: DecompositionEmitter, op: opnode.SortOp) -> SSAValue:
    return sorting.emit_merge_sort(emitter, op.input, op.normalized_axis, with_indices=False)[0]


@register_decomposition(opnode.MatMulOp)
def _decompose_matmul(emitter: DecompositionEmitter, op: opnode.MatMulOp) -> SSAValue:
    return _apply_tensor_core_option(op, matmul.emit_matmul(emitter, op.lhs, op.rhs, get_bool(op.trans_b)))


@register_decomposition(opnode.GemvOp)
def _decompose_gemv(emitter: DecompositionEmitter, op: opnode.GemvOp) -> SSAValue:
    return _apply_tensor_core_option(op, matmul.decompose_gemv(emitter, op))


@register_decomposition(opnode.Conv2dOp)
def _decompose_conv2d(emitter: DecompositionEmitter, op: opnode.Conv2dOp) -> SSAValue:
    return matmul.emit_convolution(emitter, op.padding, op.strides, (1, 1))


@register_decomposition(opnode.FftOp)
def _decompose_fft(emitter: DecompositionEmitter, op: opnode.FftOp) -> SSAValue:
    return real_fft.decompose_real_fft(emitter, op) if op.real else fft.decompose_fft(emitter, op)


@register_decomposition(opnode.NeighborOp)
def _decompose_neighbor_search(emitter: DecompositionEmitter, op: opnode.NeighborOp) -> Sequence[SSAValue]:
    if bvh.is_profitable(op, emitter.target):
        return bvh.emit_bvh_search(emitter, op)
    if op.kind.data == "knn":
        return neighbor_search.emit_knn_search(emitter, op)
    return neighbor_search.emit_radius_search(emitter, op)


@register_decomposition(opnode.GatherDequantOp)
def _decompose_gather_dequant(emitter: DecompositionEmitter, op: opnode.GatherDequantOp) -> SSAValue:
    rows = _make_index_operand(op)
    dtype = get_compute_dtype(dtype_of(op.result))
    return emitter.emit_result(
        lambda builder, point: op.emit_weight(builder, rows.load_checked(builder, point[:-1]), point[-1]).cast(dtype)
    )


@register_decomposition(opnode.ScatterAccumOp)
def _decompose_scatter_accum(emitter: DecompositionEmitter, op: opnode.ScatterAccumOp) -> SSAValue:
    dtype = dtype_of(op.result)
    base = emitter.emit_full(shape_of(op.result), dtype, 0 if op.kind.data == "add" else get_value_range(dtype)[0])
    return indexing.emit_scatter(emitter, op.kind.data, base, _make_index_operand(op), op.values, 0)


def get_indexed_axis_size(op: opnode.GatherDequantOp | opnode.ScatterAccumOp) -> int:
    return get_int(op.size) if isinstance(op, opnode.ScatterAccumOp) else op.matrix_shape[0]


def _make_index_operand(op: opnode.GatherDequantOp | opnode.ScatterAccumOp) -> indexing.IndexOperand:
    size = get_indexed_axis_size(op)
    return indexing.IndexOperand(
        op.indices,
        size,
        Interval(0, size - 1) if IN_RANGE in op.attributes else get_type_interval(op.indices),
        get_bounds_message(op, size),
    )


def _apply_tensor_core_option(op: opnode.MatMulOp | opnode.GemvOp, result: SSAValue) -> SSAValue:
    return _mark_node(result, opnode.NO_TENSOR_CORES, op.tc is not None and not get_bool(op.tc))


def _mark_node(result: SSAValue, attribute_name: str, condition: bool) -> SSAValue:
    """Returns `result`, whose fused node gets the unit attribute `attribute_name` if `condition` holds."""
    if condition and isinstance(result.owner, opnode.FusedOp):
        result.owner.attributes[attribute_name] = UnitAttr()
    return result
