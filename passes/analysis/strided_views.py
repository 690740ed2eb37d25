"""Matches the operands that TMA can load: those whose address is affine in the axes of the node."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from gaia.dialects.elements import dtype_of, get_row_major_strides, kind, shape_of
from gaia.dialects.index import ZERO, Access, Index, extent_of, in_bounds_guards
from gaia.dialects.opnode import fused
from gaia.dialects.target import CACHE_LINE_BYTES
from gaia.passes.analysis.accesses import AccessAnalysis, Axis

TMA_ALIGNMENT_BYTES = 16
MAX_TMA_RANK = 5

_MAX_TMA_ELEMENT_STRIDE = 8


@dataclass(frozen=True)
class ViewDimension:
    """A dimension whose index is `start` plus a linear combination of axes. Outside `size`, loads return 0."""

    coefficients: Mapping[Axis, int]
    start: int
    size: int
    stride: int

    def compute_index(self, point: Mapping[Axis, Index]) -> Index:
        return sum((point[axis] * coefficient for axis, coefficient in self.coefficients.items()), ZERO + self.start)

    def filter_axes(self, axes: Sequence[Axis]) -> list[Axis]:
        return [axis for axis in axes if axis in self.coefficients]


@dataclass(frozen=True)
class StridedView:
    """A tensor as a TMA descriptor sees it. The last dimension has stride 1, and `contiguous_axis` indexes it."""

    tensor: SSAValue
    offset: int
    dimensions: tuple[ViewDimension, ...]
    contiguous_axis: Axis

    @property
    def is_cache_line_aligned(self) -> bool:
        """Whether each row starts at a cache line."""
        offsets = [self.offset, *(dimension.stride for dimension in self.dimensions[:-1])]
        return all(offset * dtype_of(self.tensor).itemsize % CACHE_LINE_BYTES == 0 for offset in offsets)

    def can_tile(self, axis: Axis, other_axes: Sequence[Axis]) -> bool:
        """Whether a TMA box can extend along `axis`, given that it may also extend along `other_axes`."""
        dimensions = [dimension for dimension in self.dimensions if axis in dimension.coefficients]
        if len(dimensions) != 1 or not 1 <= dimensions[0].coefficients[axis] <= _MAX_TMA_ELEMENT_STRIDE:
            return False
        return set(dimensions[0].filter_axes(other_axes)) <= {axis}

    def is_zero_padded(self, axis: Axis) -> bool:
        """Whether loads past the end of `axis` return 0."""
        return any(
            (dimension.coefficients, dimension.start, dimension.size) == ({axis: 1}, 0, extent_of(axis))
            for dimension in self.dimensions
        )


def get_axis_coefficients(accesses: AccessAnalysis, index: Index) -> dict[Axis, int] | None:
    """Return the coefficient of each of the node's axes in `index`, or None if `index` is not affine in them."""
    axes = {accesses.get_variable(axis).atom: axis for axis in accesses.node.body.block.args}
    if any(atom not in axes for atom, _ in index.terms):
        return None
    return {axes[atom]: coefficient for atom, coefficient in index.terms}


def find_strided_view(accesses: AccessAnalysis, value: SSAValue) -> StridedView | None:
    load = value.owner
    if not isinstance(load, fused.LoadOp) or kind(dtype_of(load.source)) == "c":
        return None
    return match_strided_view(
        accesses, load.source, shape_of(load.source), load.substitute_symbols(accesses.get_variable)
    )


def match_strided_view(
    accesses: AccessAnalysis, tensor: SSAValue, shape: Sequence[int], access: Access
) -> StridedView | None:
    """Return the view through which `access` reads `tensor`, or None if TMA cannot express it.

    A tensor axis with padding or a sliding window stays one dimension. Each other axis of the node gets its own.
    """
    if access.guards and access.guards != Access.of((), in_bounds_guards(access.indices, shape)).guards:
        return None
    dimensions = []
    linear_address = ZERO
    reduction_axes = set(accesses.node.reduction_axes)
    for index, size, stride in zip(access.indices, shape, get_row_major_strides(shape), strict=True):
        coefficients = get_axis_coefficients(accesses, index)
        is_window = (
            stride > 1
            and coefficients
            and not reduction_axes.isdisjoint(coefficients)
            and not reduction_axes.issuperset(coefficients)
        )
        if not (is_window or index.low < 0 or index.high >= size):
            linear_address += index * stride
        elif coefficients:
            dimensions.append(ViewDimension(coefficients, index.offset, size, stride))
        else:
            return None
    if (strides := get_axis_coefficients(accesses, linear_address)) is None or min(strides.values(), default=1) < 1:
        return None
    dimensions += [ViewDimension({axis: 1}, 0, extent_of(axis), stride) for axis, stride in strides.items()]
    dimensions.sort(key=lambda dimension: -dimension.stride)
    if not 2 <= len(dimensions) <= MAX_TMA_RANK or dimensions[-1].stride != 1:
        return None
    innermost = dimensions[-1]
    alignment = TMA_ALIGNMENT_BYTES // dtype_of(tensor).itemsize
    contiguous = min(innermost.coefficients, key=lambda axis: abs(innermost.coefficients[axis]))
    offsets = [linear_address.offset, innermost.start, *(dimension.stride for dimension in dimensions[:-1])]
    offsets += [coefficient for axis, coefficient in innermost.coefficients.items() if axis is not contiguous]
    if innermost.coefficients[contiguous] != 1 or any(offset % alignment for offset in offsets):
        return None
    return StridedView(tensor, linear_address.offset, tuple(dimensions), contiguous)
