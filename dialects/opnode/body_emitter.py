"""Re-emits the body of a fused node on a builder. Fusion uses it to inline nodes, and schedules to emit tile ops."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import cast

from xdsl.ir import Operation, SSAValue

from gaia.dialects.elements import dtype_of
from gaia.dialects.index import Access, Guard, Index, extent_of
from gaia.dialects.indexed import IndexedBuilder
from gaia.dialects.operation import AccessOp, get_bool, get_terminator, get_used_values
from gaia.dialects.opnode import fused
from gaia.dialects.scalars import Scalar


class BodyEmitter[BuilderT: IndexedBuilder](ABC):
    """One instance of a body, with index expressions for its axes. Each op is emitted once, on demand.

    `guards` hold where those expressions are in bounds for the axes. They are added to every load, store and check.
    """

    def __init__(
        self, builder: BuilderT, value_map: Mapping[SSAValue, Index | Scalar], guards: Sequence[Guard] = ()
    ) -> None:
        self.builder = builder
        self.guards = tuple(guards)
        self.value_map: dict[SSAValue, Index | Scalar] = dict(value_map)

    @abstractmethod
    def emit_load(self, op: fused.LoadOp, access: Access) -> Scalar: ...

    @abstractmethod
    def emit_store(self, op: fused.StoreOp, access: Access, value: Scalar) -> None: ...

    @abstractmethod
    def emit_combiner_op(self, op: fused.ReductionAxesOp, state: list[Scalar]) -> Sequence[Scalar]: ...

    def get_scalar(self, value: SSAValue) -> Scalar:
        if value not in self.value_map:
            self.emit_with_dependencies(cast(Operation, value.owner))
        return cast(Scalar, self.value_map[value])

    def map_access(self, op: AccessOp) -> Access:
        """Returns the access of `op` in the builder's variables. Its symbols must already be emitted."""
        access = self._map_unguarded_access(op)
        return Access.of(access.indices, access.guards + self.guards) if self.guards else access

    def get_dependencies(self, op: Operation) -> Iterable[SSAValue]:
        """Returns the values of the body that must be emitted before `op`."""
        if isinstance(op, fused.LoopOp):
            sources = {load.source for load in op.walk() if isinstance(load, fused.LoadOp)}
            return [value for value in get_used_values(op) if value not in sources]
        return op.symbols if isinstance(op, fused.LoadOp) else op.operands

    def emit_with_dependencies(self, op: Operation) -> None:
        """Emits `op` after its transitive dependencies, without recursion."""
        pending = [op]
        while pending:
            missing = next((value for value in self.get_dependencies(pending[-1]) if value not in self.value_map), None)
            if missing is not None:
                pending.append(cast(Operation, missing.owner))
                continue
            ready = pending.pop()
            previous_location = self.builder.location
            self.builder.location = ready.location
            self.value_map.update(zip(ready.results, self.emit_op(ready), strict=True))
            self.builder.location = previous_location

    def emit_effects(self, ops: Iterable[Operation]) -> None:
        """Emits the stores and run-time checks among `ops`."""
        for op in ops:
            if has_effects(op) and not (op.results and op.results[0] in self.value_map):
                self.emit_with_dependencies(op)

    def emit_op(self, op: Operation) -> Sequence[Index | Scalar]:
        builder = self.builder
        match op:
            case fused.ApplyOp():
                operands = [self.get_scalar(value) for value in op.operands]
                return [builder.apply(op.operator.data, operands, op.declared_dtype)]
            case fused.LoadOp():
                return [self.emit_load(op, self.map_access(op))]
            case fused.LiteralOp():
                return [builder.emit_literal(op.literal.array, op.literal.data.dtype)]
            case fused.IndexOp():
                return [builder.emit_index(self._map_unguarded_access(op).indices[0], dtype_of(op.result))]
            case fused.HoldsOp():
                return [builder.emit_predicate(self._map_unguarded_access(op).guards)]
            case fused.PositionOp():
                return [builder.clamp_index(self.get_scalar(op.input), extent_of(op.result), get_bool(op.wrap))]
            case fused.ReductionAxesOp():
                return self.emit_combiner_op(op, [self.get_scalar(value) for value in op.state])
            case fused.LoopOp():
                return self.emit_loop(op)
            case fused.RequireOp():
                builder.emit_require(self.get_scalar(op.condition), op.message.data, self.map_access(op).guards)
            case fused.StoreOp():
                self.emit_store(op, self.map_access(op), self.get_scalar(op.value))
        return []

    def _map_unguarded_access(self, op: AccessOp) -> Access:
        return op.substitute_symbols(lambda symbol: cast(Index, self.value_map[symbol]))

    def emit_loop(self, op: fused.LoopOp) -> Sequence[Scalar]:
        initial = [self.get_scalar(value) for value in op.initial]
        return self.builder.emit_loop(
            op.extent, initial, partial(self.emit_iteration, op), early_exit=get_bool(op.settles)
        )

    def emit_iteration(self, op: fused.LoopOp, counter: Index, state: Sequence[Scalar]) -> list[Scalar]:
        """Emits one iteration of `op` and returns the next state. The loop body's values then leave `value_map`."""
        block = op.body.block
        outer_value_count = len(self.value_map)
        self.value_map.update(zip(block.args, [counter, *state], strict=True))
        self.emit_effects(block.ops)
        next_state = [self.get_scalar(value) for value in get_terminator(block).operands]
        while len(self.value_map) > outer_value_count:
            self.value_map.popitem()
        return next_state


def has_effects(op: Operation) -> bool:
    """Returns whether `op` is or contains a store or a run-time check."""
    return any(isinstance(inner, fused.StoreOp | fused.RequireOp) for inner in (op.walk() if op.regions else (op,)))
