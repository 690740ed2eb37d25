"""Constant data that round-trips through text bit for bit, which xDSL's dense attribute does not."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from gaia.dialects.elements import F64, Array, DType, Shape, dtype_of, kind, shape_of, tensor_type
from gaia.dialects.errors import require

MAX_DECIMAL_ELEMENTS = 256
"""Data with more elements prints as a hexadecimal string."""


@dataclass(frozen=True)
class DenseData:
    dtype: DType
    shape: Shape
    data: bytes


@irdl_attr_definition
class DenseAttr(Data[DenseData]):
    """An array's exact bits: `#tensorop.dense<[1.5, -inf, nan] : tensor<3xf32>>`."""

    name = "tensorop.dense"

    @staticmethod
    def of(values: object, dtype: DType | None = None) -> DenseAttr:
        if type(values) is not np.ndarray or (dtype is not None and values.dtype != dtype):
            with np.errstate(all="ignore"):
                values = np.asarray(values, dtype)
        return DenseAttr(DenseData(values.dtype, values.shape, values.tobytes()))

    @cached_property
    def array(self) -> Array:
        return np.frombuffer(self.data.data, self.data.dtype).reshape(self.data.shape)

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> DenseData:
        with parser.in_angle_brackets():
            literal = parse_literal(parser)
            parser.parse_punctuation(":")
            type_ = parser.parse_type()
            try:
                return convert_literal(literal, dtype_of(type_), shape_of(type_)).data
            except VerifyException as error:
                parser.raise_error(str(error))

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.format_literal()} : {tensor_type(self.data.shape, self.data.dtype)}>")

    def format_literal(self) -> str:
        """Returns nested lists of numbers if they parse back to the same bits, or else the bytes in hexadecimal."""
        array = self.array
        if 0 < array.size <= MAX_DECIMAL_ELEMENTS and _clear_nan_payloads(array).tobytes() == self.data.data:
            return _format_array(array)
        return f'"0x{self.data.data.hex()}"'


def _clear_nan_payloads(array: Array) -> Array:
    if kind(array.dtype) not in "fc":
        return array
    parts = array.reshape(-1).view(array.real.dtype)
    with np.errstate(all="ignore"):
        return np.where(parts != parts, np.copysign(np.nan, parts.astype(F64)).astype(parts.dtype), parts)


def _format_array(array: Array) -> str:
    if array.ndim:
        return f"[{', '.join(_format_array(array[row, ...]) for row in range(len(array)))}]"
    if kind(array.dtype) == "c":
        return f"({_format_array(array.real)}, {_format_array(array.imag)})"
    if kind(array.dtype) != "f":
        return str(array.item()).lower()
    exact = float(array)
    if not np.isfinite(exact):
        return "-nan" if np.isnan(exact) and np.signbit(exact) else str(exact)
    shortest = float(str(array[()]))
    with np.errstate(all="ignore"):
        text = repr(shortest if np.asarray(shortest, array.dtype) == array else exact)
    return text if "." in text else text.replace("e", ".0e")


def parse_literal(parser: AttrParser) -> Any:
    """Parses a number, `inf`, `nan`, a `(real, imaginary)` pair, a nested list of these, or a hexadecimal string."""
    delimiter = parser.Delimiter.SQUARE
    if (rows := parser.parse_optional_comma_separated_list(delimiter, lambda: parse_literal(parser))) is not None:
        return rows
    if parser.parse_optional_punctuation("("):
        real = _parse_real(parser)
        parser.parse_punctuation(",")
        imaginary = _parse_real(parser)
        parser.parse_punctuation(")")
        return complex(real, imaginary)
    if (text := parser.parse_optional_str_literal()) is not None:
        return text
    return _parse_real(parser)


def _parse_real(parser: AttrParser) -> int | float:
    if (boolean := parser.parse_optional_boolean()) is not None:
        return boolean
    is_negative = parser.parse_optional_punctuation("-")
    special = parser.parse_optional_keyword_in(("inf", "nan"))
    magnitude = float(special) if special else parser.parse_number()
    return -magnitude if is_negative else magnitude


def convert_literal(literal: Any, dtype: DType, shape: Shape) -> DenseAttr:
    """Converts the result of `parse_literal` to `dtype`. A hexadecimal string takes `shape`; a list has its own."""
    try:
        if isinstance(literal, str):
            return DenseAttr.of(np.frombuffer(bytes.fromhex(literal.removeprefix("0x")), dtype).reshape(shape))
        dense = DenseAttr.of(literal, dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise VerifyException(f"the literal is not {dtype} data: {error}") from None
    require(kind(dtype) in "fc" or dense.array.tolist() == literal, f"{dtype} cannot hold the literal exactly")
    return dense
