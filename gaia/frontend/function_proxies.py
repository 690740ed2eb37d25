"""Copies of the user's functions, whose globals, closure variables and defaults are proxies."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable
from functools import partial
from types import CellType, CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr

from gaia.dialects.errors import make_location
from gaia.frontend.bytecode import CodeSummary, find_variable_line, summarize_code
from gaia.frontend.errors import is_library
from gaia.frontend.proxy import Opaque
from gaia.frontend.script import MISSING

if TYPE_CHECKING:
    from gaia.frontend.capture import Capture

_MODULE_ATTRIBUTES = ("__name__", "__package__", "__spec__")


class GlobalsProxy(dict[str, Any]):
    """Looks each name up when it is first used. The entries of the dict itself are what traced code has stored."""

    def __init__(self, capture: Capture, real: dict[str, Any]) -> None:
        super().__init__({name: real[name] for name in _MODULE_ATTRIBUTES if name in real})
        self["__builtins__"] = {"__import__": self._import, "__build_class__": Opaque("a class statement")}
        self.capture = capture
        self.real = real
        self.loaded: dict[str, Any] = dict(self)

    def __missing__(self, name: str) -> Any:
        self.capture.check_handler()
        if name not in self.loaded:
            script = self.capture.script
            source = f"{script.bind(self.real)}.get({script.bind(name)}, MISSING)"
            if (value := self.real.get(name, MISSING)) is MISSING:
                script.require(f"{source} is MISSING")
                value = vars(builtins)[name]
                source = script.bind(value)
            self.loaded[name] = self.capture.make_proxy(value, source, name)
        return self.loaded[name]

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        script = self.capture.script
        if not level and name not in sys.modules and not is_library(name):
            script.require(f"{script.bind(name)} not in {script.bind(sys.modules)}")
            self.capture.abort(f"importing {name} runs its code")
        module = builtins.__import__(name, self.real, None, fromlist, level)
        return self.capture.make_proxy(module, script.bind(module), name)


class FunctionProxies:
    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.summaries: dict[CodeType, CodeSummary] = {}
        """Of each function that was copied."""
        self._globals: dict[int, GlobalsProxy] = {}
        self._cells: dict[int, tuple[CellType, str]] = {}

    def copy_function(self, function: FunctionType, source: str, register: Callable[[Any], Any]) -> Any:
        """`register` takes the copy before its closure is filled, which may refer to the function itself."""
        capture, script = self.capture, self.capture.script
        code = function.__code__
        script.require(f"{source}.__code__ is {script.bind(code)}")
        script.require(f"{source}.__globals__ is {script.bind(function.__globals__)}")
        summary = summarize_code(code)
        if summary.blind_handler_line is not None:  # It could swallow the abort of the trace.
            return register(Opaque(f"the exception handler at {code.co_filename}:{summary.blind_handler_line}"))
        self.summaries[code] = summary
        cells = function.__closure__ or ()
        sources = [f"{source}.__closure__[{index}]" for index in range(len(cells))]
        new_indices = [index for index, cell in enumerate(cells) if id(cell) not in self._cells]
        closure = tuple(map(self._copy_cell, cells, sources))
        copy = register(FunctionType(code, self._copy_globals(function.__globals__), function.__name__, None, closure))
        copy.__qualname__ = function.__qualname__
        for index in new_indices:
            self._fill_cell(closure[index], cells[index], sources[index], code, code.co_freevars[index])
        for name in ("__defaults__", "__kwdefaults__"):
            description = f"a default argument of {function.__name__}"
            setattr(copy, name, capture.make_proxy(getattr(function, name), f"{source}.{name}", description))
        description = f"an attribute of {function.__name__}"
        if vars(function):
            copy.__dict__ = capture.make_proxy(vars(function), f"{source}.__dict__", description)
        else:
            script.require(f"not {source}.__dict__")
            capture.forbid_writes(lambda: tuple(vars(copy)), description)
        return copy

    def _copy_globals(self, real: dict[str, Any]) -> GlobalsProxy:
        if id(real) not in self._globals:
            self._globals[id(real)] = proxy = GlobalsProxy(self.capture, real)
            self.capture.at_exit(partial(self._check_globals, proxy))
        return self._globals[id(real)]

    def _check_globals(self, proxy: GlobalsProxy) -> None:
        for name, value in proxy.items():
            if value is not proxy.loaded.get(name, MISSING):
                locations = (_locate_variable(code, name) for code in reversed(self.summaries))
                location = next((location for location in locations if location != UNKNOWN_LOC), UNKNOWN_LOC)
                self.capture.abort(f"the function writes the global variable '{name}'", location)

    def _copy_cell(self, cell: CellType, source: str) -> CellType:
        copy, first_source = self._cells.setdefault(id(cell), (CellType(), source))
        if source != first_source:
            self.capture.script.require(f"{source} is {first_source}")
        return copy

    def _fill_cell(self, copy: CellType, cell: CellType, source: str, code: CodeType, name: str) -> None:
        location = _locate_variable(code, name)
        if (value := get_cell_contents(cell)) is MISSING:
            self.capture.script.require(f"{self.capture.script.call(get_cell_contents, source)} is MISSING")
        else:
            copy.cell_contents = self.capture.make_proxy(value, f"{source}.cell_contents", name, location)
        self.capture.forbid_writes(lambda: (get_cell_contents(copy),), f"the closure variable '{name}'", location)


def get_cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _locate_variable(code: CodeType, name: str) -> LocationAttr:
    line = find_variable_line(code, name)
    return UNKNOWN_LOC if line is None else make_location(code.co_filename, line)
