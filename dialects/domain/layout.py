"""Layouts: which thread holds each element of a tile, and in which register.

Each axis is a mixed-radix number, most significant digit first. `r4` is a digit of four registers; `t32:1` is a digit
of 32 threads whose ids are 1 apart. So `t4:32, r2 t32:1 r8` is a 4 x 512 tile with a row for each warp, and two
vectors of 8 for each thread. Threads that no digit distinguishes hold the same elements.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from math import prod

import numpy as np
from xdsl.dialects.builtin import ArrayAttr, IntAttr
from xdsl.ir import Attribute, Data, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from gaia.dialects.elements import Shape
from gaia.dialects.errors import require
from gaia.dialects.index import Index, linearize

MAX_REGISTERS = 1024
"""The most elements of one tile that one thread may hold."""


@dataclass(frozen=True)
class Digit:
    size: int
    stride: int = 0
    """The distance between the ids of its threads; 0 for a register digit."""

    def get_coordinate(self, thread: Index) -> Index:
        return thread // self.stride % self.size

    def split(self, low: int) -> tuple[Digit, Digit]:
        """Returns the upper and lower digits, the lower of size `low`."""
        return Digit(self.size // low, self.stride * low), Digit(low, self.stride)

    def __str__(self) -> str:
        return f"t{self.size}:{self.stride}" if self.stride else f"r{self.size}"


def register_digit(size: int) -> Digit:
    return Digit(size)


def thread_digit(size: int, stride: int = 1) -> Digit:
    return Digit(size, stride)


Axis = tuple[Digit, ...]


def _normalize_digits(digits: Iterable[Digit]) -> Axis:
    """Returns the canonical form of an axis: digits of size 1 are dropped, and contiguous digits are merged."""
    axis: list[Digit] = []
    for digit in digits:
        if axis and axis[-1].stride == digit.stride * digit.size:
            axis[-1] = Digit(axis[-1].size * digit.size, digit.stride)
        elif digit.size > 1:
            axis.append(digit)
    return tuple(axis)


@dataclass(frozen=True)
class Layout:
    """The digits of each axis. Leading axes of size 1 are omitted, as tiles broadcast, so index axes from the end."""

    axes: tuple[Axis, ...] = ()

    @staticmethod
    def of(*axes: Iterable[Digit]) -> Layout:
        normalized = [_normalize_digits(axis) for axis in axes]
        while normalized and not normalized[0]:
            del normalized[0]
        layout = Layout(tuple(normalized))
        for low, high in pairwise(layout.thread_digits):
            if high.stride % (low.stride * low.size):
                raise VerifyException(f"the threads of {low} and {high} overlap")
        require(
            layout.register_count <= MAX_REGISTERS,
            f"a tile has at most {MAX_REGISTERS} elements in a thread",
            count=layout.register_count,
        )
        return layout

    @staticmethod
    def parse(text: str) -> Layout:
        def parse_digit(word: str) -> Digit:
            match = re.fullmatch(r"r([1-9]\d{0,8})|t([1-9]\d{0,8}):([1-9]\d{0,8})", word)
            require(match, f"'{word}' is not a digit such as r4 or t32:1")
            assert match
            return Digit(int(match[1] or match[2]), int(match[3] or 0))

        return Layout.of(*([parse_digit(word) for word in axis.split() if word != "1"] for axis in text.split(",")))

    def __str__(self) -> str:
        return ", ".join(" ".join(map(str, axis)) or "1" for axis in self.axes)

    @cached_property
    def shape(self) -> Shape:
        return tuple(prod(digit.size for digit in axis) for axis in self.axes)

    @cached_property
    def register_shape(self) -> Shape:
        """The shape of one thread's part of the tile. Its registers are in row-major order."""
        return tuple(prod(digit.size for digit in axis if not digit.stride) for axis in self.axes)

    @cached_property
    def register_count(self) -> int:
        return prod(self.register_shape)

    @cached_property
    def thread_digits(self) -> Axis:
        """The thread digits, by ascending stride."""
        digits = (digit for axis in self.axes for digit in axis if digit.stride)
        return tuple(sorted(digits, key=lambda digit: digit.stride))

    @property
    def thread_span(self) -> int:
        """The number of threads that a workgroup needs to hold the tile."""
        return max((digit.size * digit.stride for digit in self.thread_digits), default=1)

    def get_digits(self, axis: int) -> Axis:
        return self.axes[axis] if -len(self.axes) <= axis < len(self.axes) else ()

    def replace_axis(self, axis: int, digits: Iterable[Digit] = ()) -> Layout:
        axes: list[Iterable[Digit]] = [*[()] * max(0, -axis - len(self.axes)), *self.axes]
        axes[axis] = digits
        return Layout.of(*axes)

    def keep_axis(self, axis: int) -> Layout:
        """Returns the layout of a tile that varies only along `axis`."""
        return Layout().replace_axis(axis - len(self.axes) if axis >= 0 else axis, self.get_digits(axis))

    def compute_coordinates(self, axis: int, thread: Index) -> list[Index]:
        """Returns the coordinates along `axis` of the registers of `thread`."""
        digits = self.get_digits(axis)
        sizes = [digit.size for digit in digits]
        first = linearize([digit.get_coordinate(thread) if digit.stride else 0 for digit in digits], sizes)
        steps = np.arange(prod(sizes)).reshape(sizes)[tuple(0 if digit.stride else slice(None) for digit in digits)]
        return [first + step for step in steps.reshape(-1).tolist()]

    def broadcast_registers(self, other: Layout) -> tuple[int, ...]:
        """Returns, for each register of `other`, the register of this layout that broadcasts to it."""
        return _broadcast_register_indices(self.register_shape, other.register_shape)


