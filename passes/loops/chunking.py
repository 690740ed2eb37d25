"""Bounds the iterations in one launch of a loop's kernel, since the host handles an interrupt only between launches."""

from __future__ import annotations

from xdsl.ir import Block

from gaia.dialects.elements import F64, dtype_of
from gaia.dialects.index import extent_of
from gaia.dialects.opnode import fused
from gaia.dialects.rounding import ceil_divide
from gaia.dialects.target import Target
from gaia.passes.loops.pointwise import PointwiseLoop

_LAUNCH_INSTRUCTIONS = 1 << 24
"""Dependent instructions in one launch. Each takes about 2 ns."""

_MIN_CHUNK_INSTRUCTIONS = 256
"""For each point. With fewer, loading and storing the state would take longer than the arithmetic."""

_CPU_LANES = 32
_GPU_LANES_PER_COMPUTE_UNIT = 512
"""The points that advance by an instruction within that instruction's latency."""

_SLOW_DOUBLE_FACTOR = 8
"""The cost of f64 arithmetic on a GPU that is not known to run it at full rate."""


def _count_instructions(block: Block, double_factor: int) -> int:
    total = 0
    for op in block.ops:
        if isinstance(op, fused.LoopOp):
            body = op.regions[0].block
            total += extent_of(body.args[0]) * _count_instructions(body, double_factor)
        elif isinstance(op, fused.ApplyOp):
            total += op.scalar_operator.instruction_count * (double_factor if dtype_of(op.result) == F64 else 1)
        elif not isinstance(op, fused.LiteralOp):
            total += 1
    return total


def choose_chunk_length(loop: PointwiseLoop, target: Target) -> int:
    """Return the most iterations of `loop` that one launch should run."""
    double_factor = 1 if target.is_cpu or target.find_mma(F64) else _SLOW_DOUBLE_FACTOR
    instruction_count = max(_count_instructions(loop.node.body.block, double_factor), 1)
    lane_count = _CPU_LANES if target.is_cpu else _GPU_LANES_PER_COMPUTE_UNIT * target.compute_unit_count
    wave_count = ceil_divide(loop.point_count, lane_count)
    return max(_LAUNCH_INSTRUCTIONS // wave_count, _MIN_CHUNK_INSTRUCTIONS) // instruction_count
