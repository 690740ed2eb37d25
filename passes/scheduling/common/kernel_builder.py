"""The base of every schedule: a kernel's parameters, and the body of a fused node evaluated on tiles."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

from xdsl.dialects.builtin import LocationAttr, TensorType
from xdsl.ir import Attribute, Block, Operation, SSAValue

from gaia.dialects.builder import SSAScalar, to_ssa
from gaia.dialects.domain.builder import TileBuilder
from gaia.dialects.elements import F16, HALF_DTYPES, I32, DType, Shape, buffer_type, dtype_of, shape_of
from gaia.dialects.index import Access, BoundedType, Guard, Index, as_index, less_than
from gaia.dialects.operation import AccessOp, get_int
from gaia.dialects.opnode import fused
from gaia.dialects.opnode.body_emitter import BodyEmitter, has_effects
from gaia.dialects.rounding import ceil_divide
from gaia.dialects.scalars import Scalar
from gaia.dialects.scalars.ops import OperatorOp
from gaia.dialects.target import Target
from gaia.passes.analysis.accesses import AccessAnalysis, Axes, Axis, compute_backward_slice, should_unroll
from gaia.passes.analysis.dynamic_bounds import find_dynamic_bound
from gaia.passes.scheduling.common.retry import Retry
from gaia.passes.scheduling.common.valid_region import ValidRegion

AxisGuard = tuple[Axes, Guard]
"""A guard that keeps some axes inside their extents."""

MIN_CPU_WORKGROUP_INSTRUCTIONS = 1 << 16
"""Less work than this does not amortize the dispatch of a workgroup to a CPU thread."""

CPU_WORKGROUPS_PER_THREAD = 8
"""Enough to balance the load."""

PERSISTENT_TILES_PER_WORKGROUP = 8
MIN_PERSISTENT_WORKGROUPS_PER_SM = 16


@dataclass(frozen=True)
class LaunchConfig:
    workgroup_count: int
    thread_count: int
    occupancy: int | None = None
    """How many workgroups must fit on an SM, which limits registers per thread. None sets no limit."""
    cluster_size: int | None = None
    is_pointwise: bool = False
    """Whether one thread does all the loads of an iteration point before its stores, so that it can run in place."""


def get_parameter_type(value: SSAValue) -> Attribute:
    if isinstance(value.type, TensorType):
        return buffer_type(shape_of(value), dtype_of(value))
    return value.type.element_type if isinstance(value.type, BoundedType) else value.type


class KernelScope:
    """The body of a `domain.func` under construction. `tensors` are its inputs, followed by its outputs."""

    def __init__(self, tensors: Sequence[SSAValue], location: LocationAttr, target: Target) -> None:
        self.target = target
        self.block = Block(arg_types=[get_parameter_type(tensor) for tensor in tensors])
        self.parameters: dict[SSAValue, SSAValue] = dict(zip(tensors, self.block.args, strict=True))
        """For each tensor or scalar of the host function, the block argument that holds it."""
        self.builder = TileBuilder(self.block, location)


class KernelBuilder:
    """Emits one fused node into a `domain.func`: one of its own, or `function` if it shares that with other ops.

    `accesses` is the node's access analysis, if the caller already has it.
    """

    def __init__(
        self,
        node: fused.FusedOp,
        target: Target,
        function: KernelScope | None = None,
        accesses: AccessAnalysis | None = None,
    ) -> None:
        self.node = node
        self.target = target
        self.accesses = accesses or AccessAnalysis(node)
        function = function or KernelScope([*node.inputs, *node.results], node.location, target)
        self.block = function.block
        self.parameters = function.parameters
        self.builder = function.builder
        self.scratch_types: list[tuple[Shape, DType]] = []
        self.retry: Retry | None = None

    @cached_property
    def valid_region(self) -> ValidRegion:
        return ValidRegion(self.node, self.builder, lambda size: cast(Index, TileBody(self, {}).get_scalar(size)))

    def add_scratch_output(self, shape: Shape, dtype: DType) -> SSAValue:
        """Appends a zero-initialized output for the kernel's own use, and returns its buffer."""
        self.scratch_types.append((shape, dtype))
        return self.block.insert_arg(buffer_type(shape, dtype), len(self.block.args))

    def enable_retry(self) -> Retry:
        """Adds the last input and the last output that the retry protocol needs."""
        status = self.block.insert_arg(buffer_type((1,), I32), len(self.node.inputs))
        self.retry = Retry(self.builder, status, self.add_scratch_output((1,), I32))
        return self.retry

    def distribute_tiles(self, tile_count: int, points_per_tile: int, emit_tile: Callable[[Index], None]) -> int:
        """Calls `emit_tile` with a tile index, and returns the workgroup count. A CPU thread takes adjacent tiles."""
        builder = self.builder
        tiles_per_workgroup = 1
        if self.target.is_cpu:
            tile_instructions = points_per_tile * max(self.accesses.dynamic_instructions, 1)
            to_amortize = ceil_divide(MIN_CPU_WORKGROUP_INSTRUCTIONS, tile_instructions)
            to_balance = ceil_divide(tile_count, CPU_WORKGROUPS_PER_THREAD * self.target.compute_unit_count)
            tiles_per_workgroup = min(tile_count, max(to_amortize, to_balance))
        workgroup_count = ceil_divide(tile_count, tiles_per_workgroup)
        first_tile = builder.emit_workgroup_id(workgroup_count) * tiles_per_workgroup

        def emit_iteration(counter: Index) -> None:
            tile = first_tile + counter
            builder.emit_if([less_than(tile, tile_count)], (), lambda _: emit_tile(self.clamp_index(tile, tile_count)))

        builder.emit_if(
            self.find_uniform_guards(), (), lambda _: builder.emit_for_each(tiles_per_workgroup, emit_iteration)
        )
        return workgroup_count

    def distribute_valid_tiles(self, tile_count: int, points_per_tile: int, emit_tile: Callable[[Index], None]) -> int:
        """Like `distribute_tiles`, for tiles that may run in any order.

        With a dynamic size, a GPU kernel is persistent: skipping a tile is cheaper than starting a workgroup.
        """
        workgroup_count = max(
            ceil_divide(tile_count, PERSISTENT_TILES_PER_WORKGROUP),
            MIN_PERSISTENT_WORKGROUPS_PER_SM * self.target.compute_unit_count,
        )
        can_be_persistent = not self.target.is_cpu and tile_count > workgroup_count
        if can_be_persistent and find_dynamic_bound(self.node, self.node.parallel_axes):
            return self.emit_persistent_loop(tile_count, workgroup_count, emit_tile)
        return self.distribute_tiles(tile_count, points_per_tile, emit_tile)

    def emit_persistent_loop(self, tile_count: int, workgroup_count: int, emit_tile: Callable[[Index], None]) -> int:
        """Like `distribute_tiles`, but each of `workgroup_count` workgroups loops over tiles with that stride."""
        builder = self.builder
        first_tile = builder.emit_workgroup_id(workgroup_count)

        def emit_iteration(counter: Index) -> None:
            emit_tile(self.clamp_index(counter * workgroup_count + first_tile, tile_count))

        def emit_loop(_: object) -> None:
            builder.emit_for_each((tile_count - 1 - first_tile) // workgroup_count + 1, emit_iteration)

        builder.emit_if(self.find_uniform_guards(), (), emit_loop)
        return workgroup_count

    def find_uniform_guards(self) -> list[Guard]:
        """Returns the guards that all stores and checks share, and that no axis affects. If one fails, nothing runs."""
        effects = [op for op in self.node.body.walk() if isinstance(op, fused.StoreOp | fused.RequireOp)]
        body = TileBody(self, {})
        common: list[Guard] | None = None
        for effect in effects:
            symbols = {
                variable: symbol for variable, symbol in effect.get_bindings() if not self.accesses.axes_of[symbol]
            }
            if not symbols or any(
                isinstance(op, fused.ReductionAxesOp) for op in compute_backward_slice(symbols.values())
            ):
                return []
            for symbol in symbols.values():
                body.get_scalar(symbol)
            values = {variable: cast(Index, body.value_map[symbol]) for variable, symbol in symbols.items()}
            guards = [
                guard.substitute(values) for guard in effect.access.data.guards if guard.variables <= values.keys()
            ]
            common = guards if common is None else [guard for guard in common if guard in guards]
        return common or []

    def clamp_index(self, index: Index, extent: int) -> Index:
        """Returns `index`, which control flow keeps below `extent`, with that bound known to the index algebra."""
        return index if index.high < extent else self.builder.clamp_index(self.builder.emit_index(index), extent)


def _is_pointer_chasing(loop: fused.LoopOp) -> bool:
    """Whether an address depends on the previous iteration. A CPU gathers such loads lane by lane, in much code."""
    indices = [op.result for op in loop.body.walk() if isinstance(op, fused.PositionOp)]
    return any(operand in loop.body.block.args[1:] for op in compute_backward_slice(indices) for operand in op.operands)


def strip_redundant_rounding(value: Scalar, stored_dtype: DType) -> Scalar:
    """A store to a 16-bit float rounds, so rounding to that type just before it can be left out."""
    if stored_dtype not in HALF_DTYPES:
        return value
    source = to_ssa(value)
    for operator in ("from_f16", "to_f16") if stored_dtype == F16 else ("from_bf16", "to_bf16"):
        if not isinstance(op := source.owner, OperatorOp) or op.operator.data != operator:
            return value
        source = op.operands[0]
    return cast(SSAScalar, value).builder.wrap_value(source)


class TileBody(BodyEmitter[TileBuilder]):
    """Emits the node's body for one tile. Stores are deferred until `flush_stores`, so that they follow all loads.

    `value_map` holds the tile's index for each axis, and any other value that the schedule has already computed.
    """

    def __init__(
        self, kernel: KernelBuilder, value_map: Mapping[SSAValue, Index | Scalar], axis_guards: Iterable[AxisGuard] = ()
    ) -> None:
        super().__init__(kernel.builder, value_map)
        self.kernel = kernel
        self.axis_guards = [(axes, guard) for axes, guard in axis_guards if guard.low < 0]
        self.pending_stores: list[tuple[fused.StoreOp, Access, Scalar]] = []

    def get_guards(self, axes: Iterable[Axis]) -> list[Guard]:
        varying = set(axes)
        return [guard for guarded_axes, guard in self.axis_guards if not varying.isdisjoint(guarded_axes)]

    def map_access(self, op: AccessOp) -> Access:
        access = super().map_access(op)
        axes_of = self.kernel.accesses.axes_of
        axes = [axis for operand in op.operands for axis in axes_of.get(operand, ())]
        if isinstance(op, fused.StoreOp) and op.combiner:
            axes += self.kernel.node.parallel_axes
        return Access.of(access.indices, [*access.guards, *self.get_guards(axes)]) if self.axis_guards else access

    def emit_load(self, op: fused.LoadOp, access: Access) -> Scalar:
        return self.builder.emit_input_load(self.kernel.parameters[op.source], access)

    def emit_store(self, op: fused.StoreOp, access: Access, value: Scalar) -> None:
        if op.combiner:
            points = [cast(Index, self.value_map[axis]) for axis in self.kernel.node.parallel_axes]
            value = self.builder.emit_broadcast(value, self.builder.get_index_layout(points))
        self.pending_stores.append((op, access, strip_redundant_rounding(value, dtype_of(op.destination))))

    def emit_combiner_op(self, op: fused.ReductionAxesOp, state: list[Scalar]) -> Sequence[Scalar]:
        raise AssertionError(f"the schedule must provide the results of {op.name}")

    def flush_stores(self) -> None:
        for op, access, value in sorted(self.pending_stores, key=lambda store: get_int(store[0].output)):
            with self.builder.use_location(op.location):
                buffer = self.kernel.parameters[self.kernel.node.results[get_int(op.output)]]
                self.builder.emit_store(buffer, access.indices, value, access.guards, op.combiner_name)
        self.pending_stores.clear()

    def prefetch_loads(self) -> None:
        """Prefetches the dominant loads whose addresses are already known for this tile."""
        for op in (access.op for access in self.kernel.accesses.dominant_accesses):
            if isinstance(op, fused.LoadOp) and all(symbol in self.value_map for symbol in op.symbols):
                self.builder.emit_prefetch(self.kernel.parameters[op.operands[0]], self.map_access(op))

    def emit_outputs(self, ops: Iterable[Operation] | None = None) -> None:
        """Emits the stores and checks among `ops`, by default all those of the node."""
        self.emit_effects(self.kernel.node.body.block.ops if ops is None else ops)
        self.flush_stores()

    def emit_loop(self, op: fused.LoopOp) -> Sequence[Scalar]:
        if should_unroll(op) and not (self.kernel.target.is_cpu and _is_pointer_chasing(op)):
            state = [self.get_scalar(value) for value in op.initial]
            for counter in range(op.extent):
                state = super().emit_iteration(op, as_index(counter), state)
            return state
        if has_effects(op):
            self.flush_stores()
        outer_stores = self.pending_stores
        self.pending_stores = []
        final_state = super().emit_loop(op)
        self.pending_stores = outer_stores
        return final_state

    def emit_iteration(self, op: fused.LoopOp, counter: Index, state: Sequence[Scalar]) -> list[Scalar]:
        next_state = super().emit_iteration(op, counter, state)
        self.flush_stores()
        return next_state