@lru_cache(maxsize=1024)
def _broadcast_register_indices(shape: Shape, result_shape: Shape) -> tuple[int, ...]:
    return tuple(np.broadcast_to(np.arange(prod(shape)).reshape(shape), result_shape).reshape(-1).tolist())


SCALAR_LAYOUT = Layout()


def join_layouts(layouts: Iterable[Layout]) -> Layout:
    """Returns the layout of an elementwise result. On each axis, the operands must have equal digits or none."""
    distinct = tuple(dict.fromkeys(layout for layout in layouts if layout.axes))
    return _join_distinct_layouts(distinct) if len(distinct) > 1 else (distinct or (SCALAR_LAYOUT,))[0]


@lru_cache(maxsize=1024)
def _join_distinct_layouts(layouts: Sequence[Layout]) -> Layout:
    axes = []
    for axis in range(-max(len(layout.axes) for layout in layouts), 0):
        digits = {layout.get_digits(axis) for layout in layouts} - {()}
        if len(digits) > 1:
            raise VerifyException(f"layouts {' and '.join(f'<{layout}>' for layout in layouts)} differ: relayout one")
        axes.append(digits.pop() if digits else ())
    return Layout.of(*axes)


@irdl_attr_definition
class TileType(Data[tuple[Layout, Attribute]], TypeAttribute):
    """Elements distributed over a workgroup's threads: `!domain.tile<4x512xf32, "t4:32, r2 t32:1 r8">`."""

    name = "domain.tile"

    @property
    def layout(self) -> Layout:
        return self.data[0]

    @property
    def element_type(self) -> Attribute:
        return self.data[1]

    @cached_property
    def shape(self) -> ArrayAttr[IntAttr]:
        return ArrayAttr(map(IntAttr, self.layout.shape))

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[Layout, Attribute]:
        with parser.in_angle_brackets():
            shape, element = parser.parse_ranked_shape()
            parser.parse_punctuation(",")
            try:
                layout = Layout.parse(parser.parse_str_literal())
                require(layout.axes, "a tile of one element is written as a scalar", shape=shape)
                require(list(layout.shape) == shape, f"the layout is of {list(layout.shape)}, not of {shape}")
            except VerifyException as error:
                parser.raise_error(str(error))
            return layout, element

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f'<{"x".join(map(str, self.layout.shape))}x{self.element_type}, "{self.layout}">')


@lru_cache(maxsize=1024)
def tile_type(layout: Layout, element: Attribute) -> Attribute:
    """Returns a tile type, or `element` for a layout with no axes: a scalar that is uniform across threads."""
    return TileType((layout, element)) if layout.axes else element


def layout_of(value: SSAValue | Attribute) -> Layout:
    type_ = getattr(value, "type", value)
    return type_.data[0] if type(type_) is TileType else SCALAR_LAYOUT


def get_element_type(value: SSAValue | Attribute) -> Attribute:
    type_ = value.type if isinstance(value, SSAValue) else value
    return type_.element_type if type(type_) is TileType else type_


def get_common_layout(values: Iterable[SSAValue]) -> Layout:
    return join_layouts(map(layout_of, values))
