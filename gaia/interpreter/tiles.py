"""Runs a `domain` kernel on whole tiles, one workgroup after another."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from gaia.dialects import domain
from gaia.dialects.domain import control, fragments, matrix, memory, tiles
from gaia.dialects.domain.layout import Layout, get_common_layout, layout_of
from gaia.dialects.elements import BF16, F16, F32, U32, Array, DType, dtype_of, get_value_range, kind, shape_of
from gaia.dialects.operation import AccessOp, get_bool, get_int, get_ints, get_terminator
from gaia.interpreter import vectorized
from gaia.interpreter.pipeline_checker import PipelineChecker


def make_poison_array(shape: Sequence[int], dtype: DType) -> Array:
    """Return uninitialized memory, filled with NaN or the largest integer so that a read of it is visible."""
    return np.full(shape, np.nan if kind(dtype) in "fc" else get_value_range(dtype)[1], dtype)


def run_kernel(kernel: domain.FuncOp, arguments: Sequence[Array]) -> None:
    for workgroup_id in np.ndindex(kernel.grid_shape[::-1]):
        WorkgroupInterpreter(kernel, workgroup_id[::-1]).run_block(kernel.body.block, arguments)


class WorkgroupInterpreter(vectorized.VectorizedEvaluator):
    def __init__(self, kernel: domain.FuncOp, workgroup_id: Sequence[int]) -> None:
        super().__init__()
        self.kernel = kernel
        self.workgroup_id = workgroup_id
        self.active_threads = np.ones(kernel.thread_count, np.bool_)
        """The threads that divergent control flow has not masked off."""
        self.checker = PipelineChecker(kernel)

    def run_block(self, block: Block, arguments: Sequence[Array]) -> None:
        self.values.update(zip(block.args, arguments, strict=True))
        for op in block.ops:
            self.checker.check_operands(op, (self.values[value] for value in op.operands))
            self.values.update(zip(op.results, self.evaluate_op(op), strict=True))

    def get_full_tile(self, value: SSAValue) -> Array:
        return np.broadcast_to(self.values[value], shape_of(value))

    def evaluate_access(self, op: AccessOp) -> tuple[list[Array], Array]:
        indices, mask = super().evaluate_access(op)
        if isinstance(op, memory.LoadOp | memory.StoreOp | tiles.RequireOp):
            mask = mask & self.compute_active_mask(get_common_layout(op.operands))
        if isinstance(op, memory.LoadOp) and op.source in self.checker.buffers:
            self.checker.check_read(op, op.source, _list_accessed_stages(indices, mask))
        elif isinstance(op, memory.StoreOp | memory.CopyOp) and self.checker.pending_mmas and indices:
            self.checker.check_write(op, op.operands[1], _list_accessed_stages(indices, mask))
        return indices, mask

    def evaluate_op(self, op: Operation) -> Sequence[Array]:
        match op:
            case memory.LoadOp() | memory.AwaitOp():
                source = vectorized.view_as_real(self.values[op.source])
                loaded = vectorized.load_masked(op, source, *self.evaluate_access(op))
                return [loaded.astype(dtype_of(op.result), copy=False)]
            case memory.StoreOp():
                value = np.broadcast_to(self.values[op.value], get_common_layout(op.operands).shape)
                combiner = op.combiner.data if op.combiner else None
                target = vectorized.view_as_real(self.values[op.buffer])
                vectorized.store_masked(op, target, *self.evaluate_access(op), value, combiner)
            case memory.TicketOp():
                return [self.fetch_and_increment(op)]
            case memory.CopyOp():
                self.run_copy(op)
            case memory.SharedOp():
                return [make_poison_array(shape_of(op.result), dtype_of(op.result))]
            case tiles.IotaOp() | tiles.ThreadIdOp():
                return [np.indices(shape_of(op.result)).sum(0)]
            case tiles.GroupIdOp():
                return [np.asarray(self.workgroup_id[get_int(op.dimension)])]
            case tiles.GroupSizeOp():
                return [np.asarray(self.kernel.workgroup_shape[get_int(op.dimension)])]
            case tiles.BroadcastOp() | tiles.RelayoutOp():
                return [self.values[value] for value in op.operands]
            case matrix.MmaWaitOp():
                return self.checker.wait_for_mmas(op, [self.values[value] for value in op.operands])
            case tiles.ShiftOp():
                return [self.run_shift(op)]
            case tiles.AxisCombinerOp():
                return self.run_combiner_op(op)
            case matrix.PairOp():
                halves = self.get_full_tile(op.input).astype(F16 if op.format.data == "f16" else BF16, order="C")
                return [halves.view(U32).repeat(2, -1)]
            case matrix.MmaOp():
                stages = [int(index) for index in self.evaluate_access(op)[0]]
                return [self.checker.start_mma(op, stages, self.run_mma(op))]
            case fragments.FragmentMmaOp():
                return _multiply_fragments(np.stack([self.get_full_tile(value).view(F32) for value in op.operands]))
            case control.ControlOp():
                return self.run_regions(op)
            case control.FillOp():
                stage = np.asarray(self.checker.acquire_stage(op))
                self.run_block(op.loader.block, [stage])
                return [stage]
            case control.ReleaseOp():
                self.checker.release_stage(op)
            case control.BarrierOp() | control.YieldOp() | control.TurnOp() | memory.PrefetchOp():
                pass
            case _:
                return super().evaluate_op(op)
        return []

    def fetch_and_increment(self, op: memory.TicketOp) -> Array:
        indices, mask = self.evaluate_access(op)
        counters = self.values[op.buffer]
        previous = np.zeros(shape_of(op.result), counters.dtype)
        vectorized.load_masked(op, counters, indices, mask)
        mask = mask & self.compute_active_mask(layout_of(op.result))
        mask, _, *indices = np.broadcast_arrays(mask, previous, *indices)
        for element in map(tuple, np.argwhere(mask)):
            address = tuple(index[element] for index in indices)
            previous[element] = counters[address]
            counters[address] += 1
        return previous

    def run_shift(self, op: tiles.ShiftOp) -> Array:
        tile = np.moveaxis(self.get_full_tile(op.input), get_int(op.axis), -1)
        sources = np.arange(tile.shape[-1]) + get_int(op.distance)
        in_bounds = (sources >= 0) & (sources < tile.shape[-1])
        shifted = np.where(in_bounds, tile.take(sources, -1, mode="clip"), make_poison_array((), tile.dtype))
        return np.moveaxis(shifted, -1, get_int(op.axis))

    def run_combiner_op(self, op: tiles.AxisCombinerOp) -> list[Array]:
        axis = get_int(op.axis)
        rows = [np.moveaxis(self.get_full_tile(value), axis, -1) for value in op.state]
        if isinstance(op, tiles.ReduceOp):
            results = vectorized.reduce_last_axis(op.scalar_combiner, rows)
        else:
            results = vectorized.scan_last_axis(op.scalar_combiner, rows)
            results += [prefix[..., -1:] for prefix in results]
        pairs = zip(results, op.results, strict=True)
        return [np.moveaxis(array, -1, axis).reshape(shape_of(result)) for array, result in pairs]

    def run_copy(self, op: memory.CopyOp) -> None:
        (stage, *origin), _ = self.evaluate_access(op)
        axes = zip(np.indices(get_ints(op.box)), op.step_sizes, origin, strict=True)
        indices = [index * step + start for index, step, start in axes]
        bounds = zip(indices, get_ints(op.sizes), strict=True)
        in_bounds = np.all([(index >= 0) & (index < size) for index, size in bounds], 0)
        addresses = get_int(op.offset) + np.tensordot(get_ints(op.strides), indices, 1)
        box = vectorized.load_masked(op, self.values[op.source].reshape(-1), [addresses], np.asarray(in_bounds))
        self.values[op.destination][stage] = np.broadcast_to(box, addresses.shape).reshape(-1, addresses.shape[-1])

    def run_mma(self, op: matrix.MmaOp) -> Array:
        matrices = []
        stages, _ = self.evaluate_access(op)
        transposes = op.transpose_left, op.transpose_right
        for operand, stage, transposed in zip((op.left, op.right), stages, transposes, strict=True):
            if memory.is_shared(operand):
                stored = self.values[operand][stage]
            else:
                stored = np.atleast_2d(self.get_full_tile(operand))
                if stored.dtype == U32 != dtype_of(op.right):
                    stored = np.ascontiguousarray(stored[..., ::2]).view(dtype_of(op.right))
            values = stored.astype(dtype_of(op.right)).astype(dtype_of(op.result))
            matrices.append(values.T if get_bool(transposed) else values)
        return np.asarray(self.values[op.accumulators] + (matrices[0] @ matrices[1]).reshape(shape_of(op.result)))

    def run_regions(self, op: control.ControlOp) -> list[Array]:
        state = [self.values[value] for value in op.initial]
        trip_counts, condition = self.evaluate_access(op)
        if isinstance(op, control.WhenOp):
            return self.run_masked_region(op, condition, [], state)
        for iteration in range(int(trip_counts[0].max())):
            if isinstance(op, control.ForOp) and get_bool(op.settles) and state[0].all():
                break
            counters = [np.asarray(iteration)]
            if isinstance(op, control.PipelineOp):
                counters.append(np.asarray(iteration % op.stage_count))
                self.checker.begin_step(op, iteration)
                self.run_block(op.loader.block, counters)
            state = self.run_masked_region(op, iteration < trip_counts[0], counters, state)
            if isinstance(op, control.PipelineOp):
                self.checker.end_step(op)
        return state

    def run_masked_region(
        self, op: control.ControlOp, condition: Array, counters: list[Array], state: list[Array]
    ) -> list[Array]:
        """Run the op's last region in the threads where `condition` is true. The others keep their `state`."""
        outer_mask = self.active_threads
        block = op.regions[-1].block
        self.active_threads = outer_mask & self.gather_per_thread(condition, op.divergence)
        if self.active_threads.any():
            self.run_block(block, [*counters, *state])
            pairs = zip(get_terminator(block).operands, state, strict=True)
            state = [self.merge_active(new, old) for new, old in pairs]
        self.active_threads = outer_mask
        return state

    def merge_active(self, new: SSAValue, old: Array) -> Array:
        if self.active_threads.all():
            return self.values[new]
        return np.where(self.compute_active_mask(layout_of(new)), self.values[new], old)

    def find_first_replicas(self, layout: Layout) -> Array:
        """Return, for each thread, the lowest thread that holds the same elements under `layout`."""
        thread_ids = np.arange(self.kernel.thread_count)
        terms = (thread_ids // digit.stride % digit.size * digit.stride for digit in layout.thread_digits)
        return sum(terms, np.zeros_like(thread_ids))

    def gather_per_thread(self, tile: Array, layout: Layout) -> Array:
        """Return each thread's element of a boolean `tile` that has one element for each thread."""
        by_owner = np.zeros_like(self.active_threads)
        by_owner[_find_owner_threads(layout)] = tile
        return np.asarray(by_owner[self.find_first_replicas(layout)])

    def compute_active_mask(self, layout: Layout) -> Array:
        """Return the mask of the tile elements that an active thread holds."""
        if self.active_threads.all():
            return np.asarray(True)
        return np.isin(_find_owner_threads(layout), self.find_first_replicas(layout)[self.active_threads])


def _multiply_fragments(operands: Array) -> list[Array]:
    """The axes are named as in the op: w is the warp, and e the half of a word."""
    halves = np.ascontiguousarray(operands[:6]).view(BF16).astype(F32)
    left = halves[:4].reshape(2, 2, -1, 8, 4, 2)
    right = halves[4:].reshape(2, -1, 4, 2, 4, 2)
    return list(operands[6:] + np.einsum("dlwgqe,dwtcqe->lcwgt", left, right).reshape(operands[6:].shape))


def _list_accessed_stages(indices: Sequence[Array], mask: Array) -> list[int]:
    stages, is_accessed = np.broadcast_arrays(indices[0], mask)
    return sorted(set(stages[is_accessed].tolist()))


def _find_owner_threads(layout: Layout) -> Array:
    """Return, for each element of a tile, the lowest thread that holds it."""
    digits = [digit for axis in layout.axes for digit in axis]
    digit_values = np.indices([digit.size for digit in digits])
    return np.tensordot(np.array([digit.stride for digit in digits], np.int64), digit_values, 1).reshape(layout.shape)
