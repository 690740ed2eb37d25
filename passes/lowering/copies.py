"""`domain.copy`: by TMA in a producer warp, and otherwise cooperatively by the workgroup's threads."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd, prod

from xdsl.ir import SSAValue

from gaia.dialects.builder import to_ssa
from gaia.dialects.domain.control import FillOp, PipelineOp
from gaia.dialects.domain.layout import SCALAR_LAYOUT
from gaia.dialects.domain.memory import CopyOp, get_swizzle, is_shared
from gaia.dialects.elements import I32, dtype_of
from gaia.dialects.index import ZERO, Access, Index, delinearize, in_bounds_guards, less_than
from gaia.dialects.index.expression import sum_weighted
from gaia.dialects.kernel import host, matrix, memory
from gaia.dialects.operation import get_bool, get_int, get_ints
from gaia.passes.lowering import vector_access
from gaia.passes.lowering.memory import compute_address, compute_unswizzled_address
from gaia.passes.lowering.pipeline_stages import get_pipeline_key
from gaia.passes.lowering.state import Lowering, register_lowering


def can_use_tma(op: CopyOp) -> bool:
    """Return whether a tensor map can describe `op`, within the alignment and size limits of TMA."""
    strides = get_ints(op.strides)
    box = get_ints(op.box)
    itemsize = dtype_of(op.source).itemsize
    swizzle_columns = _get_swizzle_columns(op)
    column = op.access.data.indices[-1]
    is_aligned = all(
        step * itemsize % 16 == 0 for step in (get_int(op.offset), swizzle_columns, column.divisor, *strides[:-1])
    )
    fills_lines = prod(box[:-1]) * swizzle_columns * itemsize % 128 == 0
    box_extents = [size * step for size, step in zip((*box[:-1], swizzle_columns), op.step_sizes, strict=True)]
    is_within_limits = (
        len(box) <= 5 and max(box_extents) <= 256 and max(op.step_sizes) <= 8 and max(get_ints(op.sizes)) < 1 << 31
    )
    return (
        is_aligned
        and fills_lines
        and is_within_limits
        and strides[-1] == op.step_sizes[-1] == 1
        and not is_shared(op.source)
    )


def find_multicast_axis(op: CopyOp) -> int | None:
    """Return the negative axis along which two workgroups split the box for TMA multicast, or None."""
    box = get_ints(op.box)
    axis = next(axis for axis in range(-len(box), 0) if box[axis] > 1 or axis == -1)
    return axis if get_bool(op.paired) and axis < -1 and box[axis] % 2 == 0 and prod(box[:-1]) % 16 == 0 else None


@register_lowering(CopyOp)
def lower_copy(state: Lowering, op: CopyOp) -> None:
    stage, *origin = state.get_accesses(op)[0].indices
    emit_copy = _emit_cooperative_copy if state.producer_ops is None else _emit_tma_copy
    emit_copy(state, op, stage, origin)


def _get_workgroup_box(state: Lowering, op: CopyOp) -> tuple[int, ...]:
    """Return the shape of the part of the box that this workgroup copies."""
    box = get_ints(op.box)
    axis = state.uses_multicast and find_multicast_axis(op)
    return (*box[:axis], box[axis] // 2, *box[axis + 1 :]) if axis else box


def _get_swizzle_columns(op: CopyOp) -> int:
    return get_swizzle(op.destination) // dtype_of(op.source).itemsize or get_ints(op.box)[-1]


def emit_tensor_map(state: Lowering, op: CopyOp) -> SSAValue:
    return state.builder.emit_pure(
        host.DescribeOp,
        state.get_buffer(op.source),
        offset=op.offset,
        sizes=get_ints(op.sizes)[::-1],
        strides=get_ints(op.strides)[::-1],
        box=(_get_swizzle_columns(op), *_get_workgroup_box(state, op)[-2::-1]),
        steps=op.steps and op.step_sizes[::-1],
        swizzle=get_swizzle(op.destination),
    )


def _emit_tma_copy(state: Lowering, op: CopyOp, stage: Index, origin: Sequence[Index]) -> None:
    """Emit one TMA copy for each swizzle-wide range of columns of the box."""
    builder = state.builder
    box = _get_workgroup_box(state, op)
    first_row = ZERO
    origin = list(origin)
    if axis := state.uses_multicast and find_multicast_axis(op):
        rank = builder.emit_id("group", state.function.grid_shape[0]) % 2
        origin[axis] += rank * box[axis] * op.step_sizes[axis]
        first_row = rank * prod(box[:-1])
    pipeline = op.parent_op()
    assert isinstance(pipeline, PipelineOp | FillOp)
    mbarrier_index = state.get_indices(pipeline.loader.block.args[-1], SCALAR_LAYOUT)[0]
    mbarrier = state.mbarriers[get_pipeline_key(pipeline)].full, to_ssa(builder.emit_index(mbarrier_index))
    for column in range(0, box[-1], _get_swizzle_columns(op)):
        offset = builder.emit_index(compute_unswizzled_address(op.destination, [stage, first_row, column]), I32)
        coordinates = [
            to_ssa(builder.emit_index(coordinate, I32)) for coordinate in (origin[-1] + column, *origin[-2::-1])
        ]
        destination = state.get_buffer(op.destination), to_ssa(offset)
        operands = *mbarrier, emit_tensor_map(state, op), *destination, *coordinates
        builder.add_op(matrix.BulkCopyOp.of(*operands, groups=2 if axis else None, once=op.once))


def _emit_cooperative_copy(state: Lowering, op: CopyOp, stage: Index, origin: Sequence[Index]) -> None:
    """Copy the box in a workgroup-strided loop over vectors, asynchronously if the target and the alignment allow."""
    builder = state.builder
    box = get_ints(op.box)
    thread_count = state.function.thread_count
    source = state.get_buffer(op.source)
    destination = state.get_buffer(op.destination)
    width = gcd(vector_access.get_max_vector_width(builder, source), box[-1])
    loads = []
    stores = []
    for first in range(0, prod(box), thread_count * width):
        for element in (first + state.thread_index * width + lane for lane in range(width)):
            axes = zip(origin, delinearize(element, box), op.step_sizes, strict=True)
            indices = [start + offset * step for start, offset, step in axes]
            address = sum_weighted(zip(indices, get_ints(op.strides), strict=True), get_int(op.offset))
            in_box = less_than(element, prod(box))
            loads.append(Access.of([address], [in_box, *in_bounds_guards(indices, get_ints(op.sizes))]))
            stores.append(
                Access.of([compute_address(op.destination, [stage, element // box[-1], element % box[-1]])], [in_box])
            )
    windows = list(vector_access.find_exact_windows(loads, width))
    is_vectorized = all(window.width == width for window in windows) and len(windows) * width == len(loads)
    if not (state.target.has_async_copy and is_vectorized and width * dtype_of(source).itemsize in (4, 8, 16)):
        vector_access.emit_stores(builder, destination, stores, vector_access.emit_loads(builder, source, loads))
        return
    for window in windows:
        access_index = window.access_indices[0]
        with builder.emit_if(builder.emit_predicate(stores[access_index].guards)):
            offsets = (
                to_ssa(builder.emit_index(window.address)),
                to_ssa(builder.emit_index(stores[access_index].indices[0], I32)),
            )
            predicate = builder.emit_predicate_operands(loads[access_index].guards)
            builder.add_op(
                memory.AsyncCopyOp.of(source, offsets[0], destination, offsets[1], *predicate, elements=width)
            )
