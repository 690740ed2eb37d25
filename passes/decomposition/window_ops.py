"""Decompositions of pooling, stencils and rotary position embeddings (RoPE)."""

from math import comb, factorial, pi, prod

import numpy as np
from xdsl.ir import SSAValue

from gaia.dialects import opnode
from gaia.dialects.elements import F32, I32, I64, U64, DType, dtype_of, get_compute_dtype, get_value_range, shape_of
from gaia.dialects.index import Index, in_bounds_guards, less_than
from gaia.dialects.operation import get_int
from gaia.dialects.opnode.axes import RotaryOp
from gaia.dialects.opnode.builder import NodeBuilder
from gaia.dialects.scalars import Scalar
from gaia.passes.decomposition.emitter import (
    DecompositionEmitter,
    Point,
    broadcast_point,
    load_broadcast,
    register_decomposition,
    replace_index,
)
from gaia.passes.decomposition.reductions import scale_components


@register_decomposition(opnode.Pool2dOp)
def decompose_pool(emitter: DecompositionEmitter, op: opnode.Pool2dOp) -> SSAValue:
    dtype = get_compute_dtype(dtype_of(op.input))
    is_max = op.kind.data == "max"

    def emit_element(builder: NodeBuilder, point: Point) -> Scalar:
        def emit_term(*taps: Index) -> list[Scalar]:
            axes = zip(point[2:], taps, op.strides, op.padding, strict=True)
            source = [*point[:2], *(pixel * stride + tap - pad for pixel, tap, stride, pad in axes)]
            guards = in_bounds_guards(source, shape_of(op.input))
            value = builder.emit_load(op.input, source, guards)
            return [builder.emit_predicate(guards).select(value, get_value_range(dtype)[0]) if is_max else value]

        (total,) = builder.reduce_serially("max" if is_max else "sum", op.window, [dtype], emit_term)
        return total if is_max else total / prod(op.window)

    return emitter.emit_result(emit_element)


def _get_difference_weight(halo: int, distance: int) -> float:
    """Return the central difference coefficient at `distance`, for a first derivative of accuracy order `2 * halo`."""
    magnitude = factorial(halo) ** 2 / (distance * factorial(halo - distance) * factorial(halo + distance))
    return magnitude if distance % 2 else -magnitude


def _sum_weighted_terms(terms: list[tuple[Scalar, float]]) -> Scalar:
    first, *others = (value if weight == 1 else scale_components(value, "mul", weight) for value, weight in terms)
    return sum(others, first)


@register_decomposition(opnode.StencilOp)
def decompose_stencil(emitter: DecompositionEmitter, op: opnode.StencilOp) -> SSAValue:
    axis = op.normalized_axis
    length = shape_of(op.input)[axis]
    if op.kind.data == "rope_pair":
        return _emit_rope(emitter, op, axis, length)
    halo = get_int(op.halo, 1)
    boundary = op.boundary.data if op.boundary else "zeros"
    distances = range(1, halo + 1)

    def emit_element(builder: NodeBuilder, point: Point) -> Scalar:
        def load_at(offset: int) -> Scalar:
            index = point[axis] + offset
            if boundary != "zeros":
                index = index % length if boundary == "wrap" else builder.clamp_index(builder.emit_index(index), length)
            return builder.emit_load(op.input, replace_index(point, axis, index), in_bounds_guards([index], [length]))

        if op.kind.data == "laplacian":
            terms = [
                ((load_at(k) - load_at(0)) + (load_at(-k) - load_at(0)), 2 * _get_difference_weight(halo, k) / k)
                for k in distances
            ]
            return _sum_weighted_terms(terms)
        if op.kind.data == "divergence":
            return _sum_weighted_terms([(load_at(k) - load_at(-k), _get_difference_weight(halo, k)) for k in distances])
        velocity = load_broadcast(builder, op.operands[1], point)
        upwind_terms = [
            ((velocity > 0).select(load_at(0) - load_at(-k), load_at(k) - load_at(0)), -((-1) ** k) * comb(halo, k) / k)
            for k in distances
        ]
        return -velocity * _sum_weighted_terms(upwind_terms)

    return emitter.emit_result(emit_element)


@register_decomposition(opnode.RopeOp)
def decompose_rope(emitter: DecompositionEmitter, op: opnode.RopeOp) -> SSAValue:
    return _emit_rope(emitter, op, len(shape_of(op.input)) - 1, op.head_size)


def _emit_rope_tables(
    emitter: DecompositionEmitter, positions: SSAValue, base: float, head_size: int, dtype: DType
) -> list[SSAValue]:
    """Return the cosine and sine tables, of shape `[*positions.shape, head_size / 2]`.

    An angle is a 64-bit fixed-point fraction of a turn, so range reduction is exact for any position.
    """
    turns = base ** (-np.arange(0, head_size, 2) / head_size) / (2 * pi) % 1
    frequencies = emitter.emit_constant((turns * 2.0**64).astype(U64))
    shape = (*shape_of(positions), head_size // 2)
    builder = emitter.create_builder()
    point = builder.add_parallel_axes(shape)
    angle = builder.emit_load(positions, point[:-1]).cast(U64) * builder.emit_load(frequencies, point[-1:])
    if dtype == F32:
        half_turns = (angle >> 32).cast(I32).cast(F32) * 2.0**-31
    else:
        half_turns = angle.cast(I64).cast(dtype) * 2.0**-63
    for function in ("cospi", "sinpi"):
        builder.emit_store(builder.add_output(shape, dtype), point, half_turns.apply(function))
    return list(emitter.insert_node(builder))


def _emit_rope(emitter: DecompositionEmitter, op: RotaryOp, axis: int, head_size: int) -> SSAValue:
    x, positions = op.operands
    cosines, sines = _emit_rope_tables(emitter, positions, op.base, head_size, get_compute_dtype(dtype_of(x)))
    pair_distance = head_size // 2 if get_int(op.mode) else 1

    def emit_element(builder: NodeBuilder, point: Point) -> Scalar:
        index = point[axis]
        component = index // pair_distance % 2
        pair = index % pair_distance if get_int(op.mode) else index % head_size // 2
        table_point = (*broadcast_point(point[:axis] + point[axis + 1 :], shape_of(positions)), pair)
        partner_index = index + pair_distance - component * 2 * pair_distance
        partner = builder.emit_load(x, replace_index(point, axis, partner_index))
        rotated = builder.emit_predicate([less_than(component, 1)]).select(-partner, partner)
        cosine_term = builder.emit_load(x, point) * builder.emit_load(cosines, table_point)
        return cosine_term + rotated * builder.emit_load(sines, table_point)

    return emitter.emit_result(emit_element)
