"""The base of Gaia's ops: construction from Python values, type inference, and hooks for the shared syntax."""

from __future__ import annotations

from abc import ABC
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from types import ModuleType
from typing import ClassVar, Self, cast

import numpy as np
from xdsl.dialects.builtin import (
    DenseArrayBase,
    FloatAttr,
    IntegerAttr,
    IntegerType,
    LocationAttr,
    StringAttr,
    f64,
    i64,
)
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.irdl import prop_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure

from gaia.dialects import syntax
from gaia.dialects.elements import BOOL, dtype_of, is_compatible_type
from gaia.dialects.errors import require
from gaia.dialects.index import Access, AccessAttr, Index, Variable, extent_of
from gaia.dialects.xdsl_internals import FastOperation, cache_on_attribute, walk_block

Types = Attribute | Sequence[Attribute]


def as_attribute(value: object) -> Attribute:
    """Converts a Python bool, int, float, string, sequence of ints or `Access` to an attribute."""
    if type(value) in (str, int, tuple):
        return _make_builtin_attribute(value)
    if isinstance(value, Attribute):
        return value
    if isinstance(value, Access):
        return AccessAttr(value)
    return _make_builtin_attribute(tuple(value) if isinstance(value, list) else value)


@lru_cache(maxsize=1024, typed=True)
def _make_builtin_attribute(value: object) -> Attribute:
    match value:
        case bool() | np.bool_():
            return IntegerAttr.from_bool(bool(value))
        case int() | np.integer():
            return IntegerAttr(int(value), i64)
        case float() | np.floating():
            return FloatAttr(float(value), f64)
        case str():
            return StringAttr(value)
        case tuple():
            return DenseArrayBase.from_list(i64, [int(item) for item in value])
    raise TypeError(f"{value!r} has no attribute form")


def get_int(attribute: IntegerAttr | None, default: int = 0) -> int:
    return default if attribute is None else attribute.value.data


def get_bool(attribute: IntegerAttr | None) -> bool:
    return bool(get_int(attribute))


def get_ints(attribute: DenseArrayBase | None) -> tuple[int, ...]:
    return () if attribute is None else _unpack_ints(attribute)


@cache_on_attribute
def _unpack_ints(attribute: DenseArrayBase) -> tuple[int, ...]:
    return cast("DenseArrayBase[IntegerType]", attribute).get_values()


def _as_tuple(types: Types) -> tuple[Attribute, ...]:
    return (types,) if isinstance(types, Attribute) else tuple(types)


