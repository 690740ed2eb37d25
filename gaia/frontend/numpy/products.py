"""Matrix products, tensor contractions and convolutions."""

from __future__ import annotations

import operator
from functools import cache
from math import prod
from typing import Any

import numpy as np

from gaia.dialects import tensorop
from gaia.dialects.elements import kind
from gaia.frontend.registry import Topic, call
from gaia.frontend.values import (
    Value,
    as_array,
    as_shape,
    as_strong_array,
    broadcast,
    copy_array,
    emit,
    promote_arrays,
    reshape_view,
    validate_dtype,
    widen_half,
)

implements = Topic("Products")


def _promote_factors(a: Any, b: Any) -> list[Value]:
    return promote_arrays(as_strong_array(a), as_strong_array(b))


@implements(np.matmul, np.linalg.matmul)
def matmul(x1: Any, x2: Any, dtype: Any = None) -> Value:
    a, b = (
        _promote_factors(x1, x2)
        if dtype is None
        else (as_array(operand, validate_dtype(dtype)) for operand in (x1, x2))
    )
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-2:][0]:
        raise ValueError(f"matmul cannot multiply shapes {a.shape} and {b.shape}")
    if a.ndim > 2 >= b.ndim:
        # One tall product serves a stack that shares its right operand.
        return reshape_view(matmul(reshape_view(a, (prod(a.shape[:-1]), a.shape[-1])), b), a.shape[:-1] + b.shape[1:])
    if b.ndim > 2 and a.ndim == 1:
        return matmul(a[None], b)[..., 0, :]
    op = tensorop.BatchMatMulOp if b.ndim > 2 else tensorop.DotOp if a.ndim == b.ndim == 1 else tensorop.MatMulOp
    return emit(op, a, b).as_result()


@implements(np.dot)
def dot(a: Any, b: Any) -> Value:
    x, y = _promote_factors(a, b)
    if not x.ndim or not y.ndim:
        return x * y
    return matmul(x, y) if y.ndim <= 2 else tensordot(x, y, (-1, -2))


@implements(np.inner)
def inner(a: Any, b: Any) -> Value:
    x, y = _promote_factors(a, b)
    return tensordot(x, y, (-1, -1)).as_result() if x.ndim and y.ndim else x * y


@implements(np.vdot)
def vdot(a: Any, b: Any) -> Value:
    x, y = _promote_factors(a, b)
    return matmul(x.conj().ravel(), y.ravel())


@implements(np.outer)
def outer(a: Any, b: Any) -> Value:
    return emit(tensorop.OuterOp, *_promote_factors(a, b))


@implements(np.linalg.outer)
def vector_outer(x1: Any, x2: Any) -> Value:
    if (ranks := (as_array(x1).ndim, as_array(x2).ndim)) != (1, 1):
        raise ValueError(f"linalg.outer takes vectors, not arrays of ranks {ranks}")
    return outer(x1, x2)


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Any, x2: Any, axis: int = -1) -> Value:
    x, y = (np.moveaxis(operand, axis, -1) for operand in _promote_factors(x1, x2))
    if x.shape[-1] != y.shape[-1]:
        raise ValueError(f"vecdot cannot multiply shapes {x.shape} and {y.shape}")
    return np.einsum("...i,...i->...", x.conj(), y)


@implements(np.matvec)
def matvec(x1: Any, x2: Any) -> Value:
    return matmul(x1, as_array(x2)[..., None])[..., 0]


@implements(np.vecmat)
def vecmat(x1: Any, x2: Any) -> Value:
    return matmul(as_array(x1).conj()[..., None, :], x2)[..., 0, :]


@implements(np.cross, np.linalg.cross)
def cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Value:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    x, y = (
        list(np.moveaxis(vectors, vector_axis, 0))
        for vectors, vector_axis in zip(_promote_factors(a, b), (axisa, axisb), strict=True)
    )
    if len(x) != 3 or len(y) != 3:
        raise ValueError(f"a cross product needs vectors of 3 elements, not {len(x)} and {len(y)}")
    return np.stack([x[i - 2] * y[i - 1] - x[i - 1] * y[i - 2] for i in range(3)], axisc)


