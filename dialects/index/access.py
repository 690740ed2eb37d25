"""Index expressions in the IR: `[%i * 4 + %j, %k] if (%j < 3)`, over operands of a bounded type."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import gcd, prod

from xdsl.dialects.builtin import i64
from xdsl.ir import Attribute, Data, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from gaia.dialects.index.expression import (
    ZERO,
    Atom,
    FloorDiv,
    Index,
    IndexLike,
    Mod,
    Variable,
    as_index,
    make_variable,
)
from gaia.dialects.index.shapes import Guard, at_least, less_than

FALSE_GUARD: Guard = as_index(-1)


@irdl_attr_definition
class BoundedType(Data[int], TypeAttribute):
    """A bounded index: an integer in [0, extent), as in `!opnode.below<4096>`."""

    name = "opnode.below"

    @property
    def element_type(self) -> Attribute:
        return i64

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> int:
        with parser.in_angle_brackets():
            if not 1 <= (extent := parser.parse_integer()) <= 1 << 62:
                parser.raise_error(f"an extent must lie between 1 and 2^62, not {extent}")
            return extent

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


@lru_cache(maxsize=1024)
def bounded_type(extent: int) -> BoundedType:
    return BoundedType(extent)


def count_iterations(axes: Iterable[SSAValue]) -> int:
    """Returns the size of the iteration space of `axes`."""
    return prod(extent_of(axis) for axis in axes)


def extent_of(value: SSAValue) -> int:
    """Returns the extent of a bounded index, or of a tile of them."""
    type_ = value.type
    element = type_ if isinstance(type_, BoundedType) else getattr(type_, "element_type", None)
    if not isinstance(element, BoundedType):
        raise VerifyException(f"an index expression needs a bounded value, not {type_}")
    return element.data


def _normalize_guard(guard: Guard) -> Guard:
    """Returns the canonical form: no common factor, and a single floor division multiplied out."""
    if (factor := gcd(*(coefficient for _, coefficient in guard.terms))) > 1:
        guard //= factor
    if len(guard.terms) == 1 and isinstance(atom := guard.terms[0][0], FloorDiv):
        divisor = atom.right.offset
        if guard.terms[0][1] == 1:
            return _normalize_guard(at_least(atom.left, -guard.offset * divisor))
        return _normalize_guard(less_than(atom.left, (guard.offset + 1) * divisor))
    return guard


@lru_cache(maxsize=1024)
def _simplify_guards(guards: tuple[Guard, ...]) -> tuple[Guard, ...]:
    tightest: dict[Index, Guard] = {}
    for guard in map(_normalize_guard, (guard for guard in guards if guard.low < 0)):
        if guard.high < 0:
            return (FALSE_GUARD,)
        base = guard - guard.offset
        if guard.low < 0 and (base not in tightest or guard.offset < tightest[base].offset):
            tightest[base] = guard
    if any(-base in tightest and guard.offset + tightest[-base].offset < 0 for base, guard in tightest.items()):
        return (FALSE_GUARD,)
    return tuple(sorted(tightest.values(), key=lambda guard: guard.sort_key))


@dataclass(frozen=True)
class Access:
    """Indices, and the guards under which they are used."""

    indices: tuple[Index, ...]
    guards: tuple[Guard, ...] = ()

    @staticmethod
    def of(indices: Iterable[IndexLike], guards: Iterable[Guard] = ()) -> Access:
        """Drops the guards that always hold, or that another implies."""
        simplified = _simplify_guards(tuple(guards))
        return Access(tuple(ZERO if FALSE_GUARD in simplified else as_index(index) for index in indices), simplified)

    def add_guards(self, guards: Sequence[Guard]) -> Access:
        """Returns this access with additional `guards`."""
        return Access.of(self.indices, (*self.guards, *guards)) if guards else self

    @property
    def is_unreachable(self) -> bool:
        return FALSE_GUARD in self.guards

    @cached_property
    def variables(self) -> tuple[Variable, ...]:
        """The variables, in the order of the operands that bind them."""
        return _collect_variables(self.indices + self.guards)

    def substitute(self, values: Mapping[Variable, Index]) -> Access:
        return _substitute_variables(self, tuple([values.get(variable) for variable in self.variables]))

    def format_text(self, name: Callable[[Variable], str] = repr) -> str:
        text = f"[{', '.join(index.format_text(name) for index in self.indices)}]"
        guards = sorted(_format_guard(guard, name) for guard in self.guards)
        return f"{text} if ({', '.join(guards)})" if guards else text


@lru_cache(maxsize=1024)
def _collect_variables(indices: tuple[Index, ...]) -> tuple[Variable, ...]:
    variables = frozenset[Variable]().union(*(index.variables for index in indices))
    return tuple(sorted(variables, key=lambda variable: (len(variable.name), variable.name)))


@lru_cache(maxsize=8192)
def _substitute_variables(access: Access, replacements: tuple[Index | None, ...]) -> Access:
    values = {
        variable: index for variable, index in zip(access.variables, replacements, strict=True) if index is not None
    }
    cache: dict[Atom, Index] = {}
    indices = [index.substitute(values, cache) for index in access.indices]
    return Access.of(indices, [guard.substitute(values, cache) for guard in access.guards])


def _format_guard(guard: Guard, name: Callable[[Variable], str]) -> str:
    if all(coefficient < 0 for _, coefficient in guard.terms):
        return f"{(guard.offset - guard).format_text(name)} < {guard.offset + 1}"
    return f"{(guard - guard.offset).format_text(name)} >= {-guard.offset}"


@dataclass
class AccessParser:
    """Parses the output of `Access.format_text`. `parse_variable` parses one variable in the caller's syntax."""

    parser: AttrParser
    parse_variable: Callable[[], Index]

    def parse_access(self) -> Access:
        parser = self.parser
        indices = parser.parse_comma_separated_list(parser.Delimiter.SQUARE, self.parse_sum)
        if not parser.parse_optional_keyword("if"):
            return Access.of(indices)
        return Access.of(indices, parser.parse_comma_separated_list(parser.Delimiter.PAREN, self.parse_guard))

    def parse_guard(self) -> Guard:
        left = self.parse_sum()
        is_less = self.parser.parse_optional_punctuation("<")
        if not is_less:
            self.parser.parse_punctuation(">", " in a guard")
        inclusive = int(self.parser.parse_optional_punctuation("=") is not None)
        right = self.parse_sum()
        return less_than(left, right + inclusive) if is_less else at_least(left, right + 1 - inclusive)

    def parse_sum(self) -> Index:
        total = -self.parse_product() if self.parser.parse_optional_punctuation("-") else self.parse_product()
        while sign := self.parser.parse_optional_punctuation("+") or self.parser.parse_optional_punctuation("-"):
            total += self.parse_product() * (1 if sign == "+" else -1)
        return total

    def parse_product(self) -> Index:
        parser = self.parser
        result = self.parse_factor()
        while word := parser.parse_optional_punctuation("*") or parser.parse_optional_keyword_in(_KEYWORD_OPERATORS):
            right = self.parse_factor()
            if word in (FloorDiv.SYMBOL, Mod.SYMBOL) and not (right.is_constant and right.offset > 0):
                parser.raise_error(f"{word} needs a positive constant on its right, not {right}")
            result = result * right if word == "*" else _KEYWORD_OPERATORS[word](result, right)
        return result

    def parse_factor(self) -> Index:
        if self.parser.parse_optional_punctuation("("):
            inner = self.parse_sum()
            self.parser.parse_punctuation(")")
            return inner
        constant = self.parser.parse_optional_integer(allow_boolean=False)
        return self.parse_variable() if constant is None else as_index(constant)


_KEYWORD_OPERATORS = {"floordiv": Index.__floordiv__, "mod": Index.__mod__, "xor": Index.__xor__}


@irdl_attr_definition
class AccessAttr(Data[Access]):
    """An access in generic form, which declares its variables: `#opnode.access<(i: 8) "[i * 2] if (i < 7)">`."""

    name = "opnode.access"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Access:
        def parse_declaration() -> tuple[str, Index]:
            name = parser.parse_identifier()
            parser.parse_punctuation(":")
            return name, make_variable(name, parser.parse_integer())

        with parser.in_angle_brackets():
            declared = dict(parser.parse_comma_separated_list(parser.Delimiter.PAREN, parse_declaration))
            text = parser.parse_str_literal()
        text_parser = Parser(parser.ctx, text)
        return AccessParser(text_parser, lambda: declared[text_parser.parse_keyword_in(declared)]).parse_access()

    def print_parameter(self, printer: Printer) -> None:
        # The expressions are quoted because MLIR requires the angle brackets of an attribute to balance.
        declared = ", ".join(f"{variable.name}: {variable.extent}" for variable in self.data.variables)
        printer.print_string(f'<({declared}) "{self.data.format_text()}">')
