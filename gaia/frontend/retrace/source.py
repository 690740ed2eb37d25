"""Finds the syntax tree of a function, and compiles a changed one in its place."""

from __future__ import annotations
import __future__

import ast
import copy
import dis
import linecache
import warnings
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from gaia.frontend.bytecode import list_instructions, walk_code

type Definition = ast.FunctionDef | ast.Lambda

_PLACEHOLDER_NAME = "__gaia_function__"


@lru_cache(maxsize=16)
def _parse_source(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def find_definition(function: FunctionType) -> ast.FunctionDef | None:
    """A tree of the caller's own, with a lambda as a `def`. None unless the source compiles to the function's code."""
    code = function.__code__
    try:
        module = _parse_source("".join(linecache.getlines(code.co_filename, function.__globals__)))
    except (SyntaxError, ValueError):
        return None
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.Lambda) and _get_first_line(node) == code.co_firstlineno:
            definition = _normalize_definition(copy.deepcopy(node))
            try:
                if _compute_fingerprint(compile_definition(definition, code)) == _compute_fingerprint(code):
                    return definition
            except SyntaxError:
                continue
    return None


def _get_first_line(node: Definition) -> int:
    return min(child.lineno for child in (node, *getattr(node, "decorator_list", ())))


def _normalize_definition(node: Definition) -> ast.FunctionDef:
    """Without what is evaluated where the function is defined: decorators, defaults and annotations."""
    arguments = node.args
    arguments.defaults = []
    arguments.kw_defaults = [None] * len(arguments.kwonlyargs)
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    body: list[ast.stmt] = (
        [ast.copy_location(ast.Return(node.body), node.body)] if isinstance(node, ast.Lambda) else node.body
    )
    definition = ast.FunctionDef(_PLACEHOLDER_NAME, arguments, body, [], None, None, [])
    return ast.copy_location(definition, node)


def compile_definition(definition: ast.FunctionDef, original: CodeType, extra_names: Sequence[str] = ()) -> CodeType:
    """Code that takes the place of `original`, and may have the free variables `extra_names` too."""
    module = ast.parse(f"def enclosing({', '.join((*original.co_freevars, *extra_names))}): pass")
    module.body[0].body = [definition]  # type: ignore[attr-defined]
    flags = original.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore"):
        compiled = compile(ast.fix_missing_locations(module), original.co_filename, "exec", flags, dont_inherit=True)
    code = next(nested for nested in walk_code(compiled) if nested.co_name == _PLACEHOLDER_NAME)
    return _rename_code(code, code.co_qualname, original.co_qualname).replace(co_name=original.co_name)


def _rename_code(code: CodeType, old_prefix: str, new_prefix: str) -> CodeType:
    constants = (
        _rename_code(constant, old_prefix, new_prefix) if type(constant) is CodeType else constant
        for constant in code.co_consts
    )
    return code.replace(co_consts=tuple(constants), co_qualname=code.co_qualname.replace(old_prefix, new_prefix, 1))


def _compute_fingerprint(code: CodeType) -> list[Any]:
    """The instructions, less what depends on the enclosing module: how a method is loaded, and so jump lengths."""
    instructions = [instruction for instruction in list_instructions(code) if instruction.opname != "PUSH_NULL"]
    offsets = [instruction.offset for instruction in instructions]

    def describe(instruction: dis.Instruction) -> Any:
        if instruction.opcode in dis.hasjrel:
            return sum(offset < instruction.argval for offset in offsets)
        value = instruction.argval
        return _compute_fingerprint(value) if type(value) is CodeType else repr(value)

    parameters = code.co_varnames, code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    return [parameters, *((instruction.opname, describe(instruction)) for instruction in instructions)]
