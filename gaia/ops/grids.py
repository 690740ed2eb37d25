"""Convolutions, pooling, resizing and stencils. Channels come first."""

from __future__ import annotations

from typing import Any

import numpy as np

from gaia.dialects import opnode, tensorop
from gaia.dialects.elements import Shape
from gaia.frontend.values import Value, as_array, as_axes, as_inexact, as_shape, emit, promote_arrays, reshape_view
from gaia.ops.eager import op


def _expand_per_axis(value: Any, count: int, name: str) -> Shape:
    values = as_shape(value)
    if len(values) not in (1, count):
        raise ValueError(f"the {name} must be one integer or {count}, not {value}")
    return values * (count // len(values))


def _normalize_padding(padding: Any, halos: list[int]) -> list[Shape]:
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ValueError(f"the padding must be 'same', 'valid' or integers, not {padding!r}")
        return [(halo // 2, halo - halo // 2) if padding == "same" else (0, 0) for halo in halos]
    entries = padding if isinstance(padding, tuple | list) else [padding]
    if len(entries) not in (1, len(halos)):
        raise ValueError(f"the padding must have one entry or {len(halos)}, not {padding}")
    return [_expand_per_axis(entry, 2, "padding of an axis") for entry in entries] * (len(halos) // len(entries))


@op
def conv(
    x: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Value:
    """Cross-correlation of [batch, channels, *space] with [filters, channels / groups, *window], in 1 to 3 dimensions.

    An entry of `padding` may be a pair (before, after). It may also be "same" or "valid".
    """
    image, filters, *biases = promote_arrays(
        *(as_array(operand) for operand in (x, weight, bias) if operand is not None)
    )
    if not 3 <= image.ndim == filters.ndim <= 5:
        raise ValueError(f"the input {image.shape} and the weight {filters.shape} must both have rank 3, 4 or 5")
    strides = _expand_per_axis(stride, image.ndim - 2, "stride")
    dilations = _expand_per_axis(dilation, image.ndim - 2, "dilation")
    halos = [(size - 1) * step for size, step in zip(filters.shape[2:], dilations, strict=True)]
    pairs = _normalize_padding(padding, halos)
    result = emit(
        tensorop.ConvOp, image, filters, padding=sum(pairs, ()), strides=strides, dilations=dilations, groups=groups
    )
    return result + reshape_view(biases[0], biases[0].shape + (1,) * len(strides)) if biases else result


@op
def conv2d(
    x: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Value:
    """`conv` on NCHW images."""
    if np.ndim(x) != 4:
        raise ValueError(f"conv2d takes images of rank 4, not of shape {np.shape(x)}")
    return conv(x, weight, bias, stride, padding, dilation, groups)


def _emit_pool(kind: str, image: Value, window: Any, stride: Any, padding: Any) -> Value:
    sizes = _expand_per_axis(window, 2, "window") + _expand_per_axis(window if stride is None else stride, 2, "stride")
    names = ("kh", "kw", "stride_h", "stride_w", "pad_h", "pad_w")
    properties = dict(zip(names, sizes + _expand_per_axis(padding, 2, "padding"), strict=True))
    return emit(opnode.Pool2dOp, image, kind=kind, **properties)  # type: ignore[arg-type]


@op
def max_pool2d(x: Any, window: Any, stride: Any = None, padding: Any = 0) -> Value:
    """The largest of each window of an NCHW image. The stride is the window by default; padding never wins."""
    return _emit_pool("max", as_array(x), window, stride, padding)


@op
def avg_pool2d(x: Any, window: Any, stride: Any = None, padding: Any = 0) -> Value:
    """The mean of each window of an NCHW image. The stride is the window by default; padding counts as zeros."""
    return _emit_pool("average", as_inexact(x), window, stride, padding)


@op
def resize2d(x: Any, size: Any) -> Value:
    """An NCHW image at the `size` (height, width), by nearest neighbour: source = destination x old // new."""
    height, width = _expand_per_axis(size, 2, "size")
    return emit(opnode.Resize2dOp, as_array(x), h_out=height, w_out=width)


@op
def stencil(
    x: Any, kind: str = "laplacian", axis: int = -1, *, halo: int = 1, boundary: str = "zeros", velocity: Any = None
) -> Value:
    """A finite difference over `halo` neighbours on each side, at unit spacing; outside: "zeros", "clamp" or "wrap".

    "laplacian" is the second derivative, "divergence" the first, and "advection" -velocity x the upwind first.
    """
    array = as_inexact(x)
    operands = [array] if velocity is None else promote_arrays(array, velocity)
    (axis,) = as_axes(axis, array.ndim)
    return emit(opnode.StencilOp, *operands, kind=kind, axis=axis, halo=halo, boundary=boundary)
