"""Keeps the images between convolutions in NHWC (channels-last) layout."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from gaia.dialects.elements import shape_of
from gaia.dialects.opnode import fused
from gaia.dialects.target import get_target
from gaia.passes.analysis.matmul import match_matmul
from gaia.passes.fusion.graph import get_host_blocks
from gaia.passes.layout import channels_last

ChannelAxes = dict[SSAValue, int]
"""The index of the channel axis of each image."""


def _get_indexing_axis(op: fused.LoadOp | fused.StoreOp, dimension: int) -> SSAValue | None:
    """Return the axis of the node that is, by itself, the index of `op` along `dimension`."""
    terms = op.access.data.indices[dimension].terms
    return next((symbol for variable, symbol in op.get_bindings() if terms == ((variable, 1),)), None)


def _find_filter_axis(node: fused.FusedOp) -> SSAValue | None:
    """Return the output channel axis if `node` is a convolution: a matmul with one M or N axis against several."""
    if not (matmul := match_matmul(node)) or matmul.batch_axes:
        return None
    filter_axes, image_axes = sorted((matmul.m_axes, matmul.n_axes), key=len)
    return filter_axes[0] if len(filter_axes) == 1 < len(image_axes) else None


def _find_channel_axes(nodes: Sequence[fused.FusedOp]) -> ChannelAxes:
    """Return the channel axes of the results of convolutions, and of the maps and pools that follow them."""
    channel_axes: ChannelAxes = {}
    for node in nodes:
        carried = (
            _get_indexing_axis(load, channel_axes[load.source])
            for load in node.iter_loads()
            if load.source in channel_axes
        )
        if axis := _find_filter_axis(node) if node.reduction_axes else next(carried, None):
            for store in node.iter_stores():
                dimensions = range(len(shape_of(store.destination)))
                channel_axes.update(
                    (store.destination, dimension)
                    for dimension in dimensions
                    if _get_indexing_axis(store, dimension) is axis
                )
    return channel_axes


def _iter_nhwc_candidates(nodes: Sequence[fused.FusedOp], images: ChannelAxes) -> Iterator[SSAValue]:
    """Yield the images that a convolution reads, and those that no consumer would have to transpose."""
    preferred = set[SSAValue]()
    excluded = set[SSAValue]()
    for node in reversed(nodes):
        candidates = [
            result for result in node.results if result in preferred or (result in images and result not in excluded)
        ]
        permutable = [
            result
            for result in candidates
            if channels_last.can_permute_in_place(result, _get_channels_last_order(result, images[result]))
        ]
        yield from permutable
        for load in (load for load in node.iter_loads() if load.source in images):
            axis = _get_indexing_axis(load, images[load.source])
            if axis in node.reduction_axes and _find_filter_axis(node):
                preferred.add(load.source)
            elif _is_sliding_window(node, load) or not all(
                store.destination in permutable or _is_innermost_axis(store, axis) for store in node.iter_stores()
            ):
                excluded.add(load.source)


def _is_innermost_axis(store: fused.StoreOp, axis: SSAValue | None) -> bool:
    shape = shape_of(store.destination)
    return any(
        _get_indexing_axis(store, dimension) is axis and prod(shape[dimension + 1 :]) == 1
        for dimension in range(len(shape))
    )


def _is_sliding_window(node: fused.FusedOp, load: fused.LoadOp) -> bool:
    """A depthwise convolution shares loads between neighboring pixels, so it needs those contiguous."""
    return bool(node.reduction_axes) and any(len(index.terms) > 1 for index in load.access.data.indices)


def _get_channels_last_order(tensor: SSAValue, channel_dimension: int) -> channels_last.Permutation:
    return (
        *(dimension for dimension in range(len(shape_of(tensor))) if dimension != channel_dimension),
        channel_dimension,
    )


@dataclass(frozen=True)
class ChooseLayoutsPass(ModulePass):
    """Gives NHWC layout to the results of `opnode.fused` convolutions, and to tensors computed from them.

    It runs before `fuse-barriers`, which then collapses the axes that have become adjacent. Function arguments and
    results are unchanged, and so is everything on a target without asynchronous copies.
    """

    name = "choose-layouts"

    target: str

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for block in get_host_blocks(op) if get_target(self.target).has_async_copy else ():
            nodes = [node for node in block.ops if isinstance(node, fused.FusedOp)]
            if images := _find_channel_axes(nodes):
                for tensor in list(_iter_nhwc_candidates(nodes, images)):
                    if (order := _get_channels_last_order(tensor, images[tensor])) != tuple(sorted(order)):
                        channels_last.permute_in_place(tensor, order)
