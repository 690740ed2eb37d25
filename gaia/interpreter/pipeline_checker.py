"""Checks a workgroup's asynchronous state: pipeline stages, and MMAs that have been issued but not waited for.

The producer issues its copies in order, and waits only for a free stage. So however far ahead it runs on a device, a
kernel is race-free if the consumers access a stage only while they hold it, and deadlocks if they wait for a stage
while holding all of them.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.ir import Operation, SSAValue

from gaia.dialects.domain import control, matrix, memory
from gaia.dialects.elements import Array, shape_of
from gaia.dialects.errors import GaiaError
from gaia.dialects.operation import get_int

BufferStage = tuple[SSAValue, int]


class PendingMmaResult(np.ndarray[Any, Any]):
    """The result of an MMA that no `domain.mma_wait` has returned yet."""

    mma: PendingMma


@dataclass(eq=False)
class PendingMma:
    reads: set[BufferStage]


def _find_stage_buffers(op: control.PipelineOp | control.FillOp) -> list[SSAValue]:
    """Return the shared buffers whose stages the producer region of `op` fills."""
    stage = op.loader.block.args[-1]
    buffers = []
    for write in op.loader.walk():
        if isinstance(write, memory.CopyOp | memory.StoreOp) and write.access.data.indices:
            leading_index = write.access.data.indices[0]
            buffer = write.operands[1]
            is_indexed_by_stage = op.stage_count == 1 or any(
                leading_index.atom is variable and symbol is stage for variable, symbol in write.get_bindings()
            )
            if memory.is_shared(buffer) and is_indexed_by_stage and shape_of(buffer)[0] == op.stage_count:
                buffers.append(buffer)
    return list(dict.fromkeys(buffers))


def _make_error(op: Operation, message: str) -> GaiaError:
    return GaiaError(f"{op.name} {message}", op.location)


class PipelineChecker:
    def __init__(self, kernel: Operation) -> None:
        self.buffers_by_op = {
            op: _find_stage_buffers(op) for op in kernel.walk() if isinstance(op, control.PipelineOp | control.FillOp)
        }
        self.buffers = {buffer for buffers in self.buffers_by_op.values() for buffer in buffers}
        self.acquired_stages: dict[SSAValue, deque[int]] = defaultdict(deque)
        self.acquire_counts = Counter[SSAValue]()
        self.pending_mmas: list[PendingMma] = []

    # Pipeline stages

    def acquire_stage(self, op: control.FillOp) -> int:
        if len(acquired := self.acquired_stages[op.buffer]) == op.stage_count:
            message = f"deadlocks: the producer needs a free stage, and the workgroup holds all {op.stage_count}"
            raise _make_error(op, message)
        acquired.append(self.acquire_counts[op.buffer] % op.stage_count)
        self.acquire_counts[op.buffer] += 1
        return acquired[-1]

    def release_stage(self, op: control.ReleaseOp) -> None:
        if not self.acquired_stages[op.buffer]:
            raise _make_error(op, "releases a stage that has not been filled")
        self.check_write(op, op.buffer, [self.acquired_stages[op.buffer].popleft()], "releases")

    def begin_step(self, op: control.PipelineOp, step: int) -> None:
        if step and op.stage_count == 1 and any(get_int(wait.pending) for wait in _list_mma_waits(op)):
            raise _make_error(
                op, "deadlocks: a pending MMA holds its stage for one more step, and the stage count is 1"
            )
        for buffer in self.buffers_by_op[op]:
            self.acquired_stages[buffer].append(step % op.stage_count)

    def end_step(self, op: control.PipelineOp) -> None:
        """Release the step's stages. A step with an MMA wait first completes the MMAs that still read them."""
        stages = {(buffer, self.acquired_stages[buffer].pop()) for buffer in self.buffers_by_op[op]}
        for mma in (pending for pending in self.pending_mmas if pending.reads & stages):
            if not _list_mma_waits(op):
                raise _make_error(op, "releases a stage that a pending MMA reads: its step needs a domain.mma_wait")
            mma.reads -= stages

    def check_read(self, op: Operation, buffer: SSAValue, stages: Iterable[int]) -> None:
        for stage in stages if buffer in self.buffers else ():
            if stage not in self.acquired_stages[buffer]:
                raise _make_error(op, f"reads stage {stage} before it is filled, or after it is released")

    def check_write(self, op: Operation, buffer: SSAValue, stages: Iterable[int], verb: str = "overwrites") -> None:
        for stage in stages:
            if any((buffer, stage) in mma.reads for mma in self.pending_mmas):
                raise _make_error(op, f"{verb} stage {stage} before the wait for an MMA that reads it")

    # Asynchronous MMAs

    def start_mma(self, op: matrix.MmaOp, stages: Sequence[int], result: Array) -> Array:
        operands = zip((op.left, op.right), stages, strict=True)
        reads = {(operand, stage) for operand, stage in operands if memory.is_shared(operand)}
        for buffer, stage in reads:
            self.check_read(op, buffer, [stage])
        pending_result = result.view(PendingMmaResult)
        pending_result.mma = PendingMma(reads)
        self.pending_mmas.append(pending_result.mma)
        return pending_result

    def wait_for_mmas(self, op: matrix.MmaWaitOp, values: Sequence[Array]) -> list[Array]:
        del self.pending_mmas[: max(len(self.pending_mmas) - get_int(op.pending), 0)]
        return [
            value if isinstance(value, PendingMmaResult) and value.mma in self.pending_mmas else np.asarray(value)
            for value in values
        ]

    def check_operands(self, op: Operation, values: Iterable[Array]) -> None:
        """Reject a use of a pending MMA result, except by control flow or as the accumulator of another MMA."""
        if isinstance(op, control.ControlOp | control.YieldOp | matrix.MmaWaitOp):
            return
        if any(isinstance(value, PendingMmaResult) for value in list(values)[isinstance(op, matrix.MmaOp) :]):
            raise _make_error(op, "uses the result of an MMA before a domain.mma_wait has covered it")


def _list_mma_waits(op: control.PipelineOp) -> list[matrix.MmaWaitOp]:
    return [body_op for body_op in op.compute.block.ops if isinstance(body_op, matrix.MmaWaitOp)]
