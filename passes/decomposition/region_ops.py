"""Decompositions of the ops that have a region of scalar ops."""

from collections.abc import Sequence

from xdsl.ir import SSAValue

from gaia.dialects import tensorop
from gaia.dialects.elements import dtype_of, get_compute_dtype, kind, shape_of
from gaia.dialects.index import Index
from gaia.dialects.operation import get_terminator
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.opnode.half_precision import apply_in_registers
from gaia.dialects.scalars import COMBINERS, Scalar
from gaia.dialects.tensorop.elementwise import RegionOp
from gaia.passes.decomposition.emitter import DecompositionEmitter, Point, load_broadcast, register_decomposition
from gaia.passes.decomposition.ordered_products import emit_ordered_product

_COMBINER_BY_OPERATOR = {combiner.operator: name for name, combiner in COMBINERS.items() if combiner.width == 1}


def inline_region(builder: NodeBuilder, op: RegionOp, arguments: Sequence[Scalar]) -> Scalar:
    """Emit the region of `op` with `arguments` for its block arguments, and return the yielded value."""
    block = op.body.block
    values: dict[SSAValue, Scalar] = dict(zip(block.args, arguments, strict=True))

    def get_scalar(value: SSAValue) -> Scalar:
        if isinstance(value.owner, tensorop.LiteralOp):
            return builder.emit_literal(value.owner.literal.array, get_compute_dtype(dtype_of(value)))
        return values[value] if value in values else builder.emit_load(value, [])

    for body_op in block.ops:
        if isinstance(body_op, tensorop.ScalarOp):
            with builder.use_location(body_op.location):
                operands = [get_scalar(operand) for operand in body_op.inputs]
                dtypes = dtype_of(body_op.inputs[-1]), dtype_of(body_op.result)
                values[body_op.result] = apply_in_registers(body_op.operator.data, operands, *dtypes)
    return get_scalar(get_terminator(block).operands[0])


@register_decomposition(tensorop.MapOp, tensorop.ZipWithOp)
def decompose_map(emitter: DecompositionEmitter, op: RegionOp) -> SSAValue:
    def emit_element(builder: NodeBuilder, point: Point) -> Scalar:
        return inline_region(builder, op, [load_broadcast(builder, operand, point) for operand in op.operands])

    return emitter.emit_result(emit_element)


def _match_combiner(op: tensorop.FoldOp) -> str | None:
    """Return the combiner that the region applies to its two arguments, or None. Every combiner is commutative."""
    block = op.body.block
    producer = get_terminator(block).operands[0].owner
    if isinstance(producer, tensorop.ScalarOp) and set(producer.inputs) == set(block.args):
        return _COMBINER_BY_OPERATOR.get(producer.operator.data)
    return None


@register_decomposition(tensorop.FoldOp)
def decompose_fold(emitter: DecompositionEmitter, op: tensorop.FoldOp) -> SSAValue:
    length = shape_of(op.input)[0]
    combiner = _match_combiner(op)

    def emit_element(builder: NodeBuilder, point: Point) -> Scalar:
        def load_input(indices: Sequence[Index]) -> Scalar:
            return builder.emit_load(op.input, [*indices, *point])

        def emit_iteration(index: Index, state: list[Scalar]) -> list[Scalar]:
            return [inline_region(builder, op, [*state, load_input([index])])]

        initial = load_broadcast(builder, op.initial, point)
        if combiner == "prod" and kind(initial.dtype) in "fc":
            return emit_ordered_product(builder, [length], load_input, initial)
        if combiner and length:
            totals = builder.emit_accumulate(combiner, load_input(builder.add_reduction_axes([length])))
            return inline_region(builder, op, [initial, *totals])
        return builder.emit_loop(length, [initial], emit_iteration)[0]

    return emitter.emit_result(emit_element)
