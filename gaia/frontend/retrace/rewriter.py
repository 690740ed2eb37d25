"""Rewrites a function so that the expressions which may be array operations call `Hooks`.

A *lazy* expression may give a lazy value, and stands only where a hook, a plain local variable or a `return` takes it.
Everywhere else it is wrapped in `force`, so syntax that is not handled here keeps its meaning.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterable
from types import CellType, CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from gaia.frontend.retrace.source import compile_definition, find_definition

_HOOKS_NAME = "__gaia_hooks__"
_OPERATOR_NAMES: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.MatMult: "matmul", ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor",
    ast.LShift: "lshift", ast.RShift: "rshift", ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert",
    ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne",
}  # fmt: skip
_NESTED_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.GeneratorExp, ast.TypeAlias)
_FRAME_READERS = {"_getframe", "breakpoint", "currentframe", "dir", "eval", "exec", "locals", "vars"}
_SUSPENDING_FLAGS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

_rewritten: WeakKeyDictionary[CodeType, dict[str, CodeType | None]] = WeakKeyDictionary()
"""By file name too, because code objects from different files can be equal."""


def _call_hook(name: str, origin: ast.AST, *args: ast.expr | str, keywords: Iterable[ast.keyword] = ()) -> ast.Call:
    function = ast.Attribute(ast.Name(_HOOKS_NAME, ast.Load()), name, ast.Load())
    arguments = [ast.Constant(argument) if isinstance(argument, str) else argument for argument in args]
    return ast.copy_location(ast.Call(function, arguments, list(keywords)), origin)


def _as_statement(expression: ast.expr) -> ast.stmt:
    return ast.copy_location(ast.Expr(expression), expression)


def _assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), value)


class _Rewriter(ast.NodeTransformer):
    """`visit` gives an expression whose value is real, and `rewrite_lazy` one whose value may be lazy."""

    def __init__(self, plain_names: set[str]) -> None:
        self.plain_names = plain_names
        """The local variables that no other scope can see."""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef):
            return [_as_statement(_call_hook("flush", node)), node]
        if isinstance(node, (*_NESTED_SCOPES, ast.pattern)):
            return node
        if isinstance(node, ast.expr) and not isinstance(node, ast.Tuple | ast.List):
            lazy = self._find_lazy_form(node)
            return self.generic_visit(node) if lazy is None else _call_hook("force", node, lazy)
        return super().visit(node)

    def rewrite_lazy(self, node: ast.expr) -> ast.expr:
        return self._find_lazy_form(node) or self.visit(node)

    def _find_lazy_form(self, node: ast.expr) -> ast.expr | None:
        lazy = self.rewrite_lazy
        match node:
            case ast.Name(ctx=ast.Load()):
                return node
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATOR_NAMES:
                return _call_hook("operate", node, _OPERATOR_NAMES[type(op)], lazy(left), lazy(right))
            case ast.UnaryOp(op, operand) if type(op) in _OPERATOR_NAMES and not isinstance(operand, ast.Constant):
                return _call_hook("operate", node, _OPERATOR_NAMES[type(op)], lazy(operand))
            case ast.Attribute(value, name, ast.Load()):
                return _call_hook("get_attribute", node, lazy(value), name)
            case ast.Subscript(value, key, ast.Load()):
                return _call_hook("get_item", node, lazy(value), lazy(key))
            case ast.Tuple(items, ast.Load()) | ast.List(items, ast.Load()):
                return _call_hook("pack", node, ast.copy_location(type(node)(list(map(lazy, items)), ast.Load()), node))
            case ast.IfExp(test, body, orelse):
                return ast.copy_location(ast.IfExp(self.visit(test), lazy(body), lazy(orelse)), node)
            case ast.Call(function, args, keywords):
                # The hook only binds the arguments, so that the callee finds the user's frame above its own.
                named = [
                    ast.keyword(keyword.arg, (lazy if keyword.arg else self.visit)(keyword.value))
                    for keyword in keywords
                ]
                bound = _call_hook("bind_call", node, lazy(function), *map(lazy, args), keywords=named)
                return ast.copy_location(ast.Call(bound, [], []), node)
        return None

    def _is_plain_target(self, target: ast.expr) -> bool:
        if isinstance(target, ast.Tuple | ast.List):
            return all(map(self._is_plain_target, target.elts))
        return isinstance(target, ast.Name) and target.id in self.plain_names

    def _rewrite_iterable(self, node: ast.expr) -> ast.expr:
        return _call_hook("get_iterable", node, self.rewrite_lazy(node))

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        match node.targets:
            case [ast.Subscript(container, key)]:
                return _as_statement(
                    _call_hook("set_item", node, *map(self.rewrite_lazy, (node.value, container, key)))
                )
            case [target] if self._is_plain_target(target):
                node.value = (self.rewrite_lazy if isinstance(target, ast.Name) else self._rewrite_iterable)(node.value)
                return node
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        if node.value is None:
            return node
        return self.visit_Assign(ast.copy_location(ast.Assign([node.target], node.value), node))

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        name = f"i{_OPERATOR_NAMES[type(node.op)].rstrip('_')}"
        value = self.rewrite_lazy(node.value)
        target = node.target
        if isinstance(target, ast.Name):
            result = _call_hook("operate_in_place", node, name, ast.Name(target.id, ast.Load()), value)
            return _assign(target.id, result if self._is_plain_target(target) else _call_hook("force", node, result))
        owner = self.rewrite_lazy(target.value)
        if isinstance(target, ast.Attribute):
            loaded = _call_hook("load_attribute_target", node, owner, target.attr)
        else:
            loaded = _call_hook("load_item_target", node, owner, self.rewrite_lazy(target.slice))
        return _as_statement(_call_hook("update_target", node, name, loaded, value))

    def visit_Return(self, node: ast.Return | ast.Expr) -> ast.AST:
        node.value = node.value and self.rewrite_lazy(node.value)
        return node

    visit_Expr = visit_Return

    def visit_For(self, node: ast.For) -> ast.AST:
        if not self._is_plain_target(node.target):
            return self._flush_after_body(node)
        iterable = self._rewrite_iterable(node.iter)
        node.iter = ast.Constant(None)
        self._flush_after_body(node)
        node.iter = iterable
        return node

    def _flush_after_body(self, node: ast.For | ast.While | ast.With) -> ast.AST:
        """An iterator or a context manager runs next. Each iteration of a loop then also repeats one program."""
        self.generic_visit(node)
        node.body = [ast.copy_location(ast.Try(node.body, [], [], [_as_statement(_call_hook("flush", node))]), node)]
        return node

    visit_While = visit_With = _flush_after_body


def _rewrite_code(function: FunctionType) -> CodeType | None:
    code = function.__code__
    if code.co_flags & _SUSPENDING_FLAGS or not _FRAME_READERS.isdisjoint(code.co_names):
        return None
    definition = find_definition(function)
    if definition is None or any(isinstance(node, ast.ClassDef) for node in ast.walk(definition)):
        return None
    scopes = [node for statement in definition.body for node in ast.walk(statement) if isinstance(node, _NESTED_SCOPES)]
    shared_names = {node.id for scope in scopes for node in ast.walk(scope) if isinstance(node, ast.Name)}
    if "__class__" in code.co_freevars:  # `super()` reads the first parameter from the frame.
        shared_names.update(code.co_varnames[:1])
    rewriter = _Rewriter(set(code.co_varnames) - set(code.co_cellvars) - shared_names)
    arguments = definition.args
    prologue = []
    for argument in (node for node in ast.walk(arguments) if isinstance(node, ast.arg)):
        value: ast.expr = ast.Name(argument.arg, ast.Load())
        if argument in (arguments.vararg, arguments.kwarg):
            value = _call_hook("pack", definition, value)
        if argument.arg not in rewriter.plain_names:
            value = _call_hook("force", definition, value)
        if isinstance(value, ast.Call):
            prologue.append(_assign(argument.arg, value))
    rewriter.generic_visit(definition)
    definition.body[:0] = prologue
    return compile_definition(definition, code, [_HOOKS_NAME])


def rewrite_function(function: FunctionType, hooks: object) -> FunctionType | None:
    """A version of `function` that calls `hooks`, with the same globals and closure. None if there can be none."""
    original = function.__code__
    by_filename = _rewritten.setdefault(original, {})
    if original.co_filename not in by_filename:
        by_filename[original.co_filename] = _rewrite_code(function)
    if (code := by_filename[original.co_filename]) is None:
        return None
    cells = dict(zip(original.co_freevars, function.__closure__ or (), strict=True))
    cells[_HOOKS_NAME] = CellType(hooks)
    closure = tuple(cells[name] for name in code.co_freevars)
    rewritten = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    rewritten.__kwdefaults__ = function.__kwdefaults__
    rewritten.__qualname__ = function.__qualname__
    return rewritten
