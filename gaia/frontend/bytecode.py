"""What a code object can do that no proxy observes: compare identities, match patterns and catch exceptions."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from types import CodeType

_PADDING = {"EXTENDED_ARG", "NOP", "NOT_TAKEN"}
_CONSTANT_LOADS = {"LOAD_CONST", "LOAD_COMMON_CONSTANT"}


@dataclass(frozen=True)
class CodeSummary:
    compares_identity: bool
    """It has an `is` whose right operand is not a literal."""
    compares_bool_identity: bool
    """It has `is True` or `is False`."""
    matches_types: bool
    """It has a class, sequence or mapping pattern."""
    handler_line: int | None
    """The line of an `except` or a `finally` clause."""
    blind_handler_line: int | None
    """The line of such a clause that does not start by reading a global, so that no proxy sees it start."""


def walk_code(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from walk_code(constant)


def list_instructions(code: CodeType) -> list[dis.Instruction]:
    return [instruction for instruction in dis.get_instructions(code) if instruction.opname not in _PADDING]


def _get_line(instruction: dis.Instruction, code: CodeType) -> int:
    return (instruction.positions and instruction.positions.lineno) or code.co_firstlineno


@lru_cache(maxsize=4096)
def summarize_code(code: CodeType) -> CodeSummary:
    pairs = [pair for nested in walk_code(code) for pair in pairwise(list_instructions(nested))]
    compared = [first for first, second in pairs if second.opname == "IS_OP"]
    handlers = [
        second for first, second in pairs if first.opname == "PUSH_EXC_INFO" and second.opname != "WITH_EXCEPT_START"
    ]
    return CodeSummary(
        compares_identity=any(instruction.opname not in _CONSTANT_LOADS for instruction in compared),
        compares_bool_identity=any(instruction.argrepr in ("True", "False") for instruction in compared),
        matches_types=any(
            instruction.opname in ("MATCH_CLASS", "MATCH_SEQUENCE", "MATCH_MAPPING") for _, instruction in pairs
        ),
        handler_line=next((_get_line(instruction, code) for instruction in handlers), None),
        blind_handler_line=next(
            (_get_line(instruction, code) for instruction in handlers if instruction.opname != "LOAD_GLOBAL"), None
        ),
    )


def find_variable_line(code: CodeType, name: str) -> int | None:
    """The first line that assigns the global or closure variable `name`, or else the first that reads it."""
    uses = [
        (not instruction.opname.startswith("STORE"), _get_line(instruction, nested))
        for nested in walk_code(code)
        for instruction in list_instructions(nested)
        if instruction.opname.endswith(("_GLOBAL", "_DEREF")) and instruction.argval == name
    ]
    return min(uses)[1] if uses else None
