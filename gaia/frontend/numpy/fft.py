"""`np.fft`. Every transform is one along the last axis, between views."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gaia.dialects import opnode
from gaia.dialects.elements import C64, C128, F64, get_real_dtype, kind
from gaia.frontend.registry import Topic
from gaia.frontend.values import Value, as_array, as_axes, as_inexact, as_shape, cast, copy_array, emit, iota, where

implements = Topic("Fourier transforms")

_SCALING = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}
"""The power of the length that the forward transform is divided by."""

Transform = Callable[[Value, int, Any], Value]


def _pad_or_truncate(rows: Value, length: int) -> Value:
    missing = length - rows.shape[-1]
    return np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, missing)]) if missing > 0 else rows[..., :length]


def _emit_fft(rows: Value, length: int, norm: Any, inverse: bool, real: bool = False) -> Value:
    dtype = C128 if get_real_dtype(as_inexact(rows).dtype) == F64 else C64
    rows = _pad_or_truncate(rows, length // 2 + 1 if real and inverse else length)
    rows = cast(rows, get_real_dtype(dtype) if real and not inverse else dtype)
    result = emit(opnode.FftOp, rows, inverse=inverse or None, real=length if real else None)
    if power := _SCALING[norm]:
        result *= float(length) ** (power if inverse else -power)
    return result


def _fft(rows: Value, length: int, norm: Any) -> Value:
    return _emit_fft(rows, length, norm, inverse=False)


def _ifft(rows: Value, length: int, norm: Any) -> Value:
    return _emit_fft(rows, length, norm, inverse=True)


def _rfft(rows: Value, length: int, norm: Any) -> Value:
    if np.iscomplexobj(rows):
        raise TypeError(f"a real transform cannot take {rows.dtype}")
    return _emit_fft(rows, length, norm, inverse=False, real=True)


def _irfft(rows: Value, length: int, norm: Any) -> Value:
    return _emit_fft(rows, length, norm, inverse=True, real=True)


def _invert_norm(norm: Any) -> str:
    return {0: "forward", 0.5: "ortho", 1: "backward"}[_SCALING[norm]]


def _hfft(rows: Value, length: int, norm: Any) -> Value:
    return _irfft(np.conj(rows), length, _invert_norm(norm))


def _ihfft(rows: Value, length: int, norm: Any) -> Value:
    return np.conj(_rfft(rows, length, _invert_norm(norm)))


def _transform_axis(transform: Transform, a: Any, n: Any, axis: int, norm: Any) -> Value:
    rows = np.moveaxis(as_array(a), axis, -1)
    is_half_spectrum = transform in (_irfft, _hfft)
    length = operator.index(n) if n is not None else 2 * rows.shape[-1] - 2 if is_half_spectrum else rows.shape[-1]
    if length < 1:
        raise ValueError(f"Invalid number of FFT data points ({length}) specified.")
    if norm not in _SCALING:
        raise ValueError(f"the norm must be 'backward', 'ortho' or 'forward', not {norm!r}")
    return copy_array(np.moveaxis(transform(rows, length, norm), -1, axis))


def _implement_1d(transform: Transform) -> Any:
    return lambda a, n=None, axis=-1, norm=None: _transform_axis(transform, a, n, axis, norm)


def _implement_nd(last: Transform, others: Transform, default_axes: Any) -> Any:
    def implementation(a: Any, s: Any = None, axes: Any = default_axes, norm: Any = None) -> Value:
        array = as_array(a)
        if axes is None:
            axes = range(array.ndim) if s is None else range(-len(s), 0)
        axes = [as_axes(axis, array.ndim)[0] for axis in as_shape(axes)]
        lengths = (
            [None] * len(axes)
            if s is None
            else [array.shape[x] if n == -1 else n for n, x in zip(s, axes, strict=True)]
        )
        steps = list(zip([others] * (len(axes) - 1) + [last], lengths, axes, strict=False))
        # An inverse starts with the axis that a forward transform ends with, so that the two can share a kernel.
        in_order = last is _irfft or (last is _ifft and len(set(axes)) == len(axes))
        for transform, length, axis in steps if in_order else reversed(steps):
            array = _transform_axis(transform, array, length, axis, norm)
        return array

    return implementation


for _name, _last, _others in (
    ("fft", _fft, _fft),
    ("ifft", _ifft, _ifft),
    ("rfft", _rfft, _fft),
    ("irfft", _irfft, _ifft),
):
    implements(getattr(np.fft, _name))(_implement_1d(_last))
    implements(getattr(np.fft, f"{_name}2"))(_implement_nd(_last, _others, (-2, -1)))
    implements(getattr(np.fft, f"{_name}n"))(_implement_nd(_last, _others, None))
implements(np.fft.hfft)(_implement_1d(_hfft))
implements(np.fft.ihfft)(_implement_1d(_ihfft))


def _implement_shift(direction: int) -> Callable[..., Value]:
    def shift_halves(x: Any, axes: Any = None) -> Value:
        array = as_array(x)
        axes = range(array.ndim) if axes is None else as_shape(axes)
        return np.roll(array, [direction * (array.shape[axis] // 2) for axis in axes], tuple(axes))

    return shift_halves


implements(np.fft.fftshift)(_implement_shift(1))
implements(np.fft.ifftshift)(_implement_shift(-1))


def _as_window_length(n: Any) -> int:
    if kind(as_array(n).dtype) not in "biu" or (length := operator.index(n)) < 0:
        raise ValueError(f"n must be a non-negative integer, not {n!r}")
    return length


@implements(np.fft.fftfreq)
def fftfreq(n: Any, d: Any = 1.0) -> Value:
    length = _as_window_length(n)
    cycles = iota(length)
    return where(2 * cycles < length, cycles, cycles - length) * (1.0 / (length * d))


@implements(np.fft.rfftfreq)
def rfftfreq(n: Any, d: Any = 1.0) -> Value:
    length = _as_window_length(n)
    return iota(length // 2 + 1) * (1.0 / (length * d))
