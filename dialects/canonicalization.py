"""The canonicalization patterns of `tensorop` and `opnode`.

No pattern changes a bit of any result, so `x * 0`, `x - x` and a round-trip cast remain. Each pattern inspects only the
producers of its root op, so one forward pass reaches the fixed point.
"""

from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from gaia.dialects import opnode, tensorop
from gaia.dialects.dense import DenseAttr
from gaia.dialects.elements import Array, broadcast_shapes, shape_of, size_of
from gaia.dialects.operation import get_ints, get_terminator
from gaia.dialects.tensorop.constants import get_splat_value
from gaia.dialects.traits import PatternTable


def _replace_with_op(rewriter: PatternRewriter, op: Operation, replacement: Operation) -> None:
    replacement.location = op.location
    rewriter.replace(op, replacement)


def _replace_with_value(rewriter: PatternRewriter, op: Operation, value: SSAValue) -> None:
    rewriter.replace(op, [], [value])


def _replace_with_splat(rewriter: PatternRewriter, op: Operation, value: Array) -> None:
    constant = tensorop.ConstantOp.of(to=op.result_types[0], kind="full", literal=DenseAttr.of(value))
    _replace_with_op(rewriter, op, constant)


def _get_permutation(op: tensorop.TransposeOp | opnode.TransposeOp) -> list[int]:
    rank = len(shape_of(op.input))
    return [axis % rank for axis in get_ints(op.permutation)]


def _is_full_slice(op: tensorop.SliceOp | tensorop.UpdateOp) -> bool:
    return op.ranges == [range(size) for size in shape_of(op.operands[0])]


class FoldIdentityByType(RewritePattern):
    """`op(x) -> x` if the result has the type of `x`, for ops whose result type determines what they do."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if op.operands[0].type == op.result_types[0]:
            _replace_with_value(rewriter, op, op.operands[0])


class FoldViewOfSplat(RewritePattern):
    """A view of a splat constant is a splat constant."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if (value := get_splat_value(op.operands[0])) is not None:
            _replace_with_splat(rewriter, op, value)


class ComposeShapeOps(RewritePattern):
    """`reshape(reshape(x)) -> reshape(x)`, and the same for broadcasts."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tensorop.ReshapeOp | tensorop.BroadcastOp, rewriter: PatternRewriter) -> None:
        if isinstance(producer := op.input.owner, type(op)):
            _replace_with_op(rewriter, op, type(op).of(producer.input, to=op.result.type))


class FoldIdentityTranspose(RewritePattern):
    """`transpose(x, [0, 1, ...]) -> x`."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tensorop.TransposeOp | opnode.TransposeOp, rewriter: PatternRewriter) -> None:
        permutation = _get_permutation(op)
        if permutation == sorted(permutation):
            _replace_with_value(rewriter, op, op.input)


class ComposeTransposes(RewritePattern):
    """`transpose(transpose(x)) -> transpose(x)`."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tensorop.TransposeOp | opnode.TransposeOp, rewriter: PatternRewriter) -> None:
        if isinstance(producer := op.input.owner, type(op)):
            producer_permutation = _get_permutation(producer)
            permutation = [producer_permutation[axis] for axis in _get_permutation(op)]
            _replace_with_op(rewriter, op, type(op).of(producer.input, permutation=permutation))


class FoldFullSlice(RewritePattern):
    """`x[:] -> x`."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tensorop.SliceOp, rewriter: PatternRewriter) -> None:
        if _is_full_slice(op):
            _replace_with_value(rewriter, op, op.input)


class FoldSliceOfUpdate(RewritePattern):
    """`update(base, value, ranges)[ranges] -> value`."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tensorop.SliceOp, rewriter: PatternRewriter) -> None:
        if isinstance(producer := op.input.owner, tensorop.UpdateOp) and producer.ranges == op.ranges:
            _replace_with_value(rewriter, op, producer.value)


class ComposeSlices(RewritePattern):
    """`x[a][b] -> x[c]`, unless the result is empty."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tensorop.SliceOp, rewriter: PatternRewriter) -> None:
        if not isinstance(producer := op.input.owner, tensorop.SliceOp) or not size_of(op.result):
            return
        ranges = [axis_range[axis_slice] for axis_range, axis_slice in zip(producer.ranges, op.slices, strict=True)]
        starts = [axis_range.start for axis_range in ranges]
        steps = [axis_range.step for axis_range in ranges]
        # A negative stop counts from the end, so the stop before index 0 is `-size - 1`.
        stops = [
            axis_range.stop if axis_range.stop >= 0 else -size - 1
            for axis_range, size in zip(ranges, shape_of(producer.input), strict=True)
        ]
        _replace_with_op(rewriter, op, tensorop.SliceOp.of(producer.input, starts=starts, stops=stops, steps=steps))


class FoldFullUpdate(RewritePattern):
    """`update(base, value, [:]) -> value`."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tensorop.UpdateOp, rewriter: PatternRewriter) -> None:
        if _is_full_slice(op):
            _replace_with_value(rewriter, op, op.value)


class FoldUpdateWithOwnSlice(RewritePattern):
    """`update(base, base[ranges], ranges) -> base`."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tensorop.UpdateOp, rewriter: PatternRewriter) -> None:
        producer = op.value.owner
        if isinstance(producer, tensorop.SliceOp) and producer.input is op.base and producer.ranges == op.ranges:
            _replace_with_value(rewriter, op, op.base)


