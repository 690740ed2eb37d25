"""Builds `domain` IR. A schedule written on this builder reads like the kernel that it emits."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from xdsl.ir import Attribute, Block, Region, SSAValue

from gaia.dialects.builder import to_ssa
from gaia.dialects.domain import control, matrix, memory, tiles
from gaia.dialects.domain.layout import Layout, get_common_layout, get_element_type, join_layouts, layout_of, tile_type
from gaia.dialects.elements import I32, MMA_FORMATS, DType, buffer_type, element_type, shape_of, size_of
from gaia.dialects.index import ZERO, Access, Guard, Index, IndexLike, as_index, bounded_type
from gaia.dialects.indexed import IndexedBuilder, LoopBody
from gaia.dialects.operation import erase_op
from gaia.dialects.opnode.fused import get_register_dtype
from gaia.dialects.scalars import Scalar

State = Sequence[Scalar]


class TileBuilder(IndexedBuilder):
    LITERAL = tiles.LiteralOp
    APPLY = tiles.ElementwiseOp
    INDEX = tiles.IndexOp
    PREDICATE = tiles.HoldsOp
    CLAMP_INDEX = tiles.PositionOp
    REQUIRE = tiles.RequireOp

    def get_result_type(self, dtype: DType, operands: Sequence[SSAValue]) -> Attribute:
        return tile_type(get_common_layout(operands), element_type(dtype))

    def get_clamped_type(self, extent: int, value: SSAValue) -> Attribute:
        return tile_type(layout_of(value), bounded_type(extent))

    def wrap_values(self, results: Iterable[SSAValue]) -> list[Scalar]:
        return [self.wrap_value(result) for result in results]

    def get_index_layout(self, indices: Iterable[Index]) -> Layout:
        return get_common_layout(self.symbols[variable] for index in indices for variable in index.variables)

    # Workgroup and element indices

    def emit_workgroup_id(self, workgroup_count: int, dimension: int = 0) -> Index:
        if workgroup_count == 1:
            return ZERO
        return self.get_variable(self.emit_pure(tiles.GroupIdOp, to=bounded_type(workgroup_count), dimension=dimension))

    def emit_iota(self, layout: Layout, axis: int) -> Index:
        """Returns each element's index along `axis` of a tile with `layout`."""
        if not (axis_layout := layout.keep_axis(axis)).axes:
            return ZERO
        result_type = tile_type(axis_layout, bounded_type(axis_layout.shape[0]))
        return self.get_variable(self.emit_pure(tiles.IotaOp, to=result_type))

    def emit_iotas(self, layout: Layout, rank: int) -> list[Index]:
        return [self.emit_iota(layout, axis) for axis in range(-rank, 0)]

    # Tiles

    def emit_broadcast(self, value: Scalar, layout: Layout) -> Scalar:
        source_layout = layout_of(to_ssa(value))
        if (result_layout := join_layouts([source_layout, layout])) == source_layout:
            return value
        result_type = tile_type(result_layout, get_element_type(to_ssa(value)))
        return self.wrap_value(self.emit_pure(tiles.BroadcastOp, to_ssa(value), to=result_type))

    def emit_relayout(self, value: Scalar, layout: Layout) -> Scalar:
        if layout_of(to_ssa(value)) == layout:
            return value
        op = tiles.RelayoutOp.of(to_ssa(value), to=tile_type(layout, get_element_type(to_ssa(value))))
        return self.wrap_value(self.add_op(op).result)

    def emit_shift(self, value: Scalar, axis: int, distance: int) -> Scalar:
        if not distance or not layout_of(to_ssa(value)).get_digits(axis):
            return value
        return self.wrap_value(self.emit_pure(tiles.ShiftOp, to_ssa(value), axis=axis, distance=distance))

    def emit_reduce(self, combiner: str, state: State, layout: Layout, axis: int) -> list[Scalar]:
        """Reduces `state` along `axis` of `layout`, broadcasting it first if it does not vary along that axis."""
        return self._emit_axis_op(tiles.ReduceOp, combiner, state, layout, axis) or list(state)

    def emit_scan(self, combiner: str, state: State, layout: Layout, axis: int) -> tuple[list[Scalar], list[Scalar]]:
        """Returns the inclusive scan of `state` along `axis` of `layout`, and its total."""
        results = self._emit_axis_op(tiles.ScanOp, combiner, state, layout, axis) or [*state, *state]
        return results[: len(state)], results[len(state) :]

    def _emit_axis_op(
        self, cls: type[tiles.AxisCombinerOp], combiner: str, state: State, layout: Layout, axis: int
    ) -> list[Scalar]:
        if not layout.get_digits(axis):
            return []
        full_layout = join_layouts([get_common_layout(map(to_ssa, state)), layout.keep_axis(axis)])
        operands = [to_ssa(self.emit_broadcast(value, full_layout)) for value in state]
        return self.wrap_values(self.add_op(cls.of(*operands, combiner=combiner, axis=axis)).results)

    # Memory

    def allocate_shared(self, shape: Sequence[int], dtype: DType, swizzle: int = 0) -> SSAValue:
        return self.add_op(memory.SharedOp.of(to=buffer_type(tuple(shape), dtype), swizzle=swizzle or None)).result

    def emit_load(self, source: SSAValue, indices: Sequence[IndexLike], guards: Iterable[Guard] = ()) -> Scalar:
        """Emits a load that is never reused, since the buffer may have changed."""
        access = Access.of(indices, guards)
        if access.is_unreachable:
            return self.emit_literal(0, get_register_dtype(source))
        return self.wrap_value(self.add_op(memory.LoadOp.of(source, *self.get_symbols(access), access=access)).result)

    def emit_input_load(self, source: SSAValue, access: Access) -> Scalar:
        """Emits a load from a read-only buffer, or reuses an equal load in scope."""
        if access.is_unreachable or not size_of(source):
            return self.emit_literal(0, get_register_dtype(source))
        return self.emit_access_op(memory.LoadOp, access, source, dtype=get_register_dtype(source))

    def emit_store(
        self,
        buffer: SSAValue,
        indices: Sequence[IndexLike],
        value: Scalar,
        guards: Iterable[Guard] = (),
        combiner: str | None = None,
    ) -> None:
        if not (access := Access.of(indices, guards)).is_unreachable:
            self.add_op(
                memory.StoreOp.of(to_ssa(value), buffer, *self.get_symbols(access), access=access, combiner=combiner)
            )

    def emit_prefetch(self, source: SSAValue, access: Access) -> None:
        if access.indices and size_of(source) and not access.is_unreachable:
            self.add_op(memory.PrefetchOp.of(source, *self.get_symbols(access), access=access))

    def emit_await(self, buffer: SSAValue, indices: Sequence[IndexLike], guards: Iterable[Guard] = ()) -> Scalar:
        access = Access.of(indices, guards)
        return self.wrap_value(self.add_op(memory.AwaitOp.of(buffer, *self.get_symbols(access), access=access)).result)

    def fetch_and_increment(
        self, buffer: SSAValue, indices: Sequence[IndexLike], layout: Layout, guards: Iterable[Guard]
    ) -> Scalar:
        access = Access.of(indices, guards)
        result_type = tile_type(layout, element_type(I32))
        op = memory.TicketOp.of(buffer, *self.get_symbols(access), to=result_type, access=access)
        return self.wrap_value(self.add_op(op).result)

    def emit_barrier(self) -> None:
        self.add_op(control.BarrierOp.of())

    def emit_copy(self, source: SSAValue, destination: SSAValue, indices: Sequence[IndexLike], **view: object) -> None:
        access = Access.of(indices)
        operands = source, destination, *self.get_symbols(access)
        self.add_op(memory.CopyOp.of(*operands, to=None, regions=(), location=None, access=access, **view))

    def emit_mma(
        self,
        accumulators: Scalar,
        left: SSAValue,
        right: SSAValue,
        stages: Sequence[IndexLike],
        transposed: Sequence[bool] = (False, False),
    ) -> Scalar:
        access = Access.of(stages)
        op = matrix.MmaOp.of(
            to_ssa(accumulators),
            left,
            right,
            *self.get_symbols(access),
            access=access,
            transpose_left=transposed[0] or None,
            transpose_right=transposed[1] or None,
        )
        return self.wrap_value(self.add_op(op).result)

    def emit_pack_halves(self, value: Scalar, half: DType) -> Scalar:
        return self.wrap_value(self.emit_pure(matrix.PairOp, to_ssa(value), format=MMA_FORMATS[half]))

    def emit_mma_wait(self, accumulators: State, pending: int = 0) -> list[Scalar]:
        return self.wrap_values(self.add_op(matrix.MmaWaitOp.of(*map(to_ssa, accumulators), pending=pending)).results)

    # Control flow

    def emit_loop(
        self, extent: IndexLike, initial: State, body: LoopBody, unroll: int | None = None, *, early_exit: bool = False
    ) -> list[Scalar]:
        trip_count = as_index(extent)
        if trip_count.is_constant and trip_count.offset <= 1:
            return list(body(ZERO, list(initial)) if trip_count.offset == 1 else initial)
        block, initial_state = self._build_block(
            [max(trip_count.high, 1)], initial, lambda counters, state: body(counters[0], state)
        )
        return self._emit_control_op(
            control.ForOp, Access.of([trip_count]), initial_state, [block], unroll=unroll, settles=early_exit or None
        )

    def emit_for_each(self, extent: IndexLike, body: Callable[[Index], object], unroll: int | None = None) -> None:
        """Emits a loop with no loop-carried state."""

        def emit_iteration(counter: Index, _: State) -> State:
            body(counter)
            return ()

        self.emit_loop(extent, (), emit_iteration, unroll)

    def emit_if(
        self, guards: Iterable[Guard], initial: State, body: Callable[[list[Scalar]], State | None]
    ) -> list[Scalar]:
        access = Access.of((), guards)
        if access.is_unreachable or not access.guards:
            return list(initial if access.is_unreachable else body(list(initial)) or ())
        block, initial_state = self._build_block([], initial, lambda _, state: body(state) or ())
        return self._emit_control_op(control.WhenOp, access, initial_state, [block])

    def emit_ping_pong(self, body: Callable[[], State | None]) -> None:
        block, _ = self._build_block([], (), lambda *_: body() or ())
        self._emit_control_op(control.WhenOp, Access.of(()), [], [block], relay=True)

    def emit_pipeline(
        self,
        extent: IndexLike,
        stage_count: int,
        initial: State,
        producer: Callable[[Index, Index], None],
        consumer: Callable[[Index, Index, list[Scalar]], State],
        in_flight: int | None = None,
    ) -> list[Scalar]:
        """Emits a multistage pipeline. `producer` and `consumer` both take the iteration and the stage index."""
        extents = [max(as_index(extent).high, 1), stage_count]
        producer_block = self._build_producer_block(extents, producer)
        consumer_block, initial_state = self._build_block(
            extents, initial, lambda counters, state: consumer(counters[0], counters[1], state)
        )
        return self._emit_control_op(
            control.PipelineOp,
            Access.of([extent]),
            initial_state,
            [producer_block, consumer_block],
            in_flight=in_flight,
        )

    def acquire_stage(self, buffer: SSAValue, producer: Callable[[Index], None]) -> Index:
        """Returns the index of the next stage of `buffer`, once `producer` has filled it."""
        block = self._build_producer_block(shape_of(buffer)[:1], producer)
        return self.get_variable(self.add_op(control.FillOp.of(buffer, regions=[Region(block)])).slot)

    def release_stage(self, buffer: SSAValue) -> None:
        self.add_op(control.ReleaseOp.of(buffer))

    def emit_ordered_section(self, edge: str) -> None:
        self.add_op(control.TurnOp.of(edge=edge))

    def _build_producer_block(self, extents: Sequence[int], producer: Callable[..., None]) -> Block:
        def emit_body(counters: list[Index], _: State) -> State:
            producer(*counters)
            return ()

        return self._build_block(extents, (), emit_body)[0]

    def _build_block(
        self, extents: Sequence[int], initial: State, body: Callable[[list[Index], list[Scalar]], State]
    ) -> tuple[Block, State]:
        """Returns a block that takes counters and a state, and the initial state broadcast to the block's layouts.

        The block is rebuilt until the layouts of the loop-carried state reach a fixed point.
        """
        while True:
            block = Block(arg_types=[*map(bounded_type, extents), *(to_ssa(value).type for value in initial)])
            with self.enter_block(block):
                counters = [self.get_variable(argument) for argument in block.args[: len(extents)]]
                next_state = body(counters, self.wrap_values(block.args[len(extents) :]))
                pairs = zip(next_state, initial, strict=True)
                next_state = [self.emit_broadcast(value, layout_of(to_ssa(start))) for value, start in pairs]
                self.add_op(control.YieldOp.of(*map(to_ssa, next_state)))
            layouts = [layout_of(to_ssa(value)) for value in next_state]
            if layouts == [layout_of(to_ssa(value)) for value in initial]:
                return block, initial
            for op in reversed(list(block.ops)):
                erase_op(op)
            initial = [self.emit_broadcast(value, layout) for value, layout in zip(initial, layouts, strict=True)]

    def _emit_control_op(
        self,
        cls: type[control.ControlOp],
        access: Access,
        initial: State,
        blocks: Sequence[Block],
        **properties: int | None,
    ) -> list[Scalar]:
        operands = [*map(to_ssa, initial), *self.get_symbols(access)]
        regions = [Region(block) for block in blocks]
        op = cls.of(*operands, to=None, regions=regions, location=None, access=access, **properties)
        return self.wrap_values(self.add_op(op).results)
