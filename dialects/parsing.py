"""Parses and prints IR. Each parsed op gets its file and line as a location, and invalid text raises `GaiaError`."""

import re
from collections.abc import Sequence
from io import StringIO
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr, UnknownLoc
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue
from xdsl.parser import UnresolvedOperand
from xdsl.printer import Printer
from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Span

from gaia.dialects import make_context
from gaia.dialects.elements import has_dynamic_shape, is_compatible_type
from gaia.dialects.errors import GaiaError, make_location
from gaia.dialects.verification import verify_module
from gaia.dialects.xdsl_internals import HookedParser

MAX_TEXT_BYTES = 256 << 20
MAX_NESTING = 64
"""The deepest nesting of brackets. The parser and the passes recurse once for each level."""
MAX_EXPANDED_SIZE = 1 << 20
"""The most characters that an alias, or elements that a splat literal, may expand to."""

_KERNEL_ATTRIBUTE = "gpu.kernel"
"""The attribute that marks a `gpu.func` as a kernel in MLIR. xDSL has the property `kernel` instead."""

_MAX_QUOTED_LINE_LENGTH = 160
_STRING = r'"(?:[^"\\\n\v\f]++|\\["nt\\]|\\[0-9a-fA-F]{2})*+"'
_ALIAS = re.compile(r"[#!][\w$.-]+")
_JSON_START = re.compile(r"\ufeff?\s*(\[|\{(?!-#))")
_MAX_QUOTED_TOKEN_LENGTH = 20

_DELIMITERS = re.compile(
    _STRING + r'|"|//[^\n]*|->|[(){}\[\]]|(?<=\w)<(?![= ])|(?<! )>(?!=)|(?<![\w%@^.$])[su]?i\d{5,}\b'
)


class _LocatingParser(HookedParser):
    def __init__(self, context: Context, text: str, name: str) -> None:
        self._text = text
        self._name = name
        self._position = 0
        self._line = 1
        self._alias_lengths: dict[str, int] = {}
        self._check_delimiters()
        super().__init__(context, text, name)

    def _get_line_and_column(self, position: int) -> tuple[int, int]:
        """Counts lines from the previously requested position, which is nearby."""
        self._line += self._text.count("\n", self._position, position)
        self._line -= self._text.count("\n", position, self._position)
        self._position = position
        return self._line, position - self._text.rfind("\n", 0, position)

    def _make_error(self, cause: str, position: int) -> GaiaError:
        return GaiaError(cause, make_location(self._name, *self._get_line_and_column(position)))

    def _check_delimiters(self) -> None:
        depth = 0
        for match in _DELIMITERS.finditer(self._text):
            if (token := match[0]) == '"':
                # xDSL's lexer would take exponential time to reject it.
                raise self._make_error("this string has a bad escape, or does not end on its line", match.start())
            if token.lstrip("su").startswith("i"):
                raise self._make_error(
                    f"this integer type is too wide; got {token[:_MAX_QUOTED_TOKEN_LENGTH]}", match.start()
                )
            if token in ")}]>":
                depth = max(depth - 1, 0)
            elif token in "({[<" and (depth := depth + 1) > MAX_NESTING:
                raise self._make_error(f"brackets nest deeper than the limit of {MAX_NESTING}", match.start())

    def check_alias_definition(self, start: int) -> None:
        """Bounds the expanded length, which aliases of aliases can double on each line."""
        name, *used_aliases = _ALIAS.findall(self._text, start, self.pos)
        self._alias_lengths[name] = self.pos - start + sum(self._alias_lengths.get(alias, 0) for alias in used_aliases)
        if self._alias_lengths[name] > MAX_EXPANDED_SIZE:
            raise self._make_error(f"{name} stands for more than the limit of {MAX_EXPANDED_SIZE} characters", start)

    def check_dense_shape(self, shape: Sequence[int]) -> None:
        """Bounds the element count, since xDSL expands a splat literal."""
        if prod(shape) > MAX_EXPANDED_SIZE:
            cause = f"builtin's dense<> is limited to {MAX_EXPANDED_SIZE} elements: use tensorop.constant"
            cause += f"; got shape = {list(shape)}"
            raise self._make_error(cause, self.pos)

    def parse_operation(self) -> Operation:
        start = self.pos
        op = super().parse_operation()
        if isinstance(op.location, UnknownLoc):
            op.location = make_location(self._name, *self._get_line_and_column(start))
        if op.name == "gpu.func" and op.attributes.pop(_KERNEL_ATTRIBUTE, None) is not None:
            op.properties["kernel"] = UnitAttr()
        if isinstance(op, FuncOp) and op.body.blocks and isinstance(terminator := op.body.block.last_op, ReturnOp):
            declared_types = op.function_type.outputs.data
            if (
                any(map(has_dynamic_shape, declared_types))
                and len(declared_types) == len(terminator.operands)
                and all(map(is_compatible_type, declared_types, terminator.operand_types))
            ):
                op.update_function_type()
        return op

    def resolve_operand(self, operand: UnresolvedOperand, type: Any) -> SSAValue[Any]:
        values = self.ssa_values.get(operand.operand_name, ())[operand.index :]
        is_compatible = has_dynamic_shape(type) and values and is_compatible_type(type, values[0].type)
        return super().resolve_operand(operand, values[0].type if is_compatible else type)

    def parse_checked_module(self) -> ModuleOp:
        try:
            return self.parse_module()
        except (ParseError, GaiaError, ImportError):
            raise
        except RecursionError:
            raise self._make_error("the text nests too deeply", self.pos) from None
        except Exception as error:
            # xDSL builds attributes and ops as it reads, and their constructors raise errors of any type.
            raise self._make_error(str(error) or "the op is malformed", self.pos) from None


