"""Index expressions over shapes: linear indices, coordinates, and the guards that keep them in bounds."""

from collections.abc import Sequence
from math import prod

from gaia.dialects.elements import get_row_major_strides
from gaia.dialects.index.expression import ZERO, Index, IndexLike, as_index, sum_weighted

type Guard = Index
"""The condition that an expression is not negative. A predicate is a sequence of guards that must all hold."""


def at_least(index: IndexLike, bound: IndexLike) -> Guard:
    return as_index(index) - bound


def less_than(index: IndexLike, bound: IndexLike) -> Guard:
    return as_index(bound) - 1 - index


def in_bounds_guards(indices: Sequence[IndexLike], shape: Sequence[IndexLike]) -> list[Guard]:
    """Returns the guards under which `indices` are in bounds for `shape`."""
    pairs = zip(indices, shape, strict=True)
    return [guard for index, size in pairs for guard in (at_least(index, 0), less_than(index, size))]


def linearize(indices: Sequence[IndexLike], shape: Sequence[int]) -> Index:
    """Returns the row-major linear index of `indices` in `shape`."""
    return sum_weighted(zip(map(as_index, indices), get_row_major_strides(shape), strict=True))


def delinearize(linear_index: IndexLike, shape: Sequence[int]) -> tuple[Index, ...]:
    """Returns the coordinates of a row-major linear index. An overflow shows in the outermost axis longer than 1."""
    indices: list[Index] = []
    is_outermost = True
    for size, stride in zip(shape, get_row_major_strides(shape), strict=True):
        if size <= 1 or stride == 0:
            indices.append(ZERO)
            continue
        quotient = as_index(linear_index) // stride
        indices.append(quotient if is_outermost else quotient % size)
        is_outermost = False
    return tuple(indices)


def reshape_indices(indices: Sequence[Index], shape: Sequence[int], new_shape: Sequence[int]) -> tuple[Index, ...]:
    """Maps `indices` in `shape` to coordinates in `new_shape`. An axis that both shapes share keeps its index."""
    if 0 in shape:
        return (ZERO,) * len(new_shape)
    result: list[Index] = []
    start = 0
    for stop in range(1, len(shape) + 1):
        size = prod(shape[start:stop])
        new_start = len(result)
        candidates = range(new_start, len(new_shape) + 1)
        new_stop = next((new_stop for new_stop in candidates if prod(new_shape[new_start:new_stop]) == size), None)
        if new_stop is not None:
            result += delinearize(linearize(indices[start:stop], shape[start:stop]), new_shape[new_start:new_stop])
            start = stop
    return (*result, *[ZERO] * (len(new_shape) - len(result)))
