"""What a jitted function does when a call cannot be replayed: say so once, and run the function's Python."""

from __future__ import annotations

import contextlib
import dis
import re
import warnings
from collections.abc import Callable, Hashable
from typing import Any

from xdsl.dialects.builtin import FileLineColLoc

from gaia.dialects.errors import FallbackWarning, GaiaError, prefix_location
from gaia.frontend.errors import GAIA_ERROR_CLASSES, TraceAbort, find_error_location, get_user_location, is_library
from gaia.frontend.program import locate_definition
from gaia.frontend.retrace import Retracer, record_single_program
from gaia.frontend.trees import Structure, unflatten

_MAX_FAILED_KEYS = 8
"""After so many, a new key alone is no reason to trace again: an argument is probably a counter."""
_FIRST_RETRY = 8
"""Tracing is tried again after so many calls without replay, and then whenever their number has doubled."""
_LOCATION_PREFIX = re.compile(r".+:\d+: ")


def as_gaia_error(abort: TraceAbort) -> GaiaError:
    return GaiaError(f"the function cannot be replayed: {abort.cause}", abort.location)


def _is_unsupported_error(failure: BaseException) -> bool:
    """Whether the trace ended for a reason of Gaia's own, and not for an error that the function may have too."""
    return type(failure) in (TraceAbort, GaiaError)


class Fallback:
    def __init__(self, function: Callable[..., Any], strict: bool, jit: Callable[..., Any]) -> None:
        self._function = function
        self._strict = strict
        self._retracer = Retracer(function, jit)
        self._failed_keys: set[Hashable] = set()
        self._call_count = 0
        self._has_warned = False

    def is_trace_due(self, key: Hashable) -> bool:
        """Whether to try for replay in a call that no program holds for."""
        is_new = key not in self._failed_keys and len(self._failed_keys) < _MAX_FAILED_KEYS
        return is_new or (self._call_count >= _FIRST_RETRY and self._call_count.bit_count() == 1)

    def reset_backoff(self) -> None:
        self._call_count = 0
        self._failed_keys.clear()

    def call(self, key: Hashable, failure: BaseException | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`failure` is what ended this call's trace; None if no trace was due."""
        if failure is None or _is_unsupported_error(failure) or (self._strict and isinstance(failure, GaiaError)):
            self._record_failure(key, failure)
            return self._retracer.call(args, kwargs)
        try:
            result = self._retracer.call(args, kwargs)
        except Exception as error:
            if GAIA_ERROR_CLASSES.get(type(error)) is type(failure) and not _is_raised_by_user(error):
                raise failure from None  # It is of the same class, and names the line.
            raise
        self._record_failure(key, failure)
        return result

    def retrace_failed_call(self, structure: Structure, *leaves: Any) -> Any:
        """Run a replayed call whose run-time check failed, for NumPy's own writes and its exception or result.

        The function is proven pure and its arrays are as they were passed, so this is not reported as a fallback.
        """
        args, kwargs = unflatten(structure, leaves)
        try:
            return self._retracer.call(args, kwargs)
        except Exception as error:
            message = str(error)
            if error.args == (message,) and not (_LOCATION_PREFIX.match(message) or _is_raised_by_user(error)):
                error.args = (prefix_location(message, find_error_location(error, get_user_location())),)
            raise

    def record_program(
        self, abort: TraceAbort, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Callable[..., Any], list[Any]]:
        """The array work of a call that is not replayed, as a pure function and its arguments."""
        if not self._strict:
            with contextlib.suppress(TraceAbort):
                return record_single_program(self._function, args, kwargs)
        raise as_gaia_error(abort) from None

    def _record_failure(self, key: Hashable, failure: BaseException | None) -> None:
        if failure is not None:
            self.report(failure)
            if len(self._failed_keys) < _MAX_FAILED_KEYS:
                self._failed_keys.add(key)
        self._call_count += 1

    def report(self, failure: BaseException) -> None:
        """Raise if the function is strict, and otherwise warn the first time."""
        if not isinstance(failure, GaiaError | TraceAbort):
            location = find_error_location(failure, locate_definition(self._function))
            failure = TraceAbort(f"tracing raised {failure!r}", location)
        if self._strict:
            raise (failure if isinstance(failure, GaiaError) else as_gaia_error(failure)) from None
        if not self._has_warned:
            location = failure.location
            name = getattr(self._function, "__name__", type(self._function).__name__)
            message = prefix_location(f"{name} runs in Python in each call, because {failure.cause}", location)
            filename, line = "<unknown>", 0
            if isinstance(location, FileLineColLoc):
                filename, line = location.filename.data, location.line.data
            warnings.warn_explicit(
                message, FallbackWarning, filename, line, getattr(self._function, "__module__", None)
            )
            self._has_warned = True


def _is_raised_by_user(error: Exception) -> bool:
    """Whether it comes from a `raise` statement in the user's code."""
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    if trace is None or is_library(trace.tb_frame.f_globals.get("__name__")):
        return False
    return dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
