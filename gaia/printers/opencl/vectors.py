"""OpenCL vector types, for kernels with one thread in a workgroup. They are a CPU kernel's only source of SIMD.

A value is still a list of lanes, so extracting lanes emits no code. An operator takes sixteen lanes at a time, and
finds the variables that they are components of. A boolean vector is an int vector, with all bits of a true lane set.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import ClassVar, NamedTuple

from xdsl.dialects import gpu
from xdsl.ir import Operation, SSAValue

from gaia.dialects.elements import BOOL, I32, DType, dtype_of, get_unsigned_dtype, kind
from gaia.dialects.kernel import memory, values
from gaia.dialects.kernel.memory import VECTOR_LANES, get_storage_dtype
from gaia.dialects.kernel.values import get_lane_count
from gaia.dialects.operation import get_bool, get_ints
from gaia.dialects.scalars import OPERATORS
from gaia.dialects.scalars.registry import Implementation
from gaia.printers.c import ELEMENTARY_FUNCTIONS, Lanes
from gaia.printers.opencl.math_wrappers import MIN_CALL_LANES, WRAPPER_CALLS
from gaia.printers.opencl.subgroups import SubgroupPrinter
from gaia.printers.opencl.vector_templates import (
    FAST_PATHS,
    HELPERS,
    NARROWING,
    OPAQUE_VECTOR_TYPES,
    VECTOR_TEMPLATES,
    WIDENING,
)

_MAX_VECTOR_LANES = VECTOR_LANES[-1]
_VARIABLE_PATTERN = re.compile(r"\bv\d")


class VectorComponent(NamedTuple):
    variable: str
    size: int
    lane: int


def _get_vector_size(count: int) -> int:
    """Return the size of the smallest vector type with at least `count` lanes. Padding lanes are never used."""
    return next(size for size in VECTOR_LANES if size >= count)


def _split_lanes(lanes: Lanes) -> Iterator[Lanes]:
    return (lanes[first : first + _MAX_VECTOR_LANES] for first in range(0, len(lanes), _MAX_VECTOR_LANES))


def _are_uniform(operands: Sequence[Lanes]) -> bool:
    return all(len({*lanes}) == 1 for lanes in operands)


def _get_vector_template(operator: str, dtype: DType) -> Implementation:
    if (operator, dtype) in FAST_PATHS:
        return f"{operator}_{{T}}({{0}}, {{1}})"
    return VECTOR_TEMPLATES[kind(dtype)].get(operator) or OPERATORS[operator].implementations[kind(dtype)]


def _has_one_thread(kernel: gpu.FuncOp) -> bool:
    return prod(get_ints(kernel.known_block_size)) == 1


class VectorPrinter(SubgroupPrinter):
    ALIGNMENT = 64
    HELPERS: ClassVar = {**SubgroupPrinter.HELPERS, **HELPERS}

    def __init__(self) -> None:
        super().__init__()
        self.is_single_thread = False
        """Whether the kernel's workgroups have one thread."""
        self.uses_vector_calls = False
        """Whether elementary functions take vectors. All kernels of a program call them alike, for equal bits."""
        self.components: dict[str, VectorComponent] = {}

    def print_program(self, kernels: Iterable[gpu.FuncOp], locations: bool = False) -> str:
        kernels = list(kernels)
        self.uses_vector_calls = all(map(_has_one_thread, kernels))
        return super().print_program(kernels, locations)

    def print_kernel(self, kernel: gpu.FuncOp) -> None:
        self.is_single_thread = _has_one_thread(kernel)
        self.components = {}
        super().print_kernel(kernel)

    def format_signature(self, kernel: gpu.FuncOp, parameters: str) -> str:
        return ("WIDE " if self.is_single_thread else "") + super().format_signature(kernel, parameters)

    def get_vector_type(self, dtype: DType, size: int) -> str:
        return f"{self.TYPES[I32 if dtype == BOOL else dtype]}{size}"

    def declare_vector(self, dtype: DType, count: int, text: str, qualifier: str = "const ") -> Lanes:
        """Declare a variable of `count` lanes that is initialized to `text`, and return its lanes."""
        size = _get_vector_size(count)
        type_ = self.get_vector_type(dtype, size) if size > 1 else self.get_type_name(dtype)
        (name,) = self.define_variables(qualifier + type_, [text])
        if size == 1:
            return [name]
        lanes = [f"({name}.s{lane:x} != 0)" if dtype == BOOL else f"{name}.s{lane:x}" for lane in range(count)]
        self.components.update((text, VectorComponent(name, size, lane)) for lane, text in enumerate(lanes))
        return lanes

    def format_vector(self, lanes: Lanes, dtype: DType) -> str:
        """Return one vector expression for up to sixteen `lanes`."""
        if (size := _get_vector_size(len(lanes))) == 1:
            return lanes[0]
        text = self._format_shuffle(dict(enumerate(lanes)), dtype, size)
        is_shuffled = len({*lanes}) > 1 and not text.isidentifier() and _VARIABLE_PATTERN.search(text)
        if is_shuffled and (dtype, size) in OPAQUE_VECTOR_TYPES:
            return f"opaque_{self.get_vector_type(dtype, size)}({text})"
        return text

    def _format_shuffle(self, lanes: dict[int, str], dtype: DType, size: int) -> str:
        """Return a vector with `lanes`, by index. A shuffle takes two vectors, so more sources form a tree."""
        parts = {index: self.components.get(text) for index, text in lanes.items()}
        components = {index: part for index, part in parts.items() if part is not None}
        origins = {index: part and part[:2] for index, part in parts.items()}
        sources = list(dict.fromkeys(origins.values()))
        first = next(iter(lanes.values()))
        if not components:
            texts = [lanes.get(index, first) for index in range(size)] if len({*lanes.values()}) > 1 else [first]
            elements = ", ".join(f"-(int){text}" if dtype == BOOL else text for text in texts)
            return f"({self.get_vector_type(dtype, size)})({elements})"
        names, sizes = (list(dict.fromkeys(part[field] for part in components.values())) for field in (0, 1))
        if len(sources) == 1:
            if sizes == [size] and all(part.lane == index for index, part in components.items()):
                return str(names[0])
            padding = next(iter(components.values()))
            return f"{names[0]}.s{''.join(f'{components.get(index, padding).lane:x}' for index in range(size))}"
        if len(sources) == len(names) == 2 and len(sizes) == 1:
            pair = list(map(str, names))
            selectors = {
                index: names.index(part.variable) * part.size + part.lane for index, part in components.items()
            }
        else:
            selectors = {index: index + size * (2 * sources.index(origins[index]) >= len(sources)) for index in lanes}
            halves = ({index: lanes[index] for index in lanes if selectors[index] // size == half} for half in (0, 1))
            pair = [self._format_shuffle(half, dtype, size) for half in halves]
        mask = self.get_vector_type(get_unsigned_dtype(I32 if dtype == BOOL else dtype), size)
        elements = ", ".join(str(selectors.get(index, 0)) for index in range(size))
        return f"PICK({self.get_vector_type(dtype, size)}, {', '.join(pair)}, {mask}, ({elements}))"

    def materialize_lanes(self, lanes: Lanes, dtype: DType) -> Lanes:
        """Return `lanes` as components of one variable, unless they are all equal."""
        if len({*lanes}) == 1 or (text := self.format_vector(lanes, dtype)).isidentifier():
            return lanes
        return self.declare_vector(dtype, len(lanes), text)

    def print_op(self, op: Operation) -> Sequence[Lanes] | None:
        if self.is_single_thread and isinstance(op, memory.PrefetchOp):
            with self.print_guard(op.predicate):
                self.print_line(f"FETCH({self.format_pointer(op.buffer, op.offset, op.displacement)});")
            return []
        results = super().print_op(op)
        if not (self.is_single_thread and results and isinstance(op, values.PackOp)):
            return results
        dtype = dtype_of(op.result)
        return [[lane for chunk in _split_lanes(results[0]) for lane in self.materialize_lanes(chunk, dtype)]]

    def print_operator(self, op: values.ApplyOp, operands: Sequence[Lanes]) -> Lanes:
        is_call = op.operator.data in ELEMENTARY_FUNCTIONS
        if not (self.uses_vector_calls if is_call else self.is_single_thread):
            return super().print_operator(op, operands)
        print_chunk = self._print_vector_call if is_call else self._print_vector_operator
        chunks = list(zip(*(map(tuple, _split_lanes(lanes)) for lanes in operands), strict=True))
        results = {chunk: print_chunk(op, list(map(list, chunk))) for chunk in dict.fromkeys(chunks)}
        return [lane for chunk in chunks for lane in results[chunk]]

    def _print_vector_call(self, op: values.ApplyOp, operands: Sequence[Lanes]) -> Lanes:
        """An elementary function of up to sixteen lanes, padded with copies of the first to `MIN_CALL_LANES`."""
        name = op.operator.data
        dtype = dtype_of(op.result)
        count = len(operands[0])
        size = max(_get_vector_size(count), MIN_CALL_LANES[dtype])
        template = WRAPPER_CALLS.get((name, dtype, size)) or _get_vector_template(name, dtype)
        assert isinstance(template, str)
        arguments = [self.format_vector(lanes + lanes[:1] * (size - count), dtype) for lanes in operands]
        results = self.declare_vector(dtype, size, template.format(*arguments, T=self.get_vector_type(dtype, size)))
        return results[:1] * count if _are_uniform(operands) else results[:count]

    def _print_vector_operator(self, op: values.ApplyOp, operands: Sequence[Lanes]) -> Lanes:
        name = op.operator.data
        source = dtype_of(op.operands[-1])
        result = dtype_of(op.result)
        count = len(operands[0])
        size = _get_vector_size(len(operands[0]))
        # A padding lane could divide by zero.
        if _are_uniform(operands) or (count < size and name in ("quotient", "remainder")):
            return super().print_operator(op, operands)
        template = _get_vector_template(name, source)
        if not isinstance(template, str):
            return super().print_operator(op, operands)
        bits = self.get_vector_type(get_unsigned_dtype(I32 if source == BOOL else source), size)
        texts = [self.format_vector(lanes, dtype_of(value)) for lanes, value in zip(operands, op.operands, strict=True)]
        text = template.format(
            *texts, T=self.get_vector_type(result, size), U=bits, S=bits[1:], W=8 * source.itemsize, N=size
        )
        if result == BOOL and name == "convert":
            text = f"{texts[0]} != ({self.get_vector_type(source, size)})(0)"
        return self.declare_vector(result, count, f"convert_int{size}({text})" if result == BOOL != source else text)

    def format_access_type(self, buffer: SSAValue, size: int) -> str:
        """Return the leading arguments of the LOAD and STORE macros: address space, element type and size."""
        address_space = self.get_address_space(buffer).strip() or "__private"
        return f"{address_space}, {self.TYPES[get_storage_dtype(buffer)]}, {size}"

    def print_load(self, op: memory.LoadOp, pointer: str, predicate: str | None) -> Lanes:
        if not self.is_single_thread or (size := get_lane_count(op.result)) == 1:
            return super().print_load(op, pointer, predicate)
        dtype = dtype_of(op.result)
        load = f"LOAD({self.format_access_type(op.buffer, size)}, {pointer})"
        read = WIDENING.get(get_storage_dtype(op.buffer), "{0}").format(load, N=size)
        if predicate:
            read = f"{predicate} ? {read} : ({self.get_vector_type(dtype, size)})(0)"
        return self.declare_vector(dtype, size, read)

    def print_store(self, op: memory.StoreOp, pointer: str, lanes: Lanes) -> None:
        if not self.is_single_thread or len(lanes) == 1:
            return super().print_store(op, pointer, lanes)
        value = self.format_vector(lanes, dtype_of(op.value))
        narrow = NARROWING.get(get_storage_dtype(op.buffer), "{0}").format(value, N=len(lanes))
        macro = "STREAMING_STORE" if get_bool(op.streaming) else "STORE"
        return self.print_line(f"{macro}({self.format_access_type(op.buffer, len(lanes))}, {narrow}, {pointer});")

    def declare_mutable(self, like: Sequence[SSAValue], initial: Sequence[SSAValue] | None = None) -> list[Lanes]:
        if not self.is_single_thread:
            return super().declare_mutable(like, initial)
        starts = self.get_initial_lanes(like, initial)
        return [
            [lane for chunk in _split_lanes(start) for lane in self._copy_lanes(chunk, dtype_of(value), qualifier="")]
            for value, start in zip(like, starts, strict=True)
        ]

    def _copy_lanes(self, lanes: Lanes, dtype: DType, qualifier: str = "const ") -> Lanes:
        return self.declare_vector(dtype, len(lanes), self.format_vector(lanes, dtype), qualifier)

    def print_assignments(self, variables: Sequence[Lanes], values: Sequence[SSAValue]) -> None:
        if not self.is_single_thread:
            return super().print_assignments(variables, values)
        targets = {lane for lanes in variables for lane in lanes}
        moves = [
            (old, new if targets.isdisjoint(new) else self._copy_lanes(new, dtype_of(value)), dtype_of(value))
            for lanes, value in zip(variables, values, strict=True)
            for old, new in zip(_split_lanes(lanes), _split_lanes(self.value_lanes[value]), strict=True)
            if old != new
        ]
        for old, new, dtype in moves:
            self.print_line(f"{self.format_vector(old, dtype)} = {self.format_vector(new, dtype)};")
        return None
