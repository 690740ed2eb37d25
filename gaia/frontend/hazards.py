"""What Python can observe about a trace without going through a proxy. Each gets a guard, or aborts the trace."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from xdsl.ir import Operation

from gaia.dialects.errors import make_location
from gaia.frontend.capture import Capture, ProxyRecord
from gaia.frontend.proxy import Opaque
from gaia.frontend.runtime_checks import can_raise
from gaia.frontend.trace import Known
from gaia.frontend.tracer import Tracer
from gaia.frontend.trees import Structure, walk_containers


def needs_exact_types(capture: Capture) -> bool:
    return any(summary.compares_identity or summary.matches_types for summary in capture.functions.summaries.values())


def check_hazards(capture: Capture, arrays: Iterable[ProxyRecord], structure: Structure) -> None:
    """`arrays` are the array arguments, and `structure` is that of all arguments."""
    summaries = capture.functions.summaries
    compares_identity = any(summary.compares_identity for summary in summaries.values())
    _guard_distinct(capture, [*capture.proxied.values(), *arrays], compares_identity)
    if compares_identity and _may_alias_containers(capture, structure):
        capture.abort("the function uses `is`, and may be passed one list, dict or dataclass twice")
    if capture.python_bool_location is not None and any(
        summary.compares_bool_identity for summary in summaries.values()
    ):
        capture.abort("this bool is known only at run time, and may be compared by `is`", capture.python_bool_location)
    opaque = next((record.proxy for record in capture.proxied.values() if type(record.proxy) is Opaque), None)
    if opaque is not None and any(summary.matches_types for summary in summaries.values()):
        capture.abort(f"a pattern may match {object.__getattribute__(opaque, 'description')}, which is not traced")
    for code, summary in summaries.items():
        if summary.handler_line is not None and any(_checks_at_run_time(capture, op) for op in capture.block.walk()):
            cause = "this handler may catch the error of an index or a value that is checked only at run time"
            capture.abort(cause, make_location(code.co_filename, summary.handler_line))


def _checks_at_run_time(capture: Capture, op: Operation) -> bool:
    return can_raise(op) and capture.known(op.operands[min(1, len(op.operands) - 1)]) is not Known.NOW


def _guard_distinct(capture: Capture, objects: Iterable[ProxyRecord], compares_identity: bool) -> None:
    """Objects that have different proxies must be different in each call, if `is` or the default `==` can tell."""
    script = capture.script
    groups: dict[type, list[ProxyRecord]] = defaultdict(list)
    for record in objects:
        cls = type(record.real)
        equality: object = cls.__eq__
        has_default_equality = equality is object.__eq__ and type(record.proxy) not in (Tracer, Opaque)
        if compares_identity or (has_default_equality and (cls is not FunctionType or record.real.__closure__)):
            groups[cls].append(record)
    for group in groups.values():
        if len({id(record.real) for record in group}) < len(group):
            capture.abort("the function uses `is`, and reaches one array by two names")
        if len(group) > 1 and not all(script.is_bound(record.source) for record in group):
            script.require(f"len({{{', '.join(f'id({record.source})' for record in group)}}}) == {len(group)}")


def _may_alias_containers(capture: Capture, structure: Any) -> bool:
    """Arguments are flattened, which loses the identity of their containers."""
    positional, keywords = structure[2]
    children = (*positional[2], *keywords[2])
    counts = Counter(cls for child in children for cls, _ in walk_containers(child) if not issubclass(cls, tuple))
    counts.update(type(record.real) for record in capture.proxied.values() if type(record.real) in counts)
    return any(count > 1 for count in counts.values())
