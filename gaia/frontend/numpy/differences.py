"""Finite differences along an axis, and the functions that are built on them."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from gaia.dialects.elements import BOOL, F64, U64, kind
from gaia.frontend.numpy.axes import index_axis
from gaia.frontend.numpy.elementwise import implements
from gaia.frontend.trace import Known
from gaia.frontend.values import (
    Value,
    as_array,
    as_axes,
    as_inexact,
    as_operand,
    as_strong_array,
    broadcast,
    cast,
    copy_array,
    get_common_dtype,
    reshape_view,
    where,
)


def _slice_pairs(array: Value, axis: int) -> tuple[Value, Value]:
    """The later and the earlier element of each adjacent pair along `axis`."""
    return array[index_axis(axis, slice(1, None))], array[index_axis(axis, slice(None, -1))]


def _align_vector(vector: Value, axis: int, rank: int) -> Value:
    """`vector`, in the shape that broadcasts along `axis` of an array of `rank` axes."""
    return reshape_view(vector, (len(vector),) + (1,) * (rank - axis - 1))


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Value:
    if (order := operator.index(n)) < 0:
        raise ValueError(f"n must be non-negative, not {order}")
    if not order:
        return a
    array = as_array(a)
    (axis,) = as_axes(axis, array.ndim)
    if prepend is not None or append is not None:
        edge_shape = (*array.shape[:axis], 1, *array.shape[axis + 1 :])
        parts = [as_strong_array(operand) for operand in (prepend, array, append) if operand is not None]
        array = np.concatenate([part if part.ndim else broadcast(part, edge_shape) for part in parts], axis)
    for _ in range(order):
        array = (np.not_equal if array.dtype == BOOL else np.subtract)(*_slice_pairs(array, axis))
    return array


def _differentiate_uniform(samples: Value, axis: int, step: Any, edge_order: int) -> Value:
    def read(entry: int | slice) -> Value:
        return samples[index_axis(axis, entry)]

    interior = (read(slice(2, None)) - read(slice(None, -2))) / (2.0 * step)
    if edge_order == 1:
        return _assemble_derivative(samples, axis, (read(1) - read(0)) / step, interior, (read(-1) - read(-2)) / step)
    first = -1.5 / step * read(0) + 2.0 / step * read(1) - 0.5 / step * read(2)
    last = 0.5 / step * read(-3) - 2.0 / step * read(-2) + 1.5 / step * read(-1)
    return _assemble_derivative(samples, axis, first, interior, last)


def _differentiate_nonuniform(samples: Value, axis: int, steps: Value, edge_order: int) -> Value:
    """Second-order estimates are derivatives of the parabola through three adjacent samples."""

    def read(entry: int | slice) -> Value:
        return samples[index_axis(axis, entry)]

    def estimate_edge(edge: int, direction: int) -> Value:
        near = steps[edge]
        if edge_order == 1:
            return (read(edge + direction) - read(edge)) / (direction * near)
        far = steps[edge + direction]
        span = near + far
        weights = (-(near + span) / (near * span), span / (near * far), -near / (far * span))
        return direction * sum(weight * read(edge + offset * direction) for offset, weight in enumerate(weights))

    after, before = (_align_vector(spacing, axis, samples.ndim) for spacing in _slice_pairs(steps, 0))
    interior = (
        -after / (before * (before + after)) * read(slice(None, -2))
        + (after - before) / (before * after) * read(slice(1, -1))
        + before / (after * (before + after)) * read(slice(2, None))
    )
    return _assemble_derivative(samples, axis, estimate_edge(0, 1), interior, estimate_edge(-1, -1))


def _assemble_derivative(samples: Value, axis: int, first: Value, interior: Value, last: Value) -> Value:
    derivative = np.zeros_like(samples)
    for entry, part in ((slice(1, -1), interior), (0, first), (-1, last)):
        derivative[index_axis(axis, entry)] = part
    return derivative


def _compute_steps(coordinates: Value) -> Value:
    """Integer coordinates give exact differences in f64, also where they decrease or their own type would overflow."""
    if kind(coordinates.dtype) not in "iu":
        return diff(coordinates)
    unsigned = diff(cast(coordinates, U64))
    return where(np.less(*_slice_pairs(coordinates, 0)), -cast(-unsigned, F64), cast(unsigned, F64))


def _differentiate(samples: Value, axis: int, spacing: Any, edge_order: int) -> Value:
    length = samples.shape[axis]
    if length <= edge_order:
        raise ValueError(f"edge_order={edge_order} needs more than {length} elements along axis {axis}")
    if not np.ndim(spacing):
        return _differentiate_uniform(samples, axis, spacing, edge_order)
    if spacing.shape != (length,):
        raise ValueError(f"the coordinates of axis {axis} must have shape ({length},), not {spacing.shape}")
    steps = _compute_steps(spacing)
    is_uniform = (steps == steps[0]).all()
    uniform = _differentiate_uniform(samples, axis, steps[0], edge_order)
    nonuniform = _differentiate_nonuniform(samples, axis, steps, edge_order)
    if is_uniform.known is Known.NOW:
        return uniform if is_uniform else nonuniform
    return copy_array(where(is_uniform, uniform, nonuniform), "K", [samples])


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Value:
    samples = as_array(f) if as_array(f).dtype == BOOL else as_inexact(f)
    axes = as_axes(axis, samples.ndim)
    spacings = [as_operand(spacing) for spacing in varargs or (1.0,)]
    if len(spacings) == 1 and not np.ndim(spacings[0]):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"gradient got {len(spacings)} spacings for {len(axes)} axes")
    if edge_order > 2:
        raise ValueError(f"edge_order must be 1 or 2, not {edge_order}")
    derivatives = tuple(_differentiate(samples, *pair, edge_order) for pair in zip(axes, spacings, strict=True))
    return derivatives[0] if len(axes) == 1 else derivatives


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Value:
    samples = as_array(y)
    (along,) = as_axes(axis, samples.ndim)
    if x is None:
        widths = as_operand(dx)
    else:
        widths = _align_vector(diff(x), along, samples.ndim) if as_array(x).ndim == 1 else diff(x, axis=axis)
    return (widths * np.add(*_slice_pairs(samples, along)) / 2.0).sum(axis)


@implements(np.unwrap)
def unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * np.pi) -> Value:
    source = as_array(p)
    (axis,) = as_axes(axis, source.ndim)
    phases = source.astype(get_common_dtype(source, as_operand(period)))
    if kind(phases.dtype) not in "if":
        raise TypeError(f"unwrap takes signed integers or floats, not {phases.dtype}")
    jumps = diff(phases, axis=axis)
    is_integer = kind(phases.dtype) == "i"
    half_period = period // 2 if is_integer else period / 2
    wrapped = (jumps - -half_period) % period + -half_period
    # A jump of exactly half a period keeps its sign. An odd integer period has no such jump.
    is_tie = (wrapped == -half_period) & (jumps > 0) & (period % 2 == 0 if is_integer else True)
    is_continuous = abs(jumps) < (period / 2 if discont is None else discont)
    corrections = where(is_continuous, 0, where(is_tie, half_period, wrapped) - jumps)
    phases[index_axis(axis, slice(1, None))] += np.cumsum(corrections, axis, phases.dtype)
    return phases
