"""Matrices of quantised weights, for any program."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from gaia.dialects import opnode
from gaia.dialects.elements import Array
from gaia.dialects.errors import GaiaError
from gaia.dialects.opnode.quantization import AFFINE_SCHEMES, SCHEMES
from gaia.frontend.values import Value, as_array, as_inexact, emit, iota, validate_dtype
from gaia.ops.eager import op
from gaia.runtime.transfers import to_device, to_host

ROUNDING_SCHEMES = ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0")
"""Those that floats can be rounded to. The others come only from files."""


@dataclass(frozen=True, eq=False)
class QuantizedArray:
    """A matrix in one of GGUF's schemes, repacked for kernels. It works inside `gaia.jit` and outside it.

    `w @ x` takes a vector or columns, `x @ w.T` takes rows, `w[indices]` gives rows in f32, and `w.astype` all of them.
    """

    words: Any
    scheme: str
    shape: tuple[int, int]

    __array_ufunc__ = None

    @staticmethod
    def from_blocks(blocks: Any, scheme: str, device: str | None = None) -> QuantizedArray:
        """From the bytes that GGUF stores, a row to a row. The result stays on their device, or on `device`."""
        if (name := scheme.lower()) not in AFFINE_SCHEMES:
            raise GaiaError(f"unknown scheme '{scheme}': choose from {', '.join(AFFINE_SCHEMES)}")
        resident = to_device(blocks, device) if device or isinstance(blocks, np.ndarray) else blocks
        words = _repack(resident, name)
        rows, length = blocks.shape
        return QuantizedArray(words, name, (rows, length // SCHEMES[name].words_per_block * SCHEMES[name].block_size))

    def times(self, rows: Any, dtype: Any = None) -> Any:
        """`rows @ self.T`. For 16-bit rows, `dtype` may be f32, to keep the sums unrounded."""
        return _multiply_rows(self, rows, dtype)

    def __matmul__(self, columns: Any) -> Any:
        return _multiply_columns(self, columns)

    @property
    def T(self) -> _Transposed:
        return _Transposed(self)

    def __getitem__(self, indices: Any) -> Any:
        if isinstance(indices, tuple):
            raise GaiaError("a quantised array takes one index, for its rows")
        return _gather_rows(self, indices)

    def astype(self, dtype: Any) -> Any:
        return _unpack(self, dtype)


@dataclass(frozen=True, eq=False)
class _Transposed:
    T: QuantizedArray

    __array_ufunc__ = None

    def __rmatmul__(self, rows: Any) -> Any:
        return self.T.times(rows)


@op
def _repack(blocks: Any, scheme: str) -> Value:
    return emit(opnode.RepackOp, as_array(blocks), scheme=scheme)


@op
def _multiply_rows(matrix: QuantizedArray, rows: Any, dtype: Any) -> Value:
    x = as_inexact(rows)
    shape = *x.shape[:-1], matrix.shape[0]
    dtype = validate_dtype(dtype or x.dtype)
    operands = as_array(matrix.words), x
    properties = {"scheme": matrix.scheme, "packed": matrix.shape}
    return emit(opnode.GemvOp, *operands, shape=shape, dtype=dtype, **properties)


@op
def _multiply_columns(matrix: QuantizedArray, columns: Any) -> Any:
    x = as_array(columns)
    return matrix.times(x) if x.ndim < 2 else matrix.times(x.mT).mT


@op
def _gather_rows(matrix: QuantizedArray, indices: Any) -> Value:
    if isinstance(indices, slice):
        rows = iota(len(selected := range(matrix.shape[0])[indices]), start=selected.start, step=selected.step)
    else:
        rows = as_array(indices)
    return emit(opnode.GatherDequantOp, as_array(matrix.words), rows, scheme=matrix.scheme, packed=matrix.shape)


@op
def _unpack(matrix: QuantizedArray, dtype: Any) -> Value:
    properties = {"scheme": matrix.scheme, "packed": matrix.shape}
    return emit(opnode.UnpackOp, as_array(matrix.words), shape=matrix.shape, dtype=validate_dtype(dtype), **properties)


def check_rounding_scheme(scheme: str) -> None:
    if scheme not in ROUNDING_SCHEMES:
        raise GaiaError(f"cannot quantise to the scheme '{scheme}': choose from {', '.join(ROUNDING_SCHEMES)}")


def quantize_blocks(matrix: Array, scheme: str) -> Array:
    """A matrix of floats in a scheme, as GGUF stores it."""
    check_rounding_scheme(scheme)
    if matrix.ndim != 2 or matrix.shape[1] % SCHEMES[scheme].block_size:
        raise GaiaError(f"{scheme} takes a matrix of whole blocks of {SCHEMES[scheme].block_size}, not {matrix.shape}")
    try:
        import gguf
    except ImportError:
        raise GaiaError("quantising needs the gguf package: pip install 'gaia-compiler[llm]'") from None
    return gguf.quantize(matrix.astype(np.float32), gguf.GGMLQuantizationType[scheme.upper()])


def quantize(matrix: Any, scheme: str, device: str | None = None) -> QuantizedArray:
    """A matrix of floats, rounded as llama.cpp rounds it. The result stays on the device."""
    return QuantizedArray.from_blocks(quantize_blocks(to_host(matrix), scheme.lower()), scheme, device)
