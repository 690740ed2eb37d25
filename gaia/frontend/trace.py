"""The program that is being built while a function runs on proxies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import IntEnum
from math import inf
from typing import Any, NoReturn

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr, ModuleOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from gaia.dialects.builder import Builder
from gaia.dialects.elements import Array
from gaia.dialects.errors import GaiaError
from gaia.dialects.operation import Op, Types
from gaia.frontend.errors import TraceAbort, get_user_location
from gaia.frontend.script import Script


class Known(IntEnum):
    """When the contents of a value become available."""

    NOW = 0
    WITH_GUARD = 1
    """At trace time, under a guard that forces a new trace when a scalar argument or a captured array changes."""
    AT_RUN_TIME = 2


@dataclass
class Feed:
    """The source of one program argument in each call."""

    expression: str
    """The script expression that evaluates to the argument."""
    example: Any
    """Its value in the call that is being traced."""
    specialize: Callable[[], object] | None = None
    """Adds the guard that makes `example` hold for every call."""


@dataclass
class Scope:
    """The function's body, or that of a loop or branch in it."""

    trace: Trace
    is_open: bool = True


_ACTIVE: ContextVar[Trace | None] = ContextVar("trace", default=None)
active_trace = _ACTIVE.get


def make_escape_error() -> GaiaError:
    return GaiaError("a traced value was used outside the call that made it; return it instead", get_user_location())


def get_current_trace() -> Trace:
    if (trace := active_trace()) is None:
        raise make_escape_error()
    return trace


class Trace(ABC):
    def __init__(self, script: Script) -> None:
        self.script = script
        self.block = Block()
        self.builder = Builder(self.block)
        self.feeds: dict[SSAValue, Feed] = {}
        self.max_value_count = inf
        self.aborted: TraceAbort | None = None
        self.checks_python_numbers = False
        """Whether the program checks that a Python int fits 64 bits, or that a Python power is real."""
        self.python_bool_location: LocationAttr | None = None
        """Where a Python bool was made that is known only at run time, and so is neither `True` nor `False`."""
        self.root = self.scope = Scope(self)
        self._known: dict[SSAValue, Known] = {}
        self._contents: dict[SSAValue, Array] = {}
        self._arguments: dict[str, SSAValue] = {}

    @abstractmethod
    def foreign_array(self, value: Any) -> Any:
        """A traced array for one that reached traced code without a proxy."""

    def get_numpy(self) -> Any:
        """The `numpy` module as traced code should see it."""
        return np

    def get_real_class(self, cls: Any) -> Any:
        return cls

    def require_pure(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The body of a loop or a branch, such that an effect of it aborts the trace."""
        return function

    def wrap_library_result(self, value: Any) -> Any:
        """What traced code sees of a result of `evaluate_now` that is not a numeric array."""
        return value

    def abort(self, cause: str, location: LocationAttr = UNKNOWN_LOC) -> NoReturn:
        """End the trace because the function cannot be replayed. The first `cause` is kept, even if it is caught."""
        self.aborted = self.aborted or TraceAbort(cause, get_user_location() if location == UNKNOWN_LOC else location)
        raise self.aborted

    @contextmanager
    def activate(self) -> Iterator[None]:
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)
            self.root.is_open = False

    @contextmanager
    def enter_scope(self, block: Block) -> Iterator[None]:
        outer = self.scope
        self.scope = Scope(self)
        try:
            with self.builder.enter_block(block):
                yield
        finally:
            self.scope.is_open = False
            self.scope = outer

    def argument(self, type_: Attribute, feed: Feed, known: Known) -> SSAValue:
        if (value := self._arguments.get(feed.expression)) is None:
            value = self._arguments[feed.expression] = self.block.insert_arg(type_, len(self.block.args))
            self.feeds[value] = feed
            self._known[value] = known
        return value

    def emit(self, cls: type[Op], *operands: SSAValue, to: Types | None = None, **properties: Hashable) -> SSAValue:
        """Emit a pure op at the user's source location, and return its result."""
        self.builder.location = get_user_location()
        result = self.builder.emit_pure(cls, *operands, to=to, **properties)
        if result not in self._known:
            if len(self._known) > self.max_value_count:
                raise GaiaError("the function runs more ops, as a Python loop over a size does", get_user_location())
            if to is not None:
                assert isinstance(result.owner, Op)
                result.owner.verify_()
            self._known[result] = max(map(self.known, operands), default=Known.NOW)
        return result

    def add[OperationT: Operation](self, op: OperationT) -> OperationT:
        self.builder.location = get_user_location()
        return self.builder.add_op(op)

    def known(self, value: SSAValue) -> Known:
        return self._known.get(value, Known.AT_RUN_TIME)

    def cache_contents(self, value: SSAValue, contents: Array) -> None:
        self._contents[value] = contents

    def contents(self, value: SSAValue) -> Array:
        """Evaluate `value` in the interpreter. It must not be `Known.AT_RUN_TIME`."""
        if value not in self._contents:
            from gaia import interpreter

            ops, inputs = self._compute_backward_slice(value)
            block = Block(arg_types=[operand.type for operand in inputs])
            copies: dict[SSAValue, SSAValue] = dict(zip(inputs, block.args, strict=True))
            block.add_ops([op.clone(copies) for op in ops])
            module = as_module("constant", block, [copies[value]])
            (self._contents[value],) = interpreter.run(module, *map(self._input_contents, inputs))
            self._contents[value].flags.writeable = False
        return self._contents[value]

    def _compute_backward_slice(self, value: SSAValue) -> tuple[list[Operation], list[SSAValue]]:
        """The ops that compute `value`, in topological order, and their inputs: arguments and cached values."""
        ops: list[Operation] = []
        inputs: list[SSAValue] = []
        seen: set[SSAValue] = set()
        stack: list[SSAValue | Operation] = [value]
        while stack:
            if isinstance(top := stack.pop(), Operation):
                ops.append(top)
            elif top not in seen:
                seen.add(top)
                if isinstance(top.owner, Operation) and top not in self._contents:
                    stack += [top.owner, *top.owner.operands]
                else:
                    inputs.append(top)
        return ops, inputs

    def _input_contents(self, value: SSAValue) -> Any:
        if value in self._contents:
            return self._contents[value]
        feed = self.feeds[value]
        if feed.specialize is not None:
            feed.specialize()
        return feed.example


def as_module(name: str, block: Block, results: Sequence[SSAValue]) -> ModuleOp:
    """A program whose function has `block` as its body."""
    block.add_op(func.ReturnOp(*results))
    return ModuleOp([func.FuncOp(name, (block.arg_types, [value.type for value in results]), Region(block))])
