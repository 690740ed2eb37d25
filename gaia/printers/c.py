"""The printer that CUDA-C and OpenCL C share. Vectors are scalarized, so extracting and packing lanes emit no code."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import ClassVar

import numpy as np
from xdsl.dialects import gpu, scf
from xdsl.dialects.builtin import DenseArrayBase, FileLineColLoc, IntegerAttr, LocationAttr, MemRefType
from xdsl.ir import Block, Operation, SSAValue

from gaia.dialects import gpu_attributes
from gaia.dialects.elements import BOOL, U32, U64, Array, DType, dtype_of, get_unsigned_dtype, kind
from gaia.dialects.errors import GaiaError
from gaia.dialects.kernel import memory, values
from gaia.dialects.kernel.memory import get_storage_dtype
from gaia.dialects.kernel.values import get_lane_count
from gaia.dialects.operation import get_int, get_ints, get_terminator
from gaia.dialects.opnode.fused import get_indexed_shape
from gaia.dialects.scalars import OPERATORS

Lanes = list[str]
"""The C expression of each lane of a value: a variable, a literal or a vector component."""

ELEMENTARY_FUNCTIONS = frozenset({
    "pow", "rsqrt", "cbrt", "plain_hypot", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan",
    "sinpi", "cospi", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf",
})  # fmt: skip
"""The operators that math libraries do not round correctly, so that two implementations may give different bits."""


def sanitize_filename(filename: str) -> str:
    """Return `filename` for a `#line` directive, with no character that could end the string or the line."""
    return re.sub(r"[^\w ./:<>()+,=@~-]", "_", filename.replace("\\", "/"))


class CPrinter(ABC):
    LANGUAGE: ClassVar[str]
    PRELUDE: ClassVar[str] = ""
    ALIGNMENT: ClassVar[int] = 16
    """The alignment of a private buffer, in bytes."""
    TYPES: ClassVar[Mapping[DType, str]]
    """The storage type of each dtype. A boolean in a register is a `bool`."""
    LITERAL_SUFFIXES: ClassVar[Mapping[DType, str]]
    SYNTAX: ClassVar[Mapping[str, str]]
    """The upper-case placeholders of the operator table, address space qualifiers, and declaration templates."""
    OPERATORS: ClassVar[Mapping[tuple[str, DType], str]] = {}
    """Templates that override those of the operator table."""
    HELPERS: ClassVar[Mapping[str, str]]
    """Small helper definitions. A program includes each one whose key occurs in its text."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.line_locations: dict[int, LocationAttr] = {}
        """By index in `lines`: the location of the op that starts there."""
        self.tables: list[str] = []
        self.value_lanes: dict[SSAValue, Lanes] = {}
        self.indent = ""
        self.name_counter = count()
        self._operator_templates: dict[tuple[str, DType, DType], str] = {}

    def print_program(self, kernels: Iterable[gpu.FuncOp], locations: bool = False) -> str:
        for kernel in kernels:
            self.print_kernel(kernel)
        body = "\n".join([*self.tables, *(self.iter_lines_with_directives() if locations else self.lines)])
        helpers = [text for name, text in self.HELPERS.items() if name in body]
        return "\n".join([self.PRELUDE, *helpers, body]).lstrip() + "\n"

    def iter_lines_with_directives(self) -> Iterator[str]:
        """Yield each line after its own `#line`, since C increments the line number after a directive."""
        directive = ""
        for index, line in enumerate(self.lines):
            if isinstance(location := self.line_locations.get(index), FileLineColLoc) and location.line.data > 0:
                directive = f'#line {location.line.data} "{sanitize_filename(location.filename.data)}"\n'
            yield directive + line if line else line

    # Language-specific syntax

    @abstractmethod
    def format_signature(self, kernel: gpu.FuncOp, parameters: str) -> str: ...

    @abstractmethod
    def format_bitcast(self, text: str, source: DType, result: DType) -> str: ...

    @abstractmethod
    def print_load(self, op: memory.LoadOp, pointer: str, predicate: str | None) -> Lanes: ...

    @abstractmethod
    def print_store(self, op: memory.StoreOp, pointer: str, lanes: Lanes) -> None: ...

    @abstractmethod
    def print_target_op(self, op: Operation) -> Sequence[Lanes] | None:
        """Print a language-specific op. Returns the lanes of each result, or None if the op is unsupported."""

    def get_loop_prefix(self, loop: Operation) -> str:
        """The text before the `for` or `while` of `loop`."""
        return ""

    # Text

    def print_line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    @contextmanager
    def print_braces(self, opening: str) -> Iterator[None]:
        self.print_line(f"{opening} {{")
        outer = self.indent
        self.indent = self.indent + "  "
        yield
        self.indent = outer
        self.print_line("}")

    def get_type_name(self, dtype: DType) -> str:
        return "bool" if dtype == BOOL else self.TYPES[dtype]

    def define_variables(self, type_: str, expressions: Sequence[str]) -> Lanes:
        """Declare a variable for each of `expressions`, and return their names."""
        stem = f"v{next(self.name_counter)}"
        names = [stem] if len(expressions) == 1 else [f"{stem}_{lane}" for lane in range(len(expressions))]
        self.lines += [f"{self.indent}{type_} {name} = {text};" for name, text in zip(names, expressions, strict=True)]
        return names

    def format_literal(self, value: Array) -> str:
        dtype = value.dtype
        if dtype == BOOL:
            return str(bool(value)).lower()
        if kind(dtype) == "f" and not np.isfinite(value):
            unsigned = get_unsigned_dtype(dtype)
            return self.format_bitcast(self.format_literal(value.view(unsigned)), unsigned, dtype)
        if kind(dtype) == "i" and dtype.itemsize >= 4 and value == np.iinfo(dtype).min:
            return f"({self.format_literal(np.asarray(value + 1, dtype))} - 1)"
        text = f"{value[()]!s}{self.LITERAL_SUFFIXES.get(dtype, '')}"
        if dtype.itemsize < 4:
            return f"(({self.get_type_name(dtype)}){text})"
        return f"({text})" if text[0] == "-" else text

    def get_scalar(self, value: SSAValue) -> str:
        return self.value_lanes[value][0]

    def get_address_space(self, buffer: SSAValue) -> str:
        """Return the qualifier of a pointer into `buffer`."""
        return self.SYNTAX.get(buffer.owner.name if isinstance(buffer.owner, Operation) else "global", "")

    def format_pointer(self, buffer: SSAValue, offset: SSAValue, displacement: IntegerAttr | None = None) -> str:
        terms = [self.get_scalar(buffer), self.get_scalar(offset), str(get_int(displacement))]
        return " + ".join(term for term in terms if term != "0").replace("+ -", "- ")

    # Kernels

    def print_kernel(self, kernel: gpu.FuncOp) -> None:
        self.value_lanes = {}
        self.name_counter = count()
        aliased = kernel.attributes.get(gpu_attributes.ALIASED_ATTRIBUTE)
        aliased_indices = get_ints(aliased) if isinstance(aliased, DenseArrayBase) else ()
        parameters = [
            self.declare_parameter(parameter, parameter.index in aliased_indices)
            for parameter in kernel.body.block.args
        ]
        self.print_line("")
        self.line_locations[len(self.lines)] = kernel.location
        with self.print_braces(self.format_signature(kernel, ", ".join(parameters))):
            if size := gpu_attributes.get_int_attribute(kernel, gpu_attributes.SHARED_ATTRIBUTE):
                self.print_line(self.SYNTAX["arena"].format(size))
            self.print_block(kernel.body.block)

    def declare_parameter(self, parameter: SSAValue, aliased: bool) -> str:
        (name,) = self.value_lanes[parameter] = [f"p{next(self.name_counter)}"]
        if not isinstance(parameter.type, MemRefType):
            return f"{self.TYPES[dtype_of(parameter)]} {name}"
        writers = memory.StoreOp | memory.AtomicOp | memory.TicketOp | memory.CompareExchangeOp
        const = "" if any(isinstance(use.operation, writers) for use in parameter.uses) else "const "
        restrict = "" if aliased else self.SYNTAX["restrict"]
        return f"{self.get_address_space(parameter)}{const}{self.TYPES[get_storage_dtype(parameter)]} *{restrict}{name}"

    def print_block(self, block: Block) -> None:
        for op in block.ops:
            self.line_locations[len(self.lines)] = op.location
            results = self.print_op(op)
            if results is None:
                raise GaiaError(f"{op.name} has no form in {self.LANGUAGE}", op.location)
            self.value_lanes.update(zip(op.results, results, strict=True))

    def print_op(self, op: Operation) -> Sequence[Lanes] | None:
        match op:
            case values.ApplyOp():
                return [self.print_apply(op)]
            case values.LiteralOp():
                return [[self.format_literal(op.literal.array)]]
            case values.PickOp():
                return [[self.value_lanes[op.vector][lane] for lane in get_ints(op.lanes)]]
            case values.PackOp():
                return [[lane for part in op.parts for lane in self.value_lanes[part]]]
            case memory.LoadOp():
                pointer = self.format_pointer(op.buffer, op.offset, op.displacement)
                return [self.print_load(op, pointer, self.get_scalar(op.predicate) if op.predicate else None)]
            case memory.StoreOp():
                pointer = self.format_pointer(op.buffer, op.offset, op.displacement)
                with self.print_guard(op.predicate):
                    self.print_store(op, pointer, self.value_lanes[op.value])
            case memory.AllocationOp():
                return [[self.print_allocation(op)]]
            case scf.ForOp() | scf.IfOp() | scf.WhileOp():
                return self.print_control_flow(op)
            case values.ReturnOp():
                self.print_line("return;")
            case scf.YieldOp() | scf.ConditionOp() | gpu.ReturnOp():
                pass
            case _:
                return self.print_target_op(op)
        return []

    @contextmanager
    def print_guard(self, predicate: SSAValue | None) -> Iterator[None]:
        if predicate is None:
            yield
        else:
            with self.print_braces(f"if ({self.get_scalar(predicate)})"):
                yield

    def get_operator_template(self, operator: str, source: DType, result: DType) -> str:
        """Return the C template of `operator`, with {0}, {1} and {2} for its operands."""
        template = self.OPERATORS.get((operator, source)) or OPERATORS[operator].implementations[kind(source)]
        if not isinstance(template, str):
            raise GaiaError(f"{operator} has no form in {self.LANGUAGE}: the kernel was lowered for another target")
        placeholders = {
            **self.SYNTAX,
            "T": self.get_type_name(result),
            "U": self.TYPES[U64 if source.itemsize == 8 else U32],
            "W": 8 * source.itemsize,
            "BITCAST": self.format_bitcast("{0}", source, result) if operator == "bitcast" else "",
        }
        return template.format("{0}", "{1}", "{2}", **placeholders)

    def print_apply(self, op: values.ApplyOp) -> Lanes:
        lane_count = get_lane_count(op.result)
        operands = [
            lanes * lane_count if len(lanes) == 1 else lanes for lanes in map(self.value_lanes.__getitem__, op.operands)
        ]
        return self.print_operator(op, operands)

    def print_operator(self, op: values.ApplyOp, operands: Sequence[Lanes]) -> Lanes:
        """Print `op`'s operator on `operands`, which have equal lane counts. Equal lanes share a variable."""
        dtype = dtype_of(op.result)
        if (key := (op.operator.data, dtype_of(op.operands[-1]), dtype)) not in self._operator_templates:
            self._operator_templates[key] = self.get_operator_template(*key)
        expressions = list(map(self._operator_templates[key].format, *operands))
        distinct = list(dict.fromkeys(expressions))
        names = dict(zip(distinct, self.define_variables(f"const {self.get_type_name(dtype)}", distinct), strict=True))
        return [names[expression] for expression in expressions]

    def print_allocation(self, op: memory.AllocationOp) -> str:
        element = self.TYPES[get_storage_dtype(op.result)]
        name = f"b{next(self.name_counter)}"
        size = int(np.prod(get_indexed_shape(op.result)))
        if isinstance(op, memory.SharedOp):
            pointer = f"{self.get_address_space(op.result)}{element} *"
            self.print_line(f"{pointer}const {name} = ({pointer})(arena + {get_int(op.offset)});")
        elif isinstance(op, memory.ConstantOp):
            name = f"table{len(self.tables)}"
            table = op.literal.array.reshape(-1)
            bits = table.view(get_unsigned_dtype(table.dtype))
            elements = ", ".join(self.format_literal(bits[index, ...]) for index in range(size))
            self.tables.append(self.SYNTAX["table"].format(self.TYPES[bits.dtype], name, size, elements))
            return f"(({self.get_address_space(op.result)}const {element} *){name})"
        else:
            self.print_line(f"{element} {name}[{size}] __attribute__((aligned({self.ALIGNMENT})));")
        return name

    # Control flow

    def get_initial_lanes(self, like: Sequence[SSAValue], initial: Sequence[SSAValue] | None) -> list[Lanes]:
        if initial:
            return [self.value_lanes[value] for value in initial]
        return [["0"] * get_lane_count(value) for value in like]

    def declare_mutable(self, like: Sequence[SSAValue], initial: Sequence[SSAValue] | None = None) -> list[Lanes]:
        """Declare variables with the types of `like`, and initialize them to `initial` or to zero."""
        pairs = zip(like, self.get_initial_lanes(like, initial), strict=True)
        return [self.define_variables(self.get_type_name(dtype_of(value)), lanes) for value, lanes in pairs]

    def print_assignments(self, variables: Sequence[Lanes], values: Sequence[SSAValue]) -> None:
        """Print a parallel assignment. A value that is one of `variables` is copied before any of them changes."""
        targets = {name for lanes in variables for name in lanes}
        assignments = []
        for lanes, value in zip(variables, values, strict=True):
            for name, source in zip(lanes, self.value_lanes[value], strict=True):
                if source == name:
                    continue
                type_ = f"const {self.get_type_name(dtype_of(value))}"
                saved = self.define_variables(type_, [source])[0] if source in targets else source
                assignments.append(f"{self.indent}{name} = {saved};")
        self.lines += assignments

    def print_region(self, block: Block, arguments: Sequence[Lanes], variables: Sequence[Lanes]) -> None:
        """Print `block`, and assign the values that it yields to `variables`."""
        self.value_lanes.update(zip(block.args, arguments, strict=True))
        self.print_block(block)
        self.print_assignments(variables, get_terminator(block).operands)

    def print_control_flow(self, op: scf.ForOp | scf.IfOp | scf.WhileOp) -> list[Lanes]:
        if isinstance(op, scf.ForOp):
            state = self.declare_mutable(op.results, op.iter_args)
            counter = f"i{next(self.name_counter)}"
            start, stop, step = (self.get_scalar(bound) for bound in (op.lb, op.ub, op.step))
            if unroll := gpu_attributes.get_int_attribute(op, "unroll"):
                self.print_line(f"#pragma unroll {unroll}")
            counter_type = self.get_type_name(dtype_of(op.lb))
            clauses = f"{counter_type} {counter} = {start}; {counter} < {stop}; {counter} += {step}"
            with self.print_braces(f"{self.get_loop_prefix(op)}for ({clauses})"):
                self.print_region(op.body.block, [[counter], *state], state)
            return state
        results = self.declare_mutable(op.results)
        if isinstance(op, scf.IfOp):
            with self.print_braces(f"if ({self.get_scalar(op.cond)})"):
                self.print_region(op.true_region.block, [], results)
            if op.false_region.blocks and (results or len(op.false_region.block.ops) > 1):
                with self.print_braces("else"):
                    self.print_region(op.false_region.block, [], results)
            return results
        state = self.declare_mutable(op.arguments, op.arguments)
        with self.print_braces(f"{self.get_loop_prefix(op)}while (true)"):
            self.value_lanes.update(zip(op.before_region.block.args, state, strict=True))
            self.print_block(op.before_region.block)
            condition, *forwarded = get_terminator(op.before_region.block).operands
            self.print_assignments(results, forwarded)
            self.print_line(f"if (!{self.get_scalar(condition)}) break;")
            self.print_region(op.after_region.block, results, state)
        return results
