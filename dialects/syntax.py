"""The custom syntax that all of Gaia's ops share, derived from each op's definition.

    %r = dialect.name mnemonic literal %a, %b[indices] if (guards) key = value : types (%argument: type) { ... }

Operand types are never written, and result types may be left out where the op can infer them.
"""

from __future__ import annotations

import re
from functools import partial
from typing import TYPE_CHECKING, Any

from xdsl.dialects.builtin import DenseArrayBase, FloatAttr, IntegerAttr, StringAttr, SymbolRefAttr, f64, i1, i64
from xdsl.ir import Attribute, Region, SSAValue
from xdsl.irdl import OpDef, OptPropertyDef, Variadicity
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from gaia.dialects.dense import DenseAttr, convert_literal, parse_literal
from gaia.dialects.elements import dtype_of, has_dynamic_shape, shape_of
from gaia.dialects.index import AccessAttr, Index, extent_of, make_variable
from gaia.dialects.index.access import AccessParser

if TYPE_CHECKING:
    from gaia.dialects.operation import Op


LITERAL = "literal"
"""The name of a dense property whose element type is that of the result."""

_RESULTS = re.compile(r"%[\w$.:-]+(\s*,\s*%[\w$.:-]+)*\s*=")
"""Matches the results of the next op, which must not be parsed as the operands of an op that has none."""


def print_op(op: Op, printer: Printer) -> None:
    properties = dict(op.properties)
    if op.MNEMONIC:
        printer.print_string(" ")
        mnemonic = properties.pop(op.MNEMONIC)
        _print_value(SymbolRefAttr(mnemonic) if _is_symbol_name(op.MNEMONIC, mnemonic) else mnemonic, printer)  # type: ignore[arg-type]
    if isinstance(literal := properties.pop(LITERAL, None), DenseAttr):
        printer.print_string(f" {literal.format_literal()}")
    access = properties.pop("access", None)
    variables = access.data.variables if isinstance(access, AccessAttr) else ()
    symbol_start = len(op.operands) - len(variables)
    if symbol_start:
        printer.print_string(" ")
        printer.print_list(op.operands[:symbol_start], printer.print_operand)
    if isinstance(access, AccessAttr):
        # Each variable is formatted as its operand index between NULs, so the odd pieces are operands.
        names = {variable: f"\0{symbol_start + index}\0" for index, variable in enumerate(variables)}
        pieces = ((" " if not symbol_start else "") + access.data.format_text(names.__getitem__)).split("\0")
        for index, piece in enumerate(pieces):
            if index % 2:
                printer.print_operand(op.operands[int(piece)])
            else:
                printer.print_string(piece)
    for name in op.get_irdl_definition().properties:
        if name in properties:
            printer.print_string(f" {name} = ")
            _print_value(properties[name], printer)
    printer.print_op_attributes(op.attributes, print_keyword=True)
    if op.results:
        printer.print_string(" : ")
        printer.print_list(op.result_types, printer.print_attribute)
    for region in op.regions:
        _print_region(region, printer)


def _is_symbol_name(name: str, value: Attribute) -> bool:
    return name == "sym_name" and isinstance(value, StringAttr)


def _print_value(value: Attribute, printer: Printer) -> None:
    match value:
        case IntegerAttr() if value.type == i64:
            printer.print_int(value.value.data)
        case FloatAttr():
            printer.print_string(DenseAttr.of(value.value.data).format_literal())
        case DenseArrayBase():
            printer.print_string(str(list(value.get_values())))
        case StringAttr() if value.data not in ("true", "false"):
            printer.print_identifier_or_string_literal(value.data)
        case _:
            printer.print_attribute(value)


def _print_region(region: Region, printer: Printer) -> None:
    printer.print_string(" ")
    if region.block.args:
        with printer.in_parens():
            printer.print_list(region.block.args, printer.print_block_argument)
        printer.print_string(" ")
    printer.print_region(region, print_entry_block_args=False, print_empty_block=False)


def parse_op[OpT: Op](cls: type[OpT], parser: Parser) -> OpT:
    start = parser.pos
    try:
        return _parse_op(cls, parser)
    except VerifyException as error:
        parser.raise_error(f"{cls.name}: {error}", start)


def _parse_op[OpT: Op](cls: type[OpT], parser: Parser) -> OpT:
    definition = cls.get_irdl_definition()
    properties: dict[str, Attribute] = {}
    if cls.MNEMONIC == "sym_name":
        properties[cls.MNEMONIC] = parser.parse_symbol_name()
    elif cls.MNEMONIC:
        properties[cls.MNEMONIC] = _parse_value(parser, definition, cls.MNEMONIC)
    literal = _parse_optional_literal(parser, definition, properties)
    operands = _parse_operands(parser, definition)
    if "access" in definition.properties:
        properties["access"] = _parse_access(parser, operands)
    while name := parser.parse_optional_keyword_in(definition.properties.keys() - properties.keys()):
        parser.parse_punctuation("=")
        properties[name] = _parse_value(parser, definition, name)
    attributes = parser.parse_optional_attr_dict_with_keyword()
    has_types = parser.parse_optional_punctuation(":")
    types = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type) if has_types else []
    if literal is not None:
        if not types:
            parser.raise_error("a literal needs a result type")
        properties[LITERAL] = convert_literal(literal, dtype_of(types[0]), _get_literal_shape(properties, types[0]))
    regions = [_parse_region(parser) for _ in definition.regions]
    op = cls.create(
        operands=operands,
        result_types=types,
        properties=properties,
        attributes=attributes.data if attributes else {},
        regions=regions,
    )
    if definition.results and not has_types:
        _check_fields(op, definition)
        op.add_inferred_results()
    elif any(map(has_dynamic_shape, types)):
        _check_fields(op, definition)
        op.infer_dynamic_dimensions()
    return op


