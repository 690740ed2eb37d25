"""Finding the user's line, for ops and for errors."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType

from numpy.exceptions import AxisError
from numpy.linalg import LinAlgError
from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr
from xdsl.utils.exceptions import VerifyException

from gaia.dialects.errors import GaiaError, make_location

_LIBRARIES = {"numpy", "scipy", "ml_dtypes", "torch", "cupy", "cupyx", "xdsl", *sys.stdlib_module_names}
_COMPILER = {"", "compiler", "dialects", "dynamic_shapes", "frontend", "interpreter", "ops", "passes", "runtime"}


class TraceAbort(BaseException):
    """Ends the trace of a function that cannot be replayed. The function's own `except Exception` lets it pass."""

    def __init__(self, cause: str, location: LocationAttr) -> None:
        super().__init__(cause)
        self.cause = cause
        self.location = location


class GaiaIndexError(GaiaError, IndexError):
    """What NumPy would refuse too stays catchable as NumPy's kind of error."""


class GaiaValueError(GaiaError, ValueError):
    pass


class GaiaTypeError(GaiaError, TypeError):
    pass


class GaiaOverflowError(GaiaError, OverflowError):
    pass


class GaiaAttributeError(GaiaError, AttributeError):
    pass


class GaiaZeroDivisionError(GaiaError, ZeroDivisionError):
    pass


class GaiaLinAlgError(GaiaValueError, LinAlgError):
    pass


class GaiaAxisError(GaiaValueError, AxisError):
    pass


GAIA_ERROR_CLASSES: dict[type[Exception], type[GaiaError]] = {
    AxisError: GaiaAxisError,
    LinAlgError: GaiaLinAlgError,
    ZeroDivisionError: GaiaZeroDivisionError,
    AttributeError: GaiaAttributeError,
    OverflowError: GaiaOverflowError,
    TypeError: GaiaTypeError,
    ValueError: GaiaValueError,
    VerifyException: GaiaValueError,
    IndexError: GaiaIndexError,
}
_REPORTED_ERRORS: tuple[type[Exception], ...] = (GaiaError, *GAIA_ERROR_CLASSES)


@cache
def is_library(module: str | None) -> bool:
    """Whether a module's code is not the user's: it is neither followed when tracing nor named in errors."""
    package, _, rest = (module or "").partition(".")
    return rest.partition(".")[0] in _COMPILER if package == "gaia" else package in _LIBRARIES


def _is_user_code(frame: FrameType) -> bool:
    return not is_library(frame.f_globals.get("__name__"))


def get_user_location() -> LocationAttr:
    """The innermost line of the user's that is running now."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not _is_user_code(frame):
        frame = frame.f_back
    return UNKNOWN_LOC if frame is None else make_location(frame.f_code.co_filename, frame.f_lineno)


def is_called_by_user() -> bool:
    """Whether the function that asks was called by a copy of the user's function, whose globals are a proxy."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_globals.get("__name__") == "abc":
        frame = frame.f_back
    return frame is not None and type(frame.f_globals) is not dict


def find_library_call() -> str | None:
    """The Python function of another library that the user's line is in a call of."""
    name, frame = None, sys._getframe(1)
    while frame.f_back is not None and not _is_user_code(frame):
        if not (module := str(frame.f_globals.get("__name__"))).startswith("gaia."):
            name = f"{module}.{frame.f_code.co_qualname}"
        frame = frame.f_back
    return name


def find_error_location(error: BaseException, default: LocationAttr) -> LocationAttr:
    """The innermost line of the user's in the traceback of `error`."""
    lines = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if _is_user_code(frame)]
    return make_location(lines[-1][0].f_code.co_filename, lines[-1][1]) if lines else default


@contextmanager
def locate_errors(fallback: LocationAttr) -> Iterator[None]:
    """Turn a refusal from inside the frontend into a `GaiaError` at the user's line. The user's own errors pass."""
    try:
        yield
    except _REPORTED_ERRORS as error:
        frames = list(traceback.walk_tb(error.__traceback__))
        # NumPy wraps what goes wrong while it converts an element.
        cause = error.__cause__ if isinstance(error.__cause__, GaiaError) else error
        if cause.location != UNKNOWN_LOC if isinstance(cause, GaiaError) else _is_user_code(frames[-1][0]):
            raise
        kind = next((ours for theirs, ours in GAIA_ERROR_CLASSES.items() if isinstance(cause, theirs)), GaiaError)
        raise kind(str(cause), find_error_location(error, fallback)).with_traceback(error.__traceback__) from None
