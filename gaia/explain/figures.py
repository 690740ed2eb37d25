"""The fusion graph and the roofline plot, as SVG."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil, floor, log10
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element

from gaia.explain.markup import make_tag
from gaia.explain.text import format_dependency, format_si

if TYPE_CHECKING:
    from gaia.explain.report import KernelProfile

_MAX_NAME_LENGTH = 26

# In pixels: the nodes of the fusion graph, and the edges of the roofline's plot area.
_BOX_WIDTH = 216
_BOX_HEIGHT = 40
_GAP = 32
_LEFT = 76
_RIGHT = 540
_TOP = 16
_BOTTOM = 290


def _make_svg(width: float, height: float, label: str, *parts: Element) -> Element:
    return make_tag(
        "svg", *parts, width=width, height=height, viewBox=f"0 0 {width} {height}", role="img", aria_label=label
    )


def _draw_kernel_node(number: int, kernel: KernelProfile, x: int, y: int) -> Element:
    name = kernel.name.removeprefix("gaia_")
    name = name if len(name) <= _MAX_NAME_LENGTH else name[: _MAX_NAME_LENGTH - 1] + "…"
    details = [f"{kernel.launch_count} launches"] * (kernel.launch_count > 1)
    details += [format_si(kernel.work.total_bytes, "B")] if kernel.work else []
    details += [format_si(kernel.timing.seconds, "s")] if kernel.timing else []
    return make_tag(
        "a",
        make_tag("title", kernel.name),
        make_tag("rect", x=x, y=y, width=_BOX_WIDTH, height=_BOX_HEIGHT, rx=6),
        make_tag("text", f"{number} {name}", x=x + 8, y=y + 17),
        make_tag("text", ", ".join(details), x=x + 8, y=y + 32, class_="faint"),
        href=f"#kernel-{number}",
    )


def draw_fusion_graph(kernels: Sequence[KernelProfile]) -> Element:
    """Draw each kernel below its producers. An edge between rows that are not adjacent curves around the side."""
    rows = dict[str, int]()
    row_lengths = Counter[int]()
    corners = dict[str, tuple[int, int]]()
    for kernel in kernels:
        row = rows[kernel.name] = 1 + max((rows.get(dependency.producer, -1) for dependency in kernel.cuts), default=-1)
        corners[kernel.name] = 2 + row_lengths[row] * (_BOX_WIDTH + 2 * _GAP), 2 + row * (_BOX_HEIGHT + _GAP)
        row_lengths[row] += 1
    edges = []
    for kernel in kernels:
        for producer in dict.fromkeys(dependency.producer for dependency in kernel.cuts):
            (x, y) = corners[producer]
            (to_x, to_y) = corners[kernel.name]
            if (distance := rows[kernel.name] - rows[producer]) == 1:
                x = x + _BOX_WIDTH // 2
                y = y + _BOX_HEIGHT
                to_x = to_x + _BOX_WIDTH // 2
                path = f"M{x} {y} C{x} {y + 20} {to_x} {to_y - 24} {to_x} {to_y}"
            else:
                x = x + _BOX_WIDTH
                y = y + 28
                to_x = to_x + _BOX_WIDTH
                to_y = to_y + 12
                bend = min(32 + 8 * abs(distance), 2 * _GAP)
                path = f"M{x} {y} C{x + bend} {y} {to_x + bend} {to_y} {to_x} {to_y}"
            dependencies = (dependency for dependency in kernel.cuts if dependency.producer == producer)
            title = make_tag("title", "\n".join(map(format_dependency, dependencies)))
            edges.append(make_tag("path", title, d=path, class_="edge" if distance > 0 else "edge back"))
    head = make_tag("path", d="M0 0 L8 4 L0 8 z")
    sizes = {"markerWidth": 8, "markerHeight": 8, "markerUnits": "userSpaceOnUse"}
    arrow = make_tag("marker", head, id="arrow", refX=8, refY=4, orient="auto", **sizes)
    boxes = (_draw_kernel_node(number, kernel, *corners[kernel.name]) for number, kernel in enumerate(kernels, 1))
    width = max(row_lengths.values()) * (_BOX_WIDTH + 2 * _GAP)
    height = len(row_lengths) * (_BOX_HEIGHT + _GAP) - _GAP + 4
    return _make_svg(width, height, "Kernels, and the tensors between them", arrow, *edges, *boxes)


@dataclass(frozen=True)
class _LogAxis:
    """A logarithmic axis that maps whole decades onto the pixels from `start` to `end`."""

    decades: range
    start: int
    end: int

    @staticmethod
    def from_values(values: Sequence[float], start: int, end: int) -> _LogAxis:
        return _LogAxis(range(floor(log10(min(values) / 1.5)), ceil(log10(max(values) * 1.5)) + 1), start, end)

    def __call__(self, value: float) -> float:
        fraction = (log10(value) - self.decades[0]) / (len(self.decades) - 1)
        return round(self.start + fraction * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[float]:
        return [10.0**exponent for exponent in self.decades]


def _draw_grid(x: _LogAxis, y: _LogAxis) -> Iterator[Element]:
    for tick in x.ticks:
        yield make_tag("path", d=f"M{x(tick)} {_TOP} V{_BOTTOM}", class_="grid")
        yield make_tag("text", f"{tick:g}", x=x(tick), y=_BOTTOM + 16, text_anchor="middle", class_="faint")
    for tick in y.ticks:
        yield make_tag("path", d=f"M{_LEFT} {y(tick)} H{_RIGHT}", class_="grid")
        yield make_tag("text", format_si(tick, "op/s"), x=_LEFT - 6, y=y(tick) + 4, text_anchor="end", class_="faint")
    yield make_tag("text", "operations per byte", x=(_LEFT + _RIGHT) / 2, y=_BOTTOM + 36, text_anchor="middle")


def draw_roofline(kernels: Sequence[KernelProfile]) -> Element | None:
    """Plot the timed kernels that both move bytes and compute. Returns None if there are none."""
    timed = [
        (number, kernel, kernel.work, kernel.timing)
        for number, kernel in enumerate(kernels, 1)
        if kernel.work and kernel.timing
    ]
    points = [
        (number, kernel, work.operation_count / work.total_bytes, work.operation_count / timing.seconds)
        for number, kernel, work, timing in timed
        if work.total_bytes * work.operation_count
    ]
    if not points:
        return None
    bandwidth = timed[0][3].bytes_per_second
    peaks = {work.dtype: timing.operations_per_second for _, _, work, timing in timed}
    intensities = [intensity for _, _, intensity, _ in points]
    rates = [rate for _, _, _, rate in points]
    x = _LogAxis.from_values([*intensities, *(peak / bandwidth for peak in peaks.values())], _LEFT, _RIGHT)
    y = _LogAxis.from_values([*rates, *peaks.values(), 1.5 * bandwidth * x.ticks[0]], _BOTTOM, _TOP)
    parts = list(_draw_grid(x, y))
    for dtype, peak in peaks.items():
        path = f"M{_LEFT} {y(bandwidth * x.ticks[0])} L{x(peak / bandwidth)} {y(peak)} H{_RIGHT}"
        parts += [make_tag("path", d=path, class_="roof"), make_tag("text", str(dtype), x=_RIGHT + 6, y=y(peak) + 4)]
    for number, kernel, intensity, rate in points:
        title = make_tag("title", f"{kernel.name}: {format_si(rate, 'op/s')}, {intensity:.3g} per byte")
        label = make_tag("text", str(number), x=x(intensity), y=y(rate) + 4, text_anchor="middle")
        marker = make_tag("circle", cx=x(intensity), cy=y(rate), r=9)
        parts.append(make_tag("a", title, marker, label, href=f"#kernel-{number}"))
    return _make_svg(_RIGHT + 70, _BOTTOM + 44, "Each kernel's rate against the device's roofline", *parts)
