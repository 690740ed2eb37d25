"""Passes strided device arrays to a program that takes dense tensors, through gather and scatter programs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp

from gaia.dialects.elements import tensor_type
from gaia.dialects.operation import as_attribute
from gaia.dialects.program import UPDATES_ATTRIBUTE
from gaia.dialects.tensorop.movement import PlaceOp, StridedOp
from gaia.runtime.arrays import ArrayLayout, get_flat_span
from gaia.runtime.device import Launcher


def _build_copy_module(layout: ArrayLayout, *, scatter: bool) -> ModuleOp:
    flat = tensor_type((layout.span_length,), layout.dtype)
    shaped = tensor_type(layout.shape, layout.dtype)
    function = FuncOp("main", ([flat, shaped], [flat]) if scatter else ([flat], [shaped]))
    block = function.body.block
    result = function.function_type.outputs.data[0]
    op = (PlaceOp if scatter else StridedOp).of(*block.args, to=result, offset=layout.offset, strides=layout.strides)
    block.add_ops([op, ReturnOp(op)])
    if scatter:
        function.attributes[UPDATES_ATTRIBUTE] = as_attribute((0,))
    return ModuleOp([function])


def make_strided_launcher(
    examples: Sequence[Any],
    strided: Mapping[int, ArrayLayout],
    updated_indices: Sequence[int],
    make_dense_launcher: Callable[[Sequence[Any]], Launcher],
    make_copy_launcher: Callable[[ModuleOp, Sequence[Any]], Launcher],
) -> Launcher:
    """Return a launcher for `examples`. `strided` has the layout of each strided argument, by index."""
    gathers = {}
    scatters = {}
    dense = list(examples)
    for index, layout in strided.items():
        span = get_flat_span(examples[index], layout)
        gathers[index] = make_copy_launcher(_build_copy_module(layout, scatter=False), [span])
        (dense[index],) = gathers[index](span)
        if index in updated_indices:
            scatters[index] = make_copy_launcher(_build_copy_module(layout, scatter=True), [span, dense[index]])
    launch = make_dense_launcher(dense)

    def launch_strided(*arguments: Any) -> tuple[Any, ...]:
        spans = {index: get_flat_span(arguments[index], layout) for index, layout in strided.items()}
        gathered = list(arguments)
        for index, gather in gathers.items():
            (gathered[index],) = gather(spans[index])
        results = launch(*gathered)
        for index, scatter in scatters.items():
            scatter(spans[index], gathered[index])
        return results

    return launch_strided