class _Printer(Printer):
    def print_operation_type(self, op: Operation) -> None:
        """Omits the location that xDSL prints before the regions of `scf.while`, and cannot parse back."""
        if op.name == "scf.while" and not self.print_generic_format:
            self.print_function_type(op.operand_types, op.result_types)
        else:
            super().print_operation_type(op)


def _quote_source_line(span: Span[str] | Span[bytes]) -> str:
    """Returns the line that `span` starts on with carets under it, or "" if the line is too long."""
    lines = span.print_with_context().splitlines()[1:3]
    return "".join(f"\n{line}" for line in lines) if max(map(len, lines), default=0) <= _MAX_QUOTED_LINE_LENGTH else ""


def decode_text(data: str | bytes, name: str) -> str:
    """Returns `data` as text without a byte-order mark or carriage returns. `name` is for error messages."""
    if len(data) > MAX_TEXT_BYTES:
        raise GaiaError(f"{name} is past the limit of {MAX_TEXT_BYTES >> 20} MiB of IR")
    try:
        text = data if isinstance(data, str) else data.decode()
    except UnicodeDecodeError as error:
        raise GaiaError(f"{name} is not UTF-8 text: byte {error.start} is invalid") from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_stream(stream: BinaryIO, name: str) -> str:
    return decode_text(stream.read(MAX_TEXT_BYTES + 1), name)


def read_file(path: str | Path) -> str:
    try:
        with open(path, "rb") as stream:
            return read_stream(stream, str(path))
    except OSError as error:
        raise GaiaError(f"cannot read {path}: {error.strerror}") from None


def _convert_json_to_ir(text: str, name: str) -> str:
    from gaia.dialects.kernel.flat_json import from_json

    try:
        return from_json(decode_text(text, name)).to_ir()
    except GaiaError as error:
        raise GaiaError(f"{name}: {error}") from None


def parse_module(text: str, name: str = "<ir>", context: Context | None = None, *, verify: bool = True) -> ModuleOp:
    """Parses and verifies IR text or kernel JSON. `name` is the file name in locations and error messages."""
    if not text or text.isspace():
        raise GaiaError("there is no IR here", make_location(name, 1))
    if _JSON_START.match(text):
        text, name = _convert_json_to_ir(text, name), f"{name} (as IR)"
    try:
        context = context or make_context(with_plugins=True)
        module = _LocatingParser(context, decode_text(text, name), name).parse_checked_module()
    except ParseError as error:
        _, line, column = error.span.get_location()
        raise GaiaError(error.msg + _quote_source_line(error.span), make_location(name, line, column)) from None
    if verify:
        verify_module(module)
    return module


def print_module(module: ModuleOp, *, locations: bool = False, generic: bool = False) -> str:
    """Returns `module` as text. `mlir-opt --allow-unregistered-dialect` can read the `generic` form."""
    if generic:
        module = module.clone()
        for op in module.walk():
            if op.name == "gpu.func" and "kernel" in op.properties:
                op.attributes[_KERNEL_ATTRIBUTE] = UnitAttr()
    stream = StringIO()
    _Printer(stream=stream, print_debuginfo=locations, print_generic_format=generic).print_op(module)
    return stream.getvalue() + "\n"
