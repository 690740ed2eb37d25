"""Builders that append ops to a block. Scalar code is written as Python arithmetic on their values."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, ClassVar

from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr
from xdsl.ir import Attribute, Block, Operation, SSAValue

from gaia.dialects.dense import DenseAttr
from gaia.dialects.elements import BOOL, Array, DType, dtype_of, element_type, kind
from gaia.dialects.operation import Op, Types
from gaia.dialects.scalars import OPERATORS, Scalar
from gaia.dialects.scalars.ops import OperatorOp, ScalarLiteralOp

_EXACT_OPERATORS = {"cast", "neg", "add", "sub", "mul", "div", "not", "and", "or", "eq", "ne", "lt", "le", "gt", "ge"}
"""Operators that NumPy and every device evaluate to the same bits."""


class Builder:
    """Inserts ops at the end of `block`, or before `insert_before`, with the builder's current location."""

    def __init__(
        self, block: Block, location: LocationAttr = UNKNOWN_LOC, insert_before: Operation | None = None
    ) -> None:
        self.block = block
        self.location = location
        self.insert_before = insert_before
        self._cse_cache: dict[Hashable, Any] = {}

    def add_op[OperationT: Operation](self, op: OperationT) -> OperationT:
        op.location = self.location
        if self.insert_before is None:
            self.block.add_op(op)
        else:
            self.block.insert_op_before(op, self.insert_before)
        return op

    def emit_pure(
        self, cls: type[Op], *operands: SSAValue, to: Types | None = None, **properties: Hashable
    ) -> SSAValue:
        """Returns the result of a pure op, reusing an equal op if one is in scope."""
        key = (cls, operands, to, *properties.items())
        if (result := self._cse_cache.get(key)) is None:
            op = cls.of(*operands, to=to, regions=(), location=None, **properties)
            result = self._cse_cache[key] = self.add_op(op).results[0]
        return result

    @contextmanager
    def enter_block(self, block: Block) -> Iterator[None]:
        """Inserts into a nested block. Its ops leave the CSE cache on exit, since they go out of scope."""
        insertion_point = self.block, self.insert_before
        cache_size = len(self._cse_cache)
        self.block = block
        self.insert_before = None
        try:
            yield
        finally:
            self.block, self.insert_before = insertion_point
            while len(self._cse_cache) > cache_size:
                self._cse_cache.popitem()

    @contextmanager
    def use_location(self, location: LocationAttr) -> Iterator[None]:
        previous_location = self.location
        self.location = location
        try:
            yield
        finally:
            self.location = previous_location


class SSAScalar(Scalar):
    """An SSA value, with the arithmetic of `Scalar`."""

    def __init__(self, builder: ScalarBuilder, ssa: SSAValue) -> None:
        self.builder = builder
        self.ssa = ssa
        self.dtype = dtype_of(ssa)

    def emit_literal(self, value: complex, dtype: DType) -> Scalar:
        return self.builder.emit_literal(value, dtype)

    def emit_operator(self, operator: str, operands: Sequence[Scalar], to: DType | None) -> Scalar:
        return self.builder.apply(operator, operands, to)


def to_ssa(value: Scalar) -> SSAValue:
    assert isinstance(value, SSAScalar), "a complex value has no single SSA value: use flatten_complex"
    return value.ssa


def get_constant(value: Scalar | SSAValue) -> Array | None:
    """Returns the value of a literal, or None if `value` is not one."""
    owner = (to_ssa(value) if isinstance(value, Scalar) else value).owner
    return owner.literal.array if isinstance(owner, ScalarLiteralOp) else None


@lru_cache(maxsize=1024)
def _make_integer_attr(value: int, dtype: DType) -> DenseAttr:
    return DenseAttr.of(value, dtype)


@cache
def _infer_result_dtype(operator: str, to: DType | None, *dtypes: DType) -> DType:
    return OPERATORS[operator].infer_result_dtype(dtypes, to)


class ScalarBuilder(Builder):
    """Emits one tier's literals and operators, and folds constants where the result is bit-exact."""

    LITERAL: ClassVar[type[ScalarLiteralOp]]
    APPLY: ClassVar[type[OperatorOp]]

    def wrap_value(self, result: SSAValue) -> SSAScalar:
        return SSAScalar(self, result)

    def emit_literal(self, value: object, dtype: DType) -> Scalar:
        if kind(dtype) == "c":
            constant = DenseAttr.of(value, dtype).array
            real = self.emit_literal(constant.real, constant.real.dtype)
            return real.apply("complex", self.emit_literal(constant.imag, constant.imag.dtype))
        contents = _make_integer_attr(value, dtype) if type(value) is int else DenseAttr.of(value, dtype)
        if (result := self._cse_cache.get(key := (dtype, contents.data.data))) is None:
            op = self.LITERAL.of(to=element_type(dtype), literal=contents)
            result = self._cse_cache[key] = self.add_op(op).results[0]
        return self.wrap_value(result)

    def apply(self, operator: str, operands: Sequence[Scalar], to: DType | None = None) -> Scalar:
        values = tuple(map(to_ssa, operands))
        dtype = _infer_result_dtype(operator, to, *[operand.dtype for operand in operands])
        if (result := self._cse_cache.get(key := (operator, dtype, values))) is None:
            if (folded := self._fold_constants(operator, operands, dtype)) is not None:
                return folded
            op = self.APPLY.of(*values, to=self.get_result_type(dtype, values), operator=operator)
            result = self._cse_cache[key] = self.add_op(op).results[0]
        return self.wrap_value(result)

    def get_result_type(self, dtype: DType, operands: Sequence[SSAValue]) -> Attribute:
        return element_type(dtype)

    def _fold_constants(self, operator: str, operands: Sequence[Scalar], dtype: DType) -> Scalar | None:
        if operator == "select" and to_ssa(operands[1]) is to_ssa(operands[2]):
            return operands[1]
        if not any(isinstance(to_ssa(operand).owner, ScalarLiteralOp) for operand in operands):
            return None
        constants = [get_constant(operand) for operand in operands]
        if operator == "select":
            return None if constants[0] is None else operands[1 if constants[0] else 2]
        if operator in _EXACT_OPERATORS and all(constant is not None for constant in constants):
            if kind(operands[0].dtype) == "f" and kind(dtype) in "iu":
                return None
            return self.emit_literal(OPERATORS[operator].evaluate(constants, dtype), dtype)
        if dtype == BOOL and operator in ("and", "or"):
            constant_index = 0 if constants[0] is not None else 1
            is_identity = bool(constants[constant_index]) == (operator == "and")
            return operands[1 - constant_index if is_identity else constant_index]
        return None
