"""Float sums and products on pairs that cannot overflow, for functions that combine whole arrays in a tree."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gaia.dialects.elements import I64, DType, kind
from gaia.frontend.values import Value
from gaia.frontend.values import where as select


@dataclass(frozen=True)
class Encoding:
    """`combine` applies a ufunc to encoded arrays, which may have one more trailing axis than the decoded ones."""

    encode: Callable[[Value], Value]
    combine: Callable[[Value, Value], Value]
    decode: Callable[[Value], Value]


def _normalize(value: Value, exponent: Value | int = 0) -> Value:
    """`value * 2**exponent`, as pairs of a mantissa and an exponent."""
    mantissa, shift = np.frexp(value)
    return np.stack([mantissa, shift.astype(value.dtype) + exponent], -1)


def choose_encoding(ufunc: np.ufunc, dtype: DType, term_count: int) -> Encoding:
    """An encoding in which `ufunc` stays in range on up to `term_count` elements of `dtype`, in any order."""
    if ufunc is np.multiply and kind(dtype) == "f":
        return Encoding(
            _normalize,
            lambda x, y: _normalize(x[..., 0] * y[..., 0], x[..., 1] + y[..., 1]),
            lambda pairs: np.ldexp(pairs[..., 0], pairs[..., 1].astype(I64)),
        )
    if ufunc is np.add and kind(dtype) == "f":
        headroom = 2.0 ** (term_count.bit_length() + 1)
        return Encoding(
            lambda x: np.stack([x, x * (1 / headroom)], -1),
            ufunc,
            lambda pairs: select(np.isfinite(pairs[..., 0]), pairs[..., 0], pairs[..., 1] * headroom),
        )
    return Encoding(lambda x: x, ufunc, lambda x: x)