def _get_literal_shape(properties: dict[str, Attribute], type_: Attribute) -> tuple[int, ...]:
    """Returns the shape of a literal that is written as a hexadecimal string."""
    kind = properties.get("kind")
    return {"dense": shape_of(type_), "range": (2,)}.get(kind.data, ()) if isinstance(kind, StringAttr) else ()


def _count_required_operands(definition: OpDef) -> int:
    return sum(field.variadicity is Variadicity.SINGLE for _, field in definition.operands)


def _check_fields(op: Op, definition: OpDef) -> None:
    """Checks the operands and properties against `definition`. `infer` relies on them before xDSL verifies the op."""
    required_count = _count_required_operands(definition)
    if len(op.operands) < required_count:
        raise VerifyException(f"expected {required_count} operands, not {len(op.operands)}")
    for name, field in definition.properties.items():
        if name in op.properties:
            if not field.constr.verifies(op.properties[name]):
                raise VerifyException(f"{op.properties[name]} is not a valid {name}")
        elif not isinstance(field, OptPropertyDef):
            raise VerifyException(f"'{name}' must be given")


def _parse_optional_literal(parser: Parser, definition: OpDef, properties: dict[str, Attribute]) -> Any:
    if LITERAL not in definition.properties:
        return None
    kind = properties.get("kind")
    return None if isinstance(kind, StringAttr) and kind.data in ("zeros", "ones", "eye") else parse_literal(parser)


def _parse_optional_operand(parser: Parser) -> SSAValue | None:
    if (operand := parser.parse_optional_unresolved_operand()) is None:
        return None
    values = parser.ssa_values.get(operand.operand_name, ())
    if operand.index >= len(values):
        parser.raise_error(f"{operand.span.text} is used before its definition", operand.span)
    return values[operand.index]


def _parse_operand(parser: Parser) -> SSAValue:
    return parser.expect(lambda: _parse_optional_operand(parser), "an operand is expected")


def _parse_operands(parser: Parser, definition: OpDef) -> list[SSAValue]:
    has_only_symbols = all(name == "symbols" for name, _ in definition.operands)
    if has_only_symbols or _RESULTS.match(parser.lexer.input.content, parser.pos):
        return []
    parse_first = partial(_parse_optional_operand, parser)
    parse_next = partial(_parse_operand, parser)
    operands = parser.parse_optional_undelimited_comma_separated_list(parse_first, parse_next) or []
    if len(operands) > len(definition.operands) == _count_required_operands(definition):
        raise VerifyException(f"expected {len(definition.operands)} operands, not {len(operands)}")
    return operands


def _parse_access(parser: Parser, operands: list[SSAValue]) -> AccessAttr:
    """Parses indices and guards, and appends their symbols to `operands`."""
    symbols: list[SSAValue] = []

    def parse_variable() -> Index:
        if (value := _parse_operand(parser)) not in symbols:
            symbols.append(value)
        return make_variable(f"v{symbols.index(value)}", extent_of(value))

    access = AccessParser(parser, parse_variable).parse_access()
    operands += [symbols[int(variable.name[1:])] for variable in access.variables]
    return AccessAttr(access)


def _parse_value(parser: Parser, definition: OpDef, name: str) -> Attribute:
    bases = definition.properties[name].constr.get_bases() or set()
    if FloatAttr in bases:
        return FloatAttr(float(convert_literal(parse_literal(parser), dtype_of(f64), ()).array.reshape(-1)[0]), f64)
    if DenseArrayBase in bases:
        return DenseArrayBase.from_list(
            i64, parser.parse_comma_separated_list(parser.Delimiter.SQUARE, lambda: _parse_i64(parser))
        )
    if IntegerAttr in bases:
        boolean = parser.parse_optional_boolean()
        return IntegerAttr(_parse_i64(parser), i64) if boolean is None else IntegerAttr(boolean, i1)
    if StringAttr in bases:
        return StringAttr(parser.parse_identifier_or_str_literal())
    return parser.parse_attribute()


def _parse_i64(parser: Parser) -> int:
    if abs(value := parser.parse_integer(allow_boolean=False)) >= 1 << 63:
        raise VerifyException(f"{value} does not fit 64 bits")
    return value


def _parse_region(parser: Parser) -> Region:
    def parse_argument() -> Parser.Argument:
        argument = parser.parse_argument()
        argument.location = parser.parse_optional_location()
        return argument

    arguments = parser.parse_optional_comma_separated_list(parser.Delimiter.PAREN, parse_argument)
    return parser.parse_region(arguments or ())
