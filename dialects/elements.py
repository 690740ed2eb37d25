"""Element types and shaped types. Python code uses NumPy dtypes, and the IR uses builtin types."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from math import prod
from operator import mul
from typing import Any

import ml_dtypes
import numpy as np
from xdsl.dialects import builtin
from xdsl.dialects.builtin import ComplexType, IntegerType, MemRefType, Signedness, TensorType
from xdsl.ir import Attribute, SSAValue
from xdsl.utils.exceptions import VerifyException

from gaia.dialects.errors import require
from gaia.dialects.xdsl_internals import cache_on_attribute

type DType = np.dtype[Any]
type Array = np.ndarray[Any, Any]
type Shape = tuple[int, ...]

MAX_RANK = 32
MAX_ELEMENTS = 1 << 48

BOOL: DType = np.dtype(np.bool_)
I8: DType = np.dtype(np.int8)
I16: DType = np.dtype(np.int16)
I32: DType = np.dtype(np.int32)
I64: DType = np.dtype(np.int64)
U8: DType = np.dtype(np.uint8)
U16: DType = np.dtype(np.uint16)
U32: DType = np.dtype(np.uint32)
U64: DType = np.dtype(np.uint64)
F16: DType = np.dtype(np.float16)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)
C64: DType = np.dtype(np.complex64)
C128: DType = np.dtype(np.complex128)


@dataclass(frozen=True)
class Conversions:
    """The scalar operators between a narrow float's bits and its compute type."""

    format: str
    """The suffix of both operators, which is also the type's name in MMA instructions."""

    @property
    def to_bits(self) -> str:
        return f"to_{self.format}"

    @property
    def from_bits(self) -> str:
        return f"from_{self.format}"


@dataclass(frozen=True)
class ElementType:
    storage: Attribute
    """The builtin type of an element in a tensor or buffer."""
    compute: DType
    """The dtype that kernels compute in."""
    conversions: Conversions | None = None
    """Set for a float that exists only in memory: it widens to `compute` when loaded, and rounds when stored."""


ELEMENT_TYPES: dict[DType, ElementType] = {
    BOOL: ElementType(builtin.i1, BOOL),
    **{dtype: ElementType(IntegerType(8 * dtype.itemsize), dtype) for dtype in (I8, I16, I32, I64)},
    **{
        dtype: ElementType(IntegerType(8 * dtype.itemsize, Signedness.UNSIGNED), dtype) for dtype in (U8, U16, U32, U64)
    },
    F16: ElementType(builtin.f16, F32, Conversions("f16")),
    BF16: ElementType(builtin.bf16, F32, Conversions("bf16")),
    F32: ElementType(builtin.f32, F32),
    F64: ElementType(builtin.f64, F64),
    C64: ElementType(ComplexType(builtin.f32), C64),
    C128: ElementType(ComplexType(builtin.f64), C128),
}

CONVERSIONS = {dtype: element.conversions for dtype, element in ELEMENT_TYPES.items() if element.conversions}
HALF_DTYPES = tuple(dtype for dtype in CONVERSIONS if dtype.itemsize == 2)
MMA_FORMATS = {dtype: CONVERSIONS[dtype].format for dtype in HALF_DTYPES}

_DTYPES_BY_STORAGE = {element.storage: dtype for dtype, element in ELEMENT_TYPES.items()}


def kind(dtype: DType) -> str:
    """Returns NumPy's kind letter: b, i, u, f or c for an element type. NumPy calls bf16 void (V); here it is f."""
    return ELEMENT_TYPES[dtype].compute.kind if dtype.kind == "V" and dtype in ELEMENT_TYPES else dtype.kind


def get_compute_dtype(dtype: DType) -> DType:
    """Returns the dtype that kernels compute in: f32 for the 16-bit floats, and otherwise `dtype`."""
    return ELEMENT_TYPES[dtype].compute if dtype in CONVERSIONS else dtype


def get_real_dtype(dtype: DType) -> DType:
    return {C64: F32, C128: F64}.get(dtype, dtype)


def get_unsigned_dtype(dtype: DType) -> DType:
    """Returns the unsigned integer type as wide as `dtype`."""
    return np.dtype(f"u{dtype.itemsize}")


