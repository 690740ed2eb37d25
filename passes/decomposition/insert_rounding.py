"""Makes NumPy's op-by-op rounding of 16-bit floats explicit where extra precision could change a discrete result."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, TensorType
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from gaia.dialects import opnode, tensorop
from gaia.dialects.builder import Builder
from gaia.dialects.elements import F32, HALF_DTYPES, DType, dtype_of, element_type, shape_of, tensor_type
from gaia.dialects.operation import erase_op
from gaia.dialects.opnode.half_precision import APPROXIMATE_FORMS
from gaia.dialects.tensorop.contractions import ContractionOp
from gaia.dialects.tensorop.reductions import COMBINERS_WITHOUT_IDENTITY, CombiningOp
from gaia.passes.analysis.rounding_sensitivity import get_operator_name, iter_sensitive_values

_EXACT_OPERATORS = frozenset({
    "cast", "convert", "bitcast", "select", "neg", "abs", "copysign", "sign", "heaviside", "max", "min", "fmax", "fmin",
    "relu", "ceil", "floor", "trunc", "round", "nextafter", "spacing",
})  # fmt: skip
"""Their results are representable in a 16-bit type if their operands are."""

_EXACT_NAMED_OPS = (opnode.BroadcastOp, opnode.TransposeOp, opnode.SliceOp, opnode.Resize2dOp, opnode.SortOp)


def _has_excess_precision(op: Operation) -> bool:
    """Whether the f32 that holds the 16-bit result of `op` may need rounding, given rounded operands."""
    if operator := get_operator_name(op):
        return operator not in _EXACT_OPERATORS
    match op:
        case CombiningOp():
            return op.combiner.data not in COMBINERS_WITHOUT_IDENTITY
        case tensorop.ScatterOp():
            return op.mode.data in ("add", "mul")
        case tensorop.ConstantOp():
            return op.kind.data == "range"
        case opnode.NamedOp():
            return not isinstance(op, _EXACT_NAMED_OPS)
    return isinstance(op, ContractionOp | tensorop.ConvOp)


def _emit_operator(
    builder: Builder, operator: str, operands: list[SSAValue], shaped_like: SSAValue, dtype: DType
) -> SSAValue:
    """An op whose result has the shape of `shaped_like` and elements of `dtype`."""
    if not isinstance(shaped_like.type, TensorType):
        return builder.add_op(tensorop.ScalarOp.of(*operands, to=element_type(dtype), operator=operator)).result
    result_type = tensor_type(shape_of(shaped_like), dtype)
    return builder.add_op(opnode.ElementwiseOp.of(*operands, to=result_type, operator=operator)).result


def _compute_in_f32(builder: Builder, op: Operation, operator: str) -> None:
    """Replace `op`, which on 16-bit floats would use a hardware approximation, by its f32 form and a cast."""
    (result,) = op.results
    operands = [_emit_operator(builder, "cast", [operand], operand, F32) for operand in op.operands]
    precise = _emit_operator(builder, operator, operands, result, F32)
    result.replace_all_uses_with(_emit_operator(builder, "cast", [precise], result, dtype_of(result)))
    erase_op(op)


def _round_result(builder: Builder, result: SSAValue) -> None:
    """A returned value is rounded by its store, and one that is converted to its own type is rounded already."""
    uses = [use for use in result.uses if not _rounds_operand(use.operation, result)]
    if uses:
        rounded = _emit_operator(builder, "convert", [result], result, dtype_of(result))
        for use in uses:
            use.operation.operands[use.index] = rounded


def _rounds_operand(op: Operation, operand: SSAValue) -> bool:
    return isinstance(op, func.ReturnOp) or (get_operator_name(op) == "convert" and op.results[0].type == operand.type)


@dataclass(frozen=True)
class InsertRoundingPass(ModulePass):
    """Rounds each f16 or bf16 result that reaches a comparison, a sort, a rounding function or an integer cast.

    Takes `tensorop` ops and named `opnode` ops. It leaves a `convert` to the same type after each such op, and computes
    in f32 those that would use a hardware approximation. Other 16-bit results may keep f32's precision in registers.
    """

    name = "insert-rounding"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for value in [value for value in iter_sensitive_values(op) if dtype_of(value) in HALF_DTYPES]:
            if isinstance(producer := value.owner, Operation) and _has_excess_precision(producer):
                assert producer.parent is not None
                builder = Builder(producer.parent, producer.location, insert_before=producer.next_op)
                if (operator := get_operator_name(producer)) in APPROXIMATE_FORMS:
                    _compute_in_f32(builder, producer, operator)
                else:
                    _round_result(builder, value)
