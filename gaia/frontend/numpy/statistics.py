"""Means, variances and norms. 16-bit floats are computed in f32 and rounded once."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from gaia.dialects.elements import BOOL, F64, get_real_dtype, kind
from gaia.frontend.numpy.axes import merge_axes
from gaia.frontend.numpy.checks import check_value
from gaia.frontend.numpy.reductions import emit_reduction, get_keepdims_shape, get_reduction_axes
from gaia.frontend.registry import Topic, make_unsupported_error
from gaia.frontend.values import (
    Value,
    apply,
    as_array,
    as_axes,
    as_inexact,
    broadcast,
    cast,
    full,
    promote_arrays,
    reshape_view,
    validate_dtype,
    widen_half,
)
from gaia.frontend.values import where as select

implements = Topic("Statistics")


def _as_samples(a: Any, dtype: Any) -> Value:
    return as_inexact(a) if dtype is None else as_array(a, validate_dtype(dtype))


def _check_nan_dtype(a: Any, dtype: Any) -> None:
    if dtype is not None and kind(as_array(a).dtype) in "fc" and kind(validate_dtype(dtype)) not in "fc":
        raise TypeError(f"dtype must be inexact for an array of {as_array(a).dtype}, not {np.dtype(dtype)}")


def _count_samples(array: Value, axes: tuple[int, ...], keepdims: bool, where: Any) -> Value:
    if where is True:
        return prod(array.shape[axis] for axis in axes)
    count = emit_reduction("sum", broadcast(as_array(where, BOOL), array.shape), axes, keepdims)
    return cast(count, get_real_dtype(as_inexact(array).dtype))


def _square_magnitude(x: Value) -> Value:
    return x.real * x.real + x.imag * x.imag if kind(x.dtype) == "c" else x * x


@implements(np.mean, accumulates=True)
def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Value:
    array = _as_samples(a, dtype)
    axes = get_reduction_axes(array, axis)
    if where is True:
        return cast(emit_reduction("mean", array, axes, keepdims), array.dtype).as_result()
    total = widen_half(array).sum(axes, keepdims=keepdims, where=where)
    return cast(total / _count_samples(widen_half(array), axes, keepdims, where), array.dtype).as_result()


def _compute_variance(
    a: Any,
    axis: Any,
    dtype: Any,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
    skip_nan: bool = False,
) -> Value:
    """In two passes, as NumPy does it: the mean of squares less the squared mean would cancel."""
    if correction is not None and ddof != 0:
        raise ValueError(f"ddof={ddof} and correction={correction} cannot both be given")
    if skip_nan:
        _check_nan_dtype(a, dtype)
    array = widen_half(_as_samples(a, dtype))
    axes = get_reduction_axes(array, axis)
    where = ~np.isnan(array) & where if skip_nan else where
    centre = np.mean(array, axes, keepdims=True, where=where) if mean is None else as_array(mean, array.dtype)
    total = _square_magnitude(array - centre).sum(axes, keepdims=keepdims, where=where)
    dof = _count_samples(array, axes, keepdims, where) - (ddof if correction is None else correction)
    if skip_nan:
        return select(dof > 0, total / dof, np.nan)
    return total / (max(dof, 0) if isinstance(dof, int | float) else np.maximum(dof, 0))


def _implement_dispersion(root: bool, skip_nan: bool) -> Any:
    def implementation(a: Any, axis: Any = None, dtype: Any = None, **kwargs: Any) -> Any:
        variance = _compute_variance(a, axis, dtype, skip_nan=skip_nan, **kwargs)
        return cast(np.sqrt(variance) if root else variance, get_real_dtype(_as_samples(a, dtype).dtype)).as_result()

    return implementation


implements(np.var)(_implement_dispersion(root=False, skip_nan=False))
implements(np.std)(_implement_dispersion(root=True, skip_nan=False))
implements(np.nanvar)(_implement_dispersion(root=False, skip_nan=True))
implements(np.nanstd)(_implement_dispersion(root=True, skip_nan=True))


@implements(np.nanmean)
def nanmean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Value:
    _check_nan_dtype(a, dtype)
    return mean(a, axis, dtype, keepdims=keepdims, where=~np.isnan(as_array(a)) & where)


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    array = as_array(a)
    axes = get_reduction_axes(array, axis)
    if weights is None:
        result = mean(array, axis, keepdims=keepdims)
        if not result.size:
            raise ZeroDivisionError(f"the average of shape {array.shape} over axis {axis} has no elements")
        total = full((), _count_samples(array, axes, keepdims, True), result.dtype)
    else:
        scale = as_array(weights)
        if scale.shape != array.shape:
            if axis is None:
                raise TypeError(f"axis must be given for weights of shape {scale.shape} and a of shape {array.shape}")
            if scale.shape != tuple(array.shape[i] for i in axes):
                raise ValueError(f"weights of shape {scale.shape} do not fit axis {axis} of shape {array.shape}")
            scale = reshape_view(scale, scale.shape + (1,) * (array.ndim - len(axes)))
            scale = np.moveaxis(scale, range(len(axes)), axes)
        array, scale = promote_arrays(as_inexact(array), scale)
        total = widen_half(scale).sum(axes, keepdims=keepdims)
        total = check_value(total, total == 0, "weights sum to zero, and cannot be normalized", ZeroDivisionError)
        result = cast((widen_half(array) * scale).sum(axes, keepdims=keepdims) / total, array.dtype).as_result()
    return (result, broadcast(total, result.shape).astype(result.dtype).as_result()) if returned else result


def _compute_vector_norm(magnitude: Value, order: Any, axes: tuple[int, ...], keepdims: bool) -> Value:
    if order == np.inf:
        return magnitude.max(axes, keepdims=keepdims, initial=0)
    if order == -np.inf:
        return magnitude.min(axes, keepdims=keepdims)
    if order == 0:
        return (magnitude != 0).sum(axes, magnitude.dtype, keepdims=keepdims)
    return (magnitude**order).sum(axes, keepdims=keepdims) ** (1 / order)


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Value:
    source = as_inexact(x)
    array = widen_half(source)
    axes = as_axes(axis, source.ndim)
    if (ord is None and (axis is None or len(axes) in (1, 2))) or (len(axes), ord) in ((1, 2), (2, "fro"), (2, "f")):
        result = np.sqrt(_square_magnitude(array).sum(axes, keepdims=keepdims))
    elif len(axes) == 1 and not isinstance(ord, str):
        result = _compute_vector_norm(abs(array), ord, axes, keepdims)
    elif len(axes) == 2 and ord in (1, -1, np.inf, -np.inf):
        sums = np.sum(abs(array), axes[abs(ord) != 1], keepdims=True)
        result = _compute_vector_norm(sums, np.copysign(np.inf, ord), axes, keepdims)
    elif len(axes) != 2 or ord not in (2, -2, "nuc"):
        raise ValueError(f"there is no norm of order {ord!r} over {len(axes)} axes")
    else:
        raise make_unsupported_error(f"the norm of order {ord!r} over {len(axes)} axes")
    return cast(result, get_real_dtype(source.dtype)).as_result()


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Value:
    array = as_array(x)
    axes = as_axes(axis, array.ndim)
    if len(axes) == 1:
        return norm(array, ord, axes, keepdims)
    result = norm(merge_axes(array, axes), ord, -1)
    return reshape_view(result, get_keepdims_shape(array, axes)) if keepdims else result


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Any, *, keepdims: bool = False, ord: Any = "fro") -> Value:
    return norm(x, ord, (-2, -1), keepdims)


def _as_observation_weights(weights: Any, name: str, observation_count: int) -> Value:
    vector = as_array(weights, F64)
    if vector.shape != (observation_count,):
        raise RuntimeError(f"{name} must have shape ({observation_count},), not {vector.shape}")
    is_fractional = name == "fweights" and vector != np.rint(vector)
    vector = check_value(vector, is_fractional, f"{name} must be integers", TypeError)
    return check_value(vector, (vector < 0) & ~as_array(is_fractional), f"{name} cannot be negative")


@implements(np.cov)
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Value:
    if (ddof := int(not bias) if ddof is None else ddof) != int(ddof):
        raise ValueError(f"ddof must be an integer, not {ddof}")
    inputs = [as_array(operand) for operand in (m, y) if operand is not None]
    if any(operand.ndim > 2 for operand in inputs):
        raise ValueError(f"cov takes arrays of at most 2 axes, not shapes {[operand.shape for operand in inputs]}")
    dtype = np.result_type(F64, *(operand.dtype for operand in inputs)) if dtype is None else validate_dtype(dtype)
    # NumPy takes a y of one row as one variable, whatever rowvar says.
    variables = [
        array if rowvar or (index and len(np.atleast_2d(array)) == 1) else array.T for index, array in enumerate(inputs)
    ]
    rows = np.concatenate([np.atleast_2d(cast(array, dtype)) for array in variables])
    if not len(rows):
        return full((0, 0), 0, F64)
    count = rows.shape[1]
    if fweights is None and aweights is None:
        centred = rows - rows.mean(1, keepdims=True)
        return np.squeeze(centred @ centred.conj().T / max(count - ddof, 0))
    frequencies = 1 if fweights is None else _as_observation_weights(fweights, "fweights", count)
    reliabilities = 1 if aweights is None else _as_observation_weights(aweights, "aweights", count)
    weights: Value = frequencies * reliabilities
    total = np.sum(weights)
    centred = cast(rows - average(rows, 1, weights, keepdims=True), dtype)
    dof = total - ddof * (1 if aweights is None else np.sum(weights * reliabilities) / total)
    return np.squeeze(centred @ (centred * weights).conj().T / np.maximum(dof, 0))


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Value:
    covariance = cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    deviation = np.sqrt(np.diagonal(covariance).real)
    result = covariance / deviation[:, None] / deviation
    if kind(result.dtype) == "c":
        return apply("complex", np.clip(result.real, -1, 1), np.clip(result.imag, -1, 1))
    return np.clip(result, -1, 1)