def get_value_range(dtype: DType) -> tuple[int | float, int | float]:
    """Returns the lowest and highest value of a real type, infinities included."""
    if kind(dtype) in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if dtype == BOOL else (-np.inf, np.inf)


def element_type(dtype: DType) -> Attribute:
    if dtype not in ELEMENT_TYPES:
        raise VerifyException(f"{dtype} is not an element type that Gaia supports")
    return ELEMENT_TYPES[dtype].storage


def dtype_of(value: SSAValue | Attribute) -> DType:
    """Returns the element type of a value or type, scalar or shaped."""
    if not isinstance(dtype := _get_dtype_and_shape(getattr(value, "type", value))[0], np.dtype):
        raise VerifyException(f"{dtype} is not an element type that Gaia supports")
    return dtype


def shape_of(value: SSAValue | Attribute) -> Shape:
    """Returns the shape of a tensor, buffer or vector, and () for a scalar."""
    return _get_dtype_and_shape(getattr(value, "type", value))[1]


@cache_on_attribute
def _get_dtype_and_shape(type_: Any) -> tuple[Any, Shape]:
    element = type_
    while not isinstance(element, ComplexType) and hasattr(element, "element_type"):
        element = element.element_type
    shape = tuple(size.data for size in type_.shape.data) if hasattr(type_, "shape") else ()
    return _DTYPES_BY_STORAGE.get(element, element), shape


def size_of(value: SSAValue | Attribute) -> int:
    return prod(shape_of(value))


def bytes_of(value: SSAValue | Attribute) -> int:
    return size_of(value) * dtype_of(value).itemsize


def check_shape(shape: Sequence[int]) -> None:
    require(len(shape) <= MAX_RANK, f"rank {len(shape)} is past the limit of {MAX_RANK}")
    require(
        all(size >= 0 for size in shape),
        "every size must be static and not negative: a call of `gaia.compile` fills in an argument's `?`",
        shape=shape,
    )
    require(prod(max(size, 1) for size in shape) <= MAX_ELEMENTS, f"shape {list(shape)} is past 2^48 elements")


def has_dynamic_shape(type_: Attribute) -> bool:
    """Returns whether `type_` is a tensor type with a dynamic dimension (`?`)."""
    return isinstance(type_, TensorType) and builtin.DYNAMIC_INDEX in shape_of(type_)


def is_compatible_type(declared: Attribute, actual: Attribute) -> bool:
    """Returns whether the tensor type `actual` matches `declared`, in which `?` matches any size."""
    if len({(type(type_), dtype_of(type_), len(shape_of(type_))) for type_ in (declared, actual)}) > 1:
        return False
    sizes = zip(shape_of(declared), shape_of(actual), strict=True)
    return all(declared_size in (size, builtin.DYNAMIC_INDEX) for declared_size, size in sizes)


def tensor_type(shape: Sequence[int], dtype: DType) -> TensorType[Attribute]:
    return _make_tensor_type(tuple(shape), dtype)


@lru_cache(maxsize=1024)
def _make_tensor_type(shape: Shape, dtype: DType) -> TensorType[Attribute]:
    check_shape(shape)
    return TensorType(element_type(dtype), [int(size) for size in shape])


@lru_cache(maxsize=1024)
def buffer_type(shape: Shape, dtype: DType) -> MemRefType[Any]:
    """Returns the type of a row-major device buffer."""
    return MemRefType[Any](element_type(dtype), shape)


def get_row_major_strides(shape: Sequence[int]) -> Shape:
    return tuple(accumulate(reversed(shape), mul, initial=1))[-2::-1]


def normalize_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of bounds for rank {rank}")
    return axis % rank


def get_common_dtype(*values: SSAValue) -> DType:
    dtypes = list(dict.fromkeys(map(dtype_of, values)))
    if len(dtypes) != 1:
        require(False, f"the operands must have one element type, not {' and '.join(map(str, dtypes))}")
    return dtypes[0]


def check_broadcast(source: Shape, shape: Shape) -> None:
    require(broadcast_shapes(shape, source) == shape, f"cannot broadcast {list(source)} to {list(shape)}")


def broadcast_shapes(*shapes: Shape) -> Shape:
    if all(shape == shapes[0] or not shape for shape in shapes):
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        formatted_shapes = " and ".join(str(list(shape)) for shape in shapes)
        raise VerifyException(f"shapes {formatted_shapes} do not broadcast") from None
