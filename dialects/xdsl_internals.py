"""Every use of xDSL's private fields and methods. Review this module whenever the pinned xDSL version changes.

`FastOperation` behaves as `IRDLOperation` does, which a differential test checks, but makes fewer Python calls. With
xDSL 0.82 and Python 3.14, lowering a matmul and softmax for sm_80 takes 48 ms of CPU time with it and 61 ms without,
and lowering bf16 attention takes 76 ms and 97 ms (the fastest of repeated runs). Delete it if the saving falls below
15%.
"""

from __future__ import annotations

import re
from abc import ABC, ABCMeta
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Self, cast

from xdsl.context import Context
from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr
from xdsl.ir import Attribute, Block, Operation, OpResult, Region, SSAValue, SSAValues
from xdsl.ir.core import _Operand
from xdsl.irdl import IRDLOperation, VarIRConstruct
from xdsl.irdl.operations import BaseAccessor, FixedAccessor
from xdsl.parser import Parser, ParserState
from xdsl.utils.lexer import Position, Token
from xdsl.utils.mlir_lexer import MLIRLexer, MLIRToken, MLIRTokenKind

_EXPONENT = re.compile(r"[eE][+-]?\d+")

_FIELDS = {VarIRConstruct.OPERAND: "_operands", VarIRConstruct.RESULT: "results", VarIRConstruct.REGION: "regions"}


class NoVirtualSubclasses(ABCMeta):
    """Makes `isinstance` skip ABC's search of registered subclasses."""

    __instancecheck__ = type.__instancecheck__


class _FastAccessorMeta(NoVirtualSubclasses):
    def __setattr__(cls, name: str, value: Any) -> None:
        """Replaces the descriptor that IRDL sets for each named operand, result and region with a plain property."""
        if isinstance(accessor := value, BaseAccessor) and accessor.construct in _FIELDS:
            field = attrgetter(_FIELDS[accessor.construct])
            if type(accessor) is FixedAccessor:
                index = accessor.idx
                value = property(lambda op: tuple.__getitem__(field(op), index))
            elif accessor.construct is VarIRConstruct.OPERAND:
                value = property(lambda op: accessor.index(SSAValues(op._operands)))
        super().__setattr__(name, value)


class FastOpResult(OpResult[Any]):
    def __init__(self, type_: Attribute, op: Operation, index: int) -> None:
        self.first_use = None
        self._name_hint = ""
        self._type, self.op, self.index = type_, op, index

    if not TYPE_CHECKING:
        __hash__, __eq__ = object.__hash__, object.__eq__
        type, owner = property(attrgetter("_type")), property(attrgetter("op"))


class _OperandTuple(tuple[SSAValue, ...]):
    """A snapshot of an op's operands. Assigning to an item updates the op, and not this tuple."""

    op: Any

    def __setitem__(self, index: int, value: SSAValue) -> None:
        operands = list(self.op._operands)
        use = self.op._operand_uses[index]
        operands[index].remove_use(use)
        value.add_use(use)
        operands[index] = value
        self.op._operands = changed = _OperandTuple(operands)
        changed.op = self.op


def _set_operands(op: Any, values: Sequence[SSAValue]) -> None:
    if op._operand_uses:
        for operand, use in zip(op._operands, op._operand_uses, strict=True):
            operand.remove_use(use)
    op._operands = operands = _OperandTuple(values)
    operands.op = op
    uses = []
    for index, operand in enumerate(operands):
        next_use = operand.first_use
        operand.first_use = use = _Operand(op, index, None, next_use)
        if next_use is not None:
            next_use._prev_use = use
        uses.append(use)
    op._operand_uses = tuple(uses)


def walk_block(block: Block) -> Iterator[Operation]:
    """Yields the ops of `block.walk()` without creating a generator for each op and region."""
    next_op = block._first_op
    while (op := next_op) is not None:
        next_op = op._next_op
        yield op
        for region in op.regions:
            for nested_block in region.blocks:
                yield from walk_block(nested_block)


