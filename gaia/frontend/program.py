"""From a function and one call's arguments to a module, and to the script that launches it."""

from __future__ import annotations

import contextvars
import inspect
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np
from xdsl.dialects.builtin import LocationAttr, ModuleOp

from gaia.dialects.errors import make_location
from gaia.dialects.operation import as_attribute
from gaia.dialects.program import UPDATES_ATTRIBUTE, get_host_function
from gaia.frontend import hazards
from gaia.frontend.allowlist import get_module_name, is_constant, is_library_class, is_pure
from gaia.frontend.capture import Capture, ProxyRecord, is_traceable_array
from gaia.frontend.class_proxies import can_copy_class
from gaia.frontend.error_state import guard_error_state
from gaia.frontend.errors import TraceAbort, get_user_location, is_library, locate_errors
from gaia.frontend.externals import ArgumentPassing
from gaia.frontend.results import ResultCollector
from gaia.frontend.scalars import HostScalar, is_run_time_scalar
from gaia.frontend.script import Script
from gaia.frontend.trace import Feed, Known, as_module
from gaia.frontend.trees import Structure, flatten, map_types, unflatten, walk_containers

KEYED_TYPES = {type(None), bool, int, str, bytes, range}
"""The caller of a script has compared the values of such arguments, so they need no guard."""


@dataclass
class TracedProgram:
    module: ModuleOp
    script: Script
    feeds: list[Feed]
    """One for each argument of the module's function."""
    constants: list[Feed]
    """Those feeds that are arrays computed while tracing."""
    result: str
    """The function's return value, as an expression of the script in the tuple `results`."""
    retraces_on_overflow: bool
    """Whether it holds Python ints in 64 bits. It then writes to no argument, so a call that overflows can restart."""


def locate_definition(function: Any) -> LocationAttr:
    """Where the user wrote the function, or else called it."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or is_library(function.__module__):
        return get_user_location()
    return make_location(code.co_filename, code.co_firstlineno)


def _proxy_argument(capture: Capture, name: str, leaf: Any) -> Any:
    if type(leaf) in KEYED_TYPES:
        return leaf
    if is_run_time_scalar(type(leaf)):
        return HostScalar(capture, name, leaf)
    if is_traceable_array(leaf):
        return capture.externals.add(name, leaf)
    kind = f"{leaf.dtype} array" if type(leaf) is np.ndarray else type(leaf).__name__
    return capture.make_proxy(leaf, name, f"the {kind} argument")


def _proxy_structure(capture: Capture, structure: Structure) -> Structure:
    for cls, keys in walk_containers(structure):
        if cls is defaultdict and (is_pure(keys[0]) or keys[0] in (int, float)):
            keys = keys[1:]
        if not is_constant(keys) or not (is_library_class(cls) or can_copy_class(cls)):
            capture.abort(f"the {cls.__name__} argument is not known to be pure")
    return map_types(lambda cls: cls if is_library_class(cls) else capture.classes.copy_class(cls), structure)


def _run_function(capture: Capture, function: Any, leaves: Sequence[Any], structure: Structure) -> Any:
    """Call the proxy of `function` on proxies, and abort unless that call can be replayed."""
    script = capture.script
    if not get_module_name(function).startswith("gaia."):
        guard_error_state(capture)
    proxies = [_proxy_argument(capture, *pair) for pair in zip(script.parameters, leaves, strict=True)]
    proxy_structure = _proxy_structure(capture, structure)
    args, kwargs = unflatten(proxy_structure, proxies)
    description = getattr(function, "__name__", type(function).__name__)
    returned = capture.make_proxy(function, script.bind(function), description)(*args, **kwargs)
    capture.check_exit()
    proxies_after, structure_after = flatten((args, kwargs))
    if structure_after != proxy_structure or not all(map(operator.is_, proxies_after, proxies)):
        capture.abort(
            "the function writes to a list, dict or dataclass that it was passed", locate_definition(function)
        )
    arguments = map(ProxyRecord, leaves, proxies, script.parameters)
    hazards.check_hazards(capture, [record for record in arguments if is_traceable_array(record.real)], structure)
    return returned


def _build_program(capture: Capture, function: Any, leaves: Sequence[Any], structure: Structure) -> TracedProgram:
    returned = _run_function(capture, function, leaves, structure)
    results = ResultCollector(capture)
    expression = results.format_expression(returned)
    updates = capture.externals.get_updates()
    name = re.sub(r"\W", "_", getattr(function, "__name__", "main"), flags=re.ASCII)
    module = as_module(name, capture.block, [*results.values, *updates.values()])
    entry = get_host_function(module)
    entry.location = locate_definition(function)
    if updates:
        entry.attributes[UPDATES_ATTRIBUTE] = as_attribute([capture.block.args.index(argument) for argument in updates])
    constants = [feed for value, feed in capture.feeds.items() if capture.known(value) is Known.NOW]
    feeds = list(capture.feeds.values())
    return TracedProgram(
        module, capture.script, feeds, constants, expression, capture.checks_python_numbers and not updates
    )


def _trace_until_stable(
    function: Any, leaves: Sequence[Any], structure: Structure, max_value_count: float
) -> TracedProgram:
    """Trace again while a trace changes how arrays or types must be passed. Tracing has no side effects."""
    passing = ArgumentPassing()
    exact_types = False
    while True:
        capture = Capture(Script(len(leaves)), passing, exact_types)
        capture.max_value_count = max_value_count
        try:
            with capture.activate():
                program = _build_program(capture, function, leaves, structure)
                needed = capture.externals.guard_overlaps()
        except (Exception, TraceAbort):
            if not (capture.has_type_proxies and hazards.needs_exact_types(capture)):
                if capture.aborted is not None:
                    raise capture.aborted from None
                raise
        finally:
            capture.release()
        if capture.has_type_proxies and hazards.needs_exact_types(capture):
            exact_types = True
        elif (needed.spans or needed.direct) and not (passing.spans or passing.direct):
            passing = needed
        else:
            passing.spans.clear()
            needed.spans.clear()
            return program


def trace_call(
    function: Callable[..., Any], leaves: Sequence[Any], structure: Structure, max_value_count: float = inf
) -> TracedProgram:
    """`leaves` and `structure` are those of the pair (args, kwargs). The trace stops past `max_value_count` SSA values.

    Raises `TraceAbort` if the function is not known to be pure, and `GaiaError` if it cannot be compiled.
    """
    with locate_errors(locate_definition(function)):
        # An abort may skip the end of a `with np.errstate` block.
        return contextvars.copy_context().run(_trace_until_stable, function, leaves, structure, max_value_count)
