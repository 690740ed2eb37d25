"""GEMV operands that stream through multistage buffers in shared memory, one K step in each stage."""

from __future__ import annotations

from dataclasses import dataclass
from math import gcd, prod

from xdsl.ir import SSAValue

from gaia.dialects.domain.builder import TileBuilder
from gaia.dialects.elements import DType, Shape, dtype_of
from gaia.dialects.index import Index, IndexLike, linearize
from gaia.dialects.rounding import round_up
from gaia.dialects.scalars import Scalar

_MAX_TMA_BOX_EXTENT = 256
"""The most elements that a TMA box can have along one dimension."""
_STAGE_ALIGNMENT_BYTES = 128
"""The alignment that TMA requires of a destination in shared memory."""


@dataclass(frozen=True)
class OperandStream:
    """A strided view of a buffer. Workgroups take boxes along its first axis, and K steps along the second."""

    dtype: DType
    offset: int
    sizes: Shape
    strides: Shape
    box: Shape

    @staticmethod
    def from_matrix(dtype: DType, offset: int, shape: Shape, stride: int, box: Shape) -> OperandStream:
        """Return the stream of a matrix whose rows are `stride` apart. `box` may gain rows to keep stages aligned."""
        rows, length = shape
        height, width = box
        height = round_up(height, _STAGE_ALIGNMENT_BYTES // gcd(width * dtype.itemsize, _STAGE_ALIGNMENT_BYTES))
        if width <= _MAX_TMA_BOX_EXTENT:
            return OperandStream(dtype, offset, shape, (stride, 1), (height, width))
        inner = gcd(length, width, _MAX_TMA_BOX_EXTENT)
        sizes = rows, length // inner, inner
        return OperandStream(dtype, offset, sizes, (stride, inner, 1), (height, width // inner, inner))

    @property
    def stage_bytes(self) -> int:
        return prod(self.box) * self.dtype.itemsize

    @property
    def contiguous_bytes(self) -> int:
        """The bytes that one copy reads contiguously. TMA is slow if a box's last dimension is under a cache line."""
        has_whole_rows = self.box[1] >= self.sizes[1]
        length = self.box[0] * prod(self.sizes[1:]) if has_whole_rows else prod(self.box[1:])
        has_whole_lines = self.box[-1] * self.dtype.itemsize >= _STAGE_ALIGNMENT_BYTES
        return length * self.dtype.itemsize if has_whole_lines else self.box[-1]


class PipelineBuffer:
    def __init__(
        self, builder: TileBuilder, source: SSAValue, stream: OperandStream, stage_count: int, evict_first: bool = False
    ) -> None:
        self.builder = builder
        self.source = source
        self.stream = stream
        self.evict_first = evict_first
        self.buffer = builder.allocate_shared([stage_count, prod(stream.box[:-1]), stream.box[-1]], dtype_of(source))

    def fill_stage(self, stage: Index, first_row: IndexLike, step: Index) -> None:
        """Copy the box at `first_row` and `step` into `stage`. Elements outside the view are 0."""
        stream = self.stream
        origin = [first_row, step * stream.box[1], *[0] * (len(stream.box) - 2)]
        view = {name: getattr(stream, name) for name in ("offset", "sizes", "strides", "box")}
        self.builder.emit_copy(self.source, self.buffer, [stage, *origin], once=self.evict_first or None, **view)

    def load_element(self, stage: Index, row: IndexLike, column: IndexLike) -> Scalar:
        """Load an element of the box in `stage`. `column` indexes its dimensions after the first, flattened."""
        box = self.stream.box
        element = linearize([row, column], [box[0], prod(box[1:])])
        return self.builder.emit_load(self.buffer, [stage, element // box[-1], element % box[-1]])