class Op(FastOperation, ABC):
    """An op in Gaia's syntax: `dialect.name mnemonic %operands key = value : result types (arguments) { region }`.

    Subclasses write `infer`, which serves the verifier, the parser and `of` alike.
    """

    MNEMONIC: ClassVar[str | None] = None
    """The property that is printed, without its name, before the operands."""

    CHOICES: ClassVar[Mapping[str, Sequence[str]]] = {}
    """The values that each keyword property may take."""

    @classmethod
    def of(
        cls,
        *operands: SSAValue,
        to: Types | None = None,
        regions: Sequence[Region] = (),
        location: LocationAttr | None = None,
        **properties: object,
    ) -> Self:
        """Builds the op from Python values. Without `to`, checks the operands and infers the result types."""
        op = cls.create(
            operands=operands,
            result_types=() if to is None else _as_tuple(to),
            properties={name: as_attribute(value) for name, value in properties.items() if value is not None},
            regions=regions,
            location=location,
        )
        if to is None:
            op.add_inferred_results()
        return op

    def infer(self) -> Types:
        """Checks the operands and properties, and returns the result types."""
        return self.result_types

    def add_inferred_results(self) -> None:
        self.set_result_types(self._infer_checked_types())

    def infer_dynamic_dimensions(self) -> None:
        """Replaces each `?` in the result types with the size inferred from the operands."""
        declared_types = self.result_types
        if (type_ := self.resolve_declared_type()) is not None:
            self.set_result_types([type_])
        self.add_inferred_results()
        is_compatible = len(declared_types) == len(self.results) and all(
            map(is_compatible_type, declared_types, self.result_types)
        )
        require(is_compatible, f"the result must be {', '.join(map(str, self.result_types))}", declared=declared_types)

    def resolve_declared_type(self) -> Attribute | None:
        """Returns `declared_type` with each `?` resolved, for an op whose `infer` reads it. Other ops return None."""
        return None

    @property
    def declared_type(self) -> Attribute:
        """The result type as written, for an op that cannot infer it from its operands."""
        require(self.results, "the result type must be given")
        return self.results[0].type

    def _infer_checked_types(self) -> tuple[Attribute, ...]:
        for name, choices in self.CHOICES.items():
            if isinstance(value := self.properties.get(name), StringAttr) and value.data not in choices:
                require(False, f"unknown {name} '{value.data}': choose from {', '.join(choices)}")
        return _as_tuple(self.infer())

    def verify_(self) -> None:
        if (inferred := self._infer_checked_types()) != tuple(self.result_types):
            expected, actual = (", ".join(map(str, types)) or "nothing" for types in (inferred, self.result_types))
            require(False, f"the result must be {expected}, not {actual}")

    def print(self, printer: Printer) -> None:
        syntax.print_op(self, printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return syntax.parse_op(cls, parser)


class AccessOp(Op, ABC):
    """An op with index expressions. Its last operands, `symbols`, bind their variables."""

    access = prop_def(AccessAttr)

    def get_bindings(self) -> Iterator[tuple[Variable, SSAValue]]:
        variables = self.access.data.variables
        return zip(variables, self.operands[len(self.operands) - len(variables) :], strict=True)

    def substitute_symbols(self, index_of: Callable[[SSAValue], Index]) -> Access:
        """Returns the access with each variable replaced by `index_of` its symbol."""
        return self.access.data.substitute({variable: index_of(symbol) for variable, symbol in self.get_bindings()})

    def check_access(self, symbols: Sequence[SSAValue], rank: int) -> None:
        access = self.access.data
        require(len(access.indices) == rank, f"expected {rank} indices, not {len(access.indices)}")
        magnitude = max((max(-index.low, index.high) for index in access.indices + access.guards), default=0)
        require(magnitude < 1 << 62, "an index expression must stay below 2^62", magnitude=magnitude)
        require(
            len(symbols) == len(access.variables),
            "the access needs one operand for each variable",
            variables=access.variables,
            operands=symbols,
        )
        for variable, symbol in self.get_bindings():
            if extent_of(symbol) != variable.extent:
                require(False, f"{variable.name} has extent {variable.extent}, but its operand is {symbol.type}")


def collect_op_classes(*modules: ModuleType) -> list[type[Operation]]:
    """Returns the concrete op classes that `modules` define, in order."""
    classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    module_names = {module.__name__ for module in modules}
    ops = (cls for cls in classes if issubclass(cls, Op) and cls.__module__ in module_names and "name" in vars(cls))
    return list(dict.fromkeys(ops))


def get_terminator(block: Block) -> Operation:
    last = block.last_op
    require(last is not None, "a region must end with a terminator")
    assert last is not None
    return last


def iter_following_ops(op: Operation) -> Iterator[Operation]:
    """Yields the ops after `op` in its block."""
    next_op = op.next_op
    while next_op is not None:
        yield next_op
        next_op = next_op.next_op


def erase_op(op: Operation) -> None:
    assert op.parent is not None
    op.parent.erase_op(op)


def erase_unused_ops(block: Block) -> None:
    """Erases the pure ops in `block`, nested ones included, whose results are unused."""
    for op in reversed(list(walk_block(block))):
        is_candidate = op.results and op.results[0].first_use is None and op.has_trait(Pure)
        if is_candidate and all(result.first_use is None for result in op.results):
            erase_op(op)


def check_types(rule: str, expected: Sequence[Attribute], actual: Sequence[Attribute]) -> None:
    """Checks that two lists of types are equal. `rule` starts the error message."""
    if tuple(expected) != tuple(actual):
        expected_text, actual_text = (", ".join(map(str, types)) for types in (expected, actual))
        require(False, f"{rule} ({expected_text}), not ({actual_text})")


def check_region(block: Block, arguments: Sequence[Attribute], results: Sequence[Attribute]) -> None:
    """Checks that `block` takes the types `arguments` and yields the types `results`."""
    yielded_types = get_terminator(block).operand_types
    check_types("the region must take", arguments, block.arg_types)
    check_types("the region must yield", results, yielded_types)


def check_inits(inits_by_output: Mapping[int, SSAValue], outputs: Sequence[Attribute]) -> None:
    for index, init in inits_by_output.items():
        require(0 <= index < len(outputs), f"there is no output {index}")
        require(
            init.type == outputs[index],
            f"output {index} must have the type of its initial value",
            output=outputs[index],
            init=init,
        )


def check_early_exit(settles: Attribute | None, state: Sequence[SSAValue]) -> None:
    has_flag = state and dtype_of(state[0]) == BOOL
    require(settles is None or has_flag, "the state of a loop that settles must start with a bool", state=state)


def get_used_values(op: Operation) -> Sequence[SSAValue]:
    """Returns the operands of `op`, and the values that its regions capture from outside."""
    if not op.regions:
        return op.operands
    nested_ops = set(op.walk())
    operands = dict.fromkeys(operand for nested_op in op.walk() for operand in nested_op.operands)
    return [value for value in operands if _get_defining_op(value) not in nested_ops]


def _get_defining_op(value: SSAValue) -> Operation | None:
    return value.owner.parent_op() if isinstance(value.owner, Block) else value.owner
