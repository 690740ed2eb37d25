"""`np.einsum`, as matrix products between transposes and reshapes."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations
from math import prod
from string import ascii_lowercase, ascii_uppercase
from typing import Any

import numpy as np

from gaia.dialects.elements import DType
from gaia.frontend.registry import Topic
from gaia.frontend.values import Value, as_strong_array, broadcast, promote_arrays, reshape_view

_LETTERS = ascii_uppercase + ascii_lowercase
_FIRST_ELLIPSIS_LABEL = 0x100
"""The axes of an ellipsis are named by the characters from here on, counted from the end."""


@dataclass
class EinsumTerm:
    array: Value
    labels: str

    def group_axes(self, *groups: str) -> Value:
        """The array, with its axes transposed to the order of `groups` and each group merged into one axis."""
        sizes = dict(zip(self.labels, self.array.shape, strict=True))
        ordered = np.transpose(self.array, [self.labels.index(label) for label in "".join(groups)])
        return reshape_view(ordered, [prod(sizes[label] for label in group) for group in groups])

    def reduce_to_labels(self, needed: str) -> EinsumTerm:
        """Take the diagonal of each repeated label, and sum over the labels that are not in `needed`."""
        array = self.array
        labels = self.labels
        while repeated := next((label for label in labels if labels.count(label) > 1), None):
            first, second = labels.index(repeated), labels.rindex(repeated)
            array = array.diagonal(0, first, second)
            array.writeable = self.array.writeable
            labels = labels[:first] + labels[first + 1 : second] + labels[second + 1 :] + repeated
        if summed := tuple(axis for axis, label in enumerate(labels) if label not in needed):
            array = np.sum(array, summed, array.dtype)
        return EinsumTerm(array, "".join(label for label in labels if label in needed))


def _normalize_arguments(operands: tuple[Any, ...]) -> tuple[str, list[Any]]:
    """The subscripts and the arrays, from the string form or the sublist form of `np.einsum`."""
    if isinstance(operands[0], str):
        return operands[0].replace(" ", ""), list(operands[1:])

    def format_subscripts(axes: Any) -> str:
        return "".join("..." if axis is Ellipsis else _LETTERS[axis] for axis in axes)

    output = f"->{format_subscripts(operands[-1])}" if len(operands) % 2 else ""
    return ",".join(map(format_subscripts, operands[1::2])) + output, list(operands[:-1:2])


def _expand_ellipsis(labels: str, ellipsis_rank: int) -> str:
    if any(label not in _LETTERS for label in labels.replace("...", "", 1)):
        raise ValueError(f"'{labels}' is not a valid list of einsum subscripts")
    return labels.replace("...", "".join(chr(_FIRST_ELLIPSIS_LABEL + axis) for axis in reversed(range(ellipsis_rank))))


def _parse_subscripts(subscripts: str, arrays: list[Value]) -> tuple[list[EinsumTerm], str, dict[str, int]]:
    inputs, arrow, output = subscripts.partition("->")
    if len(label_lists := inputs.split(",")) != len(arrays):
        raise ValueError(f"'{subscripts}' has {len(label_lists)} operands, but {len(arrays)} were given")
    terms = [
        EinsumTerm(x, _expand_ellipsis(labels, x.ndim + 3 - len(labels)))
        for x, labels in zip(arrays, label_lists, strict=True)
    ]
    sizes: dict[str, int] = {}
    for term in terms:
        if len(term.labels) != term.array.ndim:
            raise ValueError(f"'{subscripts}' does not fit an operand of shape {term.array.shape}")
        if len(set(zip(term.labels, term.array.shape, strict=True))) != len(set(term.labels)):
            raise ValueError(f"a repeated subscript of '{subscripts}' has two sizes in shape {term.array.shape}")
        for label, size in zip(term.labels, term.array.shape, strict=True):
            (sizes[label],) = np.broadcast_shapes(sizes.get(label, 1), size)
    if not arrow:
        output = "..." + "".join(label for label in _LETTERS if inputs.count(label) == 1)
    ellipsis_rank = sum(label not in _LETTERS for label in sizes)
    if ellipsis_rank and "..." not in output:
        raise ValueError(f"the output of '{subscripts}' needs an ellipsis")
    output = _expand_ellipsis(output, ellipsis_rank)
    if len(set(output)) != len(output) or not set(output) <= set(sizes):
        raise ValueError(f"each output subscript of '{subscripts}' must be an input's, and appear once")
    return (
        [EinsumTerm(broadcast(t.array, tuple(sizes[label] for label in t.labels)), t.labels) for t in terms],
        output,
        sizes,
    )


def _contract_pair(left: EinsumTerm, right: EinsumTerm, needed: str, sizes: dict[str, int]) -> EinsumTerm:
    left, right = left.reduce_to_labels(needed + right.labels), right.reduce_to_labels(needed + left.labels)
    shared = [label for label in left.labels if label in right.labels]
    batch, summed = ("".join(label for label in shared if (label in needed) == kept) for kept in (True, False))
    rows, columns = ("".join(label for label in term.labels if label not in shared) for term in (left, right))
    if summed and (rows or columns):
        result = left.group_axes(*batch, rows, summed) @ right.group_axes(*batch, summed, columns)
    else:
        # With no operand used twice, this is a product of elements, and fuses as one.
        result = left.group_axes(*batch, *rows, *[""] * len(columns), *summed)
        result = result * right.group_axes(*batch, *[""] * len(rows), *columns, *summed)
        result = np.sum(result, tuple(range(-len(summed), 0)), result.dtype) if summed else result
    labels = batch + rows + columns
    return EinsumTerm(reshape_view(result, [sizes[label] for label in labels]), labels)


@Topic("Products")(np.einsum)
def einsum(*operands: Any, dtype: DType | None = None, casting: str = "safe", optimize: Any = False) -> Value:
    """`optimize` is ignored: the cheapest pair of operands is always contracted first."""
    subscripts, inputs = _normalize_arguments(operands)
    arrays = [as_strong_array(operand) for operand in inputs]
    arrays = (
        promote_arrays(*arrays)
        if dtype is None
        else [array.astype(dtype, casting=casting, copy=False) for array in arrays]
    )
    terms, output, sizes = _parse_subscripts(subscripts, arrays)

    def estimate_cost(pair: tuple[int, int]) -> tuple[bool, int]:
        first, second = (set(terms[index].labels) for index in pair)
        return first.isdisjoint(second), prod(sizes[label] for label in first | second)

    while len(terms) > 1:
        first, second = min(combinations(range(len(terms)), 2), key=estimate_cost)
        right, left = terms.pop(second), terms.pop(first)
        terms.insert(first, _contract_pair(left, right, output + "".join(term.labels for term in terms), sizes))
    result = terms[0].reduce_to_labels(output).group_axes(*output)
    if len(arrays) > 1:
        result.storage.is_order_known = False
    return result.as_result()
