"""The table of decomposition rules, and the emitter with which a rule builds the nodes that replace an op."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter

from gaia.dialects import opnode, tensorop
from gaia.dialects.builder import Builder
from gaia.dialects.dense import DenseAttr
from gaia.dialects.elements import I32, I64, Array, DType, dtype_of, get_compute_dtype, shape_of, size_of, tensor_type
from gaia.dialects.errors import GaiaError
from gaia.dialects.index import ZERO, Index
from gaia.dialects.operation import Op, Types
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.rules import RuleTable
from gaia.dialects.scalars import Scalar
from gaia.dialects.target import Target
from gaia.dialects.tensorop.constants import get_splat_value

Point = tuple[Index, ...]
ElementFunction = Callable[[NodeBuilder, Point], Scalar]
"""Emits one element of a tensor into a fused node, in the tensor's compute dtype."""

type DecompositionRule = Callable[[Any, Any], SSAValue | Sequence[SSAValue]]
"""Takes a `DecompositionEmitter` and its op, and returns the values that replace the op's results."""

DECOMPOSITION_RULES = RuleTable[DecompositionRule]()
"""`expand-classes` applies the rules of named ops, and `tensorop-to-opnode` those of all other ops."""

register_decomposition = DECOMPOSITION_RULES.register


@dataclass
class DecompositionEmitter:
    """Inserts ops before `op`, with its location."""

    op: Operation
    label: str
    """The name of the emitted nodes in reports."""
    target: Target
    deterministic: bool = False

    def add_op[OperationT: Operation](self, op: OperationT) -> OperationT:
        assert self.op.parent is not None
        return Builder(self.op.parent, self.op.location, insert_before=self.op).add_op(op)

    def emit_op(
        self, op_class: type[Op], *operands: SSAValue, to: Types | None = None, **properties: object
    ) -> SSAValue:
        return self.add_op(op_class.of(*operands, to=to, regions=(), location=None, **properties)).results[0]

    def create_builder(self) -> NodeBuilder:
        return NodeBuilder(self.op.location)

    def insert_node(self, builder: NodeBuilder) -> Sequence[SSAValue]:
        return self.add_op(builder.build_node([self.label])).results

    def emit_map(self, shape: Sequence[int], dtype: DType, emit_element: ElementFunction) -> SSAValue:
        """Return a tensor whose element at each point is `emit_element(builder, point)`."""
        if not prod(shape):
            return self.emit_op(tensorop.ConstantOp, to=tensor_type(shape, dtype), kind="zeros")
        builder = self.create_builder()
        point = builder.add_parallel_axes(shape)
        builder.emit_store(builder.add_output(shape, dtype), point, emit_element(builder, point))
        return self.insert_node(builder)[0]

    def emit_result(self, emit_element: ElementFunction) -> SSAValue:
        """`emit_map`, with the shape and dtype of the op's first result."""
        return self.emit_map(shape_of(self.op.results[0]), dtype_of(self.op.results[0]), emit_element)

    def emit_full(self, shape: Sequence[int], dtype: DType, value: object) -> SSAValue:
        return self.emit_map(shape, dtype, lambda builder, _: builder.emit_literal(value, get_compute_dtype(dtype)))

    def emit_cast(self, tensor: SSAValue, dtype: DType) -> SSAValue:
        if dtype_of(tensor) == dtype:
            return tensor
        compute_dtype = get_compute_dtype(dtype)
        return self.emit_map(
            shape_of(tensor), dtype, lambda builder, point: builder.emit_load(tensor, point).cast(compute_dtype)
        )

    def emit_constant(self, array: Array) -> SSAValue:
        result_type = tensor_type(array.shape, array.dtype)
        return self.emit_op(tensorop.ConstantOp, to=result_type, kind="dense", literal=DenseAttr.of(array))

    def replace_op(self, rewriter: PatternRewriter, rule: DecompositionRule | None = None) -> None:
        """Replace the op with the results of `rule`, by default its registered one. Empty results need no rule."""
        if any(map(size_of, self.op.results)):
            rule = rule or DECOMPOSITION_RULES.get_rule(self.op)
            if rule is None:
                raise GaiaError(f"{self.op.name} has no decomposition rule", self.op.location)
            replacement = rule(self, self.op)
        else:
            replacement = [self.emit_full(shape_of(result), dtype_of(result), 0) for result in self.op.results]
        results = [replacement] if isinstance(replacement, SSAValue) else replacement
        for old, new in zip(self.op.results, results, strict=True):
            new.name_hint = new.name_hint or old.name_hint
        rewriter.replace(self.op, [], results)


def broadcast_point(point: Sequence[Index], shape: Sequence[int]) -> Point:
    """Return the indices into a tensor of `shape` that is broadcast to the iteration space of `point`."""
    trailing = point[len(point) - len(shape) :]
    return tuple(ZERO if size == 1 else index for index, size in zip(trailing, shape, strict=True))


def load_broadcast(builder: NodeBuilder, tensor: SSAValue, point: Sequence[Index]) -> Scalar:
    if (value := get_splat_value(tensor)) is not None:
        return builder.emit_literal(value, get_compute_dtype(value.dtype))
    return builder.emit_load(tensor, broadcast_point(point, shape_of(tensor)))


def replace_index(point: Sequence[Index], axis: int, index: Index) -> Point:
    """Return `point` with `index` on `axis`."""
    return (*point[:axis], index, *point[axis + 1 :])


def get_count_dtype(count: int) -> DType:
    """Return the narrowest dtype that holds the sum of two indices below `count`."""
    return I32 if count < 1 << 30 else I64


def get_op_label(op: Operation) -> str:
    if isinstance(op, opnode.NamedOp):
        return op.label
    operator = op.properties.get("operator") or (isinstance(op, tensorop.ReductionOp) and op.combiner)
    return str(getattr(operator, "data", op.name.partition(".")[2]))
