"""Symbolic scalars, whose arithmetic emits operators, so that one formula serves every tier."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from gaia.dialects.elements import C64, C128, F32, DType, get_real_dtype, kind
from gaia.dialects.scalars.registry import OPERATORS
from gaia.dialects.xdsl_internals import NoVirtualSubclasses


class Scalar(ABC, metaclass=NoVirtualSubclasses):
    """A symbolic value with Python's operators. A Python number operand takes its dtype; other dtypes never mix."""

    dtype: DType

    @abstractmethod
    def emit_literal(self, value: complex, dtype: DType) -> Scalar:
        """Emits a real constant with this value's builder."""

    @abstractmethod
    def emit_operator(self, operator: str, operands: Sequence[Scalar], to: DType | None) -> Scalar:
        """Emits an operator on real operands with this value's builder."""

    def as_scalar(self, value: ScalarLike) -> Scalar:
        """Returns `value`, converted to a constant of this dtype if it is a Python number."""
        if isinstance(value, Scalar):
            return value
        if kind(self.dtype) == "c":
            real_dtype = get_real_dtype(self.dtype)
            return Complex(self.emit_literal(value.real, real_dtype), self.emit_literal(value.imag, real_dtype))
        return self.emit_literal(value, self.dtype)

    def apply(self, operator: str, *others: ScalarLike, to: DType | None = None) -> Scalar:
        """Applies `operator` to this value and `others`. A complex operator is expanded into real ones."""
        typed = next((other for other in others if isinstance(other, Scalar)), self) if operator == "select" else self
        operands = [self, *map(typed.as_scalar, others)]
        if operator == "complex":
            return Complex(*operands)
        if kind(typed.dtype) == "c" or (to is not None and kind(to) == "c"):
            return OPERATORS[operator].emit_expansion("c", operands, to)
        return self.emit_operator(operator, operands, to)

    def cast(self, dtype: DType) -> Scalar:
        return self if dtype == self.dtype else self.apply("cast", to=dtype)

    def bitcast(self, dtype: DType) -> Scalar:
        return self if dtype == self.dtype else self.apply("bitcast", to=dtype)

    def select(self, if_true: ScalarLike, if_false: ScalarLike) -> Scalar:
        """Selects on this condition. At least one of the two values must be a `Scalar`, which determines the dtype."""
        return self.apply("select", if_true, if_false)

    def eq(self, other: ScalarLike) -> Scalar:
        return self.apply("eq", other)

    def ne(self, other: ScalarLike) -> Scalar:
        return self.apply("ne", other)

    def __add__(self, other: ScalarLike) -> Scalar:
        return self.apply("add", other)

    def __radd__(self, other: complex) -> Scalar:
        return self.as_scalar(other) + self

    def __sub__(self, other: ScalarLike) -> Scalar:
        return self.apply("sub", other)

    def __rsub__(self, other: complex) -> Scalar:
        return self.as_scalar(other) - self

    def __mul__(self, other: ScalarLike) -> Scalar:
        return self.apply("mul", other)

    def __rmul__(self, other: complex) -> Scalar:
        return self.as_scalar(other) * self

    def __truediv__(self, other: ScalarLike) -> Scalar:
        return self.apply("div", other)

    def __rtruediv__(self, other: complex) -> Scalar:
        return self.as_scalar(other) / self

    def __neg__(self) -> Scalar:
        return self.apply("neg")

    def __abs__(self) -> Scalar:
        return self.apply("abs")

    def __invert__(self) -> Scalar:
        return self.apply("not")

    def __and__(self, other: ScalarLike) -> Scalar:
        return self.apply("and", other)

    def __or__(self, other: ScalarLike) -> Scalar:
        return self.apply("or", other)

    def __xor__(self, other: ScalarLike) -> Scalar:
        return self.apply("xor", other)

    def __lshift__(self, other: ScalarLike) -> Scalar:
        return self.apply("shl", other)

    def __rshift__(self, other: ScalarLike) -> Scalar:
        return self.apply("shr", other)

    def __lt__(self, other: ScalarLike) -> Scalar:
        return self.apply("lt", other)

    def __le__(self, other: ScalarLike) -> Scalar:
        return self.apply("le", other)

    def __gt__(self, other: ScalarLike) -> Scalar:
        return self.apply("gt", other)

    def __ge__(self, other: ScalarLike) -> Scalar:
        return self.apply("ge", other)


type ScalarLike = Scalar | complex


class Complex(Scalar):
    """A pair of real values. From the body of a fused node down, the IR has no complex scalars."""

    def __init__(self, real: Scalar, imag: Scalar) -> None:
        self.real, self.imag = real, imag
        self.dtype = C64 if real.dtype == F32 else C128

    def emit_literal(self, value: complex, dtype: DType) -> Scalar:
        return self.real.emit_literal(value, dtype)

    def emit_operator(self, operator: str, operands: Sequence[Scalar], to: DType | None) -> Scalar:
        return self.real.emit_operator(operator, operands, to)


def flatten_complex(values: Sequence[Scalar]) -> list[Scalar]:
    """Returns `values` with each complex one replaced by its two parts."""
    return [part for value in values for part in ((value.real, value.imag) if isinstance(value, Complex) else (value,))]


def unflatten_complex(parts: Sequence[Scalar], like: Sequence[Scalar]) -> list[Scalar]:
    """Regroups `parts` into values with the structure of `like`: the inverse of `flatten_complex`."""
    iterator = iter(parts)
    return [Complex(next(iterator), next(iterator)) if isinstance(value, Complex) else next(iterator) for value in like]
