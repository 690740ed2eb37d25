"""The states of several reductions and scans as one flat list, which a loop can carry."""

from collections.abc import Sequence

from gaia.dialects.opnode.fused import ReductionAxesOp
from gaia.dialects.scalars import Scalar


def split_states[OpT: ReductionAxesOp](ops: Sequence[OpT], state: Sequence[Scalar]) -> list[tuple[OpT, list[Scalar]]]:
    remaining = iter(state)
    return [(op, [next(remaining) for _ in op.state]) for op in ops]


def combine_states(ops: Sequence[ReductionAxesOp], earlier: Sequence[Scalar], later: Sequence[Scalar]) -> list[Scalar]:
    pairs = zip(split_states(ops, earlier), split_states(ops, later), strict=True)
    return [value for (op, left), (_, right) in pairs for value in op.scalar_combiner.combine_states(left, right)]