class FastOperation(IRDLOperation, ABC, metaclass=_FastAccessorMeta):
    """An `IRDLOperation` that makes fewer Python calls. It supports neither successors nor property defaults."""

    if not TYPE_CHECKING:
        __hash__, __eq__ = object.__hash__, object.__eq__
        operands = property(attrgetter("_operands"))
        set_operands = _set_operands
        has_trait = classmethod(cache(IRDLOperation.has_trait.__func__))

    @classmethod
    def create(
        cls,
        *,
        operands: Sequence[SSAValue] = (),
        result_types: Sequence[Attribute] = (),
        properties: Mapping[str, Attribute] = {},
        attributes: Mapping[str, Attribute] = {},
        location: LocationAttr | None = None,
        successors: Sequence[Block] = (),
        regions: Sequence[Region] = (),
    ) -> Self:
        op: Any = cls.__new__(cls)
        _set_operands(op, operands)
        op.set_result_types(result_types)
        op.properties = {**properties}
        op.attributes = {**attributes}
        op.location = location or UNKNOWN_LOC
        if successors:
            op.successors = successors  # The verifier rejects them.
        for region in regions:
            op.add_region(region)
        return cast(Self, op)

    def set_result_types(self, types: Sequence[Attribute]) -> None:
        self.set_results([FastOpResult(type_, self, index) for index, type_ in enumerate(types)])

    def walk(self, *, reverse: bool = False, region_first: bool = False) -> Iterator[Operation]:
        if not self.regions:
            return iter((self,))
        if reverse or region_first:
            return super().walk(reverse=reverse, region_first=region_first)
        return chain((self,), *[walk_block(block) for region in self.regions for block in region.blocks])


def cache_on_attribute[AttributeT, ResultT](
    compute: Callable[[AttributeT], ResultT],
) -> Callable[[AttributeT], ResultT]:
    """Caches `compute(attribute)` in the immutable attribute itself. `functools.cache` would hash it on each call."""
    key = f"_cached{compute.__name__}"

    def get_cached(attribute: AttributeT) -> ResultT:
        result: ResultT | None = attribute.__dict__.get(key)
        if result is None:
            result = attribute.__dict__[key] = compute(attribute)
        return result

    return get_cached


class _Lexer(MLIRLexer):
    def _lex_number(self, start_pos: Position) -> MLIRToken:
        """Accepts `1e-5` as Python writes it. MLIR requires `1.0e-5`."""
        token = super()._lex_number(start_pos)
        if token.text.isdigit() and self._consume_regex(_EXPONENT):
            return self._form_token(MLIRTokenKind.FLOAT_LIT, start_pos)
        return token

    def _lex_string_literal(self, start_pos: Position) -> MLIRToken:
        """Lexes escaped UTF-8, which xDSL prints for non-ASCII text, as a string. A location cannot hold bytes."""
        token = super()._lex_string_literal(start_pos)
        if token.kind is MLIRTokenKind.BYTES_LIT:
            with suppress(UnicodeDecodeError):
                MLIRTokenKind.STRING_LIT.get_string_literal_value(token.span)
                return Token(MLIRTokenKind.STRING_LIT, token.span)
        return token


class HookedParser(Parser):
    """xDSL's parser with a more tolerant lexer, and with hooks where a short text can expand into a large value."""

    def __init__(self, context: Context, text: str, name: str) -> None:
        super().__init__(context, text, name)
        self._parser_state = ParserState(_Lexer(self.lexer.input))

    def check_alias_definition(self, start: int) -> None:
        """Called after parsing the alias definition from position `start` to `self.pos`."""

    def check_dense_shape(self, shape: Sequence[int]) -> None:
        """Called before a builtin `dense<>` literal is expanded to `shape`."""

    def _parse_alias_def(self) -> None:
        start = self.pos
        super()._parse_alias_def()  # type: ignore[no-untyped-call]
        self.check_alias_definition(start)

    def _parse_dense_literal_type(self) -> Any:
        type_ = super()._parse_dense_literal_type()
        self.check_dense_shape(type_.get_shape())
        return type_
