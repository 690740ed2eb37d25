"""ONNX's types and tensors, in NumPy's terms."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

from gaia.dialects.elements import ELEMENT_TYPES, Array, DType
from gaia.dialects.errors import GaiaError

DTYPES: dict[int, DType] = {helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in ELEMENT_TYPES}


def format_element_type(code: int) -> str:
    return f"the element type {TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else code}"


def to_numpy_dtype(code: int) -> DType:
    if code not in DTYPES:
        raise GaiaError(f"Gaia does not support {format_element_type(code)}")
    return DTYPES[code]


def to_numpy_array(tensor: TensorProto) -> Array:
    to_numpy_dtype(tensor.data_type)
    if tensor.data_location == TensorProto.EXTERNAL:
        raise GaiaError(f"the data of '{tensor.name}' is in another file: give Gaia the model's path")
    return np.asarray(numpy_helper.to_array(tensor))


class InputDeclaration(NamedTuple):
    """The declared name and type of a model input. A dimension is an int, a symbol name, or None."""

    name: str
    dtype: DType
    shape: tuple[Any, ...] | None

    @staticmethod
    def from_value_info(value: ValueInfoProto) -> InputDeclaration:
        tensor = value.type.tensor_type
        sizes = (dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in tensor.shape.dim)
        shape = tuple(None if size == -1 else size for size in sizes)
        return InputDeclaration(
            value.name, to_numpy_dtype(tensor.elem_type), shape if tensor.HasField("shape") else None
        )

    def is_compatible(self, shape: tuple[int, ...], dtype: DType) -> bool:
        """A repeated symbol may take different values, because exporters reuse symbol names for unrelated sizes."""
        if self.shape is None:
            return dtype == self.dtype
        sizes_match = all(
            size == actual for size, actual in zip(self.shape, shape, strict=False) if isinstance(size, int)
        )
        return dtype == self.dtype and len(shape) == len(self.shape) and sizes_match

    def __str__(self) -> str:
        sizes = "..." if self.shape is None else ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.dtype}[{sizes}]"
