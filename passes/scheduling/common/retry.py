"""Optimistic execution, on the device: a kernel takes a fast path, and requests a retry if it was unsafe.

The host always launches the kernel twice, and never waits. The first launch reads `FIRST_ATTEMPT`, and has an output
that starts as `DONE`. The second launch reads that output, and returns at once unless it holds `REQUESTED`.
"""

from __future__ import annotations

from xdsl.ir import SSAValue

from gaia.dialects.domain.builder import TileBuilder
from gaia.dialects.elements import I32
from gaia.dialects.index import Access
from gaia.dialects.scalars import Scalar

DONE, REQUESTED, FIRST_ATTEMPT = range(3)


class Retry:
    """The state of a kernel's retry protocol. `status` and `next_status` are buffers of one i32."""

    def __init__(self, builder: TileBuilder, status: SSAValue, next_status: SSAValue) -> None:
        self._builder = builder
        self._next_status = next_status
        value = builder.emit_input_load(status, Access.of([0]))
        self.is_first_attempt = value.eq(FIRST_ATTEMPT)
        self.has_work = builder.emit_guard(value.ne(DONE))

    def request_if(self, condition: Scalar) -> None:
        """Requests a second run if `condition` holds in any element of its tile."""
        builder = self._builder
        builder.emit_store(
            self._next_status, [0], builder.emit_literal(REQUESTED, I32), [builder.emit_guard(condition)]
        )