class SkipOverwrittenUpdate(RewritePattern):
    """`update(update(base, old, ranges), new, ranges) -> update(base, new, ranges)`."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tensorop.UpdateOp, rewriter: PatternRewriter) -> None:
        if isinstance(producer := op.base.owner, tensorop.UpdateOp) and producer.ranges == op.ranges:
            update = tensorop.UpdateOp.of(producer.base, op.value, starts=op.starts, stops=op.stops, steps=op.steps)
            _replace_with_op(rewriter, op, update)


class FoldIdentityCast(RewritePattern):
    """`cast(x) -> x` and `bitcast(x) -> x` if the result has the type of `x`."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tensorop.UnaryOp, rewriter: PatternRewriter) -> None:
        if op.operator.data in ("cast", "bitcast") and op.input.type == op.result.type:
            _replace_with_value(rewriter, op, op.input)


class FoldInvolution(RewritePattern):
    """`f(f(x)) -> x` for `neg`, `not` and `conj`."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tensorop.UnaryOp, rewriter: PatternRewriter) -> None:
        producer = op.input.owner
        is_involution = op.operator.data in ("neg", "not", "conj")
        if is_involution and isinstance(producer, tensorop.UnaryOp) and producer.operator == op.operator:
            _replace_with_value(rewriter, op, producer.input)


class FoldUnaryOfSplat(RewritePattern):
    """Evaluates `cast` and `neg` of a splat constant."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tensorop.UnaryOp, rewriter: PatternRewriter) -> None:
        if op.operator.data in ("cast", "neg") and (value := get_splat_value(op.input)) is not None:
            _replace_with_splat(rewriter, op, op.scalar_operator.evaluate([value], op.declared_dtype))


class FoldOperandBroadcast(RewritePattern):
    """`f(broadcast(x), y) -> f(x, y)` if implicit broadcasting yields the same result shape."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tensorop.ElementwiseOp, rewriter: PatternRewriter) -> None:
        for index, operand in enumerate(op.operands):
            if isinstance(operand.owner, tensorop.BroadcastOp):
                operands = [*op.operands[:index], operand.owner.input, *op.operands[index + 1 :]]
                if broadcast_shapes(*map(shape_of, operands)) == shape_of(op.result):
                    _replace_with_op(rewriter, op, type(op).of(*operands, to=op.result.type, operator=op.operator))
                    return


class FoldIdentityMap(RewritePattern):
    """`map(x) -> x` if the region yields its argument."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tensorop.MapOp, rewriter: PatternRewriter) -> None:
        block = op.body.block
        if get_terminator(block).operands[0] is block.args[0]:
            _replace_with_value(rewriter, op, op.input)


class FuseMapIntoProducer(RewritePattern):
    """Appends the region of a `map` to that of the `map` or `zip_with` whose only user it is.

    Only the consumer's ops move, so a chain of maps takes linear time.
    """

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tensorop.MapOp, rewriter: PatternRewriter) -> None:
        producer = op.input.owner
        if not isinstance(producer, tensorop.MapOp | tensorop.ZipWithOp):
            return
        if not op.input.has_one_use() or producer.parent is not op.parent:
            return
        block = op.body.block
        region = producer.detach_region(producer.body)
        producer_yield = get_terminator(region.block)
        rewriter.replace_all_uses_with(block.args[0], producer_yield.operands[0])
        rewriter.erase(producer_yield)
        region.block.add_ops([block.detach_op(body_op) for body_op in list(block.ops)])
        _replace_with_op(rewriter, op, type(producer).of(*producer.operands, to=op.result.type, regions=[region]))
        rewriter.erase(producer)


class FoldItemOfSplat(RewritePattern):
    """`item(splat(x)) -> x`."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tensorop.ItemOp, rewriter: PatternRewriter) -> None:
        if isinstance(producer := op.input.owner, tensorop.SplatOp):
            _replace_with_value(rewriter, op, producer.input)


class FoldSplatOfItem(RewritePattern):
    """`splat(item(x)) -> x`."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tensorop.SplatOp, rewriter: PatternRewriter) -> None:
        if isinstance(producer := op.input.owner, tensorop.ItemOp):
            _replace_with_value(rewriter, op, producer.input)


PATTERNS: PatternTable = {
    tensorop.ElementwiseOp: (FoldOperandBroadcast(),),
    tensorop.UnaryOp: (FoldIdentityCast(), FoldInvolution(), FoldUnaryOfSplat()),
    tensorop.MapOp: (FoldIdentityMap(), FuseMapIntoProducer()),
    tensorop.ReshapeOp: (FoldIdentityByType(), ComposeShapeOps(), FoldViewOfSplat()),
    tensorop.BroadcastOp: (FoldIdentityByType(), ComposeShapeOps(), FoldViewOfSplat()),
    tensorop.TransposeOp: (FoldIdentityTranspose(), ComposeTransposes(), FoldViewOfSplat()),
    tensorop.SliceOp: (FoldFullSlice(), FoldSliceOfUpdate(), ComposeSlices(), FoldViewOfSplat()),
    tensorop.UpdateOp: (FoldFullUpdate(), FoldUpdateWithOwnSlice(), SkipOverwrittenUpdate()),
    tensorop.ConcatOp: (FoldIdentityByType(),),
    tensorop.PadOp: (FoldIdentityByType(),),
    tensorop.ItemOp: (FoldItemOfSplat(),),
    tensorop.SplatOp: (FoldSplatOfItem(),),
    opnode.BroadcastOp: (FoldIdentityByType(),),
    opnode.SliceOp: (FoldIdentityByType(),),
    opnode.TransposeOp: (FoldIdentityTranspose(), ComposeTransposes(), FoldViewOfSplat()),
}
"""The patterns of each op class with the `Canonicalizable` trait, in priority order. Those of a base class follow."""
