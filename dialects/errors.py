"""Gaia's error type, source locations, and the helpers that verifiers and run-time checks raise errors with."""

import re
from collections.abc import Sequence
from functools import lru_cache

from numpy.linalg import LinAlgError
from xdsl.dialects.builtin import UNKNOWN_LOC, FileLineColLoc, IntAttr, LocationAttr, StringAttr
from xdsl.ir import SSAValue
from xdsl.utils.exceptions import DiagnosticException, VerifyException

CHECK_ERRORS: dict[str, type[Exception]] = {
    cls.__name__: cls
    for cls in (FloatingPointError, LinAlgError, OverflowError, RuntimeError, TypeError, ValueError, ZeroDivisionError)
}
"""The exceptions that a run-time check can raise instead of `IndexError`, by prefixing `Name: ` to its message."""

_ERROR_PREFIX = re.compile(rf"(^|:\d+: )({'|'.join(CHECK_ERRORS)}): ")

VALUE_ERROR_PREFIX = "ValueError: "
NEGATIVE_POWER_MESSAGE = f"{VALUE_ERROR_PREFIX}an integer cannot be raised to a negative power"


class GaiaError(DiagnosticException):
    """An invalid or unsupported program or input. The message starts with the user's file and line."""

    def __init__(self, cause: str, location: LocationAttr = UNKNOWN_LOC) -> None:
        super().__init__(prefix_location(cause, location))
        self.cause = cause
        self.location = location


class FallbackWarning(UserWarning):
    """Part of a program runs in Python or in its own library, not as compiled kernels. The result is the same."""


def prefix_location(message: str, location: LocationAttr) -> str:
    """Returns `message`, prefixed with `file:line:` if the location is known."""
    if not isinstance(location, FileLineColLoc):
        return message
    return f"{location.filename.data}:{location.line.data}: {message}"


def format_check_message(error_class: type[Exception], cause: str) -> str:
    """Returns the message of a run-time check that raises `IndexError(cause)`, or one of `CHECK_ERRORS`."""
    return cause if error_class is IndexError else f"{error_class.__name__}: {cause}"


def make_check_error(message: str) -> Exception:
    """Returns the exception for a failed run-time check. `message` may start with a location."""
    if (prefix := _ERROR_PREFIX.search(message)) is None:
        return IndexError(message)
    return CHECK_ERRORS[prefix[2]](message[: prefix.end(1)] + message[prefix.end() :])


@lru_cache(maxsize=4096)
def make_location(filename: str, line: int, column: int = 0) -> FileLineColLoc:
    printable = filename.encode(errors="backslashreplace").decode()  # A file's name need not be UTF-8.
    return FileLineColLoc(StringAttr(printable), IntAttr(line), IntAttr(column))


def require(condition: object, message: str, **values: object) -> None:
    """Raises `VerifyException` unless `condition` is true.

    `values` are the offending values by name. They are formatted only on failure: `message; got threads = 48`.
    """
    if not condition:
        details = ", ".join(f"{name} = {_format_value(value)}" for name, value in values.items())
        raise VerifyException(f"{message}; got {details}" if details else message)


def _format_value(value: object) -> str:
    """Formats a sequence as a list, and an SSA value as its type."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        return f"[{', '.join(map(_format_value, value))}]"
    return str(value.type if isinstance(value, SSAValue) else value)
