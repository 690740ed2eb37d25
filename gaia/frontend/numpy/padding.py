"""`np.pad`. Each mode but `constant` joins slices of the array, so that no index has to be checked."""

from __future__ import annotations

from typing import Any

import numpy as np

from gaia.dialects import tensorop
from gaia.frontend.numpy.axes import index_axis
from gaia.frontend.numpy.checks import convert_elements
from gaia.frontend.registry import Topic, call, make_unsupported_error
from gaia.frontend.values import Value, as_array, as_strong_array, broadcast, cast, constant, copy_array, emit

implements = Topic("Shapes and views")

_STATISTICS: dict[str, Any] = {"maximum": np.max, "minimum": np.min, "mean": np.mean, "median": np.median}
_OPTIONS = {
    **dict.fromkeys(("empty", "edge", "wrap")),
    **dict.fromkeys(("reflect", "symmetric"), "reflect_type"),
    **dict.fromkeys(_STATISTICS, "stat_length"),
    "constant": "constant_values",
    "linear_ramp": "end_values",
}
"""Each mode, and the one option that it takes."""


def _pad_with(array: Value, value: Value, widths: Any) -> Value:
    # NumPy assigns the value as one of its own scalars.
    value = cast(convert_elements(as_strong_array(value.as_result()), array.dtype), array.dtype)
    before, after = (tuple(pair[side] for pair in widths) for side in (0, 1))
    return emit(tensorop.PadOp, array, value, before=before, after=after) if any(before + after) else array


def _pad_constant(array: Value, widths: Any, values: Value) -> Value:
    if not values.ndim:
        return _pad_with(array, values, widths)
    pairs = broadcast(values, (array.ndim, 2))
    for axis, side in np.ndindex(array.ndim, 2):
        side_widths = np.zeros((array.ndim, 2), int)
        side_widths[axis, side] = widths[axis][side]
        array = _pad_with(array, pairs[axis, side], side_widths.tolist())
    return array


def _take_margin(array: Value, axis: int, sources: Any) -> Value:
    """The elements at `sources` along `axis`."""
    steps = set(np.diff(sources).tolist()) or {1}
    if len(steps) > 1:
        return np.take(array, constant(sources), axis)
    step = steps.pop()
    first = int(sources[0])
    part = array[(slice(None),) * axis + (slice(first, None, step or 1),)]
    part = part[(slice(None),) * axis + (slice(len(sources) if step else 1),)]
    return broadcast(part, (*array.shape[:axis], len(sources), *array.shape[axis + 1 :]))


def _compute_margin(array: Value, axis: int, side: int, width: int, mode: str, option: Any) -> Value:
    """The padding of `width` elements along `axis`: before `array` if `side` is 0, and after it if `side` is 1."""
    size = array.shape[axis]
    edge = _take_margin(array, axis, [side * (size - 1)])
    if mode == "linear_ramp":
        ramp = call(np.linspace, option or 0, edge.squeeze(axis), width, False, dtype=array.dtype, axis=axis)
        return np.flip(ramp, axis) if side else ramp
    if mode in _STATISTICS:
        length = size if option is None else min(round(option), size)
        if length < 0:
            raise ValueError(f"stat_length must be non-negative, not {option}")
        ends = slice(size - length, None) if side else slice(length)
        value = _STATISTICS[mode](array[index_axis(axis, ends)], axis, keepdims=True)
        value = cast(np.rint(value) if value.dtype != array.dtype else value, array.dtype)
        return _take_margin(value, axis, [0] * width)
    positions = np.pad(np.arange(size), width, mode)  # type: ignore[call-overload]
    margin = _take_margin(array, axis, positions[-width:] if side else positions[:width])
    return 2 * edge - margin if option == "odd" else margin


def _pad_axis(array: Value, axis: int, widths: list[int], mode: str, options: Any) -> Value:
    if not (size := array.shape[axis]):
        raise ValueError(f"cannot extend the empty axis {axis} with mode '{mode}'")
    # An odd reflection that is wider than the array goes on from the new edges.
    max_step = max(size - (mode == "reflect"), 1) if options[0] == "odd" else max(widths)
    while any(widths):
        steps = [min(width, max_step) for width in widths]
        head, tail = ([_compute_margin(array, axis, n, steps[n], mode, options[n])] if steps[n] else [] for n in (0, 1))
        array = np.concatenate([*head, array, *tail], axis)
        widths = np.subtract(widths, steps).tolist()
    return array


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Value:
    result = as_array(array)
    if isinstance(pad_width, dict):
        by_axis = {range(result.ndim)[axis]: width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(result.ndim)]
    widths = np.broadcast_to(np.asarray(pad_width), (result.ndim, 2))
    if widths.dtype.kind != "i":
        raise TypeError(f"pad_width must be signed integers, not {widths.dtype}")
    if (widths < 0).any():
        raise ValueError(f"pad_width must be non-negative, not {pad_width}")
    if callable(mode):
        raise make_unsupported_error(f"numpy.pad with mode {mode!r}")
    if mode not in _OPTIONS:
        raise ValueError(f"mode {mode!r} is not supported")
    option = options.pop(_OPTIONS[mode] or "", 0 if mode in ("constant", "empty") else None)
    if options:
        raise ValueError(f"mode '{mode}' does not take {', '.join(options)}")
    if mode in ("constant", "empty"):
        # A float is rounded on the host, so that an f32 program takes no f64 argument.
        values = as_array(option, result.dtype if result.dtype.kind == "f" else None)
        return copy_array(_pad_constant(result, widths.tolist(), values))
    pairs = np.broadcast_to(np.asarray(option), (result.ndim, 2)).tolist()
    for axis in np.flatnonzero(widths.any(1)).tolist():
        result = _pad_axis(result, axis, widths[axis].tolist(), mode, pairs[axis])
    return copy_array(result)
