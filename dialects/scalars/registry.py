"""What a scalar operator is, and the registry that `operators.py` fills.

It imports nothing from this package, so `Scalar` can look up the expansions that are themselves written on `Scalar`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from xdsl.utils.exceptions import VerifyException

from gaia.dialects.elements import BOOL, DType, get_compute_dtype, get_unsigned_dtype, kind
from gaia.dialects.errors import require

Implementation = str | Callable[..., Any]
"""A C template, or a function on `Scalar`s that expands the operator into others."""
TypeRule = Callable[[DType], DType]


class _HasDType(Protocol):
    dtype: DType


@dataclass(frozen=True)
class Operator:
    name: str
    arity: int
    numpy_function: Callable[..., Any]
    implementations: Mapping[str, Implementation]
    """Keyed by the kind letter of the operands."""
    instruction_count: int
    """The approximate number of GPU instructions for one f32."""
    result_type_rule: TypeRule | None
    """Maps the operand dtype to the result dtype. None if the op declares its result type, as a cast does."""
    operand_dtypes: tuple[DType, ...] = ()
    """If not empty, the only valid operand dtypes."""

    def get_typed_operands(self, operands: Sequence[Any]) -> Sequence[Any]:
        """Returns the operands that must share one type: all but the condition of a select."""
        return operands[1:] if self.name == "select" else operands

    def infer_result_dtype(self, dtypes: Sequence[DType], to: DType | None = None) -> DType:
        """Checks the operand `dtypes` and returns the result dtype. `to` is the declared one of a conversion."""
        value_dtypes = self.get_typed_operands(dtypes)
        if len(dtypes) != self.arity or any(dtype != value_dtypes[0] for dtype in value_dtypes):
            require(len(dtypes) == self.arity, f"{self.name} takes {self.arity} operands, not {len(dtypes)}")
            require(False, f"{self.name} needs operands of one type, not {' and '.join(map(str, value_dtypes))}")
        if kind(value_dtypes[0]) not in self.implementations or (
            self.operand_dtypes and value_dtypes[0] not in self.operand_dtypes
        ):
            require(False, f"{self.name} is not defined on {value_dtypes[0]}")
        if len(value_dtypes) < len(dtypes) and dtypes[0] != BOOL:
            require(False, f"the condition of select must be bool, not {dtypes[0]}")
        if self.result_type_rule is not None:
            return self.result_type_rule(value_dtypes[0])
        assert to is not None
        if self.name == "bitcast":
            is_valid = to.itemsize == value_dtypes[0].itemsize and kind(to) in "iuf"
            require(is_valid, f"cannot read the bits of {value_dtypes[0]} as {to}")
        return to

    def evaluate(self, operands: Sequence[Any], to: DType | None = None) -> np.ndarray[Any, Any]:
        """Evaluates the operator on NumPy arrays. 16-bit floats compute in f32, except in nextafter and spacing."""
        arrays = [np.asarray(operand) for operand in operands]
        dtype = self.infer_result_dtype([array.dtype for array in arrays], to)
        with np.errstate(all="ignore"):
            if self.result_type_rule is None:
                return np.asarray(self.numpy_function(*arrays, dtype))
            if self.name == "pow" and kind(dtype) == "i":
                # NumPy rejects a negative exponent. Programs check for one, and the operator reads it as unsigned.
                unsigned = [array.astype(get_unsigned_dtype(dtype)) for array in arrays]
                return np.asarray(self.numpy_function(*unsigned)).astype(dtype)
            if self.name in ("nextafter", "spacing"):
                return np.asarray(self.numpy_function(*arrays))
            widened = [array.astype(get_compute_dtype(array.dtype), copy=False) for array in arrays]
            return np.asarray(self.numpy_function(*widened), dtype)

    def emit_expansion[ScalarT: _HasDType](
        self, kind_letter: str, operands: Sequence[ScalarT], to: DType | None
    ) -> ScalarT:
        """Expands the operator on `Scalar` operands of the kind `kind_letter`, and returns the resulting `Scalar`."""
        expand = self.implementations.get(kind_letter)
        if not callable(expand):
            raise VerifyException(f"{self.name} is not defined on {operands[-1].dtype}")
        result: ScalarT = expand(*operands, to) if self.result_type_rule is None else expand(*operands)
        return result


OPERATORS: dict[str, Operator] = {}
