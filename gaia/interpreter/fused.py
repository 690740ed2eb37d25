"""Runs a fused node, vectorized over its axes. Behavior that the node leaves undefined is an error here."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from math import prod

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from gaia.dialects.elements import Array, dtype_of, get_compute_dtype, shape_of
from gaia.dialects.errors import GaiaError
from gaia.dialects.index import extent_of
from gaia.dialects.operation import get_bool, get_int, get_ints, get_terminator
from gaia.dialects.opnode import fused
from gaia.interpreter import vectorized

MAX_CHUNK_ITERATIONS = 1 << 19
"""Bounds the memory of each value. A chunk always spans the whole of the reduction axes."""


def run_node(node: fused.FusedOp, host_values: Mapping[SSAValue, Array]) -> list[Array]:
    interpreter = NodeInterpreter(node, host_values)
    interpreter.reduction_shape = tuple(extent_of(axis) for axis in node.reduction_axes)
    reduction_indices = [np.arange(extent) for extent in interpreter.reduction_shape]
    extents = [extent_of(axis) for axis in node.parallel_axes]
    max_chunk_size = prod(extents) if node.first_shift else MAX_CHUNK_ITERATIONS // prod(interpreter.reduction_shape)
    for chunk in _iter_chunks(extents, max_chunk_size):
        interpreter.parallel_shape = tuple(map(len, chunk))
        interpreter.run_block(node.body.block, np.ix_(*chunk, *reduction_indices))
    for output_index, stored_mask in enumerate(interpreter.stored_masks):
        if not stored_mask.all() and not _is_partial(node.results[output_index], node):
            missing = np.argwhere(~stored_mask)[0].tolist()
            message = f"element {missing} of output {output_index} of {node.name} is never stored"
            raise GaiaError(message, node.location)
    outputs = zip(interpreter.outputs, node.results, strict=True)
    return [array.astype(dtype_of(result), copy=False) for array, result in outputs]


def _is_partial(output: SSAValue, node: fused.FusedOp) -> bool:
    """Whether `output` is stored only up to a dynamic size."""
    stores = (op for op in node.iter_stores() if op.destination is output)
    return any(fused.find_dynamic_size(symbol) for store in stores for symbol in store.symbols)


def _iter_chunks(extents: Sequence[int], max_size: int) -> Iterator[Sequence[Array]]:
    """Cover the iteration space with boxes of at most `max_size` points (at least one), as indices on each axis."""
    axis_ranges: list[list[Array]] = []
    for extent in reversed(extents):
        step = max(min(extent, max_size), 1)
        axis_ranges.insert(0, [np.arange(start, min(start + step, extent)) for start in range(0, extent, step)])
        max_size //= step
    return product(*axis_ranges)


class NodeInterpreter(vectorized.VectorizedEvaluator):
    parallel_shape: tuple[int, ...]
    reduction_shape: tuple[int, ...]

    def __init__(self, node: fused.FusedOp, host_values: Mapping[SSAValue, Array]) -> None:
        super().__init__()
        self.host_values = host_values
        inits = node.inits_by_output
        self.outputs = [np.zeros(shape_of(result), get_compute_dtype(dtype_of(result))) for result in node.results]
        self.stored_masks = [
            np.full(fused.get_indexed_shape(result), output_index in inits)
            for output_index, result in enumerate(node.results)
        ]
        for output_index, init in inits.items():
            self.outputs[output_index][...] = host_values[init]

    def run_block(self, block: Block, arguments: Sequence[Array]) -> None:
        self.values.update(zip(block.args, arguments, strict=True))
        for op in block.ops:
            self.values.update(zip(op.results, self.evaluate_op(op), strict=True))

    def evaluate_op(self, op: Operation) -> Sequence[Array]:
        match op:
            case fused.LoadOp():
                source = vectorized.view_as_real(self.host_values[op.source])
                loaded = vectorized.load_masked(op, source, *self.evaluate_access(op))
                return [loaded.astype(dtype_of(op.result), copy=False)]
            case fused.StoreOp():
                self.run_store(op)
                return []
            case fused.ReductionAxesOp():
                return self.run_combiner_op(op)
            case fused.ShiftOp():
                array = np.broadcast_to(self.values[op.input], self.parallel_shape)
                return [np.roll(array, [-offset for offset in get_ints(op.offsets)], tuple(range(array.ndim)))]
            case fused.LoopOp():
                state = [self.values[value] for value in op.initial]
                for counter in range(op.extent):
                    if get_bool(op.settles) and state[0].all():
                        break
                    self.run_block(op.body.block, [np.asarray(counter), *state])
                    state = [self.values[value] for value in get_terminator(op.body.block).operands]
                return state
            case fused.YieldOp() | fused.WithinOp():
                return []
        return super().evaluate_op(op)

    def run_store(self, op: fused.StoreOp) -> None:
        output_index = get_int(op.output)
        value = self.values[op.value]
        if op.combiner:
            value = np.broadcast_to(value, self.parallel_shape + (1,) * len(self.reduction_shape))
        target = vectorized.view_as_real(self.outputs[output_index])
        written = vectorized.store_masked(op, target, *self.evaluate_access(op), value, op.combiner_name)
        self.stored_masks[output_index][None][written] = True

    def run_combiner_op(self, op: fused.ReductionAxesOp) -> list[Array]:
        reduction_space = np.empty((1,) * len(self.parallel_shape) + self.reduction_shape, np.bool_)
        *state, _ = np.broadcast_arrays(*(self.values[value] for value in op.state), reduction_space)
        outer_shape = state[0].shape[: len(self.parallel_shape)]
        rows = [array.reshape(*outer_shape, -1) for array in state]
        if isinstance(op, fused.PrefixOp):
            results = vectorized.scan_last_axis(op.scalar_combiner, rows)
            return [result.reshape(outer_shape + self.reduction_shape) for result in results]
        results = vectorized.reduce_last_axis(op.scalar_combiner, rows)
        return [result.reshape(outer_shape + (1,) * len(self.reduction_shape)) for result in results]
