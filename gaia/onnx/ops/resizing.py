"""Resizing and sampling images."""

from __future__ import annotations

from collections.abc import Callable
from math import floor
from typing import Any

import numpy as np

from gaia.dialects.elements import I64, Array, get_value_range, kind
from gaia.frontend.values import Value, as_array
from gaia.graphs import resizing
from gaia.graphs.indexing import align_to_axis, take
from gaia.onnx.ops.table import to_static, translates

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda points: np.ceil(points - 0.5),
    "round_prefer_ceil": lambda points: np.floor(points + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _compute_source_coordinates(
    transformation: str, size: int, output_size: int, scale: float, region: tuple[float, float]
) -> Array:
    """Return the input coordinate of each of `output_size` elements, on an axis of `size` input elements."""
    positions: Array = np.arange(output_size, dtype=float)
    exact_size = size * scale
    centers: Array = (positions + 0.5) / scale - 0.5
    fractions: Array | None = positions / (output_size - 1) if output_size > 1 else None
    match transformation:
        case "half_pixel":
            return centers
        case "half_pixel_symmetric":
            return centers + size / 2 * (1 - output_size / exact_size)
        case "pytorch_half_pixel":
            return centers if output_size > 1 else positions
        case "tf_half_pixel_for_nn":
            return centers + 0.5
        case "asymmetric":
            return positions / scale
        case "align_corners":
            return positions if fractions is None else fractions * (size - 1)
        case "tf_crop_and_resize":
            start, stop = region
            return (start + (stop - start) * (positions + 0.5 if fractions is None else fractions)) * (size - 1)
    raise ValueError(f"unknown coordinate transformation {transformation!r}")


def _compute_sizes_and_scales(input_sizes: list[int], scales: Any, sizes: Any, policy: str) -> list[tuple[int, float]]:
    """Return the output size and the scale of each axis."""
    if not sizes:
        return [
            (floor(np.float32(size) * np.float32(scale)), scale)
            for size, scale in zip(input_sizes, scales, strict=True)
        ]
    ratios = [new / size for new, size in zip(sizes, input_sizes, strict=True)]
    if policy == "stretch":
        return list(zip(sizes, ratios, strict=True))
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(floor(size * scale + 0.5), scale) for size in input_sizes]


def _resize_axes(
    x: Value,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    mode: str,
    coordinate_transformation_mode: str = "asymmetric",
    nearest_mode: str | None = None,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    axes: Any = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    """The defaults give the semantics of the opsets before 11."""
    axes = axes or range(x.ndim)
    result = as_array(x)
    is_crop = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = np.reshape(to_static(roi), (2, -1)).T if is_crop else [(0, 1)] * len(axes)
    extents = _compute_sizes_and_scales(
        [x.shape[axis] for axis in axes], to_static(scales), to_static(sizes), keep_aspect_ratio_policy
    )
    is_outside: Any = False
    for axis, (output_size, scale), region in zip(axes, extents, regions, strict=True):
        size = x.shape[axis]
        # A scale such as 1/3 is not exact, and a point that it puts next to an element must not round past it.
        points = _compute_source_coordinates(coordinate_transformation_mode, size, output_size, scale, region).round(9)
        if is_crop:
            is_outside = is_outside | align_to_axis((points < 0) | (points > size - 1), axis, x.ndim)
        if output_size == size and np.array_equal(points, np.arange(size)):
            continue
        if mode == "nearest":
            rounding = _ROUNDINGS[nearest_mode or ("ceil" if scale < 1 else "floor")]
            result = take(result, rounding(points).clip(0, size - 1).astype(I64), axis)
        else:
            kernel = {"linear": resizing.LINEAR_KERNEL, "cubic": resizing.make_cubic_kernel(cubic_coeff_a)}[mode]
            stretch = max(1 / scale, 1) if antialias else 1
            result = resizing.resample_axis(result, axis, points, kernel, stretch, bool(exclude_outside))
    return _round_to_dtype(np.where(is_outside, extrapolation_value, result) if is_crop else result, x)


def _round_to_dtype(result: Value, like: Value) -> Value:
    is_fractional = kind(result.dtype) == "f" and kind(like.dtype) in "iu"
    return (np.clip(np.rint(result), *get_value_range(like.dtype)) if is_fractional else result).astype(like.dtype)


@translates("Resize")
def resize(x: Value, *inputs: Any, opset: int, **options: Any) -> Value:
    return _resize_axes(x, *inputs, **options) if opset > 10 else _resize_axes(x, None, *inputs, **options)


translates("Upsample")(lambda x, scales, mode: _resize_axes(x, None, scales, mode=mode))


@translates("GridSample")
def grid_sample(x: Value, grid: Value, mode: str, padding_mode: str, align_corners: int) -> Value:
    result = resizing.grid_sample(x, grid, mode.removeprefix("bi"), padding_mode, bool(align_corners))
    return result.astype(x.dtype)
