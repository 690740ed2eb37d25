"""Builds `kernel` IR: arithmetic on vectors, index expressions as integers, and structured control flow."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import groupby
from operator import and_
from typing import cast

from xdsl.dialects import scf
from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Attribute, Block, Region, SSAValue

from gaia.dialects.builder import ScalarBuilder, get_constant, to_ssa
from gaia.dialects.elements import BOOL, I32, I64, DType, buffer_type, get_unsigned_dtype, kind
from gaia.dialects.index import (
    Access,
    Atom,
    FloorDiv,
    Guard,
    Index,
    IndexLike,
    Mod,
    Mul,
    Variable,
    as_index,
    make_variable,
)
from gaia.dialects.index.expression import BinaryAtom
from gaia.dialects.kernel import values
from gaia.dialects.kernel.memory import PrivateOp
from gaia.dialects.kernel.values import INTRINSICS, get_lane_count, register_type
from gaia.dialects.operation import as_attribute
from gaia.dialects.scalars import OPERATORS, Scalar
from gaia.dialects.target import Target
from gaia.passes.lowering.polynomials import POLYNOMIALS

type Lane = tuple[Scalar, int]
"""A vector and a lane index. Every lane of a scalar is that scalar."""


def get_index_dtype(index: Index) -> DType:
    """Return i32, or i64 if some partial sum of `index` might overflow it."""
    magnitude = abs(index.offset) + sum(
        abs(coefficient) * max(-atom.low, atom.high, 1) for atom, coefficient in index.terms
    )
    return I32 if magnitude < (1 << 31) - 1 else I64


class ThreadBuilder(ScalarBuilder):
    LITERAL = values.LiteralOp
    APPLY = values.ApplyOp

    def __init__(self, target: Target, block: Block, location: LocationAttr) -> None:
        super().__init__(block, location)
        self.target = target
        self._variable_lanes: dict[Atom, Lane] = {}

    # Vectors

    def get_result_type(self, dtype: DType, operands: Sequence[SSAValue]) -> Attribute:
        return register_type(max(map(get_lane_count, operands)), dtype)

    def apply(self, operator: str, operands: Sequence[Scalar], to: DType | None = None) -> Scalar:
        """Emit `operator`, expanding it if the target has no instruction or C function for it."""
        dtype_kind = kind(operands[-1].dtype)
        if self.target.is_cpu and (polynomial := POLYNOMIALS.get((operator, operands[-1].dtype))):
            return polynomial(*operands)
        has_c_form = isinstance(OPERATORS[operator].implementations[dtype_kind], str)
        if has_c_form or (operator in INTRINSICS and self.target.has_intrinsics):
            return super().apply(operator, operands, to)
        return OPERATORS[operator].emit_expansion(dtype_kind, operands, to)

    def extract_lanes(self, vector: Scalar, lanes: Sequence[int]) -> Scalar:
        """Return the given `lanes` of `vector`. A scalar is returned unchanged, since it stands for every lane."""
        count = get_lane_count(to_ssa(vector))
        if count == 1 or tuple(lanes) == tuple(range(count)):
            return vector
        return self.wrap_value(self.emit_pure(values.PickOp, to_ssa(vector), lanes=tuple(lanes)))

    def gather_lanes(self, lanes: Iterable[Lane]) -> Scalar:
        """Return a vector of exactly `lanes`."""
        parts: list[SSAValue] = []
        for source, run in groupby(lanes, key=lambda lane: to_ssa(lane[0])):
            lane_indices = [lane for _, lane in run]
            parts += (
                [source] * len(lane_indices)
                if get_lane_count(source) == 1
                else [to_ssa(self.extract_lanes(self.wrap_value(source), lane_indices))]
            )
        return self.wrap_value(parts[0] if len(parts) == 1 else self.emit_pure(values.PackOp, *parts))

    def pack_scalars(self, scalars: Iterable[Scalar]) -> Scalar:
        return self.gather_lanes((scalar, 0) for scalar in scalars)

    def broadcast_lanes(self, value: Scalar, count: int) -> Scalar:
        """Return `value` as a vector of `count` lanes."""
        return self.gather_lanes((value, lane) for lane in range(count))

    # Index expressions

    def make_variable(self, value: Scalar, extent: int, lane: int = 0) -> Index:
        """Return an index variable for `lane` of `value`, which must be in [0, `extent`)."""
        index = make_variable(f"k{len(self._variable_lanes)}", extent)
        self._variable_lanes.update(dict.fromkeys(index.variables, (value, lane)))
        return index

    def emit_id(self, level: str, extent: int, dimension: int = 0) -> Index:
        if extent == 1:
            return as_index(0)
        if (key := (level, dimension, extent)) not in self._cse_cache:
            id_value = self.emit_pure(values.IdOp, level=level, dimension=dimension or None)
            self._cse_cache[key] = self.make_variable(self.wrap_value(id_value), extent)
        return cast(Index, self._cse_cache[key])

    def emit_index(self, expression: IndexLike, dtype: DType | None = None) -> Scalar:
        """Return the value of `expression` in `dtype`, or by default in the narrowest type that cannot overflow."""
        index = as_index(expression)
        if index not in self._cse_cache:
            index_dtype = get_index_dtype(index)
            if index.is_constant:
                self._cse_cache[index] = self.emit_literal(index.offset, index_dtype)
            elif index.offset:
                self._cse_cache[index] = self.emit_index(index - index.offset, index_dtype).apply("plus", index.offset)
            else:
                terms = [self._emit_term(atom, coefficient, index_dtype) for atom, coefficient in index.terms]
                self._cse_cache[index] = reduce(lambda total, term: total.apply("plus", term), terms)
        value = cast(Scalar, self._cse_cache[index])
        return value if dtype is None else value.cast(dtype)

    def _emit_term(self, atom: Atom, coefficient: int, dtype: DType) -> Scalar:
        if atom not in self._cse_cache:
            self._cse_cache[atom] = self._emit_atom(atom)
        value = cast(Scalar, self._cse_cache[atom]).cast(dtype)
        return value if coefficient == 1 else value.apply("times", coefficient)

    def _emit_atom(self, atom: Atom) -> Scalar:
        if isinstance(atom, Variable):
            vector, lane = self._variable_lanes[atom]
            return self.extract_lanes(vector, [lane])
        assert isinstance(atom, BinaryAtom)
        if isinstance(atom, FloorDiv | Mod):
            # Unsigned division is cheaper, so a dividend that may be negative is first biased by a multiple.
            divisor = atom.right.offset
            bias = max(0, -(atom.left.low // divisor))
            dividend = self.emit_index(atom.left + bias * divisor)
            operator = "quotient" if isinstance(atom, FloorDiv) else "remainder"
            result = dividend.cast(get_unsigned_dtype(dividend.dtype)).apply(operator, divisor).cast(dividend.dtype)
            return result.apply("plus", -bias) if bias and operator == "quotient" else result
        dtype = I32 if max(-atom.low, atom.high) < 1 << 31 else I64
        operator = "times" if isinstance(atom, Mul) else "xor"
        return self.emit_index(atom.left, dtype).apply(operator, self.emit_index(atom.right, dtype))

    def emit_predicate(self, guards: Iterable[Guard]) -> Scalar:
        checks = [self._emit_guard(guard) for guard in Access.of((), guards).guards]
        return (
            reduce(lambda conjunction, check: conjunction & check, checks) if checks else self.emit_literal(True, BOOL)
        )

    def _emit_guard(self, guard: Guard) -> Scalar:
        base = guard - guard.offset
        dtype = get_index_dtype(guard)
        if all(coefficient < 0 for _, coefficient in base.terms):
            return self.emit_index(-base, dtype) <= guard.offset
        return self.emit_index(base, dtype) >= -guard.offset

    def emit_predicate_operands(self, guards: Sequence[Guard]) -> list[SSAValue]:
        """Return the optional predicate operand of a memory op: none if `guards` always hold."""
        condition = self.emit_predicate(guards)
        return [] if get_constant(condition) else [to_ssa(condition)]

    # Control flow

    @contextmanager
    def emit_if(self, condition: Scalar) -> Iterator[None]:
        if get_constant(condition):
            yield
            return
        with self.enter_block(block := Block()):
            yield
            self.add_op(scf.YieldOp())
        self.add_op(scf.IfOp(to_ssa(condition), [], Region(block)))

    def emit_if_else(
        self, condition: Scalar, if_true: Callable[[], Sequence[Scalar]], if_false: Callable[[], Sequence[Scalar]]
    ) -> list[Scalar]:
        blocks = Block(), Block()
        for block, body in zip(blocks, (if_true, if_false), strict=True):
            with self.enter_block(block):
                types = self.add_op(scf.YieldOp(*map(to_ssa, body()))).operand_types
        op = self.add_op(scf.IfOp(to_ssa(condition), types, Region(blocks[0]), Region(blocks[1])))
        return [self.wrap_value(result) for result in op.results]

    def allocate_private(self, shape: Sequence[int], dtype: DType) -> SSAValue:
        return self.add_op(PrivateOp.of(to=buffer_type(tuple(shape), dtype))).result

    def emit_loop(
        self,
        count: IndexLike,
        initial: Sequence[Scalar],
        body: Callable[[Index, list[Scalar]], Sequence[Scalar]],
        unroll: int = 0,
    ) -> list[Scalar]:
        stop = self.emit_index(count)
        operands = [to_ssa(value) for value in initial]
        block = Block(arg_types=[to_ssa(stop).type, *(operand.type for operand in operands)])
        with self.enter_block(block):
            counter, *state = (self.wrap_value(argument) for argument in block.args)
            self.add_op(scf.YieldOp(*map(to_ssa, body(self.make_variable(counter, as_index(count).high), list(state)))))
        op = self.add_op(
            scf.ForOp(to_ssa(stop.as_scalar(0)), to_ssa(stop), to_ssa(stop.as_scalar(1)), operands, Region(block))
        )
        if unroll:
            op.attributes["unroll"] = as_attribute(unroll)
        return [self.wrap_value(result) for result in op.results]

    def emit_early_exit_loop(
        self, count: Index, initial: Sequence[Scalar], body: Callable[[Index, list[Scalar]], Sequence[Scalar]]
    ) -> list[Scalar]:
        """As `emit_loop`, but the loop exits once every lane of the first state value is true."""
        stop = self.emit_index(count)
        operands = [to_ssa(value) for value in (stop.as_scalar(0), *initial)]
        types = [operand.type for operand in operands]
        before = Block(arg_types=types)
        after = Block(arg_types=types)
        with self.enter_block(before):
            counter, flags = map(self.wrap_value, before.args[:2])
            is_done = reduce(and_, (self.extract_lanes(flags, [lane]) for lane in range(get_lane_count(to_ssa(flags)))))
            self.add_op(scf.ConditionOp(to_ssa((counter < stop) & ~is_done), *before.args))
        with self.enter_block(after):
            counter, *state = map(self.wrap_value, after.args)
            yielded = body(self.make_variable(counter, count.high), list(state))
            self.add_op(scf.YieldOp(*map(to_ssa, (counter.apply("plus", 1), *yielded))))
        op = self.add_op(scf.WhileOp(operands, types, Region(before), Region(after)))
        return [self.wrap_value(result) for result in op.results[1:]]

    def emit_do_while(self, initial: Scalar, body: Callable[[Scalar], tuple[Scalar, Scalar]]) -> Scalar:
        """Emit a loop of `body`, which returns whether to repeat and its next argument. Return the last such value."""
        types = [to_ssa(initial).type]
        before = Block(arg_types=types)
        after = Block(arg_types=types)
        with self.enter_block(before):
            self.add_op(scf.ConditionOp(*map(to_ssa, body(self.wrap_value(before.args[0])))))
        with self.enter_block(after):
            self.add_op(scf.YieldOp(*after.args))
        op = self.add_op(scf.WhileOp([to_ssa(initial)], types, Region(before), Region(after)))
        return self.wrap_value(op.results[0])
