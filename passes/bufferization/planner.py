"""Rewrites one host function from tensors to buffers.

Each tensor first gets its own scratch buffer. If it escapes its block, as a result, an updated argument or a
loop-carried value, that buffer is coalesced with the destination, which avoids a copy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.dialects import arith, func, memref, scf
from xdsl.dialects.builtin import IndexType, IntegerAttr, LocationAttr, MemRefType, TensorType
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from gaia.dialects.builder import Builder
from gaia.dialects.dense import DenseAttr
from gaia.dialects.domain.host import CallOp, LaunchOp
from gaia.dialects.elements import I8, buffer_type, bytes_of, dtype_of, shape_of, size_of
from gaia.dialects.errors import GaiaError
from gaia.dialects.operation import get_terminator, get_used_values
from gaia.dialects.program import get_updated_arguments
from gaia.dialects.tensorop.constants import ConstantOp, ItemOp
from gaia.passes.bufferization.buffers import LivenessTracker, PlannedBuffer, assign_arena_offsets


def is_tensor(value: SSAValue) -> bool:
    return isinstance(value.type, TensorType)


def _bufferize_type(type_: Attribute) -> Attribute:
    return buffer_type(shape_of(type_), dtype_of(type_)) if isinstance(type_, TensorType) else type_


def _make_alloc(type_: Attribute, location: LocationAttr) -> memref.AllocOp:
    op = memref.AllocOp([], [], type_)
    op.location = location
    return op


class _LoopBufferPool:
    """The buffers that a loop carries: one for each tensor of its state, and spares for computing the next state.

    A region may yield its state in any of them. The rest become the spares, so buffers are swapped and not copied.
    """

    def __init__(self, inits: Sequence[PlannedBuffer], blocks: Sequence[Block], definition_time: int) -> None:
        self.init_buffers = list(inits)
        self.definition_time = definition_time
        self.block_buffers: dict[Block, list[PlannedBuffer]] = {block: [] for block in blocks}
        self.yielded_buffers: dict[Block, list[PlannedBuffer]] = {}

    def get_spare_buffers(self, block: Block) -> list[PlannedBuffer]:
        """Return the buffers that `block` does not yield as state, ordered to match the types of the initial spares."""
        state_count = len(self.yielded_buffers[block])
        yielded = set(self.yielded_buffers[block])
        unused = [buffer for buffer in self.block_buffers[block] if buffer not in yielded]
        return [
            unused.pop([buffer.value.type for buffer in unused].index(spare.value.type))
            for spare in self.init_buffers[state_count:]
        ]

    def is_loop_invariant(self, index: int) -> bool:
        """Return whether the state tensor at `index` is in the same buffer in every iteration."""
        return all(
            self.yielded_buffers[block][index] is arguments[index] for block, arguments in self.block_buffers.items()
        )


class MemoryPlanner:
    def __init__(self, function: func.FuncOp, get_constant_name: Callable[[DenseAttr], str]) -> None:
        self.function = function
        self.get_constant_name = get_constant_name
        self.liveness = LivenessTracker()
        self.builder = Builder(Block(arg_types=map(_bufferize_type, function.function_type.inputs)))
        self.buffers: dict[SSAValue, PlannedBuffer] = {}
        self.scalars: dict[SSAValue, SSAValue] = {}
        self.scratch_buffers: list[PlannedBuffer] = []
        self.last_user: dict[SSAValue, Operation] = {}

    def rewrite_function(self) -> None:
        function = self.function
        entry = self.builder.block
        old_block = function.body.block
        updated_indices = get_updated_arguments(function)
        self._map_values(old_block.args, entry.args)
        for index, argument in enumerate(old_block.args):
            if is_tensor(argument):
                self.buffers[argument].is_writable = index in updated_indices
        values = self._plan_block(old_block, entry)
        result_count = len(values) - len(updated_indices)
        results = [self._plan_result(value) for value in values[:result_count]]
        self._plan_updates(
            [self.buffers[old_block.args[index]] for index in updated_indices],
            [self.buffers[value] for value in values[result_count:]],
        )
        self.builder.add_op(func.ReturnOp(*results, *(entry.args[index] for index in updated_indices)))
        self._emit_allocations(entry, results)
        function.body.erase_block(old_block, safe_erase=False)
        function.body.add_block(entry)
        function.update_function_type()

    def _map_values(self, old_values: Sequence[SSAValue], new_values: Sequence[SSAValue]) -> list[PlannedBuffer]:
        """Map `old_values` to `new_values`, and return the buffers of those that are tensors."""
        for value, replacement in zip(old_values, new_values, strict=True):
            replacement.name_hint = value.name_hint
            if is_tensor(value):
                self.buffers[value] = PlannedBuffer(replacement, self.liveness.current_time)
            else:
                self.scalars[value] = replacement
        return [self.buffers[value] for value in old_values if is_tensor(value)]

    def _get_operand(self, value: SSAValue) -> SSAValue:
        return self.buffers[value].value if is_tensor(value) else self.scalars[value]

    def _create_buffer(self, like: SSAValue) -> PlannedBuffer:
        value = _make_alloc(_bufferize_type(like.type), self.builder.location).memref
        value.name_hint = like.name_hint
        self.scratch_buffers.append(PlannedBuffer(value, self.liveness.current_time, owner_block=self.builder.block))
        return self.scratch_buffers[-1]

    def _emit_copy(self, source: PlannedBuffer, destination: PlannedBuffer | None = None) -> PlannedBuffer:
        destination = destination or self._create_buffer(source.value)
        self.liveness.record_use([source, destination])
        if bytes_of(source.value):
            self.builder.add_op(memref.CopyOp(source.value, destination.value))
        return destination

    def _try_coalesce(self, buffer: PlannedBuffer, candidates: Sequence[PlannedBuffer]) -> PlannedBuffer | None:
        """Coalesce `buffer` with the first of `candidates` that it can reuse, and return that one, or None."""
        if (
            buffer.owner_block is self.builder.block
            and (destination := next(filter(buffer.can_reuse, candidates), None)) is not None
        ):
            buffer.coalesce_with(destination)
            return destination
        return None

    def _can_overwrite(self, value: SSAValue, op: Operation) -> bool:
        """Return whether `op` is the last user of `value`, and its buffer is writable."""
        return self.last_user.get(value) is op and self.buffers[value].is_writable

    def _plan_block(self, old_block: Block, new_block: Block) -> Sequence[SSAValue]:
        """Bufferize all ops but the terminator, and return its operands.

        The builder stays at the end of `new_block`.
        """
        defined = {*old_block.args, *(result for op in old_block.ops for result in op.results)}
        self.last_user.update((value, op) for op in old_block.ops for value in get_used_values(op) if value in defined)
        for op in old_block.ops:
            self.builder.block = new_block
            self.builder.location = op.location
            if op is not old_block.last_op:
                self._plan_op(op)
        values = get_terminator(old_block).operands
        self.liveness.record_use(self.buffers[value] for value in values if is_tensor(value))
        return values

    def _plan_op(self, op: Operation) -> None:
        match op:
            case CallOp():
                self._plan_call(op)
            case ConstantOp() if size_of(op.results[0]) == 0:
                self.buffers[op.results[0]] = self._create_buffer(op.results[0])
            case ConstantOp(literal=DenseAttr() as contents):
                get_global = memref.GetGlobalOp(self.get_constant_name(contents), _bufferize_type(op.results[0].type))
                value = self.builder.add_op(get_global).memref
                self.buffers[op.results[0]] = PlannedBuffer(value, self.liveness.current_time, is_writable=False)
            case ItemOp():
                self.liveness.record_use([self.buffers[op.input]])
                load = self.builder.add_op(memref.LoadOp.get(self._get_operand(op.input), []))
                self._map_values(op.results, load.results)
            case scf.IfOp():
                self._plan_if(op)
            case scf.ForOp():
                self._plan_loop(op, op.iter_args)
            case scf.WhileOp():
                self._plan_loop(op, op.arguments)
            case _:
                self.builder.add_op(op.clone(self.scalars))

    def _plan_call(self, op: CallOp) -> None:
        inputs = op.inputs
        inits = op.inits_by_output
        reusable = set(op.reuse_pairs)
        positions: dict[SSAValue, list[int]] = {}
        for position, value in enumerate(inputs):
            if is_tensor(value):
                positions.setdefault(value, []).append(position)

        def can_alias_output(value: SSAValue, output: int) -> bool:
            return all((position, output) in reusable for position in positions.get(value, ()))

        outputs: list[PlannedBuffer] = []
        for index, result in enumerate(op.results):
            if (init := inits.get(index)) is None:
                outputs.append(self._create_buffer(result))
            elif self._can_overwrite(init, op) and can_alias_output(init, index) and self.buffers[init] not in outputs:
                outputs.append(self.buffers[init])
            else:
                outputs.append(self._emit_copy(self.buffers[init]))
        for index, output in enumerate(outputs):
            if index not in inits:
                overwritable = {self.buffers[value] for value in positions if can_alias_output(value, index)}
                output.overwritable_inputs = frozenset(overwritable.difference(outputs))
        self.liveness.record_use([*(self.buffers[value] for value in positions), *outputs])
        self.builder.add_op(
            LaunchOp.of(*map(self._get_operand, inputs), *(output.value for output in outputs), callee=op.callee)
        )
        self.buffers.update(zip(op.results, outputs, strict=True))

    def _plan_if(self, op: scf.IfOp) -> None:
        outer_block = self.builder.block
        outputs = {result: self._create_buffer(result) for result in op.results if is_tensor(result)}
        then_region, else_region = (Region(Block()) if region.blocks else Region() for region in op.regions)
        for old_region, new_region in zip(op.regions, (then_region, else_region), strict=True):
            if not old_region.blocks:
                continue
            values = self._plan_block(old_region.block, new_region.block)
            for result, value in zip(op.results, values, strict=True):
                if is_tensor(value) and not self._try_coalesce(self.buffers[value], [outputs[result]]):
                    self._emit_copy(self.buffers[value], outputs[result])
            self.builder.add_op(scf.YieldOp(*(self.scalars[value] for value in values if not is_tensor(value))))
        scalars = [result for result in op.results if not is_tensor(result)]
        self.builder.block = outer_block
        self.builder.location = op.location
        new_op = self.builder.add_op(
            scf.IfOp(self.scalars[op.cond], [result.type for result in scalars], then_region, else_region)
        )
        self._map_values(scalars, new_op.results)
        self.buffers.update(outputs.items())

    def _plan_loop_inits(self, op: Operation, state: Sequence[SSAValue]) -> list[PlannedBuffer]:
        """Return a distinct writable buffer for each tensor of `state`, copying any that `op` may not overwrite."""
        captured = {value for region in op.regions for inner in region.walk() for value in inner.operands}
        inits: list[PlannedBuffer] = []
        for value in filter(is_tensor, state):
            buffer = self.buffers[value]
            is_free = self._can_overwrite(value, op) and value not in captured and buffer not in inits
            inits.append(buffer if is_free else self._emit_copy(buffer))
        return inits

    def _plan_loop(self, op: scf.ForOp | scf.WhileOp, state: Sequence[SSAValue]) -> None:
        if [value.type for value in state] != list(op.result_types):
            expected = ", ".join(str(value.type) for value in state)
            actual = ", ".join(map(str, op.result_types))
            raise GaiaError(f"{op.name} starts with types ({expected}), but yields ({actual})", op.location)
        outer_block = self.builder.block
        blocks = {old.block: Block(arg_types=map(_bufferize_type, old.block.arg_types)) for old in op.regions}
        pool = _LoopBufferPool(self._plan_loop_inits(op, state), list(blocks.values()), self.liveness.current_time)
        with self.liveness.enter_loop():
            for old, new in blocks.items():
                pool.block_buffers[new] = self._map_values(old.args, new.args)
            for old, new in blocks.items():
                values = self._plan_block(old, new)
                pool.yielded_buffers[new] = self._assign_yielded_buffers(
                    pool, [self.buffers[value] for value in values if is_tensor(value)]
                )
            self.liveness.record_use(pool.init_buffers)
        for old, new in blocks.items():
            operands = self._merge_operands(
                get_terminator(old).operands, [*pool.yielded_buffers[new], *pool.get_spare_buffers(new)]
            )
            new.add_op(type(get_terminator(old)).create(operands=operands, location=get_terminator(old).location))
        operands = self._merge_operands(op.operands, pool.init_buffers)
        types = [value.type for value in operands[len(op.operands) - len(state) :]]
        self.builder.block = outer_block
        self.builder.location = op.location
        regions = [Region(block) for block in blocks.values()]
        new_op = self.builder.add_op(type(op).create(operands=operands, result_types=types, regions=regions))
        results = self._map_values(op.results, new_op.results[: len(state)])
        invariant_buffers = {pool.init_buffers[index] for index in range(len(results)) if pool.is_loop_invariant(index)}
        for result, buffer, init in zip(filter(is_tensor, op.results), results, pool.init_buffers, strict=False):
            if init in invariant_buffers:
                self.buffers[result] = init
            buffer.aliases = tuple(
                alias
                for alias in pool.init_buffers
                if alias not in invariant_buffers and alias.value.type == buffer.value.type
            )

    def _merge_operands(self, values: Sequence[SSAValue], buffers: Sequence[PlannedBuffer]) -> list[SSAValue]:
        """Return `values` with each tensor replaced by the next of `buffers`, followed by the remaining `buffers`."""
        memrefs = (buffer.value for buffer in buffers)
        return [*(next(memrefs) if is_tensor(value) else self.scalars[value] for value in values), *memrefs]

    def _assign_yielded_buffers(self, pool: _LoopBufferPool, state: Sequence[PlannedBuffer]) -> list[PlannedBuffer]:
        """Return a distinct buffer of `pool` for each of `state`, by coalescing where possible and otherwise by
        copying.
        """
        arguments = pool.block_buffers[self.builder.block]
        end_time = self.liveness.current_time
        yielded: list[PlannedBuffer] = []
        for index, buffer in enumerate(state):
            if buffer in arguments and buffer not in yielded:
                yielded.append(buffer)
                continue
            candidates = [
                argument for argument in (arguments[index], *arguments) if argument.value.type == buffer.value.type
            ]
            if buffer.owner_block is self.builder.block:
                destination = self._try_coalesce(buffer, candidates) or self._try_coalesce(
                    buffer, [self._add_spare_buffer(pool, buffer.value)]
                )
            else:
                dead_buffer = next((candidate for candidate in candidates if candidate.live_end < end_time), None)
                destination = self._emit_copy(buffer, dead_buffer or self._add_spare_buffer(pool, buffer.value))
            assert destination is not None
            yielded.append(destination)
        return yielded

    def _add_spare_buffer(self, pool: _LoopBufferPool, like: SSAValue) -> PlannedBuffer:
        pool.init_buffers.append(self._create_buffer(like))
        pool.init_buffers[-1].definition_time = pool.definition_time
        for block, arguments in pool.block_buffers.items():
            arguments.append(PlannedBuffer(block.insert_arg(like.type, len(block.args)), self.liveness.current_time))
        return pool.block_buffers[self.builder.block][-1]

    def _plan_result(self, value: SSAValue) -> SSAValue:
        if not is_tensor(value):
            return self.scalars[value]
        buffer = self.buffers[value]
        result = buffer if buffer.owner_block is self.builder.block else self._emit_copy(buffer)
        result.owner_block = None
        return result.value

    def _plan_updates(self, arguments: Sequence[PlannedBuffer], contents: Sequence[PlannedBuffer]) -> None:
        """Write each of `contents` to its argument's buffer, as a parallel copy."""
        pairs = zip(arguments, contents, strict=True)
        pending = {
            argument: content
            for argument, content in pairs
            if content is not argument and not self._try_coalesce(content, [argument])
        }
        for argument, content in pending.items():
            # A value that aliases another updated argument must be saved before any argument is overwritten.
            if any(alias in pending and alias is not argument for alias in content.collect_aliases()):
                pending[argument] = self._emit_copy(content)
        for argument, content in pending.items():
            self._emit_copy(content, argument)

    def _emit_allocations(self, entry: Block, results: Sequence[SSAValue]) -> None:
        """Emit an allocation for each of `results`, and one arena with a view for each remaining scratch buffer."""
        builder = Builder(entry, self.function.location, insert_before=entry.first_op)
        for result in results:
            if isinstance(result.owner, memref.AllocOp):
                entry.insert_op_before(result.owner, builder.insert_before or get_terminator(entry))
        offsets, size = assign_arena_offsets(
            buffer for buffer in self.scratch_buffers if buffer.owner_block is not None
        )
        if not offsets:
            return
        arena = builder.add_op(_make_alloc(buffer_type((size,), I8), builder.location)).memref
        arena.name_hint = "arena"
        offset_constants = {
            offset: builder.add_op(arith.ConstantOp(IntegerAttr(offset, IndexType())))
            for offset in sorted(set(offsets.values()))
        }
        for buffer, offset in offsets.items():
            assert isinstance(buffer.value.type, MemRefType)
            view = builder.add_op(memref.ViewOp(arena, offset_constants[offset], [], buffer.value.type)).result
            view.name_hint = buffer.value.name_hint
            buffer.value.replace_all_uses_with(view)
