"""Hilbert codes. Points with adjacent codes are close, so any run of sorted points has a small bounding box."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import numpy as np
from xdsl.ir import SSAValue

from gaia.dialects.elements import I32, I64, dtype_of, get_compute_dtype, shape_of
from gaia.dialects.index import Index
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.scalars import Scalar
from gaia.passes.decomposition.emitter import DecompositionEmitter, Point

MAX_CURVE_DIMENSIONS = 3
"""The code uses at most this many leading coordinates."""

BITS_PER_COORDINATE = 21
"""Enough that a few outliers leave the other points in distinct cells."""


@dataclass(frozen=True)
class HilbertCurve:
    """A curve through the bounding cube of the finite coordinates of a set of points."""

    lower_bounds: SSAValue
    upper_bounds: SSAValue

    @staticmethod
    def from_points(emitter: DecompositionEmitter, points: SSAValue) -> HilbertCurve:
        point_count, dimension_count = shape_of(points)
        builder = emitter.create_builder()
        (point,) = builder.add_reduction_axes([point_count])
        coordinates = [
            builder.emit_load(points, [point, axis]) for axis in range(min(dimension_count, MAX_CURVE_DIMENSIONS))
        ]
        for combiner, identity in (("min", np.inf), ("max", -np.inf)):
            output = builder.add_output([len(coordinates)], get_compute_dtype(dtype_of(points)))
            for axis, x in enumerate(coordinates):
                (bound,) = builder.emit_accumulate(combiner, (abs(x) < np.inf).select(x, identity))
                builder.emit_store(output, [axis], bound)
        return HilbertCurve(*emitter.insert_node(builder))

    def emit_codes(self, emitter: DecompositionEmitter, points: SSAValue) -> SSAValue:
        """Return the i64 Hilbert code of each row of `points`."""
        axes = range(shape_of(self.lower_bounds)[0])

        def encode_point(builder: NodeBuilder, indices: Point) -> Scalar:
            corner = [builder.emit_load(self.lower_bounds, [axis]) for axis in axes]
            lengths = (builder.emit_load(self.upper_bounds, [axis]) - corner[axis] for axis in axes)
            side_length = reduce(lambda longest, length: longest.apply("max", length), lengths)
            fractions = [(builder.emit_load(points, [*indices, axis]) - corner[axis]) / side_length for axis in axes]
            max_cell = (1 << BITS_PER_COORDINATE) - 1
            cell = [(x * max_cell).apply("fmax", 0).apply("fmin", max_cell).cast(I32) for x in fractions]
            return _encode_hilbert(builder, cell)

        return emitter.emit_map(shape_of(points)[:1], I64, encode_point)


def _encode_hilbert(builder: NodeBuilder, cell: list[Scalar]) -> Scalar:
    """Skilling's method. Each bit, from the top, reflects or exchanges the lower ones; the bits are a Gray code."""

    def encode_bit(counter: Index, state: list[Scalar]) -> list[Scalar]:
        code, *x = state
        bit = builder.emit_literal(1, I32) << builder.emit_index(BITS_PER_COORDINATE - 1 - counter, I32)
        for axis in range(len(x)):
            is_set = (x[axis] & bit).ne(0)
            code = code + code + is_set.cast(I64)
            exchanged = is_set.select(bit.as_scalar(0), (x[0] ^ x[axis]) & (bit - 1))
            x[axis] ^= exchanged
            x[0] ^= is_set.select(bit - 1, exchanged)
        return [code, *x]

    code = builder.emit_loop(BITS_PER_COORDINATE, [builder.emit_literal(0, I64), *cell], encode_bit)[0]
    for distance in (1, 2, 4, 8, 16, 32):
        code ^= code >> distance
    return code
