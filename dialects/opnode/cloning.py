"""Clones the body of a fused node into a new node, with some values overridden."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from gaia.dialects.elements import I32, DType, dtype_of, shape_of
from gaia.dialects.index import Access, Guard, Index, extent_of
from gaia.dialects.operation import get_int, get_ints
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.body_emitter import BodyEmitter
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.scalars import Scalar

AxisBindings = Mapping[SSAValue, Index]


class BodyCloner(BodyEmitter[NodeBuilder]):
    """Copies the ops of a node's body into another node."""

    def __init__(
        self, builder: NodeBuilder, value_map: Mapping[SSAValue, Index | Scalar], guards: Sequence[Guard] = ()
    ) -> None:
        super().__init__(builder, value_map, guards)
        self.store_guards: Sequence[Guard] = ()
        """Additional guards, for stores only."""

    def emit_load(self, op: fused.LoadOp, access: Access) -> Scalar:
        return self.builder.emit_real_load(op.source, access)

    def emit_store(self, op: fused.StoreOp, access: Access, value: Scalar) -> None:
        guarded = Access.of(access.indices, [*access.guards, *self.store_guards])
        self.builder.emit_real_store(get_int(op.output), guarded, value, op.combiner_name)

    def emit_combiner_op(self, op: fused.ReductionAxesOp, state: list[Scalar]) -> Sequence[Scalar]:
        combine = self.builder.emit_prefix if isinstance(op, fused.PrefixOp) else self.builder.emit_accumulate
        return combine(op.combiner.data, *state)

    def emit_op(self, op: Operation) -> Sequence[Scalar | Index]:
        if isinstance(op, fused.ShiftOp):
            return [self.builder.emit_shift(self.get_scalar(op.input), get_ints(op.offsets))]
        return super().emit_op(op)

    def emit_dot_product(
        self, axis: SSAValue, dtype: DType, factors: Callable[[BodyCloner, Index], Sequence[Scalar]]
    ) -> Scalar:
        """Emits a dot product along `axis` as a loop. `factors` takes the body at one iteration, and the counter."""

        def accumulate_product(counter: Index, state: list[Scalar]) -> list[Scalar]:
            x, y = factors(BodyCloner(self.builder, {**self.value_map, axis: counter}), counter)
            return [x.apply("fma", y, state[0])]

        return self.builder.emit_loop(extent_of(axis), [self.builder.emit_literal(0, dtype)], accumulate_product)[0]


def insert_node(builder: NodeBuilder, before: Operation, members: Sequence[str]) -> fused.FusedOp:
    node = builder.build_node(members)
    Rewriter.insert_op(node, InsertPoint.before(before))
    return node


def clone_node(
    node: fused.FusedOp,
    reduction_axes: Sequence[SSAValue],
    inits: Mapping[int, SSAValue],
    override_values: Callable[[BodyCloner, AxisBindings], None],
) -> fused.FusedOp:
    """Inserts a clone of `node` before it, with `reduction_axes` in the given order and `inits` as initial values.

    `override_values` can bind values of the body before the rest is cloned.
    """
    builder = NodeBuilder(node.location)
    bindings: dict[SSAValue, Index] = {}
    for axes, add_axes in (
        (node.parallel_axes, builder.add_parallel_axes),
        (reduction_axes, builder.add_reduction_axes),
    ):
        bindings.update(zip(axes, add_axes(map(extent_of, axes)), strict=True))
    for index, result in enumerate(node.results):
        builder.add_output(shape_of(result), dtype_of(result), inits.get(index))
    cloner = BodyCloner(builder, bindings)
    override_values(cloner, bindings)
    cloner.emit_effects(node.body.block.ops)
    clone = insert_node(builder, node, node.member_names)
    clone.attributes.update(node.attributes)
    return clone


# A fast-path node that is exact only for some inputs sets a flag on any other input. The exact node that follows it
# guards every store with that flag, so it exits immediately if the flag is clear.


def emit_cleared_flag(before: Operation) -> SSAValue:
    builder = NodeBuilder(before.location)
    builder.emit_store(builder.add_output([], I32), [], builder.emit_literal(0, I32))
    return insert_node(builder, before, ["flag"]).results[0]


def set_flag(builder: NodeBuilder, flag: SSAValue, condition: Scalar) -> None:
    """Sets `flag` where `condition` is true. The flag becomes the node's next output."""
    builder.emit_store(
        builder.add_output([], I32, flag), [], builder.emit_literal(1, I32), [builder.emit_guard(condition)]
    )


def emit_flag_guard(builder: NodeBuilder, flag: SSAValue) -> Guard:
    return builder.emit_guard(builder.emit_load(flag, []).ne(0))
