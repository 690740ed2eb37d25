"""Activations, attention, and products with stored weights."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from gaia.dialects import opnode
from gaia.dialects.elements import BOOL, kind
from gaia.dialects.opnode.quantization import SCHEMES
from gaia.frontend.values import (
    Value,
    apply,
    as_array,
    as_axes,
    as_inexact,
    cast,
    emit,
    iota,
    promote_arrays,
    validate_dtype,
    where,
    widen_half,
)
from gaia.ops.eager import op


@op
def relu(x: Any) -> Value:
    """max(x, 0)."""
    return apply("relu", as_array(x)).as_result()


@op
def sigmoid(x: Any) -> Value:
    """1 / (1 + exp(-x))."""
    return apply("sigmoid", as_inexact(x)).as_result()


@op
def silu(x: Any) -> Value:
    """x * sigmoid(x)."""
    return apply("silu", as_inexact(x)).as_result()


@op
def gelu(x: Any, approximate: str = "tanh") -> Value:
    """GELU in its tanh form, or with `approximate="none"` by erf."""
    if approximate not in ("tanh", "none"):
        raise ValueError(f"approximate must be 'tanh' or 'none', not {approximate!r}")
    return apply("gelu" if approximate == "tanh" else "gelu_erf", as_inexact(x)).as_result()


@op
def rsqrt(x: Any) -> Value:
    """1 / sqrt(x)."""
    return apply("rsqrt", as_inexact(x)).as_result()


@op
def erf(x: Any) -> Value:
    """The error function."""
    return apply("erf", as_inexact(x)).as_result()


@op
def softmax(x: Any, axis: int = -1) -> Value:
    """exp(x - max) over its sum, along one axis."""
    array = as_inexact(x)
    return emit(opnode.SoftmaxOp, array, axis=as_axes(axis, array.ndim)[0])


@op
def rope(x: Any, position: Any, *, mode: int = 0, base: float = 10000.0, head_dim: int | None = None) -> Value:
    """Rotary embedding of the last axis. Mode 0 pairs (2j, 2j + 1), and mode 1 pairs (j, j + head_dim / 2).

    `position` broadcasts to the other axes. As an array or a NumPy scalar it is a run-time value.
    """
    base_bits = int(np.float32(float(base)).view(np.uint32))
    return emit(opnode.RopeOp, as_inexact(x), as_array(position), mode=mode, base_bits=base_bits, head_dim=head_dim)


@op
def attention(q: Any, k: Any, v: Any, *, mask: Any = None, causal: bool = False, scale: Any = None) -> Value:
    """softmax(q k^T x scale) v, for q [..., heads, n, d], k [..., groups, m, d] and v [..., groups, m, e].

    As in PyTorch: `groups` divides `heads`, a bool mask keeps where it is true, a float mask is added, `causal` lets
    query i see keys 0 to i, a row with no key left gives zeros, and a key that is masked out need not be read.
    The scores of 16-bit floats are f32.
    """
    q, k, v = promote_arrays(as_inexact(q), as_inexact(k), as_inexact(v))
    if q.ndim > 2 and k.ndim > 2 and k.shape[-3] not in (1, q.shape[-3]):
        if q.shape[-3] % k.shape[-3]:
            raise ValueError(f"{q.shape[-3]} query heads do not divide among {k.shape[-3]} key heads")
        k, v = (np.repeat(operand, q.shape[-3] // k.shape[-3], -3) for operand in (k, v))
    scores = (widen_half(q) @ widen_half(k).mT) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        scores = where(iota(q.shape[-2])[:, None] >= iota(k.shape[-2]), scores, -np.inf)
    if mask is not None:
        mask = as_array(mask)
        scores = where(mask, scores, -np.inf) if mask.dtype == BOOL else scores + cast(mask, scores.dtype)
    result = cast(emit(opnode.SoftmaxOp, scores, axis=scores.ndim - 1, sparse=True), v.dtype) @ v
    return result if mask is None else where(np.max(scores, -1, keepdims=True) == -np.inf, 0, result)


@op
def attend(q: Any, keys: Any, values: Any, positions: Any) -> Value:
    """Attention of q [n, heads, d] to a cache [capacity, groups, d]. Query i sees the entries 0 to `positions[i]`."""
    return emit(opnode.AttendOp, *map(as_array, (q, keys, values, positions)))


def _prepare_weights(stored: Any, scheme: str | None, scales: Any, block: int | None) -> tuple[Value, list[Value], Any]:
    """The stored matrix, the operand of scales if there is one, and the op's properties."""
    matrix = as_array(stored)
    name = None if scheme is None else scheme.lower()
    extra = [] if scales is None else [as_array(scales)]
    if block is None and extra and name in SCHEMES and matrix.ndim == extra[0].ndim == 2:
        block = matrix.shape[1] * SCHEMES[name].block_size // max(extra[0].shape[1], 1)
    return matrix, extra, {"scheme": name, "block": None if block is None else operator.index(block)}


@op
def gemv(
    weights: Any, x: Any, scheme: str | None = None, *, scales: Any = None, block: int | None = None, dtype: Any = None
) -> Value:
    """weights [m, n] times x [..., n]. With a `scheme` such as "q4_0", the weights are its bytes, a row to a row.

    For 16-bit vectors, `dtype` may be f32, to keep the sums unrounded.
    """
    matrix, extra, properties = _prepare_weights(weights, scheme, scales, block)
    matrix, vector = promote_arrays(matrix, x) if scheme is None else (matrix, as_array(x))
    shape = None if dtype is None else (*vector.shape[:-1], len(matrix))
    return emit(opnode.GemvOp, matrix, vector, *extra, shape=shape, dtype=shape and validate_dtype(dtype), **properties)


@op
def gather_dequant(
    table: Any,
    indices: Any,
    scheme: str | None = None,
    *,
    scales: Any = None,
    block: int | None = None,
    dtype: Any = "float32",
) -> Value:
    """The rows of a table at `indices`, decoded from `scheme` to the float type `dtype`."""
    matrix, extra, properties = _prepare_weights(table, scheme, scales, block)
    if kind(validate_dtype(dtype)) != "f":
        raise TypeError(f"weights decode to floats, not to {np.dtype(dtype)}")
    operands = matrix, as_array(indices), *extra
    shape = emit(opnode.GatherDequantOp, *operands, **properties).shape
    return emit(opnode.GatherDequantOp, *operands, shape=shape, dtype=validate_dtype(dtype), **properties)