def _cross_correlate(signal: Value, taps: Value, mode: str, pad_after: bool = False) -> Value:
    """Correlate `signal` with `taps`, which is not longer. `pad_after` puts the odd zero of mode "same" last."""
    if signal.ndim != 1 or taps.ndim != 1 or not taps.size:
        raise ValueError(f"expected two vectors with elements, not shapes {signal.shape} and {taps.shape}")
    halo = len(taps) - 1
    paddings = {"valid": (0, 0), "full": (halo, halo), "same": (halo - halo // 2, halo // 2)}
    if mode not in paddings:
        raise ValueError(f"the mode must be 'valid', 'same' or 'full', not {mode!r}")
    before, after = padding = paddings[mode][:: -1 if pad_after else 1]
    recomputes_edges = kind(taps.dtype) in "fc" and any(padding)

    def sum_windows(samples: Value, first: int, count: int) -> Value:
        """`count` outputs from `first` on, without the terms past an end, as 0 times an infinite tap would be NaN."""
        indices = call(np.arange, first, first + count)[:, None] + call(np.arange, len(taps))
        terms = widen_half(samples[np.clip(indices, 0, len(samples) - 1)]) * widen_half(taps)
        return np.where((indices >= 0) & (indices < len(samples)), terms, 0).sum(1).astype(taps.dtype)

    if recomputes_edges and 4 * halo > len(signal):
        return sum_windows(signal, -before, len(signal) - halo + before + after)
    result = emit(tensorop.ConvOp, signal[None, None], taps[None, None], padding=padding)[0, 0]
    if recomputes_edges:
        head, tail = sum_windows(signal[:halo], -before, before), sum_windows(signal[-halo:], 0, after)
        result[:before], result[len(result) - after :] = head, tail
    return result


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Value:
    signal, taps = sorted(np.atleast_1d(*_promote_factors(a, v)), key=len, reverse=True)
    return _cross_correlate(signal, taps[::-1], mode)


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Value:
    x, y = _promote_factors(a, v)
    if len(x) >= len(y):
        return _cross_correlate(x, y.conj(), mode)
    return _cross_correlate(y.conj()[::-1], x[::-1], mode, pad_after=True)


@implements(np.kron)
def kron(a: Any, b: Any) -> Value:
    x, y = _promote_factors(a, b)
    rank = max(x.ndim, y.ndim)
    size_pairs = list(zip(*((1,) * (rank - operand.ndim) + operand.shape for operand in (x, y)), strict=True))
    blocks = reshape_view(x, [size for outer_size, _ in size_pairs for size in (outer_size, 1)])
    blocks = blocks * reshape_view(y, [size for _, inner_size in size_pairs for size in (1, inner_size)])
    return reshape_view(blocks, [prod(pair) for pair in size_pairs])


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Value:
    x, y = _promote_factors(a, b)
    if not np.iterable(axes):
        axes = range(-operator.index(axes), 0), range(operator.index(axes))
    x_axes, y_axes = map(as_shape, axes)
    summed_shape = [x.shape[axis] for axis in x_axes]
    if summed_shape != [y.shape[axis] for axis in y_axes]:
        raise ValueError(f"axes {x_axes} of shape {x.shape} do not match axes {y_axes} of shape {y.shape}")
    x = np.moveaxis(x, x_axes, range(-len(x_axes), 0))
    y = np.moveaxis(y, y_axes, range(len(y_axes)))
    row_shape = x.shape[: x.ndim - len(x_axes)]
    column_shape = y.shape[len(y_axes) :]
    depth = prod(summed_shape)
    product = matmul(reshape_view(x, (prod(row_shape), depth)), reshape_view(y, (depth, prod(column_shape))))
    return reshape_view(product, row_shape + column_shape)


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: int) -> Value:
    matrices = as_array(a)
    if matrices.ndim < 2 or matrices.shape[-1] != matrices.shape[-2]:
        raise np.linalg.LinAlgError(f"matrix_power takes square matrices, not an array of shape {matrices.shape}")
    if (exponent := operator.index(n)) < 0:
        return matrix_power(np.linalg.inv(matrices), -exponent)
    if exponent == 0:
        return copy_array(broadcast(call(np.identity, matrices.shape[-1], matrices.dtype), matrices.shape))
    if exponent == 1:
        return matrices
    power = matrix_power(matmul(matrices, matrices), exponent // 2)
    return matmul(power, matrices) if exponent % 2 else power


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Any) -> Value:
    """The matrix chain is parenthesized for the fewest multiplications."""
    factors = [as_array(array) for array in arrays]
    if len(factors) < 2:
        raise ValueError(f"multi_dot needs at least 2 arrays, not {len(factors)}")
    if len(factors) == 2:
        return dot(*factors)
    first, *middle, last = factors
    if not {first.ndim, last.ndim} <= {1, 2} or any(factor.ndim != 2 for factor in middle):
        raise np.linalg.LinAlgError(f"multi_dot takes matrices, not shapes {[factor.shape for factor in factors]}")
    sizes = [prod(first.shape[:-1]), *(len(factor) for factor in factors[1:]), prod(last.shape[1:])]

    @cache
    def choose_split(start: int, stop: int) -> tuple[int, int]:
        """The least multiplication count for `factors[start:stop]`, and where its last product splits them."""

        def count_multiplications(split: int) -> int:
            operand_count = choose_split(start, split)[0] + choose_split(split, stop)[0]
            return operand_count + sizes[start] * sizes[split] * sizes[stop]

        return min(((count_multiplications(split), split) for split in range(start + 1, stop)), default=(0, start))

    def multiply_chain(start: int, stop: int) -> Value:
        _, split = choose_split(start, stop)
        return factors[start] if split == start else matmul(multiply_chain(start, split), multiply_chain(split, stop))

    return multiply_chain(0, len(factors))
