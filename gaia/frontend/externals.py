"""External arrays: the traced function's arguments, and the captured arrays that become hidden arguments."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from xdsl.ir import SSAValue

from gaia.dialects.elements import tensor_type
from gaia.dialects.errors import GaiaError
from gaia.frontend.trace import Feed, Known, Trace
from gaia.frontend.tracer import Storage, Tracer
from gaia.frontend.views import Strided
from gaia.runtime.arrays import (
    SIGNATURES,
    ArrayLayout,
    get_address_range,
    get_array_layout,
    get_flat_span,
    get_residence,
    get_signature,
)
from gaia.runtime.device import HOST
from gaia.runtime.libraries import get_library

type Group = tuple[tuple[int, int], ...]
"""Arrays that overlap in memory, as pairs of an array's index and its offset in bytes from the first array."""


def find_overlaps(written: tuple[int, ...], *arrays: Any) -> tuple[Group, ...]:
    """The groups of overlapping `arrays` that include one of the indices in `written`."""
    extents = [get_address_range(array) for array in arrays]
    groups: list[list[int]] = []
    open_groups: dict[object, tuple[list[int], int]] = {}
    for index in sorted(range(len(arrays)), key=lambda i: extents[i][1].start):
        memory, addresses = extents[index]
        group, end = open_groups.get(memory, ([], 0))
        if addresses:
            if not group or addresses.start >= end:
                groups.append(group := [])
            group.append(index)
            open_groups[memory] = group, max(end, addresses.stop)
    starts = [addresses.start for _, addresses in extents]
    shared = (group for group in groups if len(group) > 1 and not set(group).isdisjoint(written))
    return tuple(sorted(tuple((i, starts[i] - starts[group[0]]) for i in group) for group in shared))


@dataclass
class ExternalArray:
    name: str
    """The variable that holds the array in the script."""
    array: Any
    tracer: Tracer
    argument: SSAValue

    @property
    def is_written(self) -> bool:
        return self.tracer.storage.value is not self.argument and self.tracer.writeable


@dataclass(frozen=True)
class SharedSpan:
    """An array's layout within one flat argument that spans its whole overlap group."""

    layout: ArrayLayout
    anchor: ExternalArray
    """A written member of the group, from which each call derives the address of the span."""
    anchor_layout: ArrayLayout


@dataclass(frozen=True)
class ArgumentPassing:
    """How a second trace must pass the external arrays, by index, given the writes that the first trace found."""

    spans: dict[int, SharedSpan] = field(default_factory=dict)
    direct: frozenset[int] = frozenset()
    """Strided arrays that are passed without flattening, so that the elements in their gaps are not written."""


class Externals:
    def __init__(self, trace: Trace, passing: ArgumentPassing) -> None:
        self.trace = trace
        self.passing = passing
        self.arrays: list[ExternalArray] = []
        self._storages: dict[SSAValue, Storage] = {}

    def capture(self, source: str, array: Any) -> Tracer:
        script = self.trace.script
        script.require(f"{script.bind(get_signature(array))} == {script.call(SIGNATURES[type(array)], source)}")
        return self.add(source, array, captured=True)

    def add(self, source: str, array: Any, captured: bool = False) -> Tracer:
        # Indices are stable across traces, so a second trace can refer to this name before it adds the array.
        self.trace.script.assign(name := f"a{len(self.arrays)}", source)
        script = self.trace.script
        library = get_library(array)
        residence, _, shape, byte_strides, dtype = library.get_geometry(array)
        feed, layout = self._make_feed(name, array)
        known = Known.AT_RUN_TIME
        if captured and residence == HOST and len(self.arrays) not in self.passing.spans:
            view = script.call(library.to_view, name)
            known = Known.WITH_GUARD
            feed.specialize = lambda: script.expect(view, library.to_view(array).copy())
        argument_type = tensor_type(shape if layout.is_plain else (layout.span_length,), layout.dtype)
        argument = self.trace.argument(argument_type, feed, known)
        base = Tracer(self._storages.setdefault(argument, Storage(argument, self.trace.root)))
        step = None if layout.is_plain else Strided(layout.offset, shape, layout.strides)
        tracer = base.make_view(step, shape, tuple(stride // dtype.itemsize for stride in byte_strides))
        tracer.writeable = residence != HOST or library.to_view(array).flags.writeable
        tracer.is_external = True
        self.arrays.append(ExternalArray(name, array, tracer, argument))
        return tracer

    def _make_feed(self, name: str, array: Any) -> tuple[Feed, ArrayLayout]:
        index = len(self.arrays)
        script = self.trace.script
        layout = span_layout = get_array_layout(array)
        if shared := self.passing.spans.get(index):
            layout = shared.layout
            span_layout = shared.anchor_layout
            array = shared.anchor.array
            name = shared.anchor.name
        if layout.is_plain or index in self.passing.direct:
            return Feed(name, array), layout._replace(is_plain=True)
        return Feed(
            script.call(get_flat_span, name, script.bind(span_layout)), get_flat_span(array, span_layout)
        ), layout

    def get_updates(self) -> dict[SSAValue, SSAValue]:
        """The new contents of each argument of the program that was written."""
        return {
            argument: storage.value for argument, storage in self._storages.items() if storage.value is not argument
        }

    def guard_overlaps(self) -> ArgumentPassing:
        """Guard that each call's arrays overlap as the traced ones do, and return how they must be passed."""
        script = self.trace.script
        spans = {}
        written = tuple(index for index, external in enumerate(self.arrays) if external.is_written)
        if written and len(self.arrays) > 1:
            groups = find_overlaps(written, *(external.array for external in self.arrays))
            expression = script.call(find_overlaps, script.bind(written), *(external.name for external in self.arrays))
            script.require(f"{expression} == {script.bind(groups)}")
            spans = {index: span for group in groups for index, span in self._merge_group(group, written).items()}
        strided = (index for index in written if index not in spans and self.arrays[index].tracer.steps)
        direct = (index for index in strided if len(written) > 1 or get_residence(self.arrays[index].array) == HOST)
        return ArgumentPassing(spans, frozenset(direct))

    def _merge_group(self, group: Group, written: tuple[int, ...]) -> dict[int, SharedSpan]:
        arrays = {index: self.arrays[index].array for index, _ in group}
        extents = [get_address_range(array)[1] for array in arrays.values()]
        start = extents[0].start
        stop = max(extent.stop for extent in extents)
        anchor = next(index for index in arrays if index in written)
        geometries = {index: get_library(array).get_geometry(array) for index, array in arrays.items()}
        if len(set(geometries.values())) == 1:
            common_layout = get_array_layout(arrays[anchor])._replace(is_plain=True)
            return dict.fromkeys(arrays, SharedSpan(common_layout, self.arrays[anchor], common_layout))
        dtype = geometries[anchor].dtype
        layouts = {}
        for index, (_, address, shape, byte_strides, other_dtype) in geometries.items():
            steps = [address - start, *(stride * (size > 1) for size, stride in zip(shape, byte_strides, strict=True))]
            if other_dtype != dtype or any(step % dtype.itemsize for step in steps):
                raise GaiaError(f"a written {dtype} array overlaps a {other_dtype} array other than element by element")
            offset, *strides = (step // dtype.itemsize for step in steps)
            length = (stop - start) // dtype.itemsize
            layouts[index] = ArrayLayout(shape, self.arrays[index].tracer.dtype, tuple(strides), offset, length, False)
        return {index: SharedSpan(layout, self.arrays[anchor], layouts[anchor]) for index, layout in layouts.items()}
