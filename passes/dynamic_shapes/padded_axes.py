"""The padding layout of an axis: where its elements lie within its capacity.

They usually come first, with the padding after them. A reshape that merges two padded axes leaves the padding of the
inner one between the elements, so an axis is a mixed-radix number, each digit of which has a size and a capacity.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod

from gaia.dialects.elements import Shape

type TracedSize = tuple[int, ...]
"""The value of one integer in each trace. The first trace is at the capacity, and the last is the current call."""

type PaddedAxis = tuple[TracedSize, ...]
"""The digits, outermost first. Only the first can be a constant."""


def is_dynamic_size(size: TracedSize) -> bool:
    return len(set(size)) > 1


def is_dynamic_axis(axis: PaddedAxis) -> bool:
    """Whether the size of `axis` is known only at run time."""
    return any(map(is_dynamic_size, axis))


def get_capacities(sizes: Iterable[TracedSize]) -> Shape:
    return tuple(size[0] for size in sizes)


def divide_exactly(size: TracedSize, factor: TracedSize) -> TracedSize | None:
    pairs = list(zip(size, factor, strict=True))
    return tuple(x // y for x, y in pairs) if all(y and x % y == 0 for x, y in pairs) else None


def normalize_axis(digits: Iterable[TracedSize]) -> PaddedAxis:
    """Return the canonical form of an axis, in which a constant digit is merged into the one before it."""
    axis: list[TracedSize] = []
    for digit in digits:
        if axis and not is_dynamic_size(digit):
            axis[-1] = tuple(size * digit[0] for size in axis[-1])
        elif set(digit) != {1}:
            axis.append(digit)
    return tuple(axis)


def compact_axis(axis: PaddedAxis) -> PaddedAxis:
    """Return `axis` with all of its padding at the end."""
    return normalize_axis([tuple(map(prod, zip(*axis, strict=True)))]) if axis else ()


def factor_size(size: TracedSize, symbols: Sequence[TracedSize]) -> list[TracedSize] | None:
    """Return factors of `size`: some of `symbols`, and last a constant. Return None if there are no such factors."""
    factors: list[TracedSize] = []
    for symbol in symbols:
        while is_dynamic_size(size) and (quotient := divide_exactly(size, symbol)):
            factors = [*factors, symbol]
            size = quotient
    return None if is_dynamic_size(size) else [*factors, size]


def reshape_axes(axes: Sequence[PaddedAxis], shape: Sequence[TracedSize]) -> tuple[PaddedAxis, ...] | None:
    """Return the axes after a reshape to `shape`, or None unless it is valid on the padded tensor.

    It is valid if it splits off only constant, innermost factors of a digit.
    """
    digits = list(normalize_axis(digit for axis in axes for digit in axis))
    result_axes = list[PaddedAxis]()
    for size in reversed(shape):
        axis_digits: list[TracedSize] = []
        while set(size) != {1}:
            if digits and (quotient := divide_exactly(size, digits[-1])):
                axis_digits = [digits.pop(), *axis_digits]
                size = quotient
            elif digits and not is_dynamic_size(size) and (quotient := divide_exactly(digits[-1], size)):
                digits[-1] = quotient
                axis_digits = [size, *axis_digits]
                size = (1,)
            else:
                return None
        result_axes.insert(0, normalize_axis(axis_digits))
    return tuple(result_axes)
